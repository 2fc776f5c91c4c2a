"""A kernel whose schedule cuts its reduction into chunks in; a list of plain kernels that do the same work out.

Each pass becomes two kernels: one reduces every chunk by itself, on any thread, and one combines the chunks. Later
passes load the combined results. What is left is pointwise, and gets a schedule of its own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import sympy
import torch

from jitnb.backends.cpu.costs import slope
from jitnb.backends.cpu.machine import Machine
from jitnb.backends.cpu.passes import Pass, passes_of
from jitnb.backends.cpu.schedule import Schedule, choose_unsplit_schedule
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
    Size,
    Store,
    Value,
    all_values,
)
from jitnb.loops.target import Hints


def split_reduction(
    kernel: Kernel, schedule: Schedule, machine: Machine, hints: Hints
) -> tuple[list[tuple[Kernel, Schedule]], list[Buffer]]:
    """The kernels in order, and the working memory that they need."""
    assert schedule.chunks is not None
    chunk = schedule.chunks[0]
    row_axes = tuple(sorted(kernel.axes, key=lambda axis: axis is schedule.vector))
    chunked = replace(
        schedule, loops=(chunk, *schedule.loops), shared=(chunk,), kept=(), fetching_pass=None, optional={}
    )
    parts: list[tuple[Kernel, Schedule]] = []
    buffers: list[Buffer] = []
    loads: dict[Value, Value] = {}

    def add_part(axes: tuple[Axis, ...], reduction_axes: tuple[Axis, ...], work: Pass) -> None:
        if work.roots:
            part = Kernel(axes, reduction_axes, tuple(work.stores), tuple(work.checks))
            parts.append((part, chunked if chunk in axes else choose_unsplit_schedule(part, machine, hints)))

    def working(dtype: torch.dtype, axes: tuple[Axis, ...]) -> tuple[Buffer, Index]:
        sizes = [_product(axes[position:]) for position in range(len(axes) + 1)]
        buffers.append(Buffer(f"partial{len(buffers)}", dtype, sizes[0], torch.device("cpu")))
        return buffers[-1], Index(tuple(zip(axes, sizes[1:])), 0)

    passes, ending = passes_of(kernel)
    for original in passes:
        work, combining = _substituted(original, loads), Pass()
        if not work.reduces:
            add_part(_by_stride((*kernel.axes, *kernel.reduction_axes), work.stores, hints), (), work)
            continue
        for name, reduce in zip(original.reduces, work.reduces):
            partial, total = working(reduce.dtype, (chunk, *row_axes)), working(reduce.dtype, row_axes)
            work.stores.append(Store(*partial, reduce))
            combining.stores.append(Store(*total, _combined(reduce.op, Load(*partial, None), chunk)))
            loads[name] = Load(*total, None)
        add_part((chunk, *kernel.axes), kernel.reduction_axes, work)
        add_part(row_axes, (chunk,), combining)
    add_part(kernel.axes, (), _substituted(ending, loads))
    return parts, buffers


def _combined(op: str, partial: Value, chunk: Axis) -> Value:
    if op == "sum" and partial.dtype == torch.float32:  # there are few chunks, so the extra digits cost nothing
        return Apply("cast", (Reduce(op, Apply("cast", (partial,), torch.float64), (chunk,)),), torch.float32)
    return Reduce(op, partial, (chunk,))


def _product(axes: tuple[Axis, ...]) -> Size:
    product = math.prod(axis.extent for axis in axes)
    return product if isinstance(product, int) else sympy.expand(product)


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
