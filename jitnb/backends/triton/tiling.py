"""Cuts a kernel into blocks, one for each Triton program: 10,000 additions become 20 programs of 512.

The axes are flattened into at most two block dimensions: `x`, with `y` for a transposition or `r` for a reduction.
A `GridLayout` decides the kernel's text. `Blocks` are its compile-time constants, which tuning may change freely.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import torch

from jitnb.loops import ir
from jitnb.loops.passes import passes_of
from jitnb.loops.sizes import Hints, ceil_div, estimate, points_of

WARP = 32  # threads
TYPICAL_PROCESSORS = 108  # an A100's multiprocessors: what kernels are tiled for when there is no GPU to ask
ATOMIC_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
LARGEST_NARROW_INDEX = 2**31 - 2**24  # leaves room for the masked lanes past the end

# Tuning numbers. They follow from the hardware's published limits, and have not been measured on a GPU.
_THREAD_BYTES = 16  # what a thread moves with one instruction
_MANY_ELEMENTS, _FEW_LOADS = 2**20, 8  # a large kernel with few loads has registers to keep more loads in flight
_TILE, _SHORTEST_TILED = 32, 16  # the side of a transposed tile is a warp; shorter axes would leave most of it masked
_LOOPED_BLOCK, _LEAST_BLOCK = 2048, 1024  # elements in a block of a reduction; short rows are grouped up to the latter
_PERSISTENT_ELEMENTS = 32768  # of all the rows that a block loads, which must fit its registers
_SPLIT_FROM, _PROGRAMS_PER_PROCESSOR = 16, 4  # a loop of so many steps is split until every processor is this busy


@dataclass(frozen=True)
class GridLayout:
    # "persistent": a block holds whole rows, so nothing is read twice. "looped": it walks along them, once a pass.
    # "split": several programs share a row and leave partial results, so each pass is a launch of its own.
    style: Literal["pointwise", "persistent", "looped", "split"]
    x: tuple[ir.Axis, ...]
    y: tuple[ir.Axis, ...] = ()
    serial: tuple[ir.Axis, ...] = ()  # axes that each program steps through, one point at a time
    ordered: bool = False  # colliding stores happen in order, not atomically
    wide: bool = False  # indices have 64 bits


@dataclass(frozen=True)
class Blocks:
    x: int = 1
    y: int = 1
    r: int = 1
    splits: int = 1
    warps: int = 4


@dataclass(frozen=True)
class Tiling:
    layout: GridLayout
    blocks: Blocks
    x_size: int
    y_size: int
    r_size: int

    @property
    def programs(self) -> int:
        """How many programs cover the parallel axes. A split pass launches `blocks.splits` times as many."""
        return ceil_div(self.x_size, self.blocks.x) * ceil_div(self.y_size, self.blocks.y)


def choose_tiling(
    kernel: ir.Kernel, sizes: Hints, processors: int = TYPICAL_PROCESSORS, deterministic: bool = False
) -> Tiling:
    scatters = [store for store in kernel.stores if store.collides]
    ordered = any(deterministic or not _can_race(store, kernel) for store in scatters)
    colliding = frozenset().union(*(store.collides for store in scatters)) if ordered else frozenset()
    serial = tuple(axis for axis in kernel.axes if axis in colliding)
    parallel = tuple(axis for axis in kernel.axes if axis not in colliding)
    loads = ir.loads_in(kernel)

    if not colliding.isdisjoint(kernel.reduction_axes):
        x_size, r_size = _count(parallel, sizes), _count(kernel.reduction_axes, sizes)
        tiling = Tiling(GridLayout("looped", parallel), Blocks(x=WARP, warps=1), x_size, 1, r_size)
    elif kernel.reduction_axes:
        tiling = _reduction(kernel, parallel, loads, sizes, processors, may_split=not ordered)
    else:
        tiling = (not scatters and _transposition(parallel, loads, sizes)) or _flat(kernel, parallel, loads, sizes)

    numbers = [_magnitude(index, sizes) for index in ir.indices_in(kernel)]
    numbers += [_count(kernel.axes, sizes), tiling.r_size]
    layout = replace(tiling.layout, serial=serial, ordered=ordered, wide=max(numbers) > LARGEST_NARROW_INDEX)
    return replace(tiling, layout=layout)


def _can_race(store: ir.Store, kernel: ir.Kernel) -> bool:
    """Whether a scatter may be left to the hardware's order, as eager leaves it on a GPU."""
    return store.buffer.dtype in ATOMIC_DTYPES if store.accumulate else not kernel.reduction_axes


def _count(axes: tuple[ir.Axis, ...], sizes: Hints) -> int:
    return estimate(points_of(axes), sizes)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _magnitude(index: ir.Index, sizes: Hints) -> int:
    """A bound on every number met while computing `index`. Looked-up values have 64 bits anyway, and count as 1."""
    total = abs(estimate(index.offset, sizes))
    for atom, coefficient in index.terms:
        if isinstance(atom, ir.Axis):
            largest = estimate(atom.extent, sizes)
        elif isinstance(atom, ir.Lookup):
            largest = 1
        else:
            inner, divisor = _magnitude(atom.index, sizes), estimate(atom.divisor, sizes)
            total += max(inner, divisor)
            largest = inner // max(divisor, 1) if isinstance(atom, ir.Quotient) else divisor
        total += abs(estimate(coefficient, sizes)) * max(largest, 1)
    return total


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def _unit_stride_axes(accesses: list[ir.Load] | list[ir.Load | ir.Store]) -> Counter[ir.Axis]:
    """For each axis, the bytes of a point that are contiguous along it. Neighbouring threads should follow these."""
    weights: Counter[ir.Axis] = Counter()
    for access in accesses:
        for atom, coefficient in access.index.terms:
            if isinstance(atom, ir.Axis) and coefficient in (1, -1):
                weights[atom] += access.buffer.dtype.itemsize
    return weights


def _flat(kernel: ir.Kernel, axes: tuple[ir.Axis, ...], loads: list[ir.Load], sizes: Hints) -> Tiling:
    size = _count(axes, sizes)
    accesses: list[ir.Load | ir.Store] = [*loads, *kernel.stores]
    narrowest = min((access.buffer.dtype.itemsize for access in accesses), default=4)
    per_thread = max(_THREAD_BYTES // narrowest, 4)
    if narrowest == 1 and any(access.buffer.dtype.itemsize > 1 for access in accesses):
        per_thread = 8  # a mask beside wider data is not worth twice the registers
    if size >= _MANY_ELEMENTS and len(loads) <= _FEW_LOADS:
        per_thread = max(per_thread, 8)
    warps = _clamp(power_of_two(size) // (WARP * per_thread), 1, 4)
    return Tiling(GridLayout("pointwise", axes), Blocks(x=WARP * warps * per_thread, warps=warps), size, 1, 1)


def _transposition(axes: tuple[ir.Axis, ...], loads: list[ir.Load], sizes: Hints) -> Tiling | None:
    """Square tiles, if a load is contiguous along another axis than the store: then both move whole cache lines."""
    strided = [load for load in loads if axes and axes[-1] in load.index.axes]
    for axis, _ in _unit_stride_axes(strided).most_common():
        if axis in axes[:-1]:
            cut = axes.index(axis) + 1
            y, x = axes[:cut], axes[cut:]
            if min(estimate(axis.extent, sizes), _count(x, sizes)) >= _SHORTEST_TILED:
                return Tiling(
                    GridLayout("pointwise", x, y), Blocks(_TILE, _TILE), _count(x, sizes), _count(y, sizes), 1
                )
    return None


def _reduction(
    kernel: ir.Kernel, axes: tuple[ir.Axis, ...], loads: list[ir.Load], sizes: Hints, processors: int, may_split: bool
) -> Tiling:
    x_size, r_size = _count(axes, sizes), _count(kernel.reduction_axes, sizes)
    rows, row = power_of_two(x_size), power_of_two(r_size)
    walked = [load for load in loads if not load.axes.isdisjoint(kernel.reduction_axes)]
    # What every row reads alike stays in cache, and has no say.
    weights = _unit_stride_axes([load for load in walked if not load.axes.isdisjoint(axes)])
    along_columns = sum(weights[axis] for axis in axes) > sum(weights[axis] for axis in kernel.reduction_axes)

    if along_columns:
        x = min(rows, 32 if row > 16 else 128)
        r = min(row, _LOOPED_BLOCK // x)
    else:
        rereads = len(passes_of(kernel)[0]) > 1
        fits_registers = row <= _PERSISTENT_ELEMENTS // _clamp(power_of_two(len(walked)), 2, 8)
        r = row if rereads and fits_registers else min(row, _LOOPED_BLOCK)
        x = _clamp(_LEAST_BLOCK // r, 1, rows)
    warps = _clamp(x * r // (WARP * (8 if x * r <= _LOOPED_BLOCK else 16)), 1, 16)
    blocks = Blocks(x=x, r=r, warps=warps)
    if r == row:
        return Tiling(GridLayout("persistent", axes), blocks, x_size, 1, r_size)

    steps, programs = ceil_div(r_size, r), max(ceil_div(x_size, x), 1)
    if may_split and steps >= _SPLIT_FROM and programs < 2 * processors:
        wanted = ceil_div(_PROGRAMS_PER_PROCESSOR * processors, programs)
        splits = min(power_of_two(wanted), power_of_two(steps) // 4, 4096 // x)
        return Tiling(GridLayout("split", axes), replace(blocks, splits=splits), x_size, 1, r_size)
    return Tiling(GridLayout("looped", axes), blocks, x_size, 1, r_size)


def neighbours(tiling: Tiling) -> list[Blocks]:
    """The heuristic's blocks, then the others that autotuning tries."""
    first, layout = tiling.blocks, tiling.layout
    if layout.ordered:
        return [first]
    shapes = [first]
    if layout.x:
        shapes += [replace(first, x=x) for x in (first.x // 2, first.x * 2, first.x * 4)]
    if layout.y:
        shapes += [replace(first, x=64, y=64), replace(first, x=16, y=64)]
    if layout.style in ("looped", "split"):
        shapes += [replace(first, r=r) for r in (first.r // 2, first.r * 2)]
    tried = [replace(shape, warps=warps) for shape in shapes for warps in (first.warps, first.warps * 2)]
    tried.append(replace(first, warps=first.warps // 2))
    sensible = [b for b in tried if 1 <= b.warps <= 16 and b.warps * WARP <= b.x * b.y * b.r <= b.warps * WARP * 32]
    return list(dict.fromkeys([first, *sensible]))


def for_interpreter(tiling: Tiling) -> Tiling:
    """The same text with few, large blocks, since the interpreter's cost is per operation and not per element."""
    blocks, budget = tiling.blocks, 2**16
    if tiling.layout.style == "split":
        blocks = replace(blocks, splits=min(blocks.splits, 4), r=blocks.r * 4)
    x = _clamp(budget // (blocks.r * blocks.y), 1, power_of_two(tiling.x_size))
    y = _clamp(budget // (blocks.r * x), 1, power_of_two(tiling.y_size))
    return replace(tiling, blocks=replace(blocks, x=x, y=y))
