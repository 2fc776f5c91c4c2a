"""A kernel in; plain loop nests that do its work one after another, each with its schedule, out.

Most kernels are one part. A buffer that is read against its grain, by a reduction or many times over, is first copied
to run along the vector axis. In a reduction that is cut into chunks, each pass becomes two parts: one reduces every
chunk by itself, on any thread, and one combines the chunks. Later passes load the combined results.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from jitnb.backends.cpu.costs import slope
from jitnb.backends.cpu.machine import Machine
from jitnb.backends.cpu.schedule import Schedule, choose_schedule
from jitnb.backends.cpu.step import hint
from jitnb.loops.ir import (
    Apply,
    Atom,
    Axis,
    Buffer,
    Index,
    Kernel,
    Load,
    Lookup,
    Position,
    Reduce,
    Store,
    Value,
    all_values,
)
from jitnb.loops.passes import Pass, passes_of
from jitnb.loops.sizes import product
from jitnb.loops.target import Hints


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
        work = _substituted(Pass([], list(kernel.stores), list(kernel.checks)), copies)
        return replace(kernel, stores=tuple(work.stores), checks=tuple(work.checks))

    def _split(self, kernel: Kernel, schedule: Schedule, chunk: Axis) -> None:
        row_axes = _vector_last(kernel.axes, schedule)
        chunked = replace(schedule, loops=(chunk, *schedule.loops), shared=(chunk,), kept=(), fetching_pass=None)
        totals: dict[Value, Value] = {}
        passes, ending = passes_of(kernel)
        for original in passes:
            work, combining = _substituted(original, totals), Pass()
            if not work.reduces:
                self._add(_by_stride((*kernel.axes, *kernel.reduction_axes), work.stores, self._hints), (), work)
                continue
            for name, reduce in zip(original.reduces, work.reduces):
                partial, total = self._working(reduce.dtype, (chunk, *row_axes)), self._working(reduce.dtype, row_axes)
                work.stores.append(Store(*partial, reduce))
                combining.stores.append(Store(*total, _combined(reduce.op, Load(*partial, None), chunk)))
                totals[name] = Load(*total, None)
            part = Kernel((chunk, *kernel.axes), kernel.reduction_axes, tuple(work.stores), tuple(work.checks))
            self.nests.append((part, chunked))
            self._add(row_axes, (chunk,), combining)
        self._add(kernel.axes, (), _substituted(ending, totals))

    def _add(self, axes: tuple[Axis, ...], reduction_axes: tuple[Axis, ...], work: Pass) -> None:
        if work.roots:
            part = Kernel(axes, reduction_axes, tuple(work.stores), tuple(work.checks))
            self.nests.append(
                (part, choose_schedule(part, self._machine, self._hints, may_stage=False, may_split=False))
            )

    def _working(self, dtype: torch.dtype, axes: tuple[Axis, ...]) -> tuple[Buffer, Index]:
        sizes = [product([axis.extent for axis in axes[position:]]) for position in range(len(axes) + 1)]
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
    return tuple(sorted(axes, key=lambda axis: -abs(hint(slope(stores[0].index, axis, hints) or 1 << 62, hints))))


def _substituted(work: Pass, replacements: Mapping[Value, Value]) -> Pass:
    new = dict(replacements)

    def atom(old: Atom) -> Atom:
        if isinstance(old, Axis):
            return old
        return Lookup(new[old.value]) if isinstance(old, Lookup) else type(old)(index(old.index), old.divisor)

    def index(old: Index) -> Index:
        return Index(tuple((atom(part), coefficient) for part, coefficient in old.terms), old.offset)

    def rebuilt(old: Value) -> Value:
        match old:
            case Apply():
                return Apply(old.op, tuple(new[operand] for operand in old.args), old.dtype)
            case Load():
                return Load(old.buffer, index(old.index), old.mask and new[old.mask])
            case Position():
                return Position(index(old.index))
            case Reduce():
                return Reduce(old.op, new[old.value], old.over)
        return old

    for value in all_values([*work.reduces, *work.roots]):
        if value not in new:
            new[value] = rebuilt(value)
    return Pass(
        [new[reduce] for reduce in work.reduces],  # type: ignore[misc]
        [
            replace(old, index=index(old.index), value=new[old.value], mask=old.mask and new[old.mask])
            for old in work.stores
        ],
        [new[check] for check in work.checks],
    )
