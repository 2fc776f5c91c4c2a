"""Merges two kernels into one, or says why that is not legal. `fusion.py` picks the pairs.

One kernel, the *host*, keeps its axes. The axes of the other, the *guest*, are rewritten in terms of the host's, so
that at each point both touch the same element of a shared buffer. The guest can then use the host's value directly.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from jitnb.loops import indexing, ir, values
from jitnb.loops.arranging import divisions_in, in_memory_order, memory_steps, without_divisions
from jitnb.loops.sizes import Hints, estimate, points_of, tidy
from jitnb.loops.values import Rewriter

_MOST_VALUES = 400  # in one kernel; a larger one is slow to compile, and spills its registers
_MOST_STORES = 16  # more streams of writes than the caches can follow
_FITS_IN_CACHE = 8192  # points; any order of passes over so few is fast
_ENOUGH_ROWS, _ENOUGH_COLUMNS = 4, 1024  # to share among threads, when each row or column must be done by one


class CannotFuse(Exception):
    """Why two kernels stay apart, in words for the report."""


@dataclass(frozen=True)
class BufferFacts:
    """What merging must know of the whole program's buffers."""

    given: Collection[ir.Buffer]
    pieced: Collection[ir.Buffer]
    rewritten: Collection[ir.Buffer]  # those that more than one step writes
    hints: Hints


def merge(first: ir.Kernel, second: ir.Kernel, memory: BufferFacts) -> ir.Kernel:
    """`second` may read what `first` writes."""
    is_second_host = bool(second.reduction_axes) and not first.reduction_axes
    host, guest = (second, first) if is_second_host else (first, second)
    refusal = "the next kernel loops over another shape"
    for moves in _alignments(host, guest, memory.hints):
        try:
            moved = Rewriter(moves, None, host.reduction_axes).kernel(guest, host.axes)
            fused = _chained(*((moved, host) if is_second_host else (host, moved)), memory)
            if any(indexing.strides_of(index) is None for index in moves.values()):
                fused = without_divisions(fused)
                if len(divisions_in(fused)) > len(divisions_in(host)) + len(divisions_in(guest)):
                    raise CannotFuse("the next kernel cuts the same elements into other rows")
            _require_parallel_passes(fused, memory.hints)
            return in_memory_order(fused, memory.hints) if is_second_host else fused
        except CannotFuse as reason:
            refusal = str(reason)  # the exception would make a cycle, which keeps the user's frames too
    raise CannotFuse(refusal)


def merge_into_epilogue(epilogue: ir.Kernel, guest: ir.Kernel, memory: BufferFacts) -> ir.Kernel:
    if guest.reduction_axes or guest.checks or any(store.buffer in memory.given for store in guest.stores):
        raise CannotFuse("only pointwise work can follow a matmul or convolution in its kernel")
    column = epilogue.axes[1]
    for moves in _alignments(epilogue, guest, memory.hints):
        moved = Rewriter(moves).kernel(guest, epilogue.axes)
        is_row_major = all(dict(store.index.terms).get(column, 1) == 1 for store in moved.stores)
        if is_row_major and not any(column in division.index.axes for division in divisions_in(moved)):
            return _chained(epilogue, moved, memory)
    raise CannotFuse("the next kernel reads the product in another order")


def merge_into_scatter(first: ir.Kernel, second: ir.Kernel, memory: BufferFacts) -> ir.Kernel:
    """A scatter takes in only the checks of its indices, which saves a pass over them."""
    host, guest = (first, second) if first.stores else (second, first)
    for moves in () if guest.stores or guest.reduction_axes else _alignments(host, guest, memory.hints):
        fused = replace(host, checks=host.checks + Rewriter(moves).kernel(guest, host.axes).checks)
        _require_safe(fused, memory)
        return fused
    raise CannotFuse("a scatter runs by itself")


def is_scatter(kernel: ir.Kernel) -> bool:
    return any(s.mask or s.accumulate or s.collides or indexing.strides_of(s.index) is None for s in kernel.stores)


def _accesses(kernel: ir.Kernel) -> list[tuple[ir.Buffer, ir.Index, bool]]:
    stored = [(store.buffer, store.index, True) for store in kernel.stores]
    return list(dict.fromkeys(stored + [(load.buffer, load.index, False) for load in ir.loads_in(kernel)]))


def _alignments(host: ir.Kernel, guest: ir.Kernel, hints: Hints) -> Iterator[dict[ir.Axis, ir.Index]]:
    """Each way to map the guest's axes onto the host's, starting from the largest shared access."""
    by_buffer: dict[ir.Buffer, list[tuple[ir.Index, bool]]] = {}
    for buffer, index, is_store in _accesses(host):
        by_buffer.setdefault(buffer, []).append((index, is_store))
    pairs = [
        (ours, theirs, is_ours_stored or is_theirs_stored)
        for buffer, theirs, is_theirs_stored in _accesses(guest)
        for ours, is_ours_stored in by_buffer.get(buffer, ())
        if ours.offset == theirs.offset
    ]
    tried = []
    for ours, theirs, is_dependence in sorted(pairs, key=lambda pair: -len(pair[1].axes)):
        # Sharing only a broadcast operand saves nothing.
        if is_dependence or len(theirs.axes) == len(guest.axes) + len(guest.reduction_axes):
            moves = _alignment(host, ours, guest, theirs, hints)
            if moves is not None and moves not in tried:
                tried.append(moves)
                yield moves


def _runs(index: ir.Index, hints: Hints) -> dict[tuple[ir.Size, ir.Size], list[ir.Axis]] | None:
    """The stretches of memory that a strided index walks without gaps: (stride, length) -> axes, outermost first."""
    strides = indexing.strides_of(index)
    if strides is None:
        return None
    runs: list[list[ir.Axis]] = []
    for axis in sorted((a for a in strides if a.extent != 1), key=lambda a: -abs(estimate(strides[a], hints))):
        if runs and strides[runs[-1][-1]] == tidy(strides[axis] * axis.extent):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    table = {(strides[run[-1]], points_of(run)): run for run in runs}
    return table if len(table) == len(runs) else None


def _alignment(
    host: ir.Kernel, ours: ir.Index, guest: ir.Kernel, theirs: ir.Index, hints: Hints
) -> dict[ir.Axis, ir.Index] | None:
    our_runs, their_runs = _runs(ours, hints), _runs(theirs, hints)
    if our_runs is None or their_runs is None or our_runs.keys() != their_runs.keys():
        return None
    matches = [(our_runs[key], their_runs[key]) for key in our_runs]
    spare, spare_reduced = ([a for a in g if a not in ours.axes] for g in (host.axes, host.reduction_axes))
    needed, needed_reduced = ([a for a in g if a not in theirs.axes] for g in (guest.axes, guest.reduction_axes))
    if guest.reduction_axes:
        matches += [(spare, needed), (spare_reduced, needed_reduced)]
    elif points_of(spare) == points_of(needed) and ours.axes.isdisjoint(host.reduction_axes):
        matches.append((spare, needed))  # the guest runs once for each row
    else:
        matches.append((spare + spare_reduced, needed))
    moves: dict[ir.Axis, ir.Index] = {}
    for hosts, guests in matches:
        if points_of(hosts) != points_of(guests):
            return None
        flat = indexing.flatten(hosts, [axis.extent for axis in hosts])
        moves.update(zip(guests, indexing.unflatten(flat, [axis.extent for axis in guests])))
    for ours_group, theirs_group in ((host.axes, guest.axes), (host.reduction_axes, guest.reduction_axes)):
        if guest.reduction_axes and not all(moves[axis].axes.issubset(ours_group) for axis in theirs_group):
            return None
    return moves


def _chained(first: ir.Kernel, second: ir.Kernel, memory: BufferFacts) -> ir.Kernel:
    """Both kernels, which have the same axes, with `second` using `first`'s values in place of loading them."""
    stored = {store.buffer: store for store in first.stores if store.buffer not in memory.rewritten}

    def passed_on(load: ir.Load) -> ir.Value:
        store = stored.get(load.buffer)
        if store is None or store.index is not load.index:
            return load
        return values.apply("where", load.mask or values.TRUE, store.value, values.constant(0, load.dtype))

    second = Rewriter({}, passed_on, second.reduction_axes).kernel(second, second.axes)
    fused = replace(first, stores=first.stores + second.stores, checks=first.checks + second.checks)
    _require_safe(fused, memory)
    return fused


def _require_safe(kernel: ir.Kernel, memory: BufferFacts) -> None:
    everything = ir.values_in(kernel)
    if len(everything) > _MOST_VALUES or len(kernel.stores) > _MOST_STORES:
        raise CannotFuse("the kernel is large already")
    places: dict[ir.Buffer, ir.Index] = {}
    for store in kernel.stores:
        if store.buffer in places and store.buffer not in memory.pieced:
            raise CannotFuse("the next kernel overwrites part of the result")
        if store.buffer in memory.given and (kernel.checks or kernel.reduction_axes):
            raise CannotFuse("an input is written only after all else has succeeded")
        places[store.buffer] = store.index
    for load in (value for value in everything if isinstance(value, ir.Load) and value.buffer in places):
        if load.buffer not in memory.given or load.index is not places[load.buffer]:
            raise CannotFuse("the next kernel reads elements other than the one just computed")


def _require_parallel_passes(kernel: ir.Kernel, hints: Hints) -> None:
    """A reduction that feeds a second pass cannot be split among threads, nor walked across its rows."""
    rows, length = estimate(points_of(kernel.axes), hints), estimate(points_of(kernel.reduction_axes), hints)
    if rows * length <= _FITS_IN_CACHE or rows >= _ENOUGH_COLUMNS or not _has_second_pass(kernel):
        return
    steps = memory_steps(kernel, hints)
    if rows < _ENOUGH_ROWS or min(steps, key=steps.__getitem__, default=None) not in kernel.reduction_axes:
        raise CannotFuse("the next kernel needs the whole of this reduction")


def _has_second_pass(kernel: ir.Kernel) -> bool:
    late: set[ir.Value] = set()
    for value in ir.values_in(kernel):
        if isinstance(value, ir.Reduce) or not late.isdisjoint(value.operands):
            late.add(value)
    inner = frozenset(kernel.reduction_axes)
    is_spread = any(store.value in late and not inner.isdisjoint(store.index.axes) for store in kernel.stores)
    return is_spread or any(not inner.isdisjoint(value.axes) for value in late)
