"""Arithmetic on sizes. A size is an int, or an expanded polynomial in symbols; ints never touch slow sympy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import sympy

from jitnb.loops.ir import Size
from jitnb.strides import span


def tidy(size: Size) -> Size:
    """The one form in which equal sizes compare equal."""
    return size if type(size) is int else _expanded(size)


@lru_cache(maxsize=4096)
def _expanded(size: sympy.Expr) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return tidy(total)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is whole for every value of the symbols."""
    if type(size) is int and type(divisor) is int:
        return size // divisor if divisor and size % divisor == 0 else None
    return _symbolic_quotient(size, divisor)


@lru_cache(maxsize=4096)
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    if divisor == 0:
        return None
    ratio = sympy.sympify(size) / divisor
    ratio = sympy.expand(sympy.cancel(ratio) if isinstance(divisor, sympy.Add) else ratio)
    is_whole = ratio.is_polynomial() and all(c.is_Integer for c in ratio.as_coefficients_dict().values())
    return tidy(ratio) if is_whole else None


def surely_at_most(small: Size, large: Size) -> bool:
    gap = tidy(large - small)
    return gap >= 0 if isinstance(gap, int) else bool(gap.is_nonnegative)


def at_least_both(a: Size, b: Size) -> Size:
    """A polynomial that is no less than either size."""
    if surely_at_most(a, b) or surely_at_most(b, a):
        return b if surely_at_most(a, b) else a
    ours, theirs = (sympy.sympify(size).as_coefficients_dict() for size in (a, b))
    if not all(term.is_nonnegative for term in (*ours, *theirs)):
        return tidy(a + b)
    return tidy(sum(term * max(ours.get(term, 0), theirs.get(term, 0)) for term in {*ours, *theirs}))


def estimate(size: Size, hints: Mapping[sympy.Symbol, int]) -> int:
    """The size on the first call."""
    return size if isinstance(size, int) else int(size.xreplace(hints))


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Strides with no gaps, for dimensions laid out in `order`, outermost first."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = tidy(step * shape[dim])
    return tuple(strides)


def buffer_length(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    return tidy(span(shape, strides))


def same_layout(shape: Sequence[Size], strides: Sequence[Size], others: Sequence[Size]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, others))
