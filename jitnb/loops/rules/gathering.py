"""Reading at places that another tensor gives. Each index is checked, and clamped to keep a bad one harmless."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from jitnb.loops import values
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, Shape, apply, broadcast_shape, indices_for, minimum, scalar, where
from jitnb.loops.ir import Index, Position, Size
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import product


def checked(b: Builder, places: Formula, size: Size, wraps: bool = False) -> Formula:
    """`places` as int64, each in `range(size)`. If `wraps`, negative ones count from the end."""
    if places.dtype not in (torch.int64, torch.int32):
        raise Decline
    places = (places if isinstance(places.value, Position) else b.reusable(places)).to(torch.int64)
    if wraps:
        places = where(places < 0, places + size, places)
    is_valid = (places >= 0) & (places < size)
    b.require(is_valid, gpu_asserts=True)
    return where(is_valid, places, 0)


def spread(places: Formula, shape: Shape, start: int) -> Index:
    """`places` as an index into which the dimensions of `shape` from `start` on are fed."""
    own = indices_for(shape)[start : start + places.ndim]
    return values.lookup(places.at(own))


def _gathered(b: Builder, x: Formula, indices: Sequence[Index]) -> Formula:
    is_growing = b.symbols.estimate(product(b.shape)) > b.symbols.estimate(x.numel)
    return Formula(b.shape, (b.reusable(x) if is_growing else x).at(indices))


def along(b: Builder, x: Formula, dim: int, places: Formula, shape: Shape, wraps: bool = False) -> list[Index]:
    """Indices into `x` for a tensor of `shape`, whose dimensions from `dim` on run through `places`."""
    if not x.ndim:
        raise Decline
    dim, indices = dim % x.ndim, indices_for(shape)
    places = checked(b, places, x.shape[dim], wraps)
    if dim == x.ndim - 1:  # every row goes through them all
        places = b.broadcastable(places, shape)
    found = spread(places, shape, dim)
    return [*indices[:dim], found, *indices[dim + places.ndim :]]


def elementwise(b: Builder, x: Formula, dim: int, places: Formula) -> list[Index]:
    """Indices into `x` for each element of `places`, which gives the one along `dim`."""
    if not x.ndim or places.ndim != x.ndim:
        raise Decline
    indices = indices_for(places.shape)
    indices[dim] = values.lookup(checked(b, places, x.shape[dim]).value)
    return indices


def subscripted(b: Builder, x: Formula, subscripts: Sequence[Formula | None]) -> tuple[Shape, list[Index]]:
    """The shape of `x[subscripts]`, and the indices into `x` of each of its elements."""
    given = {dim: places for dim, places in enumerate(subscripts) if places is not None}
    if not given:
        raise Decline
    common = broadcast_shape(list(given.values()))
    # As in NumPy, the subscripts' dimensions stand where they were if those are adjacent, and otherwise first.
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    kept = [size for dim, size in enumerate(x.shape) if dim not in given]
    shape = (*kept[:start], *common, *kept[start:])
    others = indices_for(shape)
    del others[start : start + len(common)]
    found = {dim: checked(b, places, x.shape[dim], wraps=True).expand(common) for dim, places in given.items()}
    return shape, [spread(found[dim], shape, start) if dim in found else others.pop(0) for dim in range(x.ndim)]


@rule("embedding", can_raise=True)
def embedding(b: Builder, table: Formula, ids: Formula, *_: object) -> Formula:
    return _gathered(b, table, along(b, table, 0, ids, b.shape))


@rule("index_select.default", can_raise=True)
def index_select(b: Builder, x: Formula, dim: int, places: Formula) -> Formula:
    return _gathered(b, x, along(b, x, dim, places.reshape([places.numel]), b.shape))


@rule("gather.default", can_raise=True)
def gather(b: Builder, x: Formula, dim: int, places: Formula, sparse_grad: bool) -> Formula:
    return _gathered(b, x, elementwise(b, x, dim, places))


@rule("take", can_raise=True)
def take(b: Builder, x: Formula, places: Formula) -> Formula:
    flat = x.reshape([x.numel])
    return _gathered(b, flat, along(b, flat, 0, places, b.shape, wraps=True))


@rule("index.Tensor _unsafe_index.Tensor", can_raise=True)
def index(b: Builder, x: Formula, subscripts: Sequence[Formula | None]) -> Formula:
    shape, indices = subscripted(b, x, subscripts)
    if shape != b.shape:
        raise Decline
    return _gathered(b, x, indices)


@rule("bucketize.Tensor")
def bucketize(b: Builder, x: Formula, boundaries: Formula, right: bool, **_: object) -> Formula:
    """Eager's binary search, written out, which gives its answer even for NaNs and for boundaries out of order."""
    count = boundaries.numel
    if boundaries.ndim != 1 or not isinstance(count, int) or x.dtype != boundaries.dtype:
        raise Decline
    x, boundaries = b.reusable(x).widened(), b.store(boundaries).widened()
    start, stop = scalar(0, torch.int64), scalar(count, torch.int64)
    for _step in range(count.bit_length()):
        middle = apply("shr", start + stop, 1)
        boundary = Formula(middle.shape, boundaries.at([values.lookup(minimum(middle, count - 1).value)]))
        is_beyond = (start < stop) & ~(boundary > x if right else boundary >= x)
        start, stop = where(is_beyond, middle + 1, start), where(is_beyond, stop, middle)
    return start


@rule("searchsorted.Tensor")
def searchsorted(
    b: Builder, boundaries: Formula, x: Formula, right: bool, side: object, sorter: Formula | None, **_: object
) -> Formula:
    if sorter is not None or side is not None:
        raise Decline
    return bucketize(b, x, boundaries, right)
