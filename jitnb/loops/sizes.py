"""Arithmetic on sizes. A size is an int, or an expanded polynomial in symbols; ints never touch slow sympy."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from jitnb.deferred import sympy
from jitnb.loops.ir import Axis, Size, remembered
from jitnb.strides import span

Hints = Mapping[sympy.Symbol, int]  # each size symbol's value on the first call, which may affect speed but not results


def tidy(size: Size) -> Size:
    """The one form in which equal sizes compare equal."""
    return size if type(size) is int else _expanded(size)


@remembered
def _expanded(size: sympy.Expr) -> Size:
    size = sympy.sympify(size)
    factors = (factor for term in sympy.Add.make_args(size) for factor in sympy.Mul.make_args(term))
    if not all(factor.is_Integer or factor.is_Symbol for factor in factors):  # `expand` is slow to find nothing to do
        size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    return _product(tuple(sizes))


@remembered
def _product(sizes: tuple[Size, ...]) -> Size:
    return tidy(math.prod(sizes))


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is whole for every value of the symbols."""
    if type(size) is int and type(divisor) is int:
        return size // divisor if divisor and size % divisor == 0 else None
    return _symbolic_quotient(size, divisor)


@remembered
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    if divisor == 0:
        return None
    ratio = sympy.sympify(size) / divisor
    ratio = sympy.expand(sympy.cancel(ratio) if isinstance(divisor, sympy.Add) else ratio)
    is_whole = ratio.is_polynomial() and all(c.is_Integer for c in ratio.as_coefficients_dict().values())
    return tidy(ratio) if is_whole else None


@remembered
def surely_at_most(small: Size, large: Size) -> bool:
    gap = tidy(large - small)
    return gap >= 0 if isinstance(gap, int) else bool(gap.is_nonnegative)


@remembered
def at_least_both(a: Size, b: Size) -> Size:
    """A polynomial that is no less than either size."""
    if surely_at_most(a, b) or surely_at_most(b, a):
        return b if surely_at_most(a, b) else a
    ours, theirs = (sympy.sympify(size).as_coefficients_dict() for size in (a, b))
    if not all(term.is_nonnegative for term in (*ours, *theirs)):
        return tidy(a + b)
    return tidy(sum(term * max(ours.get(term, 0), theirs.get(term, 0)) for term in {*ours, *theirs}))


def evaluate(size: Size, value_of: Callable[[sympy.Symbol], Any]) -> Any:
    """Compute the polynomial with `+` and `*`. The values may be ints, or objects that generate code for those."""
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return value_of(size)
    parts = [evaluate(part, value_of) for part in ([size.base] * int(size.exp) if size.is_Pow else size.args)]
    return reduce(operator.add if size.is_Add else operator.mul, parts)


def estimate(size: Size, hints: Hints) -> int:
    """The size for these values of its symbols."""
    return size if isinstance(size, int) else evaluate(size, hints.__getitem__)


def points_of(axes: Iterable[Axis]) -> Size:
    return product(axis.extent for axis in axes)


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """Of ints, or of the registers of generated code."""
    return dividend if isinstance(divisor, int) and divisor == 1 else (dividend + (divisor - 1)) // divisor


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Strides with no gaps, for dimensions laid out in `order`, outermost first."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = _product((step, shape[dim]))
    return tuple(strides)


def buffer_length(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    return _span(tuple(shape), tuple(strides))


@remembered
def _span(shape: tuple[Size, ...], strides: tuple[Size, ...]) -> Size:
    return tidy(span(shape, strides))


def same_layout(shape: Sequence[Size], strides: Sequence[Size], others: Sequence[Size]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, others))
