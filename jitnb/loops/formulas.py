"""A tensor as a formula for its elements: the language in which lowering rules are written.

The formula's axes are named from the last dimension (`d0`) backwards, so broadcasting costs nothing, and a dimension of
size 1 has no axis. A view only rewrites indices. Nothing is computed until `Builder` stores a formula in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from jitnb.deferred import sympy
from jitnb.loops import indexing, values
from jitnb.loops.ir import Apply, Axis, BufferView, FloatInput, Index, Load, Size, Value, remembered
from jitnb.loops.sizes import product
from jitnb.loops.values import HALVES, Rewriter, is_well_typed

Shape = tuple[Size, ...]
Scalar: TypeAlias = "bool | int | float | sympy.Expr"  # an argument that is no tensor; a symbol if it varies
Operand: TypeAlias = "Formula | Scalar"


class Decline(Exception):
    """Raised by a rule that does not cover these arguments. The operator becomes a call to ATen."""


def axes_for(shape: Sequence[Size]) -> list[Axis | None]:
    return list(_axes_for(tuple(shape)))


@remembered
def _axes_for(shape: Shape) -> list[Axis | None]:
    return [None if size == 1 else Axis(f"d{len(shape) - 1 - dim}", size) for dim, size in enumerate(shape)]


def indices_for(shape: Sequence[Size]) -> list[Index]:
    return [indexing.index_of(axis or 0) for axis in axes_for(shape)]


def _operator(op: str, swap: bool = False) -> Any:
    return (lambda self, other: apply(op, other, self)) if swap else (lambda self, other: apply(op, self, other))


@dataclass(frozen=True, eq=False)
class Formula:
    shape: Shape
    value: Value

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def at(self, indices: Sequence[Index], mask: Value | None = None) -> Value:
        """The element at `indices`. Where `mask` is false they may be out of range, and the result means nothing."""
        moves = {
            axis: index
            for axis, index in zip(axes_for(self.shape), indices, strict=True)
            if axis in self.value.axes and axis is not None and index is not indexing.index_of(axis)
        }
        if mask is None or mask is values.TRUE:
            return Rewriter(moves).value(self.value) if moves else self.value

        def guarded(read: Load) -> Value:
            return values.load(read.buffer, read.index, values.apply("and", mask, read.mask or values.TRUE))

        return Rewriter(moves, guarded).value(self.value)

    def as_view(self) -> BufferView | None:
        """Where it is in memory, if it is nothing but a strided read."""
        read = self.value
        if not isinstance(read, Load) or read.mask or (strides := indexing.strides_of(read.index)) is None:
            return None
        steps = tuple(strides.get(axis, 0) if axis else 0 for axis in axes_for(self.shape))
        return BufferView(read.buffer, self.shape, steps, read.index.offset)

    def to(self, dtype: torch.dtype) -> Formula:
        return Formula(self.shape, values.cast(self.value, dtype))

    def bits_as(self, dtype: torch.dtype) -> Formula:
        """The same bits, in another type of that width."""
        return Formula(self.shape, Apply("bitcast", (self.value,), dtype))

    def widened(self) -> Formula:
        """In the type that eager does its arithmetic in."""
        return self.to(torch.float32) if self.dtype in HALVES else self

    def expand(self, shape: Sequence[Size]) -> Formula:
        shape = tuple(shape)
        if all(mine in (1, theirs) for mine, theirs in zip(reversed(self.shape), reversed(shape))):
            return Formula(shape, self.value)
        # The same size, written in other symbols.
        return Formula(shape, self.at(indices_for(shape)[len(shape) - self.ndim :]))

    def permute(self, order: Sequence[int]) -> Formula:
        shape = tuple(self.shape[dim] for dim in order)
        by_source = dict(zip(order, indices_for(shape)))
        return Formula(shape, self.at([by_source[dim] for dim in range(self.ndim)]))

    def transpose(self, a: int, b: int) -> Formula:
        order = list(range(self.ndim))
        order[a], order[b] = order[b], order[a]
        return self.permute(order)

    def reshape(self, shape: Sequence[Size]) -> Formula:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        # Each run of dimensions with equal products is reshaped alone, which keeps the divisions few.
        new_indices, old_indices, old, new = indices_for(shape), [], 0, 0
        for old_end, new_end in _equal_runs(self.shape, shape):
            flat = indexing.flatten(new_indices[new:new_end], shape[new:new_end])
            old_indices += indexing.unflatten(flat, self.shape[old:old_end])
            old, new = old_end, new_end
        return Formula(shape, self.at(old_indices))

    def unsqueeze(self, dim: int) -> Formula:
        dim %= self.ndim + 1
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> Formula:
        shape = resized(self.shape, dim, length)
        indices = indices_for(shape)
        indices[dim] = indexing.combine([(indices[dim], step)], start)
        return Formula(shape, self.at(indices))

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    eq, ne = _operator("eq"), _operator("ne")
    # Keeps sympy from trying to absorb a formula in `size * formula`.
    _op_priority = 100.0

    def __neg__(self) -> Formula:
        return apply("neg", self)

    def __invert__(self) -> Formula:
        return apply("not", self)

    def __abs__(self) -> Formula:
        return apply("abs", self)


def _equal_runs(old: Shape, new: Shape) -> list[tuple[int, int]]:
    new_ends = {product(new[:end]): end for end in range(len(new) + 1)}
    old_ends = {product(old[:end]): end for end in range(len(old) + 1)}
    return [(end, new_ends[count]) for count, end in old_ends.items() if count in new_ends] + [(len(old), len(new))]


def resized(shape: Sequence[Size], dim: int, size: Size) -> Shape:
    changed = list(shape)
    changed[dim] = size
    return tuple(changed)


def read(view: BufferView) -> Formula:
    index = indexing.combine(zip(indices_for(view.shape), view.strides), view.offset)
    return Formula(view.shape, Load(view.buffer, index, None))


def scalar(number: Operand, dtype: torch.dtype) -> Formula:
    """A Python number, a size or a run-time float, as a tensor with no dimensions."""
    if isinstance(number, Formula):
        return number.to(dtype)
    if isinstance(number, sympy.Expr):
        value = values.position(indexing.index_of(number)) if number.is_integer else FloatInput(number)
        return Formula((), values.cast(value, dtype))
    if not isinstance(number, bool | int | float):
        raise Decline
    return Formula((), values.constant(number, dtype))


def positions(shape: Sequence[Size], dim: int) -> Formula:
    """Each element's index along `dim`."""
    return Formula(tuple(shape), values.position(indices_for(shape)[dim]))


def broadcast_shape(formulas: Sequence[Formula]) -> Shape:
    shape: list[Size] = [1] * max(formula.ndim for formula in formulas)
    for formula in formulas:
        for dim, size in enumerate(formula.shape, len(shape) - formula.ndim):
            if shape[dim] == 1:
                shape[dim] = size
    return tuple(shape)


def apply(op: str, *operands: Operand) -> Formula:
    """A primitive, with broadcasting. A number takes the type of the tensor beside it."""
    dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Formula))
    formulas = [operand if isinstance(operand, Formula) else scalar(operand, dtype) for operand in operands]
    shape = broadcast_shape(formulas)
    value = values.apply(op, *[formula.expand(shape).value for formula in formulas])
    if isinstance(value, Apply) and not is_well_typed(value):
        raise Decline
    return Formula(shape, value)


def where(condition: Formula, if_true: Operand, if_false: Operand) -> Formula:
    return apply("where", condition, if_true, if_false)


def _function(op: str) -> Any:
    return lambda *operands: apply(op, *operands)


exp, expm1, log, log1p, tanh, erf, sin, cos = map(
    _function, ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"]
)
sqrt, floor, trunc, copysign, maximum, minimum = map(
    _function, ["sqrt", "floor", "trunc", "copysign", "maximum", "minimum"]
)
