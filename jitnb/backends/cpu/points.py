"""Generates the loop body: the instructions that compute the loop IR's values at one point of the loop nest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch

from jitnb.backends.cpu import lanes, primitives
from jitnb.backends.cpu.builder import I8, Register
from jitnb.backends.cpu.lanes import Spread, VectorWrite, both
from jitnb.backends.cpu.skipping import OptionalArms
from jitnb.backends.cpu.step import STORED_TYPES, StepBuilder
from jitnb.loops import indexing, ir, values

_MODEST = 1 << 61  # indices and constants below this can be subtracted without overflow
_DEEPEST_CHOICE = 6  # a longer search could take exponential time


@dataclass
class LoopPoint:
    """One element of each bound axis, or a vector's worth of consecutive elements of one of them."""

    b: StepBuilder
    pointer: Callable[[ir.Buffer], Register]
    optional: OptionalArms
    # Values that are not worked out from their operands: results of earlier passes, tiles, a routine's product.
    given: Mapping[ir.Value, Callable[[LoopPoint], Register]] = field(default_factory=dict)
    axes: Mapping[ir.Axis, Spread] = field(default_factory=dict)
    quotients: Mapping[tuple[ir.Index, object], Register] = field(
        default_factory=dict
    )  # that stay the same for a while
    live: Register | None = None  # the lanes that are inside the vector axis, if not all are
    fresh: Register | None = None  # the lanes that the vector before did not have, if it overlaps this one
    registers: dict[ir.Value, Register] = field(default_factory=dict)

    def inner(self, **changes: object) -> LoopPoint:
        """A point in a loop or branch inside this one's, whose registers are of no use out here."""
        return replace(self, registers=dict(self.registers), **changes)  # type: ignore[arg-type]

    def at(self, axis: ir.Axis, position: Spread, live: Register | None = None) -> LoopPoint:
        return self.inner(axes={**self.axes, axis: position}, live=self.live if live is None else live)

    def value(self, root: ir.Value) -> Register:
        """Iterative, since chains can be thousands deep."""
        pending = [root]
        while pending:
            value = pending[-1]
            if value in self.registers:
                pending.pop()
            elif missing := [operand for operand in self._needs(value) if operand not in self.registers]:
                pending += reversed(missing)
            else:
                self.registers[value] = self._compute(value)
        return self.registers[root]

    def index(self, index: ir.Index) -> Spread:
        result = Spread.of(self.b.size(index.offset))
        for atom, coefficient in index.terms:
            result = result.plus(self._atom(atom).times(self.b, self.b.size(coefficient)))
        return result

    def prepare(self, store: ir.Store) -> VectorWrite | None:
        """What a store writes, if anything; or adds, if it accumulates."""
        mask = self.value(store.mask) if store.mask else None
        if mask is not None and mask.name == "false":
            return None
        spread, value = self.index(store.index), self.value(store.value)
        is_scalar = spread.is_uniform and all(x is None or x.type.lanes == 1 for x in (value, mask))
        mask = both(mask, None if is_scalar else self.live)
        return VectorWrite(self.to_memory(value, store.buffer.dtype), self.pointer(store.buffer), spread, mask)

    def accumulate(self, write: VectorWrite, store: ir.Store) -> None:
        dtype = store.buffer.dtype
        old = lanes.load(self.b, STORED_TYPES[dtype], write.pointer, write.spread, write.mask, pure=False)
        terms = [self.from_memory(each, dtype) for each in (old, write.value)]
        total = primitives.accumulate(store.reduction, terms, dtype)
        lanes.store(self.b, *write._replace(value=self.to_memory(total, dtype)))

    def check(self, condition: ir.Value) -> None:
        failed = ~self.value(condition)
        if failed.type.lanes > 1 and self.live is not None:
            failed = failed & self.live
        with self.b.when(self.b.any(failed), likely=False):
            self.b.fail_check()

    def from_memory(self, stored: Register, dtype: torch.dtype) -> Register:
        return self.b.compare("ne", stored, 0) if dtype == torch.bool else stored

    def to_memory(self, value: Register, dtype: torch.dtype) -> Register:
        return self.b.convert("zext", value, I8) if dtype == torch.bool else value

    def _atom(self, atom: ir.Atom) -> Spread:
        if isinstance(atom, ir.Axis):
            return self.axes[atom]
        if isinstance(atom, ir.Lookup):
            return Spread.of(self.value(atom.value))
        dividend, divisor = self.index(atom.index), self.b.size(atom.divisor)
        steady = self.quotients.get((atom.index, atom.divisor))
        if steady is None:
            return dividend.divided(self.b, divisor)[isinstance(atom, ir.Remainder)]
        return Spread.of(steady) if isinstance(atom, ir.Quotient) else dividend.plus(Spread.of(-(steady * divisor)))

    def _needs(self, value: ir.Value) -> Iterable[ir.Value]:
        """The operands to work out first. A condition comes before the rest, since it may make them needless."""
        if value in self.given:
            return ()
        if _compares_indices(value):
            return [operand for operand in value.operands if not _is_modest_index(operand)]
        if isinstance(value, ir.Load) and value.mask:
            mask = self.registers.get(value.mask)
            return [value.mask] if mask is None or mask.name == "false" else value.operands
        if not (isinstance(value, ir.Apply) and value.op == "where"):
            return value.operands
        condition = self.registers.get(value.args[0])
        if condition is None:
            return value.args[:1]
        if condition.name in ("true", "false"):
            return [value.args[1 if condition.name == "true" else 2]]
        return [need for arm in (1, 2) for need in self.optional.get((value, arm), [value.args[arm]])]

    def _compute(self, value: ir.Value) -> Register:
        if value in self.given:
            return self.given[value](self)
        match value:
            case ir.Constant():
                return primitives.constant(self.b, value.value, value.dtype)
            case ir.FloatInput():
                return self.b.number(value.symbol)
            case ir.Position():
                return self.index(value.index).value(self.b)
            case ir.Load():
                return self._load(value)
            case ir.Apply(op="where"):
                return self._where(value)
            case ir.Apply() if _compares_indices(value):
                return self._compare_indices(value)
            case ir.Apply():
                return self._apply(value)
        raise TypeError(f"{type(value).__name__} has no meaning at this point of the kernel")

    def _load(self, load: ir.Load) -> Register:
        mask = self.registers[load.mask] if load.mask else None
        if mask is not None and mask.name == "false":
            return primitives.constant(self.b, 0, load.dtype)
        spread = self.index(load.index)
        if not spread.is_uniform or (mask is not None and mask.type.lanes > 1):
            mask = both(mask, self.live)
        element, pointer, mask = STORED_TYPES[load.dtype], self.pointer(load.buffer), both(mask, None)
        if not spread.is_regular and self._follows_position(load.index):
            stored = lanes.load_likely_consecutive(self.b, element, pointer, spread, mask)
        else:
            stored = lanes.load(self.b, element, pointer, spread, mask, pure=True)
        return self.from_memory(stored, load.dtype)

    def _follows_position(self, index: ir.Index) -> bool:
        """Whether its lanes differ by a lookup with a stride of 1 that is worked out from positions, not from data."""
        varying = [(atom, factor) for atom, factor in index.terms if not self._atom(atom).is_uniform]
        atom, factor = varying[0]
        if len(varying) > 1 or factor != 1 or not isinstance(atom, ir.Lookup):
            return False
        return not any(
            isinstance(value, ir.Load) or value.dtype.is_floating_point for value in ir.all_values([atom.value])
        )

    def _compare_indices(self, comparison: ir.Apply) -> Register:
        """As the sign of their difference, which is mostly known at compile time or the same for every lane."""
        spreads = []
        for value in comparison.args:
            if _is_modest_index(value):
                spreads.append(self.index(value.index) if isinstance(value, ir.Position) else Spread.of(value.value))  # type: ignore[attr-defined]
            elif self.registers[value].type.lanes == 1:
                spreads.append(Spread.of(self.b.maximum(self.b.minimum(self.registers[value], _MODEST), -_MODEST)))
            else:
                operands = [self.value(operand) for operand in comparison.args]
                return primitives.apply(comparison.op, operands, torch.int64, torch.bool)
        return lanes.compare_with_zero(self.b, comparison.op, spreads[0].plus(spreads[1].times(self.b, -1)))

    def _where(self, where: ir.Apply) -> Register:
        condition = self.registers[where.args[0]]
        if condition.name in ("true", "false"):
            return self.registers[where.args[1 if condition.name == "true" else 2]]
        return self.b.select(condition, self._arm(where, 1), self._arm(where, 2))

    def _arm(self, where: ir.Apply, arm: int) -> Register:
        value, condition = where.args[arm], self.registers[where.args[0]]
        if value in self.registers:
            return self.registers[value]
        with self.b.when(self.b.any(condition if arm == 1 else ~condition)):
            computed = self.inner().value(value)
            result = self.b.variable(computed)
        return self.b.emit(computed.type, f"freeze {result.value}")  # it is undefined if the arm was skipped

    def _apply(self, value: ir.Apply) -> Register:
        operands = [self.registers[operand] for operand in value.args]
        if value.dtype == torch.bool and (folded := primitives.fold_logic(value.op, operands)) is not None:
            return folded
        if value.op == "cast" and value.dtype == torch.bfloat16 and _is_a_bfloat16(value.args[0]):
            return primitives.cut_to_bfloat16(operands[0])
        if value.op == "cast" and value.dtype == torch.int32 and isinstance(place := value.args[0], ir.Position):
            return self.index(place.index).narrowed(self.b)
        if (bounds := _range_test(value)) and all(self.value(x).type.lanes == 1 for x in bounds):
            return self.b.compare("ult", *map(self.value, bounds))
        if value.op in ("truncdiv", "rem") and self.live is not None and operands[1].type.lanes > 1:
            operands[1] = self.b.select(self.live, operands[1], 1)  # the lanes past the end must not trap
        return primitives.apply(value.op, operands, value.args[-1].dtype, value.dtype)


def _range_test(value: ir.Apply) -> tuple[ir.Value, ir.Value] | None:
    """The `x` and `size` of `(0 <= x) & (x < size)`, as an index from data is checked. That is one unsigned test."""
    match value:
        case ir.Apply("and", (ir.Apply("le", (ir.Constant(0, torch.int64), x)), ir.Apply("lt", (same, size)))):
            limit = values.as_index(size)
            if same is x and not isinstance(x, ir.Position) and limit and indexing.is_nonnegative(limit):
                return x, size
    return None


def _is_a_bfloat16(value: ir.Value, depth: int = _DEEPEST_CHOICE) -> bool:
    """Whether a float32 is only chosen from among bfloat16s, as in a ReLU, a mask or a pool."""
    if value.dtype != torch.float32 or not depth:
        return False
    if isinstance(value, ir.Constant):
        return values.constant(value.value, torch.bfloat16) is ir.Constant(value.value, torch.bfloat16)
    if not isinstance(value, ir.Apply):
        return False
    if value.op in ("where", "maximum", "minimum", "neg", "abs"):
        return all(_is_a_bfloat16(operand, depth - 1) for operand in value.args[-2:])
    return value.op == "cast" and value.args[0].dtype in (torch.bfloat16, torch.bool)


def _compares_indices(value: ir.Value) -> bool:
    if not isinstance(value, ir.Apply) or value.op not in ("eq", "ne", "lt", "le"):
        return False
    return any(isinstance(operand, ir.Position) and _is_modest_index(operand) for operand in value.args)


def _is_modest_index(value: ir.Value) -> bool:
    if isinstance(value, ir.Constant):
        return value.dtype == torch.int64 and abs(value.value) < _MODEST
    if not isinstance(value, ir.Position) or value.operands:
        return False
    # A bare symbol may be a number of the user's, which can be anything.
    return abs(value.index.offset) < _MODEST if isinstance(value.index.offset, int) else bool(value.axes)
