"""A kernel in; plain loop nests that do its work one after another, each with its schedule, out.

Most kernels are one part. A buffer that is read against its grain, by a reduction or many times over, is first copied
to run along the vector axis. In a reduction that is cut into chunks, each pass becomes two parts: one reduces every
chunk by itself, on any thread, and one combines the chunks. Later passes load the combined results.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch

from jitnb.backends.cpu.costs import slope
from jitnb.backends.cpu.machine import Machine
from jitnb.backends.cpu.schedule import Schedule, choose_schedule
from jitnb.loops.ir import (
    Apply,
    Axis,
    Buffer,
    Index,
    Kernel,
    Load,
    Reduce,
    Store,
    Value,
)
from jitnb.loops.passes import Pass, passes_of
from jitnb.loops.sizes import Hints, estimate, points_of
from jitnb.loops.values import Rewriter


class Parts:
    def __init__(self, kernel: Kernel, machine: Machine, hints: Hints) -> None:
        self._machine, self._hints = machine, hints
        self.nests: list[tuple[Kernel, Schedule]] = []
        self.buffers: list[Buffer] = []  # working memory
        schedule = choose_schedule(kernel, machine, hints)
        if schedule.staged:
            kernel = self._stage(kernel, schedule)
            schedule = choose_schedule(kernel, machine, hints, may_stage=False)
        if schedule.chunks:
            self._split(kernel, schedule, schedule.chunks[0])
        else:
            self.nests.append((kernel, schedule))

    def __str__(self) -> str:
        return "\nthen\n".join(str(schedule) for _, schedule in self.nests)

    def _stage(self, kernel: Kernel, schedule: Schedule) -> Kernel:
        copies: dict[Value, Value] = {}
        for load in schedule.staged:
            axes = [axis for axis in (*kernel.axes, *kernel.reduction_axes) if axis in load.axes]
            copy = self._working(load.dtype, order := _vector_last(axes, schedule))
            self._add(order, (), Pass(stores=[Store(*copy, load)]))
            copies[load] = Load(*copy, None)
        return Rewriter({}, None, kernel.reduction_axes, copies).kernel(kernel, kernel.axes)

    def _split(self, kernel: Kernel, schedule: Schedule, chunk: Axis) -> None:
        row_axes = _vector_last(kernel.axes, schedule)
        chunked = replace(schedule, loops=(chunk, *schedule.loops), shared=(chunk,), kept=(), fetching_pass=None)
        totals: dict[Value, Value] = {}
        passes, ending = passes_of(kernel)
        for original in passes:
            rewriter = Rewriter({}, None, kernel.reduction_axes, totals)
            work, combining = _substituted(original, rewriter), Pass()
            if not work.reduces:
                self._add(_by_stride((*kernel.axes, *kernel.reduction_axes), work.stores, self._hints), (), work)
                continue
            for reduce in work.reduces:
                partial, total = self._working(reduce.dtype, (chunk, *row_axes)), self._working(reduce.dtype, row_axes)
                work.stores.append(Store(*partial, rewriter.value(reduce)))
                combining.stores.append(Store(*total, _combined(reduce.op, Load(*partial, None), chunk)))
                totals[reduce] = Load(*total, None)
            part = Kernel((chunk, *kernel.axes), kernel.reduction_axes, tuple(work.stores), tuple(work.checks))
            self.nests.append((part, chunked))
            self._add(row_axes, (chunk,), combining)
        self._add(kernel.axes, (), _substituted(ending, Rewriter({}, replacements=totals)))

    def _add(self, axes: tuple[Axis, ...], reduction_axes: tuple[Axis, ...], work: Pass) -> None:
        if work.roots:
            part = Kernel(axes, reduction_axes, tuple(work.stores), tuple(work.checks))
            self.nests.append(
                (part, choose_schedule(part, self._machine, self._hints, may_stage=False, may_split=False))
            )

    def _working(self, dtype: torch.dtype, axes: tuple[Axis, ...]) -> tuple[Buffer, Index]:
        sizes = [points_of(axes[position:]) for position in range(len(axes) + 1)]
        self.buffers.append(Buffer(f"working{len(self.buffers)}", dtype, sizes[0], torch.device("cpu")))
        return self.buffers[-1], Index(tuple(zip(axes, sizes[1:])), 0)


def _vector_last(axes: Iterable[Axis], schedule: Schedule) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: axis is schedule.vector))


def _combined(op: str, partial: Value, chunk: Axis) -> Value:
    if op == "sum" and partial.dtype == torch.float32:  # there are few chunks, so the extra digits cost nothing
        return Apply("cast", (Reduce(op, Apply("cast", (partial,), torch.float64), (chunk,)),), torch.float32)
    return Reduce(op, partial, (chunk,))


def _by_stride(axes: tuple[Axis, ...], stores: list[Store], hints: Hints) -> tuple[Axis, ...]:
    if not stores:
        return axes
    return tuple(sorted(axes, key=lambda axis: -abs(estimate(slope(stores[0].index, axis, hints) or 1 << 62, hints))))


def _substituted(work: Pass, rewriter: Rewriter) -> Pass:
    """Its reductions are left as they were."""
    return Pass(work.reduces, [*map(rewriter.store, work.stores)], [*map(rewriter.value, work.checks)])
