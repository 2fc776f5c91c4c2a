"""Chooses a kernel's `Schedule`: the order of its loops, its vector axis, and how threads share it.

For `x.sum(0)`, vectors run along the columns and each lane sums one column. For `x.sum(1)`, they run along a row, and
the lanes are added at its end. We estimate the cost of each choice (see `tuning.py`), and take the cheapest.

A schedule decides speed and the order in which reductions round. It never changes what a kernel means.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.costs import access_cost, divisions_of, operation_cost, slope
from jitnb.backends.cpu.edges import Stretch, stretches_along
from jitnb.backends.cpu.lanes import longest_shuffled_step
from jitnb.backends.cpu.machine import Processor
from jitnb.backends.cpu.skipping import OptionalArms, optional_arms
from jitnb.loops.ir import Axis, Kernel, Load, Position, Product, Reduce, Store, Value, values_in
from jitnb.loops.passes import passes_of, reachable
from jitnb.loops.sizes import Hints, estimate


class Fetching(NamedTuple):
    """During one pass, prefetch for `accesses` as they will be so many places further along `axis`."""

    during: int
    axis: Axis
    distance: int
    accesses: tuple[Load | Store, ...]


@dataclass(frozen=True)
class Schedule:
    loops: tuple[Axis, ...]  # the parallel axes that are not unrolled, outermost first
    reduction_loops: tuple[Axis, ...]
    unrolled: tuple[Axis, ...]  # tiny axes of either kind: their points are written out, and share subexpressions
    vector: Axis | None  # a parallel or a reduction axis
    lanes: int  # may fill several registers, which gives several accumulators and hides latency
    has_one_body: bool  # it serves whole vectors and the tail alike, which halves the code
    shared: tuple[Axis, ...]  # the loops that are flattened into one range for the threads
    point_cost: float  # of one point of all the axes; times the extents, it says whether to use threads
    chunks: tuple[Axis, Axis] | None = None  # (a new parallel axis, the axis of a reduction or scatter that it cuts)
    across: Axis | None = None  # with `vector`, it forms square tiles
    transposed: tuple[Load | Store, ...] = ()  # those that run along `across`, and so go through a tile
    staged: tuple[Load, ...] = ()  # strided loads that are first copied to run along `vector`
    kept: tuple[Value, ...] = ()  # costly values that one pass leaves in the cache for a later one
    fetching: Fetching | None = None
    overlaps: bool = False  # the tail is no masked vector, but a whole one that goes over some elements again
    stretches: tuple[Stretch, ...] = ()  # of the vector axis, each with a loop of its own
    lane_order: tuple[int, ...] = ()  # of the elements in a whole vector, if they are not in their own order
    optional: OptionalArms = field(default_factory=dict)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.loops, *self.reduction_loops, *self.unrolled)

    def __str__(self) -> str:
        def names(axes: tuple[Axis, ...]) -> str:
            return ", ".join(f"{axis.name} < {axis.extent}" for axis in axes)

        facts = {
            "loops": names(self.loops),
            "reduction loops": names(self.reduction_loops),
            "unrolled": names(self.unrolled),
            "vectors": self.vector and f"{self.lanes} lanes along {self.vector.name}",
            "rows cut at": ", ".join(str(stretch.start) for stretch in self.stretches[1:]),
            "threads share": ", ".join(axis.name for axis in self.shared),
            "split": self.chunks and f"{self.chunks[1].name} into {self.chunks[0].extent} chunks",
            "transposed in tiles": self.across and f"{len(self.transposed)} along {self.across.name}",
            "values kept between passes": len(self.kept),
        }
        return "\n".join(f"{name}: {fact}" for name, fact in facts.items() if fact)


def choose_schedule(
    kernel: Kernel, machine: Processor, hints: Hints, may_stage: bool = True, may_split: bool = True
) -> Schedule:
    return _Chooser(kernel, machine, hints, may_stage).choose(may_split)


def items_for_all_threads() -> int:
    return tuning.ITEMS_PER_THREAD * torch.get_num_threads()


def choose_tile_schedule(kernel: Kernel, machine: Processor, hints: Hints, has_whole_rows: bool) -> Schedule:
    """For an epilogue: its routine has already chosen the tile, the thread and the layout."""
    chooser, column = _Chooser(kernel, machine, hints, may_stage=False), kernel.axes[1]
    lanes = chooser.register_lanes(column) * chooser.registers_per_value(column, (), chooser.cost(column))
    has_one_body = chooser.has_one_body(column, overlaps=False) and not has_whole_rows
    return Schedule(kernel.axes, (), (), column, lanes, has_one_body, (), 0, optional=optional_arms(kernel))


class _Chooser:
    def __init__(self, kernel: Kernel, machine: Processor, hints: Hints, may_stage: bool) -> None:
        self.kernel, self.machine, self.hints, self.may_stage = kernel, machine, hints, may_stage
        self.values = values_in(kernel)
        self.passes = passes_of(kernel)[0]
        self.reduces = [value for value in self.values if isinstance(value, Reduce)]
        self.accesses: list[Load | Store] = [value for value in self.values if isinstance(value, Load)]
        self.accesses += kernel.stores
        self.colliding = frozenset().union(*(store.collides for store in kernel.stores))
        self.extent = {axis: max(estimate(axis.extent, hints), 1) for axis in (*kernel.axes, *kernel.reduction_axes)}
        # Arithmetic, by the axes that it varies along.
        self.arithmetic: Counter[frozenset[Axis]] = Counter()
        for value in self.values:
            self.arithmetic[value.value.axes if isinstance(value, Reduce) else value.axes] += operation_cost(value)
        self.size = self.arithmetic.total() + 2 * len(kernel.stores)

    def choose(self, may_split: bool) -> Schedule:
        candidates = [axis for axis in reversed(self.extent) if axis not in self.colliding]
        cost, vector = min(((self.cost(axis), axis) for axis in [*candidates, None]), key=lambda pair: pair[0])
        unrolled = self._unrolled(vector)
        loops, reduction_loops = self._nest(vector, unrolled)
        across, transposed = self._tiling(vector)
        if across and vector:
            loops = (*(axis for axis in loops if axis not in (across, vector)), across, vector)
        stretches = () if across else self._stretches(vector, loops, cost)
        registers = 1 if across or stretches else self.registers_per_value(vector, unrolled, cost)
        lanes = self.register_lanes(vector) * registers
        is_static = all(isinstance(axis.extent, int) for axis in self.extent)
        is_big = cost >= tuning.THREADS_PAY_FROM
        steps = {axis: lanes for axis in (vector, across) if axis}
        shared = self._shared(loops, steps) if is_big or not is_static else ()
        chunks = None
        if may_split and is_big:
            chunks = self._chunks(loops, reduction_loops, vector, lanes) if shared or self.reduces else self._shares()
        overlaps = self._may_overlap(steps)
        kept = self._kept(reduction_loops, vector, lanes, unrolled)
        return Schedule(
            loops=loops,
            reduction_loops=reduction_loops,
            unrolled=unrolled,
            vector=vector,
            lanes=lanes,
            has_one_body=self.has_one_body(vector, overlaps),
            shared=tuple(axis for axis in shared if axis is not vector or not stretches),
            point_cost=cost / math.prod(self.extent.values()),
            chunks=chunks,
            across=across,
            transposed=transposed,
            staged=tuple(self._staging(vector)),
            kept=kept,
            fetching=self._fetching(loops, reduction_loops, vector, chunks),
            overlaps=overlaps,
            stretches=stretches,
            lane_order=self._lane_order(vector, lanes) if vector and not kept and not across else (),
            optional=optional_arms(self.kernel),
        )

    # The vector axis

    def cost(self, vector: Axis | None) -> float:
        """The instructions that the whole kernel takes with this vector axis."""
        count, lanes = self._counter(vector), self.register_lanes(vector)
        nest = [axis for loops in self._nest(vector, self._unrolled(vector)) for axis in loops]
        total: float = sum(cost * count(axes) for axes, cost in self.arithmetic.items())
        total += tuning.LOOP_TURN * count(frozenset(nest)) + tuning.LOOP_START * count(frozenset(nest[:-1]))
        transposed, staging = self._tiling(vector)[1], self._staging(vector)
        for access in self.accesses:
            each = tuning.TRANSPOSING if access in transposed else access_cost(access, vector, lanes, self.hints)
            each *= 2 if isinstance(access, Store) and access.accumulate else 1
            total += staging[access] if access in staging else count(access.axes) * each  # type: ignore[index]
        if vector and vector in nest and not isinstance(vector.extent, int) and not self.machine.has_avx512:
            stores = (store for store in self.kernel.stores if vector in store.axes)
            total += sum(
                tuning.MASKED_STORE * count(store.axes) / self._turns(vector, lanes)[vector] for store in stores
            )
        if vector in self.kernel.reduction_axes:  # each result is folded across the lanes while the next pass waits
            fold = tuning.AWAITED_FOLD if self.passes[1:] else tuning.FOLD
            total += sum(fold * count(reduce.axes) for reduce in self.reduces)
        return total

    def _counter(self, vector: Axis | None) -> Callable[[frozenset[Axis]], int]:
        """How often something runs, given its axes: once for each turn of the innermost loop that it varies in."""
        unrolled, turns = self._unrolled(vector), self._turns(vector, self.register_lanes(vector))
        nest = [axis for loops in self._nest(vector, unrolled) for axis in loops]

        def count(axes: frozenset[Axis]) -> int:
            depth = max((position + 1 for position, axis in enumerate(nest) if axis in axes), default=0)
            return math.prod(turns[axis] for axis in (*nest[:depth], *axes.intersection(unrolled)))

        return count

    def _turns(self, vector: Axis | None, lanes: int) -> dict[Axis, int]:
        return {axis: -(-extent // lanes) if axis is vector else extent for axis, extent in self.extent.items()}

    def register_lanes(self, vector: Axis | None) -> int:
        """As many of the widest data as fit one register. Indices do not count, nor bytes among wider data."""
        if vector is None:
            return 1
        data = [value for value in self.values if value.dtype.is_floating_point or isinstance(value, Load | Product)]
        dtypes = [value.dtype for value in data if vector in value.axes]
        dtypes += [store.buffer.dtype for store in self.kernel.stores]
        floats = [dtype for dtype in dtypes if dtype.is_floating_point]
        width = max((dtype.itemsize for dtype in floats or dtypes), default=4)
        varying = (value for value in self.values if vector in value.axes and not isinstance(value, Position))
        is_narrow = all(value.dtype.itemsize <= width for value in varying)
        is_plain = is_narrow and all(slope(access.index, vector, self.hints) in (0, 1) for access in self.accesses)
        lanes = self.machine.vector_bytes // (width if is_plain and not floats else max(width, 4))
        while isinstance(vector.extent, int) and lanes >= max(2 * vector.extent, 4):
            lanes //= 2
        return lanes

    def registers_per_value(self, vector: Axis | None, unrolled: tuple[Axis, ...], cost: float) -> int:
        """Each step of a reduction or a polynomial waits for the last. Wider vectors overlap several such chains."""
        lanes = self.register_lanes(vector)
        if vector is None or cost < tuning.THREADS_PAY_FROM:
            return 1
        inner = filter(self._is_inner, self.accesses)
        if any(access_cost(access, vector, lanes, self.hints) > tuning.PLAIN_ACCESS for access in inner):
            return 1
        if any(vector in index.axes for index, _ in divisions_of(self.values, self.kernel.stores)):
            return 1
        copies = math.prod(self.extent[axis] for axis in unrolled)
        size, accumulators = self.size * copies, len(self.reduces) * copies
        if size >= tuning.WIDE_BELOW:
            return 1
        if self.reduces:
            most = 4 if size < tuning.REDUCTION_WIDEST_BELOW and (vector in self.kernel.axes or lanes < 16) else 2
        elif self.extent[vector] <= 4 * lanes:
            most = 4  # with no loop left along it, what depends on it alone is computed only once
        elif size > tuning.POINTWISE_WIDE_ABOVE:
            most = 4 if size < tuning.POINTWISE_WIDEST_BELOW and cost > tuning.POINTWISE_WIDEST_FROM else 2
        else:
            return 1
        most = min(most, (tuning.MOST_LANES if self.machine.has_avx512 else tuning.MOST_MASKED_LANES) // lanes)
        only_waits = accumulators == 1 and vector in self.kernel.axes and size < tuning.WORTH_PREFETCHING
        if only_waits and isinstance(vector.extent, int) and vector.extent <= tuning.MOST_LANES:
            return 1 << (-(-vector.extent // lanes) - 1).bit_length()  # a whole row, whose unused registers are dropped
        while most > 1:
            wasted = -self.extent[vector] % (lanes * most) - -self.extent[vector] % lanes
            fits = max(accumulators, 2 if size < tuning.WORTH_PREFETCHING else 3) * most <= self.machine.registers // 2
            if fits and wasted * (tuning.WASTED_COLUMNS if only_waits else tuning.WASTED_LANES) <= self.extent[vector]:
                break
            most //= 2
        return most

    def _is_inner(self, access: Load | Store) -> bool:
        return not self.kernel.reduction_axes or not access.index.axes.isdisjoint(self.kernel.reduction_axes)

    def has_one_body(self, vector: Axis | None, overlaps: bool) -> bool:
        """Only AVX-512 masks for free. Making a mask, or stepping back for the tail, slows a very short body.

        Where a kernel works in place, a row's first load would wait for the masked store before it.
        """
        if len(self.extent) > 1 and self._works_in_place():
            return False
        is_long = self.size > tuning.MASKED_ABOVE or (bool(self.kernel.reduction_axes) and vector in self.kernel.axes)
        if overlaps:
            return is_long and vector in self.kernel.axes
        return self.machine.has_avx512 and is_long and not self._shuffles(vector)

    def _works_in_place(self) -> bool:
        loaded = {access.buffer for access in self.accesses if isinstance(access, Load)}
        return any(store.accumulate or store.buffer in loaded for store in self.kernel.stores)

    def _may_overlap(self, steps: Mapping[Axis, int]) -> bool:
        """Without AVX-512, masked stores are slow, and masked bytes are moved one by one."""
        if self.machine.has_avx512 or self.colliding or self._works_in_place():
            return False
        divided = [index.axes for index, _ in divisions_of(self.values, self.kernel.stores)]
        is_long = all(isinstance(axis.extent, int) and axis.extent >= lanes for axis, lanes in steps.items())
        return is_long and all(axes.isdisjoint(steps) for axes in divided)

    def _shuffles(self, vector: Axis | None) -> bool:
        """Whether a long loop has an access with a small stride, whose masks would have to be shuffled too."""
        lanes = self.register_lanes(vector)
        if vector is None or self.extent[vector] < 4 * lanes:
            return False
        steps = (slope(access.index, vector, self.hints) for access in self.accesses)
        return any(isinstance(step, int) and 1 < abs(step) <= longest_shuffled_step(lanes) for step in steps)

    def _stretches(self, vector: Axis | None, loops: tuple[Axis, ...], cost: float) -> tuple[Stretch, ...]:
        """Each stretch is one more copy of the body to compile, and threads must have enough rows to share."""
        if vector is None or loops[-1:] != (vector,) or self.kernel.reduction_axes or cost < tuning.THREADS_PAY_FROM:
            return ()
        is_divided = any(vector in index.axes for index, _ in divisions_of(self.values, self.kernel.stores))
        if is_divided or math.prod(self.extent[axis] for axis in loops[:-1]) < tuning.ENOUGH_ITEMS:
            return ()
        found = stretches_along(vector, self.values)
        return found if len(found) * self.size <= tuning.STRETCHED_SIZE else ()

    def _lane_order(self, vector: Axis, lanes: int) -> tuple[int, ...]:
        """AVX2 is slow to move lanes between the halves of a register. Where all the data are pairs, as complex numbers
        are, none need move if a vector takes the second and third quarters of its elements in turn the other way."""
        moving = [access for access in self.accesses if vector in access.index.axes]
        sizes = {access.buffer.dtype.itemsize for access in moving}
        if self.machine.vector_bytes != 32 or sizes not in ({4}, {8}) or lanes % (width := 32 // min(sizes)):
            return ()
        if any(dict(access.index.terms).get(vector) != 2 or access.mask for access in moving):
            return ()
        quarter = width // 4
        starts = (first + place * quarter for first in range(0, lanes, width) for place in (0, 2, 1, 3))
        return tuple(start + lane for start in starts for lane in range(quarter))

    # The nest

    def _unrolled(self, vector: Axis | None) -> tuple[Axis, ...]:
        chosen: list[Axis] = []
        copies = 1
        for axis in reversed(self.extent):
            if axis is vector or axis in self.colliding or not isinstance(axis.extent, int):
                continue
            if axis.extent > tuning.UNROLLED_EXTENT and not self._interleaves(axis, vector):
                continue
            is_inner = axis in self.kernel.reduction_axes or axis is self.kernel.axes[-1]
            shared_work = sum(cost for axes, cost in self.arithmetic.items() if axes and axis not in axes)
            is_compared = any(value.dtype == torch.bool and value.axes == {axis} for value in self.values)
            fits = copies * axis.extent <= min(tuning.UNROLLED_COPIES, tuning.UNROLLED_SIZE // max(self.size, 1))
            if fits and (is_inner or is_compared or shared_work > max(self.size / 2, tuning.WORTH_SHARING_WORK)):
                chosen.append(axis)
                copies *= axis.extent
        return tuple(reversed(chosen))

    def _interleaves(self, axis: Axis, vector: Axis | None) -> bool:
        """Whether vectors run across so many short rows along `axis` that writing a row out repays compiling it."""
        if vector is None or self.extent[vector] < tuning.MANY_ROWS:
            return False
        if self.extent[axis] > longest_shuffled_step(self.register_lanes(vector)):
            return False
        rows = {(axis, 1), (vector, axis.extent)}
        return any(rows.issubset(access.index.terms) for access in self.accesses)

    def _nest(self, vector: Axis | None, unrolled: tuple[Axis, ...]) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
        """The vector axis goes innermost, unless the loops inside it are so short that their data stays cached."""

        def ordered(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
            loops = [axis for axis in axes if axis not in unrolled]
            inside = loops[loops.index(vector) + 1 :] if vector in loops else []
            if math.prod(self.extent[axis] for axis in inside) > tuning.CACHED_INNER_POINTS:
                loops.sort(key=lambda axis: axis is vector)
            return tuple(loops)

        return ordered(self.kernel.axes), ordered(self.kernel.reduction_axes)

    # Buffers that do not run along the vector axis

    def _tiling(self, vector: Axis | None) -> tuple[Axis | None, tuple[Load | Store, ...]]:
        """The axis that forms tiles with `vector` for the most accesses, and those accesses."""
        if vector is None or self.kernel.reduction_axes or self.colliding:
            return None, ()
        strided = self._strided(vector, least_cost=tuning.STRIDED_LANE * self.register_lanes(vector))
        options = [(axis, tuple(x for x in strided if self._forms_tiles(x, vector, axis))) for axis in self.kernel.axes]
        return max([(None, ()), *options], key=lambda option: len(option[1]))

    def _staging(self, vector: Axis | None) -> dict[Load, float]:
        """The loads that are better copied first -> the cost of the copy and of reading it."""
        if vector is None or not self.may_stage:
            return {}
        lanes, count, found = self.register_lanes(vector), self._counter(vector), {}
        transposed = self._tiling(vector)[1]
        for load in self._strided(vector, least_cost=tuning.PLAIN_ACCESS + 1):
            if isinstance(load, Load) and load not in transposed:
                direct = access_cost(load, vector, lanes, self.hints)
                forms_tiles = any(self._forms_tiles(load, vector, axis) for axis in load.axes)
                each = (tuning.TRANSPOSING if forms_tiles else direct) + tuning.THROUGH_MEMORY
                copying = each * math.prod(self._turns(vector, lanes)[axis] for axis in load.axes)
                cost = copying + 2 * count(load.axes) + tuning.THREADS_PAY_FROM  # it is also one more loop to compile
                if cost < direct * count(load.axes):
                    found[load] = cost
        return found

    def _strided(self, vector: Axis, least_cost: int) -> list[Load | Store]:
        """The plain strided accesses that take at least so many instructions for a vector."""
        lanes = self.register_lanes(vector)
        return [
            access
            for access in self.accesses
            if access_cost(access, vector, lanes, self.hints) >= least_cost
            and access.mask is None
            and all(isinstance(atom, Axis) for atom, _ in access.index.terms)
            and not (isinstance(access, Store) and access.accumulate)
        ]

    def _forms_tiles(self, access: Load | Store, vector: Axis, across: Axis) -> bool:
        side = max(self.register_lanes(vector), 5)
        return min(self.extent[vector], self.extent[across]) >= side and slope(access.index, across, self.hints) == 1

    # Threads

    def _shared(self, loops: tuple[Axis, ...], steps: Mapping[Axis, int]) -> tuple[Axis, ...]:
        shared: list[Axis] = []
        items, enough = 1, max(tuning.ENOUGH_ITEMS, items_for_all_threads())
        for axis in loops:
            is_one_step = isinstance(axis.extent, int) and axis.extent <= steps.get(axis, 1)
            # Inside a scatter's loop, each piece would go through all the indices for the sake of a few elements.
            is_short = axis is loops[-1] and bool(self.colliding) and self.extent[axis] < tuning.WORTH_SHARING_ROW
            if items < enough and axis not in self.colliding and not is_one_step and not is_short:
                shared.append(axis)
                items *= -(-self.extent[axis] // steps.get(axis, 1))
        return tuple(shared)

    def _chunks(
        self, loops: tuple[Axis, ...], reduction_loops: tuple[Axis, ...], vector: Axis | None, lanes: int
    ) -> tuple[Axis, Axis] | None:
        """Split a reduction that leaves the threads too little to share, or that would walk far down each column.

        The count of chunks does not depend on the count of threads, so neither does the result.
        """
        if not self.reduces or not reduction_loops or self.colliding:
            return None
        turns = self._turns(vector, lanes)
        rows, length = (math.prod(turns[axis] for axis in axes) for axes in (loops, reduction_loops))
        walks_columns = vector in loops and any(
            {vector, *reduction_loops} <= access.index.axes for access in self.accesses
        )
        if vector and walks_columns and len(loops) > 1 and rows >= tuning.FEW_LONG_RESULTS:
            walks_columns = 4 * length * self.extent[vector] > self.machine.l2_bytes // 4  # or else they stay cached
        is_long = len(self.passes) == 1 or length > tuning.SPLIT_PASSES_FROM
        few = tuning.FEW_LONG_RESULTS if len(self.passes) == 1 and length >= tuning.LONG_RESULT else tuning.FEW_RESULTS
        if length < tuning.SPLIT_FROM or not (rows < few or (walks_columns and is_long)):
            return None
        cached = 4 * length * self.extent[vector] * 8 // self.machine.l2_bytes if vector and walks_columns else 0
        count = min(length // tuning.CHUNK_TURNS, max(tuning.MOST_CHUNKS, min(cached, length // tuning.LONG_CHUNK)))
        long_axes = (axis for axis in reduction_loops if turns[axis] >= tuning.CUT_AXIS_TURNS)
        cut = next(long_axes, max(reduction_loops, key=turns.__getitem__))
        return Axis("chunk", min(count, max(turns[cut], 2))), cut

    def _shares(self) -> tuple[Axis, Axis] | None:
        """Split a scatter that adds many elements to few places, as a histogram does. Each chunk has its own totals."""
        if len(self.kernel.stores) != 1 or not (store := self.kernel.stores[0]).accumulate or not store.collides:
            return None
        crowd = math.prod(self.extent.values()) // max(estimate(store.buffer.length, self.hints), 1)
        count, cut = min(crowd // tuning.CROWD, tuning.MOST_SHARES), max(self.extent, key=self._colliding_extent)
        is_few = isinstance(store.buffer.length, int) and count > 1 and self.extent[cut] >= tuning.SPLIT_PASSES_FROM
        return (Axis("chunk", 1 << count.bit_length() - 1), cut) if is_few else None

    def _colliding_extent(self, axis: Axis) -> int:
        return self.extent[axis] * (axis in self.colliding)

    # Memory

    def _fetching(
        self,
        loops: tuple[Axis, ...],
        reduction_loops: tuple[Axis, ...],
        vector: Axis | None,
        chunks: tuple[Axis, Axis] | None,
    ) -> Fetching | None:
        """A processor foresees only a few streams, and only while they are being read."""
        if vector is None:
            return None
        streams = {
            access.buffer: access
            for access in self.accesses
            if (vector, 1) in access.index.terms
            and all(isinstance(atom, Axis) for atom, _ in access.index.terms)
            and self._is_inner(access)
            and self._bytes(access.index.axes) * tuning.PREFETCHED_SHARE > self.machine.l2_bytes
        }
        row = self._bytes(self.kernel.reduction_axes)
        if vector in loops and reduction_loops:  # it walks down columns
            axis, distance = vector, tuning.COLUMNS_AHEAD
            if chunks and len(loops) == 1 and 4 * row * self.extent[vector] <= chunks[0].extent * self.machine.l2_bytes:
                axis, distance = chunks[1], -(-self.extent[chunks[1]] // chunks[0].extent)
            elif not chunks and loops[0] is not vector and 4 * row * self.extent[vector] <= self.machine.l2_bytes:
                axis, distance = loops[loops.index(vector) - 1], 1
            elif chunks and self.size < tuning.WORTH_PREFETCHING:
                return None
        elif loops and len(self.passes) > 1 and row * tuning.PREFETCHED_ROWS < self.machine.l2_bytes:
            axis, distance = loops[-1], 1  # or the outer passes would only wait for memory while the middle computes
        else:
            return None
        accesses = tuple(access for access in streams.values() if axis in access.index.axes)
        return Fetching(self._busiest_pass(), axis, distance, accesses) if accesses else None

    def _bytes(self, axes: Iterable[Axis]) -> int:
        return 4 * math.prod(self.extent[axis] for axis in axes)

    def _busiest_pass(self) -> int:
        """The one that does the most arithmetic, and so has time to prefetch."""
        is_fixed = lambda value: value.axes.isdisjoint(self.kernel.reduction_axes)
        costs = [sum(map(operation_cost, reachable(work.roots, is_fixed))) for work in self.passes]
        first_uses = [cost - before for cost, before in zip(costs, [0, *costs])]
        return first_uses.index(max(first_uses)) if costs else 0

    # Work that is not repeated

    def _kept(
        self, reduction_loops: tuple[Axis, ...], vector: Axis | None, lanes: int, unrolled: tuple[Axis, ...]
    ) -> tuple[Value, ...]:
        """The values that an earlier pass has worked out, and that cost more to work out again than to read back."""
        if not reduction_loops:
            return ()
        row = math.prod(self.extent[axis] for axis in {*self.kernel.reduction_axes, *unrolled})
        room = tuning.KEPT_BYTES // (8 * row * (lanes if vector in self.kernel.axes else 1))
        needed_axes = {reduction_loops[-1], vector or reduction_loops[-1]}
        kept: list[Value] = []
        seen: set[Value] = set()

        def is_free(value: Value) -> bool:
            return value in kept or reduction_loops[-1] not in value.axes

        def cost(value: Value) -> float:
            is_load = isinstance(value, Load)
            return access_cost(value, vector, lanes, self.hints) if is_load else operation_cost(value)  # type: ignore[arg-type]

        def keeps(value: Value) -> bool:
            can_be = value in seen and value.dtype.is_floating_point and needed_axes <= value.axes and len(kept) < room
            if can_be and sum(cost(x) for x in reachable([value], is_free) if not is_free(x)) >= tuning.WORTH_KEEPING:
                kept.append(value)
            return is_free(value)

        for work in self.passes:
            seen.update(reachable(work.roots, keeps))
        return tuple(kept)
