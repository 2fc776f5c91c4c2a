"""Generates the loop nest of a kernel, as its schedule describes it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.accumulators import Accumulator
from jitnb.backends.cpu.builder import I8, Integer, Register
from jitnb.backends.cpu.costs import Division, divisions_of
from jitnb.backends.cpu.lanes import Spread, both, store_all
from jitnb.backends.cpu.parts import Parts
from jitnb.backends.cpu.points import LoopPoint
from jitnb.backends.cpu.schedule import Fetching, Schedule
from jitnb.backends.cpu.step import STORED_TYPES, StepBuilder
from jitnb.backends.cpu.sweeps import AxisRange, cost_of, polled_loop, product, sweep_axis, sweep_vectors
from jitnb.backends.cpu.transpose import transpose
from jitnb.loops.ir import Axis, Buffer, Kernel, Load, Reduce, Store, Value, values_in
from jitnb.loops.passes import Pass, passes_of, reachable
from jitnb.loops.sizes import ceil_div

_LONGEST_PLAIN_SUM = 128  # additions in one lane
_FLUSH_EVERY = 64

Ranges = Mapping[Axis, AxisRange]


def emit_kernel(b: StepBuilder, parts: Parts) -> None:
    nests = [Nest(b, *nest) for nest in parts.nests]

    # Scratch memory holds each thread's kept values, and then the buffers that the parts hand to each other.
    keeping = [nest for nest in nests if nest.schedule.kept]
    needed: Integer = sum(b.threads * nest.kept_bytes() for nest in keeping)
    offsets: dict[Buffer, Integer] = {}
    for buffer in parts.buffers:
        offsets[buffer] = needed
        needed += ceil_div(b.size(buffer.length) * buffer.dtype.itemsize, 64) * 64
    scratch = b.scratch(needed) if parts.buffers or keeping else None
    working = {buffer: b.offset(scratch, I8, offset) for buffer, offset in offsets.items() if scratch is not None}

    for nest in nests:
        nest.emit(lambda buffer: working[buffer] if buffer in working else b.pointer(buffer), scratch)


class Nest:
    def __init__(self, b: StepBuilder, kernel: Kernel, schedule: Schedule) -> None:
        self.b, self.kernel, self.schedule = b, kernel, schedule
        self.passes, self.ending = passes_of(kernel)
        self.divisions = divisions_of(values_in(kernel), kernel.stores)
        self.unrolled = [axis for axis in schedule.unrolled if axis in kernel.axes]
        self.reduction_nest = [
            *schedule.reduction_loops,
            *(axis for axis in schedule.unrolled if axis not in kernel.axes),
        ]
        self.folds_lanes = schedule.vector in kernel.reduction_axes
        self._kept_memory: Register | None = None

    def kept_bytes(self) -> Integer:
        """The scratch memory that each thread needs."""
        return self._kept_row_bytes() * (len(self.schedule.kept) * product([axis.extent for axis in self.unrolled]))

    def emit(self, pointer: Callable[[Buffer], Register], scratch: Register | None) -> None:
        """The whole kernel, on as many threads as pay."""
        b, schedule = self.b, self.schedule
        origin = LoopPoint(b, pointer, schedule.optional)
        extents = [b.size(axis.extent) for axis in self.kernel.axes]
        with b.when(product(extents) > 0):  # what is hoisted out of an empty loop might read an empty buffer
            counts = [ceil_div(b.size(axis.extent), self._step(axis)) for axis in schedule.shared]
            with b.parallel(product(counts), self._is_big()) as (begin, end, thread):
                if scratch is not None and schedule.kept:
                    self._kept_memory = b.offset(scratch, I8, thread * self.kept_bytes())
                for ranges in self._share(counts, begin, end):
                    self.emit_ranges(origin, ranges)

    def emit_ranges(self, origin: LoopPoint, ranges: Ranges) -> None:
        """The part of the kernel within `ranges`. The other axes are swept whole."""
        if self.schedule.across:
            for point in self._sweep(origin, self.schedule.loops[:-2], ranges):
                self._tiles(point, ranges)
        else:
            for point in self._sweep(origin, self.schedule.loops, ranges):
                self._row(point)

    # Threads

    def _is_big(self) -> Register | bool:
        axes = [axis for axis in (*self.kernel.axes, *self.kernel.reduction_axes) if axis is not self._chunk_axis]
        points = product([self.b.size(axis.extent) for axis in axes])
        return points >= int(tuning.THREADS_PAY_FROM / self.schedule.point_cost)

    @property
    def _chunk_axis(self) -> Axis | None:
        return self.schedule.chunks[0] if self.schedule.chunks else None

    def _step(self, axis: Axis) -> int:
        return self.schedule.lanes if axis in (self.schedule.vector, self.schedule.across) else 1

    def _share(self, counts: list[Integer], begin: Integer, end: Integer) -> Iterator[Ranges]:
        """Items `begin` to `end` of the flattened shared loops, as one run of the innermost of them after another."""
        b, shared = self.b, self.schedule.shared
        if not shared or isinstance(begin, int):
            yield {}
            return

        def run(first: Integer, last: Integer) -> AxisRange:
            step = self._step(shared[-1])
            return AxisRange(first * step, last if step == 1 else b.minimum(last * step, b.size(shared[-1].extent)))

        if len(shared) == 1:
            yield {shared[0]: run(begin, end)}
            return
        inside = [axis for axis in self.schedule.axes if axis not in shared[:-1]]
        cost = cost_of(b, inside, self.schedule, math.prod(map(self._step, shared[:-1])))
        turns = b.turns_between_polls(product(counts[:-1]), cost)
        with b.strips(begin // counts[-1], (end - 1) // counts[-1] + 1, 1, turns) as strip, b.loop(*strip) as outer:
            first = outer * counts[-1]
            ranges = {shared[-1]: run(b.maximum(begin - first, 0), b.minimum(end - first, counts[-1]))}
            for axis, count in zip(shared[-2::-1], counts[-2::-1]):
                position = (outer if axis is shared[0] else outer % count) * self._step(axis)
                stop = b.minimum(position + self._step(axis), b.size(axis.extent))
                ranges[axis] = AxisRange(position, stop, is_short=True)
                outer = outer // count
            yield ranges

    # Loops

    def _range(self, axis: Axis, ranges: Ranges) -> AxisRange:
        return ranges.get(axis) or AxisRange(0, self.b.size(axis.extent))

    def _sweep(
        self, point: LoopPoint, axes: Sequence[Axis], ranges: Ranges, divisions: list[Division] | None = None
    ) -> Iterator[LoopPoint]:
        if not axes:
            yield point
            return
        divisions = self.divisions if divisions is None else divisions
        if self.schedule.chunks and axes[0] is self.schedule.chunks[1] and axes[0] in self.kernel.axes:  # a scatter's
            ranges = {**ranges, **self._chunk(point)}
        for inner in sweep_axis(point, axes[0], self._range(axes[0], ranges), self.schedule, divisions):
            yield from self._sweep(inner, axes[1:], ranges, divisions)

    def _row(self, point: LoopPoint) -> None:
        """All that happens at one point of the parallel loops: a row for each point of the unrolled parallel axes."""
        rows = list(self._sweep(point, self.unrolled, {}))
        saved: set[Value] = set()
        for work in self.passes:
            self._pass(point, rows, work, saved)
        _perform(self.ending, rows)

    def _pass(self, point: LoopPoint, rows: list[LoopPoint], work: Pass, saved: set[Value]) -> None:
        b, schedule = self.b, self.schedule
        varies = lambda value: not value.axes.isdisjoint(self.kernel.reduction_axes)
        needed = reachable(work.roots, lambda value: value in saved or not varies(value))
        for row, value in itertools.product(rows, needed):
            if not varies(value):
                row.value(value)
        to_save = [value for value in schedule.kept if value in needed and value not in saved]
        divisions = divisions_of([value for value in needed if value not in saved], work.stores)
        ranges = self._chunk(point)
        blocked = self._blocked_axis(work, ranges)
        accumulators = {
            (number, reduce): Accumulator(b, reduce, self._lanes_of(reduce), is_long=blocked is not None)
            for number in range(len(rows))
            for reduce in work.reduces
        }
        waiting: list[LoopPoint] = []  # without a loop, the stores of all the points can go together
        for block, axes, block_ranges in self._blocks(point, blocked, ranges, divisions):
            for inner in self._sweep(block, axes, block_ranges, divisions):
                points = [self._within(row, number, inner, saved) for number, row in enumerate(rows)]
                for (number, reduce), accumulator in accumulators.items():
                    accumulator.add(
                        points[number].value(reduce.value), both(inner.live, inner.fresh) if self.folds_lanes else None
                    )
                for (number, here), value in itertools.product(enumerate(points), to_save):
                    b.store(b.splat(here.value(value), schedule.lanes), self._kept_address(here, value, number))
                if schedule.reduction_loops or blocked:
                    _perform(work, points)
                else:
                    waiting += points
                if schedule.fetching and work is self.passes[schedule.fetching.during]:
                    self._prefetch(points, schedule.fetching)
            for accumulator in accumulators.values():
                accumulator.flush()
        if waiting:
            _perform(work, waiting)
        for (number, reduce), accumulator in accumulators.items():
            rows[number].registers[reduce] = accumulator.result(self.folds_lanes)
        saved.update(to_save)

    def _prefetch(self, points: list[LoopPoint], fetching: Fetching) -> None:
        """No address can fault. What a later pass will write is fetched for this row, not for the next."""
        b, (during, axis, distance, accesses) = self.b, fetching
        later = [store for work in self.passes[during + 1 :] for store in work.stores if self.folds_lanes]
        for point, access in itertools.product(points, accesses):
            ahead = 0 if access in later and axis is not self.schedule.vector else distance
            first = _first_lane(point, point.index(access.index)) + ahead * b.size(dict(access.index.terms)[axis])
            element = STORED_TYPES[access.buffer.dtype]
            for lane in range(0, self.schedule.lanes, 512 // element.bits):
                b.prefetch(b.offset(point.pointer(access.buffer), element, first + lane), 3 if self.folds_lanes else 2)

    def _within(self, row: LoopPoint, number: int, inner: LoopPoint, saved: set[Value]) -> LoopPoint:
        given = {value: partial(self._load_kept, value, number) for value in saved}
        return row.inner(axes={**row.axes, **inner.axes}, quotients=inner.quotients, live=inner.live, given=given)

    def _lanes_of(self, reduce: Reduce) -> int:
        return self.schedule.lanes if self.folds_lanes or self.schedule.vector in reduce.axes else 1

    def _chunk(self, point: LoopPoint) -> Ranges:
        if self.schedule.chunks is None:
            return {}
        chunk, cut = self.schedule.chunks
        start = point.axes[chunk].value(self.b) * (length := self._chunk_length())
        return {cut: AxisRange(start, self.b.minimum(start + length, self.b.size(cut.extent)))}

    def _chunk_length(self) -> Integer:
        assert self.schedule.chunks is not None
        chunk, cut = self.schedule.chunks
        return ceil_div(self.b.size(cut.extent), chunk.extent * self._step(cut)) * self._step(cut)

    # Long sums

    def _blocked_axis(self, work: Pass, ranges: Ranges) -> tuple[Axis, int] | None:
        """The loop to cut into blocks, between which sums are flushed, and the length of a block."""
        if not any(reduce.op == "sum" and reduce.dtype.is_floating_point for reduce in work.reduces):
            return None
        additions = 1
        for axis in reversed(self.reduction_nest):
            turns = ceil_div(self._chunk_length() if axis in ranges else self.b.size(axis.extent), self._step(axis))
            if not isinstance(turns, int) or additions * turns > _LONGEST_PLAIN_SUM:
                return axis, max(_FLUSH_EVERY // additions, 1) * self._step(axis)
            additions *= turns
        return None

    def _blocks(
        self, point: LoopPoint, blocked: tuple[Axis, int] | None, ranges: Ranges, divisions: list[Division]
    ) -> Iterator[tuple[LoopPoint, Sequence[Axis], Ranges]]:
        """The loops outside a block. Gives what is left to sweep inside one."""
        if blocked is None:
            yield point, self.reduction_nest, ranges
            return
        axis, length = blocked
        depth, span = self.reduction_nest.index(axis), self._range(axis, ranges)
        for outer in self._sweep(point, self.reduction_nest[:depth], ranges, divisions):
            with polled_loop(outer, axis, span, length, self.schedule) as start:
                block = AxisRange(start, self.b.minimum(start + length, span.stop), is_short=True)
                yield outer, self.reduction_nest[depth:], {**ranges, axis: block}

    # Values kept between passes. Whole vectors are written, so each line of a row has room for one past its end.

    def _kept_lengths(self) -> list[Integer]:
        spare = {self.schedule.vector: self.schedule.lanes}
        return [self.b.size(axis.extent) + spare.get(axis, 0) for axis in self._kept_axes()]

    def _kept_axes(self) -> list[Axis]:
        return sorted(self.reduction_nest, key=lambda axis: axis is self.schedule.vector)

    def _kept_row_bytes(self) -> Integer:
        widest = max((value.dtype.itemsize for value in self.schedule.kept), default=0)
        per_point = widest * (1 if self.folds_lanes else self.schedule.lanes)
        return ceil_div(product(self._kept_lengths()) * per_point, 64) * 64

    def _kept_address(self, point: LoopPoint, value: Value, row: int) -> Register:
        b, kept = self.b, self.schedule.kept
        assert self._kept_memory is not None
        position: Integer = 0
        for axis, length in zip(self._kept_axes(), self._kept_lengths()):
            position = position * length + _first_lane(point, point.axes[axis])
        start = b.offset(self._kept_memory, I8, self._kept_row_bytes() * (row * len(kept) + kept.index(value)))
        return b.offset(start, STORED_TYPES[value.dtype], position * (1 if self.folds_lanes else self.schedule.lanes))

    def _load_kept(self, value: Value, row: int, point: LoopPoint) -> Register:
        return self.b.load(STORED_TYPES[value.dtype].vector(self.schedule.lanes), self._kept_address(point, value, row))

    # Transposition

    def _tiles(self, point: LoopPoint, ranges: Ranges) -> None:
        b, lanes = self.b, self.schedule.lanes
        across, vector = self.schedule.loops[-2:]
        rows, columns = self._range(across, ranges), self._range(vector, ranges)
        with polled_loop(point, across, rows, lanes, self.schedule) as top:
            height: Integer = b.minimum(rows.stop - top, lanes)
            if self.schedule.overlaps:
                top, height = b.minimum(top, across.extent - lanes), lanes
            for strip in sweep_vectors(point, vector, columns, self.schedule):
                left = _first_lane(strip, strip.axes[vector])
                for plane in self._sweep(strip, self.unrolled, {}):
                    self._tile(
                        plane,
                        top,
                        height,
                        left,
                        lanes if self.schedule.overlaps else b.minimum(columns.stop - left, lanes),
                    )

    def _tile(self, point: LoopPoint, top: Register, height: Integer, left: Integer, width: Integer) -> None:
        b, lanes = self.b, self.schedule.lanes
        across, vector = self.schedule.loops[-2:]
        corner = point.at(across, Spread.of(top)).at(vector, Spread.of(left))
        types = {access: STORED_TYPES[access.buffer.dtype].vector(lanes) for access in self.schedule.transposed}
        tiles = {access: b.stack(type, lanes) for access, type in types.items()}

        def in_memory(access: Load | Store) -> tuple[Register, Integer]:
            first = b.offset(point.pointer(access.buffer), types[access], corner.index(access.index).value(b))
            return first, b.size(dict(access.index.terms)[vector])

        loads = [access for access in tiles if isinstance(access, Load)]
        for load in loads:
            transpose(b, types[load], in_memory(load), (tiles[load], lanes), width, height)
        with b.loop(0, height) as row:
            here = point.at(across, Spread.of(top + row))
            for load in loads:
                vector_of_tile = b.emit(types[load], f"freeze {b.load(types[load], tiles[load], row * lanes)}")
                here.registers[load] = here.from_memory(vector_of_tile, load.dtype)
            for store in self.kernel.stores:
                if store in tiles:
                    b.store(
                        b.splat(here.to_memory(here.value(store.value), store.buffer.dtype), lanes),
                        tiles[store],
                        row * lanes,
                    )
            _perform(
                Pass([], [store for store in self.kernel.stores if store not in tiles], self.ending.checks), [here]
            )
        for store in self.kernel.stores:
            if store in tiles:
                transpose(b, types[store], (tiles[store], lanes), in_memory(store), height, width)


def _perform(work: Pass, points: list[LoopPoint]) -> None:
    """Do the stores and checks of `work`. Every value comes first, since loads must see what was there before."""
    writes = [(store, write) for point in points for store in work.stores if (write := point.prepare(store))]
    for point, check in itertools.product(points, work.checks):
        point.check(check)
    store_all(points[0].b, [write for store, write in writes if not store.accumulate])
    for store, write in writes:
        if store.accumulate:
            points[0].accumulate(write, store)


def _first_lane(point: LoopPoint, position: Spread) -> Integer:
    return position._replace(offsets=position.offsets[:1]).value(point.b) if position.parts else position.offsets[0]
