"""Axes and their ranges in; loops over them out. Each generator gives a `Point` for every copy of the body."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitnb.backends.cpu.builder import Integer, Register
from jitnb.backends.cpu.costs import Division, is_slow, slope
from jitnb.backends.cpu.lanes import Spread, floor_divide
from jitnb.backends.cpu.points import Point
from jitnb.backends.cpu.schedule import Schedule
from jitnb.loops.ir import Axis, lookups_in


class Range(NamedTuple):
    start: Integer
    stop: Integer
    is_aligned: bool = True  # it starts at a multiple of the lanes, and stops at one or at the end of the axis


def sweep_axis(
    point: Point, axis: Axis, span: Range, schedule: Schedule, divisions: Sequence[Division]
) -> Iterator[Point]:
    """`divisions` are those in the body's indices."""
    if axis in schedule.unrolled:
        for position in range(axis.extent):
            yield point.at(axis, Spread.of(position))
    elif axis is not schedule.vector:
        with point.b.loop(span.start, span.stop) as counter:
            yield point.at(axis, Spread.of(counter))
    elif slow := _slow_divisions(point, axis, divisions):
        for stretch, part in _stretches(point, axis, span, slow):
            yield from sweep_vectors(stretch, axis, part, schedule)
    else:
        yield from sweep_vectors(point, axis, span, schedule)


def sweep_vectors(point: Point, axis: Axis, span: Range, schedule: Schedule) -> Iterator[Point]:
    b, lanes = point.b, schedule.lanes
    start, stop = span.start, span.stop

    def at(first: Integer, live: Register | None = None) -> Point:
        position = Spread.of(first, lanes if span.is_aligned else 1).plus(Spread((), tuple(range(lanes))))
        return point.at(axis, position, live)

    if isinstance(start, int) and isinstance(stop, int) and stop - start <= lanes:
        yield at(start, None if stop - start == lanes else b.first_lanes(stop - start, lanes))
    elif span.is_aligned and isinstance(axis.extent, int) and axis.extent % lanes == 0:
        with b.loop(start, stop, lanes) as first:
            yield at(first)
    elif schedule.always_masked:
        with b.loop(start, stop, lanes) as first:
            yield at(first, b.first_lanes(stop - first, lanes))
    else:
        tail = stop - (b.maximum(stop - start, 0) & (lanes - 1))
        with b.loop(start, tail, lanes) as first:
            yield at(first)
        with b.when(tail < stop):
            yield at(tail, b.first_lanes(stop - tail, lanes))


def _slow_divisions(point: Point, axis: Axis, divisions: Sequence[Division]) -> list[Division]:
    return [
        division
        for division in divisions
        if division[0].axes <= {axis, *point.axes}
        and not lookups_in(division[0])
        and is_slow(division, axis, point.b.hints)
    ]


def _stretches(point: Point, axis: Axis, span: Range, divisions: list[Division]) -> Iterator[tuple[Point, Range]]:
    """Cut a range wherever a quotient changes. In between, a rolled or reshaped index is a plain strided one."""
    b = point.b
    reached = b.variable(span.start)
    with b.repeat() as until:
        start, stop = reached.value, span.stop
        until(start >= stop)
        quotients = dict(point.quotients)
        first = point.inner(quotients=quotients).at(axis, Spread.of(start))
        for index, size in divisions:
            dividend, divisor, step = (
                first.index(index).value(b),
                b.maximum(b.size(size), 1),
                slope(index, axis, b.hints),
            )
            assert isinstance(step, int)
            quotients[index, size] = quotient = floor_divide(b, dividend, divisor)
            remainder = dividend - quotient * divisor
            room = divisor - 1 - remainder if step > 0 else remainder
            stop = b.minimum(stop, start + room // abs(step) + 1)
        yield point.inner(quotients=quotients), Range(start, stop, is_aligned=False)
        reached.value = stop


def product(factors: Iterator[Integer] | Sequence[Integer]) -> Integer:
    return math.prod(factors)  # type: ignore[type-var, return-value]
