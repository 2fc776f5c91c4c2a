"""Interpolation and adaptive average pooling, with their derivatives, one dimension at a time.

Along a dimension, each element of the result is a weighted sum of a few *taps* of the operand. The derivative adds to
the same taps. Where one size is a multiple of the other, whole blocks are repeated or summed instead.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from jitnb.loops import indexing, values
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import (
    Decline,
    Formula,
    Scalar,
    Shape,
    apply,
    floor,
    indices_for,
    maximum,
    minimum,
    positions,
    read,
    resized,
    scalar,
    where,
)
from jitnb.loops.ir import Index, Size
from jitnb.loops.rules.promotion import known
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import dense_strides, exact_quotient, product
from jitnb.torch_private import unset_fake_temporarily

_MOST_TAPS = 32


class Tap(NamedTuple):
    """Formulas of the position in the result, which broadcast to it."""

    place: Formula
    weight: Formula
    counts: Formula = scalar(True, torch.bool)


# (the result's positions along a dimension, the operand's size there, the result's size there) -> taps
Sampler: TypeAlias = Callable[[Formula, Size, Size], list[Tap]]


def _resampled(b: Builder, x: Formula, samplers: Sequence[Sampler], is_derivative: bool = False) -> Formula:
    """The innermost dimension is the costly one, so its turn comes when the tensor is smallest."""
    x, order = x.widened(), b.natural_order(x)
    grows = b.symbols.estimate(product(b.shape)) > b.symbols.estimate(x.numel)
    for dim, sampler in sorted(zip(range(-len(samplers), 0), samplers), key=lambda pair: pair[0], reverse=grows):
        shape, is_innermost = resized(x.shape, dim, b.shape[dim]), order[-1] == x.ndim + dim
        layout = (order[-1], *order[:-1]) if is_innermost else order  # so that a tap is a run of elements
        operand, result = (shape, x.shape) if is_derivative else (x.shape, shape)
        taps = sampler(positions(result, dim), operand[dim], result[dim])
        is_sparse = len(taps) <= 2 and b.symbols.estimate(len(taps) * shape[dim] - x.shape[dim]) <= 0
        if is_sparse and not is_derivative:  # few elements are wanted, so they are picked from where they lie
            if is_innermost:
                taps = [Tap(*(b.store(part) if part.value.axes else part for part in tap)) for tap in taps]
            x = _collected(x, dim, taps, shape)
            continue
        x = read(b.view(x, layout)) if is_innermost else b.reusable(x)
        x = _spread(b, x, dim, taps, shape, layout) if is_derivative else _collected(x, dim, taps, shape)
        x = read(b.view(x, order)) if is_innermost else x
    return x


def _at_tap(shape: Shape, dim: int, tap: Tap) -> list[Index]:
    indices = indices_for(shape)
    indices[dim] = values.lookup(tap.place.value)
    return indices


def _collected(x: Formula, dim: int, taps: list[Tap], shape: Shape) -> Formula:
    seen = [Formula(shape, x.at(_at_tap(shape, dim, tap))) for tap in taps]
    first, *others = (where(tap.counts, value * tap.weight, 0) for tap, value in zip(taps, seen))
    total = sum(others, first)
    is_blend = known(taps[0].weight) != 1
    # Between two equal numbers lies that number, which the rounding of their weights could miss.
    return where((seen[0] - seen[1]).eq(0), seen[0], total) if is_blend else total


def _spread(b: Builder, g: Formula, dim: int, taps: list[Tap], shape: Shape, layout: Sequence[int]) -> Formula:
    total = b.copy(scalar(0, g.dtype).expand(shape), dense_strides(shape, layout))
    for tap in taps:
        b.scatter(total, _at_tap(g.shape, dim, tap), g * tap.weight, tap.counts, "sum")
    return read(total)


def _floor_of_ratio(places: Formula, factor: int, offset: int, divisor: int) -> Formula:
    index = values.as_index(places.value)
    assert index is not None
    return Formula(
        places.shape, values.position(indexing.quotient(indexing.combine([(index, factor)], offset), divisor))
    )


# Blocks


def blocks_of(rank: int, large: Shape, small: Shape) -> tuple[Shape, list[int]] | None:
    """`large` as whole blocks, one for each element of `small`, and the dimensions that run within a block."""
    shape = list(small[:-rank])
    for whole, count in zip(large[-rank:], small[-rank:]):
        if (block := exact_quotient(whole, count)) is None:
            return None
        shape += [count, block]
    return tuple(shape), list(range(len(small) - rank + 1, len(shape), 2))


def _block_sums(b: Builder, x: Formula, shape: Shape, inner: list[int]) -> Formula:
    return b.sum(x.reshape(shape), inner).reshape(b.shape)


def repeated_in_blocks(b: Builder, x: Formula, shape: Shape, inner: list[int]) -> Formula:
    thin = [1 if dim in inner else size for dim, size in enumerate(shape)]
    return b.reusable(x).reshape(thin).expand(shape).reshape(b.shape)


# Adaptive average pooling


def _window(places: Formula, size: Size, count: Size) -> tuple[Formula, Formula]:
    """Where each pooling window starts and stops."""
    if not isinstance(size, int) or not isinstance(count, int):
        raise Decline
    return _floor_of_ratio(places, size, 0, count), _floor_of_ratio(places, size, size + count - 1, count)


def _window_taps(dtype: torch.dtype, places: Formula, size: Size, count: Size) -> list[Tap]:
    start, stop = _window(places, size, count)
    longest = max(-(-(place + 1) * size // count) - place * size // count for place in range(count))
    if longest > _MOST_TAPS:
        raise Decline
    return [Tap(minimum(start + step, size - 1), scalar(1, dtype), start + step < stop) for step in range(longest)]


def _per_element(rank: int, pooled: Formula, whole: Shape) -> Formula:
    """Divide each element by the size of its window. Taps of weight 1/n would not add up to exactly 1."""
    windows = (_window(positions(pooled.shape, dim), whole[dim], pooled.shape[dim]) for dim in range(-rank, 0))
    return pooled / reduce(operator.mul, ((stop - start).to(pooled.dtype) for start, stop in windows))


def _adaptive_average_pool(rank: int, b: Builder, x: Formula, _: object) -> Formula:
    if blocks := blocks_of(rank, x.shape, b.shape):
        return _block_sums(b, x, *blocks) / exact_quotient(x.numel, product(b.shape))
    return _per_element(rank, _resampled(b, x, [partial(_window_taps, x.widened().dtype)] * rank), x.shape)


def _adaptive_average_pool_backward(rank: int, b: Builder, g: Formula, _: Formula) -> Formula:
    if blocks := blocks_of(rank, b.shape, g.shape):
        return repeated_in_blocks(b, g, *blocks).widened() / exact_quotient(product(b.shape), g.numel)
    g = _per_element(rank, g.widened(), b.shape)
    return _resampled(b, g, [partial(_window_taps, g.dtype)] * rank)  # the windows that hold an element form one too


# Nearest-neighbour interpolation


def _require_exact_places(is_centred: bool, size: Size, count: Size, scale: Scalar | None) -> None:
    """Eager finds the nearest element in floating point, of either width. That must give what integers do."""
    factor = exact_quotient(count, size)
    if isinstance(factor, int) and factor.bit_count() == 1 and scale in (None, factor):
        return
    if not isinstance(size, int) or not isinstance(count, int) or not isinstance(scale, float | None):
        raise Decline
    places = np.arange(count)
    exact = (2 * places + is_centred) * size // (2 * count)
    for real in (np.float32, np.float64):
        step = real(1 / scale) if scale else real(size) / real(count)
        source = (places + is_centred / 2) * float(step)
        for rounded in (source, source.astype(np.float32)):
            if not np.array_equal(np.minimum(np.floor(rounded), size - 1), exact):
                raise Decline


def _nearest(is_centred: bool, is_derivative: bool, rank: int, b: Builder, x: Formula, *rest: Any) -> Formula:
    operand, result = (b.shape, x.shape) if is_derivative else (x.shape, b.shape)
    for sizes in zip(operand[-rank:], result[-rank:], rest[-rank:]):
        _require_exact_places(is_centred, *sizes)
    if blocks := blocks_of(rank, result, operand):
        return (_block_sums if is_derivative else repeated_in_blocks)(b, x, *blocks)

    def taps(places: Formula, size: Size, count: Size) -> list[Tap]:
        if not isinstance(size, int) or not isinstance(count, int):
            raise Decline
        return [Tap(_floor_of_ratio(places, 2 * size, is_centred * size, 2 * count), scalar(1, x.widened().dtype))]

    return _resampled(b, x, [taps] * rank, is_derivative)


# Linear interpolation


@cache
def _eager_rounds_once() -> bool:
    """Whether this build of PyTorch finds a place with a fused multiply-add. Far from the origin, that shows."""
    size, count = 613, 1501
    with unset_fake_temporarily():
        zigzag = torch.from_numpy(np.arange(size, dtype=np.float32) % 2).view(1, 1, size)
        found = np.array(torch.ops.aten.upsample_linear1d.default(zigzag, [count], False).flatten().tolist())
    scaled = float(np.float32(size) / np.float32(count)) * (np.arange(count) + 0.5)
    once, twice = (np.clip(np.float32(x - 0.5), 0, size - 1) for x in (scaled, scaled.astype(np.float32)))
    return bool(np.abs(1 - np.abs(once % 2 - 1) - found).sum() <= np.abs(1 - np.abs(twice % 2 - 1) - found).sum())


def multiply_add(x: Formula, y: Formula, addend: Formula | float) -> Formula:
    """As this build of PyTorch rounds `x * y + addend`, for positions that are then cut to whole numbers."""
    return apply("fma", x, y, addend) if _eager_rounds_once() else x * y + addend


def _linear_taps(
    dtype: torch.dtype, aligns_corners: bool, scale: Scalar | None, places: Formula, *sizes: Size
) -> list[Tap]:
    size, count = (scalar(size, dtype) for size in sizes)
    if aligns_corners:
        source = places.to(dtype) * ((size - 1) / maximum(count - 1, 1))
    else:
        step = scalar(1 / scale, dtype) if scale else size / count
        centre = places.to(dtype) + 0.5
        source = maximum(multiply_add(step, centre, -0.5), 0)
    is_same, last = size.eq(count), scalar(sizes[0] - 1, torch.int64)
    before = where(is_same, places, minimum(floor(source).to(torch.int64), last))
    share = where(is_same, 0, minimum(source - before.to(dtype), 1))
    return [Tap(before, 1 - share), Tap(where(is_same, before, minimum(before + 1, last)), share)]


def _linear(is_derivative: bool, rank: int, b: Builder, x: Formula, *rest: Any) -> Formula:
    aligns_corners, *scales = rest[-rank - 1 :]
    is_known = all(scale is None or isinstance(scale, float) and scale > 0 for scale in scales)
    # Eager rounds the weights of other types, and only copies a tensor that keeps its size.
    if not is_known or x.dtype not in (torch.float32, torch.float64) or x.shape == b.shape:
        raise Decline
    return _resampled(b, x, [partial(_linear_taps, x.dtype, aligns_corners, scale) for scale in scales], is_derivative)


for _rank, _is_derivative in itertools.product((1, 2, 3), (False, True)):
    _ending = f"{_rank}d_backward.default" if _is_derivative else f"{_rank}d.default"
    rule(f"upsample_nearest{_ending}")(partial(_nearest, False, _is_derivative, _rank))
    rule(f"_upsample_nearest_exact{_ending}")(partial(_nearest, True, _is_derivative, _rank))
    rule(f"upsample_{('', 'bi', 'tri')[_rank - 1]}linear{_ending}")(partial(_linear, _is_derivative, _rank))
for _rank in (2, 3):
    rule(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d_backward", unread=1)(partial(_adaptive_average_pool_backward, _rank))
