"""Generates the loops over one axis. Each generator yields a `LoopPoint` for every copy of the loop body."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from jitnb.backends.cpu.builder import BOOL, Integer, Register
from jitnb.backends.cpu.costs import Division, is_slow, slope
from jitnb.backends.cpu.edges import Stretch
from jitnb.backends.cpu.lanes import Spread, floor_divide
from jitnb.backends.cpu.points import LoopPoint
from jitnb.backends.cpu.schedule import Schedule
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.ir import Axis, lookups_in
from jitnb.loops.sizes import ceil_div


class AxisRange(NamedTuple):
    start: Integer
    stop: Integer
    is_aligned: bool = True  # it starts at a multiple of the lanes, and stops at one or at the end of the axis
    is_short: bool = False  # a loop over it needs no polls


def sweep_axis(
    point: LoopPoint, axis: Axis, span: AxisRange, schedule: Schedule, divisions: Sequence[Division]
) -> Iterator[LoopPoint]:
    """`divisions` are those in the body's indices."""
    if axis in schedule.unrolled:
        for position in range(axis.extent):
            yield point.at(axis, Spread.of(position))
    elif axis is not schedule.vector:
        with polled_loop(point, axis, span, 1, schedule) as counter:
            yield point.at(axis, Spread.of(counter))
    elif schedule.stretches:
        for each in schedule.stretches:
            yield from _sweep_stretch(point, axis, each, schedule)
    elif slow := _slow_divisions(point, axis, divisions):
        with _strips(point, axis, span, schedule.lanes, schedule) as (start, stop):
            for stretch, part in _stretches(point, axis, AxisRange(start, stop), slow):
                yield from sweep_vectors(stretch, axis, part, schedule)
    else:
        yield from sweep_vectors(point, axis, span, schedule)


def sweep_vectors(point: LoopPoint, axis: Axis, span: AxisRange, schedule: Schedule) -> Iterator[LoopPoint]:
    b, lanes = point.b, schedule.lanes
    start, stop, in_turn = span.start, span.stop, tuple(range(lanes))
    order = schedule.lane_order or in_turn

    def at(first: Integer, live: Register | None = None) -> LoopPoint:
        multiple = lanes if span.is_aligned and not schedule.overlaps else 1
        return point.at(axis, Spread.of(first, multiple).plus(Spread((), order if live is None else in_turn)), live)

    if (
        isinstance(start, int)
        and isinstance(stop, int)
        and stop - start <= lanes
        and (stop - start == lanes or not schedule.overlaps)
    ):
        yield at(start, None if stop - start == lanes else b.first_lanes(stop - start, lanes))
    elif span.is_aligned and isinstance(axis.extent, int) and axis.extent % lanes == 0:
        with polled_loop(point, axis, span, lanes, schedule) as first:
            yield at(first)
    elif schedule.overlaps:
        last = axis.extent - lanes
        whole = span._replace(
            stop=stop if schedule.has_one_body else b.minimum(stop, axis.extent - axis.extent % lanes)
        )
        with polled_loop(point, axis, whole, lanes, schedule) as first:
            yield at(b.minimum(first, last) if schedule.has_one_body else first)
        if not schedule.has_one_body:
            with b.when((whole.stop < stop) & (start < stop)):
                yield at(last).inner(
                    fresh=b.constant([lane >= -axis.extent % lanes for lane in order], BOOL.vector(lanes))
                )
    elif schedule.has_one_body:
        with polled_loop(point, axis, span, lanes, schedule) as first:
            yield at(first, b.first_lanes(stop - first, lanes))
    else:
        tail = stop - (b.maximum(stop - start, 0) & (lanes - 1))
        with polled_loop(point, axis, span._replace(stop=tail), lanes, schedule) as first:
            yield at(first)
        with b.when(tail < stop):
            yield at(tail, b.first_lanes(stop - tail, lanes))


def _sweep_stretch(point: LoopPoint, axis: Axis, stretch: Stretch, schedule: Schedule) -> Iterator[LoopPoint]:
    b, lanes, (start, stop, answers) = point.b, schedule.lanes, stretch
    point = point.inner()
    point.registers |= {test: b.constant(answer, BOOL) for test, answer in answers.items()}

    def at(first: Integer, count: int = lanes) -> LoopPoint:
        live = None if count == lanes else b.first_lanes(count, lanes)
        return point.at(axis, Spread.of(first).plus(Spread((), tuple(range(lanes)))), live)

    rest = (stop - start) % lanes
    if stop - start >= lanes:
        with polled_loop(point, axis, AxisRange(start, stop - rest), lanes, schedule) as first:
            yield at(first)
    if stop - start > lanes and rest and schedule.overlaps:
        yield at(stop - lanes)
    elif rest == 1:
        yield point.at(axis, Spread.of(stop - 1))
    elif rest:
        yield at(stop - rest, rest)


@contextmanager
def polled_loop(point: LoopPoint, axis: Axis, span: AxisRange, step: int, schedule: Schedule) -> Iterator[Register]:
    """A loop along `axis`, inside the loops that `point` has, which lets Ctrl-C in if it is long."""
    with _strips(point, axis, span, step, schedule) as (start, stop), point.b.loop(start, stop, step) as counter:
        yield counter


def _strips(
    point: LoopPoint, axis: Axis, span: AxisRange, step: int, schedule: Schedule
) -> AbstractContextManager[Sequence[Integer]]:
    b, turns = point.b, None
    if not span.is_short and schedule.point_cost:  # an epilogue has no cost of its own: its routine polls
        inside = [other for other in schedule.axes if other is not axis and other not in point.axes]
        turns = b.turns_between_polls(ceil_div(b.size(axis.extent), step), cost_of(b, inside, schedule, step))
    return b.strips(span.start, span.stop, step, turns)


def cost_of(b: StepBuilder, axes: Sequence[Axis], schedule: Schedule, times: int = 1) -> Integer:
    """About how many instructions it takes to sweep these axes so many times."""
    return product([math.ceil(schedule.point_cost * times), *(b.size(axis.extent) for axis in axes)])


def _slow_divisions(point: LoopPoint, axis: Axis, divisions: Sequence[Division]) -> list[Division]:
    return [
        division
        for division in divisions
        if division[0].axes <= {axis, *point.axes}
        and not lookups_in(division[0])
        and is_slow(division, axis, point.b.hints)
    ]


def _stretches(
    point: LoopPoint, axis: Axis, span: AxisRange, divisions: list[Division]
) -> Iterator[tuple[LoopPoint, AxisRange]]:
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
        yield point.inner(quotients=quotients), AxisRange(start, stop, is_aligned=False, is_short=True)
        reached.value = stop


def product(factors: Iterator[Integer] | Sequence[Integer]) -> Integer:
    return math.prod(factors)  # type: ignore[type-var, return-value]
