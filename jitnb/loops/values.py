"""Building values, folding what is known at compile time, and rewriting them onto other axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from jitnb.loops import indexing, ir

HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = frozenset([torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64])
TRUE: ir.Value = ir.Constant(True, torch.bool)
FALSE: ir.Value = ir.Constant(False, torch.bool)

_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
# Done on Python's numbers and then rounded or wrapped, these give exactly what the machine would.
_FOLDS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
}


def constant(number: bool | int | float, dtype: torch.dtype) -> ir.Value:
    """`number`, rounded or wrapped into `dtype`."""
    if dtype == torch.bool:
        return TRUE if number else FALSE
    if not dtype.is_floating_point:
        low = torch.iinfo(dtype).min
        return ir.Constant((int(number) - low) % 2 ** (8 * dtype.itemsize) + low, dtype)
    if dtype == torch.float64:
        return ir.Constant(float(number), dtype)
    with np.errstate(over="ignore"):
        rounded: Any = np.float32(number)
        if dtype == torch.float16:
            rounded = np.float16(rounded)
    if dtype == torch.bfloat16 and rounded == rounded:
        bits = int(rounded.view(np.uint32))
        rounded = np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return ir.Constant(float(rounded), dtype)


def combiner(reduction: str, dtype: torch.dtype) -> str:
    """The primitive that combines two terms of a reduction."""
    return _ON_BOOLS[ir.REDUCTIONS[reduction]] if dtype == torch.bool else ir.REDUCTIONS[reduction]


def identity(reduction: str, dtype: torch.dtype) -> int | float:
    """The result of a reduction over no terms."""
    if reduction in ("sum", "prod") or dtype == torch.bool:
        return int(reduction in ("prod", "min"))
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if reduction == "max" else high


def position(index: ir.Index) -> ir.Value:
    is_known = not index.terms and isinstance(index.offset, int)
    return ir.Constant(index.offset, torch.int64) if is_known else ir.Position(index)


def load(buffer: ir.Buffer, index: ir.Index, mask: ir.Value | None = None) -> ir.Value:
    return constant(0, buffer.dtype) if mask is FALSE else ir.Load(buffer, index, None if mask is TRUE else mask)


def cast(value: ir.Value, dtype: torch.dtype) -> ir.Value:
    if value.dtype == dtype:
        return value
    if isinstance(value, ir.Constant) and (dtype.is_floating_point or not value.dtype.is_floating_point):
        return constant(value.value, dtype)
    if torch.float32 not in (value.dtype, dtype) and (value.dtype in HALVES or dtype in HALVES):
        return cast(cast(value, torch.float32), dtype)
    if isinstance(value, ir.Apply) and value.op == "cast" and value.args[0].dtype == dtype and dtype in HALVES:
        return value.args[0]
    return ir.Apply("cast", (value,), dtype)


def apply(op: str, *args: ir.Value) -> ir.Value:
    dtype = torch.bool if op in _COMPARISONS else args[-1].dtype
    if op == "where" and dtype in HALVES:
        return cast(apply(op, args[0], *(cast(arg, torch.float32) for arg in args[1:])), dtype)
    if args[-1].dtype == torch.bool:
        op = _ON_BOOLS.get(op, op)
        if op in _COMPARISONS:
            args = tuple(cast(arg, torch.uint8) for arg in args)
    numbers = [arg.value for arg in args if isinstance(arg, ir.Constant)]
    if len(numbers) == len(args) and op in _FOLDS:
        return constant(_FOLDS[op](*numbers), dtype)
    return _simplified(op, args) or ir.Apply(op, args, dtype)


def _simplified(op: str, args: tuple[ir.Value, ...]) -> ir.Value | None:
    first, last = args[0], args[-1]
    if op == "where" and _is_zero_unless(first, args[1]) and last is constant(0, last.dtype):
        return args[1]
    if op == "where":
        return args[1] if first is TRUE or args[1] is last else last if first is FALSE else None
    if op == "not":
        return FALSE if first is TRUE else TRUE if first is FALSE else None
    if op in ("and", "or") and first.dtype == torch.bool:
        neutral, decisive = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
        return (
            decisive if decisive in args else last if first in (neutral, last) else first if last is neutral else None
        )
    if op in ("mul", "div") and isinstance(last, ir.Constant) and last.value == 1:
        return first
    if op == "mul" and isinstance(first, ir.Constant) and first.value == 1:
        return last
    if op in _COMPARISONS and first.dtype == torch.int64:
        return _decided_by_bounds(op, first, last)
    return None


def _is_zero_unless(condition: ir.Value, value: ir.Value) -> bool:
    value = value.args[0] if isinstance(value, ir.Apply) and value.op == "cast" else value
    return isinstance(value, ir.Load) and value.mask is condition


def is_well_typed(value: ir.Apply) -> bool:
    if value.op == "cast":
        return True
    dtype = value.args[-1].dtype
    kind = "b" if dtype == torch.bool else "i" if dtype in INTEGERS else "half" if dtype in HALVES else "f"
    expected = [torch.bool, dtype, dtype] if value.op == "where" else [dtype] * len(value.args)
    return kind in ir.PRIMITIVES[value.op] and [arg.dtype for arg in value.args] == expected


def as_index(value: ir.Value) -> ir.Index | None:
    if isinstance(value, ir.Position):
        return value.index
    return ir.Index((), value.value) if isinstance(value, ir.Constant) else None


def _decided_by_bounds(op: str, left: ir.Value, right: ir.Value) -> ir.Value | None:
    a, b = as_index(left), as_index(right)
    if a is None or b is None:
        return None
    gap = indexing.combine([(b, 1), (a, -1)])
    if op in ("eq", "ne"):
        differ = indexing.is_below(gap, 0) or indexing.is_nonnegative(indexing.shifted(gap, -1))
        return constant(differ == (op == "ne"), torch.bool) if differ or gap is indexing.ZERO else None
    gap = indexing.shifted(gap, -1 if op == "lt" else 0)
    return TRUE if indexing.is_nonnegative(gap) else FALSE if indexing.is_below(gap, 0) else None


def lookup(value: ir.Value) -> ir.Index:
    """An int64 value, known to be in range, as an index."""
    return as_index(value) or indexing.index_of(ir.Lookup(value))


class Rewriter:
    """Replaces axes by indices, and values by their `replacements`. `on_load` may then replace each load."""

    def __init__(
        self,
        axes: Mapping[ir.Axis, ir.Index],
        on_load: Callable[[ir.Load], ir.Value] | None = None,
        reduction_axes: tuple[ir.Axis, ...] = (),
        replacements: Mapping[ir.Value, ir.Value] | None = None,
    ) -> None:
        self.axes = axes
        self.on_load = on_load
        self.reduction_axes = reduction_axes
        self._values: dict[ir.Value, ir.Value] = dict(replacements or {})
        self._indices: dict[ir.Index, ir.Index] = {}

    def value(self, root: ir.Value) -> ir.Value:
        if root not in self._values:
            self.prepare([root])
        return self._values[root]

    def prepare(self, roots: list[ir.Value]) -> None:
        for value in ir.all_values(roots, self._values):
            self._values[value] = self._rebuilt(value)

    def index(self, index: ir.Index) -> ir.Index:
        if index not in self._indices:
            parts = [(self._atom(atom), coefficient) for atom, coefficient in index.terms]
            self._indices[index] = indexing.combine(parts, index.offset)
        return self._indices[index]

    def store(self, store: ir.Store) -> ir.Store:
        collides = frozenset().union(*(self._atom(axis).axes for axis in store.collides))
        mask = store.mask and self.value(store.mask)
        return replace(
            store, index=self.index(store.index), value=self.value(store.value), mask=mask, collides=collides
        )

    def kernel(self, kernel: ir.Kernel, axes: tuple[ir.Axis, ...]) -> ir.Kernel:
        self.prepare(ir.roots_of(kernel))
        stores = tuple(map(self.store, kernel.stores))
        checks = tuple(self.value(check) for check in kernel.checks)
        return replace(kernel, axes=axes, reduction_axes=self.reduction_axes, stores=stores, checks=checks)

    def _atom(self, atom: ir.Atom) -> ir.Index:
        if isinstance(atom, ir.Axis):
            return self.axes.get(atom) or indexing.index_of(atom)
        if isinstance(atom, ir.Lookup):
            return lookup(self.value(atom.value))
        divide = indexing.quotient if isinstance(atom, ir.Quotient) else indexing.remainder
        return divide(self.index(atom.index), atom.divisor)

    def _rebuilt(self, value: ir.Value) -> ir.Value:
        done = self._values
        if isinstance(value, ir.Apply):
            args = tuple([done[arg] for arg in value.args])
            if args == value.args:
                return value
            if value.op in ("cast", "bitcast"):
                return cast(args[0], value.dtype) if value.op == "cast" else ir.Apply(value.op, args, value.dtype)
            return apply(value.op, *args)
        if isinstance(value, ir.Load):
            moved = load(value.buffer, self.index(value.index), value.mask and done[value.mask])
            return self.on_load(moved) if self.on_load and isinstance(moved, ir.Load) else moved
        if isinstance(value, ir.Position):
            return position(self.index(value.index))
        if isinstance(value, ir.Reduce):
            return ir.Reduce(value.op, done[value.value], self.reduction_axes)
        return value
