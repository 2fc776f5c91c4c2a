"""Sizes and indices of a kernel, given the value of each symbol: what tiling and launching need to know as numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable

from jitnb.loops.ir import Axis, Index, Kernel, Load, Lookup, Position, Quotient, Size, all_values, roots_of
from jitnb.loops.target import Hints


def evaluate(size: Size, sizes: Hints) -> int:
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return sizes[size]
    parts = [evaluate(part, sizes) for part in size.args]
    if size.is_Pow:
        return parts[0] ** parts[1]
    return sum(parts) if size.is_Add else math.prod(parts)


def extent_of(axes: Iterable[Axis]) -> Size:
    return math.prod(axis.extent for axis in axes)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def magnitude(index: Index, sizes: Hints) -> int:
    """A bound on every number met while computing `index`. Looked-up values have 64 bits anyway, and count as 1."""
    total = abs(evaluate(index.offset, sizes))
    for atom, coefficient in index.terms:
        if isinstance(atom, Axis):
            largest = evaluate(atom.extent, sizes)
        elif isinstance(atom, Lookup):
            largest = 1
        else:
            inner, divisor = magnitude(atom.index, sizes), evaluate(atom.divisor, sizes)
            total += max(inner, divisor)
            largest = inner // max(divisor, 1) if isinstance(atom, Quotient) else divisor
        total += abs(evaluate(coefficient, sizes)) * max(largest, 1)
    return total


def indices_of(kernel: Kernel) -> set[Index]:
    values = all_values(roots_of(kernel))
    read = {value.index for value in values if isinstance(value, Load | Position)}
    return read | {store.index for store in kernel.stores}
