"""Pooling, with each small window written out tap by tap; and windows as the columns of a matrix."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from jitnb.loops import indexing, values
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, Shape, indices_for, maximum, read, scalar, where
from jitnb.loops.ir import Index, Size, Value
from jitnb.loops.rules.arithmetic import is_nan
from jitnb.loops.rules.joining import all_of, overlaid, within
from jitnb.loops.rules.padding import padded
from jitnb.loops.rules.resampling import blocks_of, repeated_in_blocks
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import dense_strides, product, tidy

_FEW_TAPS, _MOST_TAPS = 9, 27  # a window is written out whole up to the first, and never past the second


@dataclass(frozen=True)
class Sweep:
    """How a window moves along one dimension."""

    size: int
    stride: int
    padding: int
    dilation: int = 1


def _sweeps(
    rank: int, size: Sequence[Size], stride: Sequence[Size], padding: Sequence[Size], dilation: Sequence[Size] = (1,)
) -> list[Sweep]:
    columns = [list(column) * (rank // len(column)) for column in (size, stride or size, padding, dilation)]
    if not all(isinstance(n, int) for column in columns for n in column) or max(columns[0]) > _MOST_TAPS:
        raise Decline
    return [Sweep(*row) for row in zip(*columns)]


def _stages(start: Shape, end: Shape, sweeps: list[Sweep]) -> list[tuple[Shape, list[Sweep]]]:
    """The shapes on the way, and the sweeps to each. A large window is less work one dimension at a time."""
    if math.prod(sweep.size for sweep in sweeps) <= _FEW_TAPS:
        return [(end, sweeps)]
    still = Sweep(1, 1, 0)
    return [
        ((*start[:dim], *end[dim:]), [sweeps[dim], *[still] * (-1 - dim)]) for dim in range(-1, -len(sweeps) - 1, -1)
    ]


def _taps(shape: Shape, x: Formula, sweeps: Sequence[Sweep]) -> Iterator[tuple[list[Index], Value]]:
    """For each place in the window: the indices into `x`, and whether they are inside it."""
    rank, indices = len(sweeps), indices_for(shape)
    for offsets in itertools.product(*(range(sweep.size) for sweep in sweeps)):
        moved = [
            indexing.combine([(index, sweep.stride)], offset * sweep.dilation - sweep.padding)
            for index, sweep, offset in zip(indices[-rank:], sweeps, offsets)
        ]
        yield indices[:-rank] + moved, all_of([within(index, size) for index, size in zip(moved, x.shape[-rank:])])


def _windows_over(shape: Shape, pooled: Formula, sweeps: Sequence[Sweep]) -> Iterator[tuple[list[Index], Value]]:
    """The reverse: for each window that may cover an element, its indices into `pooled`, and whether it does."""
    counts = [-(-sweep.size // sweep.stride) for sweep in sweeps]
    if any(sweep.dilation != 1 for sweep in sweeps) or math.prod(counts) > _MOST_TAPS:
        raise Decline
    rank, indices = len(sweeps), indices_for(shape)
    for steps_back in itertools.product(*(reversed(range(count)) for count in counts)):
        windows, covers = [], []
        for index, sweep, back, count in zip(indices[-rank:], sweeps, steps_back, pooled.shape[-rank:]):
            place = indexing.shifted(index, sweep.padding)
            windows.append(indexing.shifted(indexing.quotient(place, sweep.stride), -back))
            offset = indexing.shifted(indexing.remainder(place, sweep.stride), back * sweep.stride)
            covers += [within(windows[-1], count), within(offset, sweep.size)]
        yield indices[:-rank] + windows, all_of(covers)


def _flat_places(shape: Shape, rank: int) -> Formula:
    return Formula(shape, values.position(indexing.flatten(indices_for(shape)[-rank:], shape[-rank:])))


def _best_in_windows(shape: Shape, x: Formula, places: Formula, sweeps: Sequence[Sweep]) -> tuple[Formula, Formula]:
    """Each window's maximum, and its element of `places`. The first of equal maxima wins, but the last NaN."""
    lowest = scalar(-math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min, x.dtype)
    best, winner, is_first = lowest, scalar(0, places.dtype), scalar(True, torch.bool)
    for indices, inside in _taps(shape, x, sweeps):
        tap, is_inside = overlaid(shape, lowest, x, indices, inside), Formula(shape, inside)
        wins = is_inside & (is_first | (tap > best) | is_nan(tap))
        winner = where(wins, Formula(shape, places.at(indices, inside)), winner)
        best, is_first = maximum(best, tap), is_first & ~is_inside
    return best, winner


def _max_pool(rank: int, b: Builder, x: Formula, *window: Any) -> tuple[Formula, Formula]:
    x, sweeps = b.reusable(x).widened(), _sweeps(rank, *window[:4])
    places, count = _flat_places(x.shape, rank), product(x.shape[-rank:])
    if isinstance(count, int) and count < 2**31:  # as narrow as the elements, they fill half as many registers
        places = places.to(torch.int32)
    *earlier, last = _stages(x.shape, b.shape, sweeps)
    for shape, part in earlier:
        x, places = map(b.store, _best_in_windows(shape, x, places, part))
    return _best_in_windows(b.shape, x, places, last[1])


def _adaptive_max_pool(rank: int, b: Builder, x: Formula, _: object) -> tuple[Formula, Formula]:
    """Where the windows are whole blocks."""
    if not (blocks := blocks_of(rank, x.shape, b.shape)):
        raise Decline
    (shape, inner), x = blocks, b.reusable(x).widened()
    x, places = x.reshape(shape), _flat_places(x.shape, rank).reshape(shape)
    best = b.reduce("max", x, inner)
    first = b.reduce("min", where(x.eq(best), places, torch.iinfo(torch.int64).max), inner)
    winner = where(is_nan(best), b.reduce("max", where(is_nan(x), places, 0), inner), first)
    return best.reshape(b.shape), winner.reshape(b.shape)


def _adaptive_max_pool_backward(rank: int, b: Builder, g: Formula, _: Formula, winners: Formula) -> Formula:
    if not (blocks := blocks_of(rank, b.shape, g.shape)):
        raise Decline
    g, winners = (repeated_in_blocks(b, pooled, *blocks) for pooled in (g, winners))
    return where(winners.eq(_flat_places(b.shape, rank)), g, 0)


def _added_to_winners(rank: int, b: Builder, g: Formula, winners: Formula) -> Formula:
    """Where windows overlap, that is far less work than to ask, for each element, which of them it has won."""
    planes, count = b.shape[:-rank], product(b.shape[-rank:])
    order = [dim for dim in b.natural_order(winners) if dim <= len(planes)]
    total = b.copy(scalar(0, g.dtype).expand((*planes, count)), dense_strides((*planes, count), order))
    place = values.lookup(where((winners >= 0) & (winners < count), winners, 0).value)
    b.scatter(total, [*indices_for(g.shape)[:-rank], place], g, None, "sum")
    return read(total).reshape(b.shape)


def _max_pool_backward(rank: int, b: Builder, g: Formula, x: Formula, *window: Any) -> Formula:
    sweeps = _sweeps(rank, *window[:4])
    if any(sweep.size > sweep.stride for sweep in sweeps) and not b.is_on_gpu:
        return _added_to_winners(rank, b, g.widened(), window[-1])
    g, winners = b.reusable(g).widened(), b.store(window[-1])
    place, total = _flat_places(b.shape, rank), scalar(0, g.dtype)
    for indices, covers in _windows_over(b.shape, g, sweeps):
        has_won = Formula(b.shape, covers) & Formula(b.shape, winners.at(indices, covers)).eq(place)
        total = total + where(has_won, Formula(b.shape, g.at(indices, covers)), 0)
    return total


def _divisor(shape: Shape, x: Formula, sweeps: list[Sweep], counts_padding: bool, override: int | None) -> Formula:
    count = scalar(override or 1, torch.int64)
    for index, sweep, size in zip(indices_for(shape)[-len(sweeps) :], sweeps, x.shape[-len(sweeps) :]):
        margin = sweep.padding if counts_padding else 0
        taps = [indexing.combine([(index, sweep.stride)], k - sweep.padding + margin) for k in range(sweep.size)]
        counted = sum(Formula(shape, within(tap, tidy(size + 2 * margin))).to(torch.int64) for tap in taps)
        count = count if override else count * counted
    return count.to(x.dtype)


def _total(shape: Shape, x: Formula, places: Iterator[tuple[list[Index], Value]]) -> Formula:
    zero = scalar(0, x.dtype)
    return sum((overlaid(shape, zero, x, indices, inside) for indices, inside in places), zero)


def _average_pool(rank: int, b: Builder, x: Formula, *window: Any) -> Formula:
    total, sweeps = b.reusable(x).widened(), _sweeps(rank, *window[:3])
    for shape, part in _stages(x.shape, b.shape, sweeps):
        total = b.reusable(total)
        total = _total(shape, total, _taps(shape, total, part))
    return total / _divisor(b.shape, x.widened(), sweeps, *window[4:])


def _average_pool_backward(rank: int, b: Builder, g: Formula, x: Formula, *window: Any) -> Formula:
    sweeps = _sweeps(rank, *window[:3])
    total = g.widened() / _divisor(g.shape, x.widened(), sweeps, *window[4:])
    for shape, part in _stages(g.shape, b.shape, sweeps):
        total = b.reusable(total)
        total = _total(shape, total, _windows_over(shape, total, part))
    return total


@rule("im2col")
def patches_as_columns(
    b: Builder,
    x: Formula,
    size: Sequence[Size],
    dilation: Sequence[Size],
    padding: Sequence[Size],
    stride: Sequence[Size],
) -> Formula:
    sweeps = _sweeps(2, size, stride, padding, dilation)
    if not all(isinstance(extent, int) for extent in x.shape[-2:]):
        raise Decline
    x = b.store(padded(x, [(sweep.padding, sweep.padding) for sweep in sweeps]))
    counts = [(n - sweep.dilation * (sweep.size - 1) - 1) // sweep.stride + 1 for n, sweep in zip(x.shape[-2:], sweeps)]
    shape = (*x.shape[:-2], *(sweep.size for sweep in sweeps), *counts)
    indices = indices_for(shape)
    steps = zip(indices[-4:-2], indices[-2:], sweeps)
    seen = [indexing.combine([(tap, sweep.dilation), (window, sweep.stride)]) for tap, window, sweep in steps]
    return Formula(shape, x.at(indices[:-4] + seen)).reshape(b.shape)


_BY_RANK: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_backward,
}
for (_name, _function), _rank in itertools.product(_BY_RANK.items(), (2, 3)):
    rule(_name.format(_rank), unread=1 if "backward" in _name else None)(partial(_function, _rank))
