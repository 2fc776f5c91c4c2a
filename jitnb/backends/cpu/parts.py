"""Splits a kernel into *parts*: simple loop nests that run one after another, each with its own schedule.

Most kernels are one part. If a buffer is read with a long stride, by a reduction or many times over, a first part
copies it to run along the vector axis. If a reduction is cut into chunks, each pass becomes two parts: one reduces
every chunk by itself, on any thread, and one combines the chunks. Later passes load the combined results.
A scatter is cut in the same way.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch

from jitnb.backends.cpu.costs import slope
from jitnb.backends.cpu.machine import Processor
from jitnb.backends.cpu.schedule import Fetching, Schedule, choose_schedule, items_for_all_threads
from jitnb.loops import indexing, ir, values
from jitnb.loops.passes import Pass, passes_of
from jitnb.loops.sizes import Hints, estimate, points_of
from jitnb.loops.values import Rewriter


class Parts:
    def __init__(self, kernel: ir.Kernel, machine: Processor, hints: Hints) -> None:
        self._machine, self._hints = machine, hints
        self.nests: list[tuple[ir.Kernel, Schedule]] = []
        self.buffers: list[ir.Buffer] = []  # working memory
        schedule = choose_schedule(kernel, machine, hints)
        if schedule.staged:
            kernel = self._stage(kernel, schedule)
            schedule = choose_schedule(kernel, machine, hints, may_stage=False)
        if schedule.chunks and not kernel.reduction_axes:
            self._split_scatter(kernel, schedule, schedule.chunks[0])
        elif schedule.chunks:
            self._split(kernel, schedule, schedule.chunks[0])
        else:
            self.nests.append((kernel, schedule))

    def __str__(self) -> str:
        return "\nthen\n".join(str(schedule) for _, schedule in self.nests)

    def _stage(self, kernel: ir.Kernel, schedule: Schedule) -> ir.Kernel:
        copies: dict[ir.Value, ir.Value] = {}
        for load in schedule.staged:
            axes = [axis for axis in (*kernel.axes, *kernel.reduction_axes) if axis in load.axes]
            copy = self._working(load.dtype, order := _vector_last(axes, schedule))
            self._add(order, (), Pass(stores=[ir.Store(*copy, load)]))
            copies[load] = ir.Load(*copy, None)
        return Rewriter({}, None, kernel.reduction_axes, copies).kernel(kernel, kernel.axes)

    def _split(self, kernel: ir.Kernel, schedule: Schedule, chunk: ir.Axis) -> None:
        row_axes = _vector_last(kernel.axes, schedule)
        shared = (chunk, *schedule.shared) if 2 * chunk.extent < items_for_all_threads() else (chunk,)
        chunked = replace(schedule, loops=(chunk, *schedule.loops), shared=shared, kept=())
        totals: dict[ir.Value, ir.Value] = {}
        passes, ending = passes_of(kernel)
        for original in passes:
            rewriter = Rewriter({}, None, kernel.reduction_axes, totals)
            work, combining = _substituted(original, rewriter), Pass()
            if not work.reduces:
                self._add(_by_stride((*kernel.axes, *kernel.reduction_axes), work.stores, self._hints), (), work)
                continue
            for reduce in work.reduces:
                partial, total = self._working(reduce.dtype, (chunk, *row_axes)), self._working(reduce.dtype, row_axes)
                work.stores.append(ir.Store(*partial, rewriter.value(reduce)))
                combining.stores.append(ir.Store(*total, _combined(reduce.op, ir.Load(*partial, None), chunk)))
                totals[reduce] = ir.Load(*total, None)
            part = ir.Kernel((chunk, *kernel.axes), kernel.reduction_axes, tuple(work.stores), tuple(work.checks))
            self.nests.append((part, replace(chunked, fetching=_fetching_for(part, schedule))))
            self._add(row_axes, (chunk,), combining)
        self._add(kernel.axes, (), _substituted(ending, Rewriter({}, replacements=totals)))

    def _split_scatter(self, kernel: ir.Kernel, schedule: Schedule, chunk: ir.Axis) -> None:
        (store,), place = kernel.stores, ir.Axis("place", kernel.stores[0].buffer.length)
        partial, index = self._working(store.buffer.dtype, (chunk, place))
        start = values.constant(values.identity(store.reduction, partial.dtype), partial.dtype)
        self._add((chunk, place), (), Pass(stores=[ir.Store(partial, index, start)]))
        own = replace(store, buffer=partial, index=indexing.combine([(store.index, 1), (chunk, place.extent)]))
        part = ir.Kernel((chunk, *kernel.axes), (), (own,), kernel.checks)
        self.nests.append((part, replace(schedule, loops=(chunk, *schedule.loops), shared=(chunk,))))
        total = ir.Reduce(store.reduction, ir.Load(partial, index, None), (chunk,))
        is_reached = values.apply("ne", total, start)  # adding 0 would change a -0
        final = replace(store, index=indexing.index_of(place), value=total, mask=is_reached, collides=frozenset())
        self._add((place,), (chunk,), Pass(stores=[final]))

    def _add(self, axes: tuple[ir.Axis, ...], reduction_axes: tuple[ir.Axis, ...], work: Pass) -> None:
        if work.roots:
            part = ir.Kernel(axes, reduction_axes, tuple(work.stores), tuple(work.checks))
            self.nests.append(
                (part, choose_schedule(part, self._machine, self._hints, may_stage=False, may_split=False))
            )

    def _working(self, dtype: torch.dtype, axes: tuple[ir.Axis, ...]) -> tuple[ir.Buffer, ir.Index]:
        sizes = [points_of(axes[position:]) for position in range(len(axes) + 1)]
        self.buffers.append(ir.Buffer(f"working{len(self.buffers)}", dtype, sizes[0], torch.device("cpu")))
        return self.buffers[-1], ir.Index(tuple(zip(axes, sizes[1:])), 0)


def _fetching_for(part: ir.Kernel, schedule: Schedule) -> Fetching | None:
    """A part has one of the kernel's passes."""
    if schedule.fetching is None:
        return None
    buffers = {load.buffer for load in ir.loads_in(part)} | {store.buffer for store in part.stores}
    return schedule.fetching._replace(
        during=0, accesses=tuple(x for x in schedule.fetching.accesses if x.buffer in buffers)
    )


def _vector_last(axes: Iterable[ir.Axis], schedule: Schedule) -> tuple[ir.Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: axis is schedule.vector))


def _combined(op: str, partial: ir.Value, chunk: ir.Axis) -> ir.Value:
    if op == "sum" and partial.dtype == torch.float32:  # there are few chunks, so the extra digits cost nothing
        return ir.Apply("cast", (ir.Reduce(op, ir.Apply("cast", (partial,), torch.float64), (chunk,)),), torch.float32)
    return ir.Reduce(op, partial, (chunk,))


def _by_stride(axes: tuple[ir.Axis, ...], stores: list[ir.Store], hints: Hints) -> tuple[ir.Axis, ...]:
    if not stores:
        return axes
    return tuple(sorted(axes, key=lambda axis: -abs(estimate(slope(stores[0].index, axis, hints) or 1 << 62, hints))))


def _substituted(work: Pass, rewriter: Rewriter) -> Pass:
    """Its reductions are left as they were."""
    return Pass(work.reduces, [*map(rewriter.store, work.stores)], [*map(rewriter.value, work.checks)])
