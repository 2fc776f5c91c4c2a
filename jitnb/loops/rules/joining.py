"""Tensors put together from pieces: concatenation, and the functional forms of writing to a slice.

There are two ways. Masked reads keep the result a formula, which fuses, but every point evaluates every piece. Writing
each piece to its place costs memory, but no masks.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from jitnb.loops import indexing, values
from jitnb.loops.builder import CHEAP, Builder
from jitnb.loops.formulas import Formula, Shape, indices_for, read, scalar, where
from jitnb.loops.ir import BufferView, Index, Load, Size, Value, all_values
from jitnb.loops.rules.table import rule
from jitnb.loops.rules.views import slice_start, wrapped
from jitnb.loops.sizes import dense_strides, tidy

_MOST_MASKED_PIECES = 4
_SHORT_ROW = 256  # elements
_SMALL_SHARE = 8  # a piece this many times smaller than the whole is written in place


def within(index: Index, size: Size) -> Value:
    place, zero, end = (values.position(indexing.index_of(item)) for item in (index, 0, size))
    return values.apply("and", values.apply("le", zero, place), values.apply("lt", place, end))


def all_of(conditions: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(values.apply, "and"), conditions, values.TRUE)


def overlaid(shape: Shape, base: Formula, piece: Formula, indices: Sequence[Index], inside: Value) -> Formula:
    """`piece` at `indices` where `inside` holds, and `base` elsewhere."""
    return where(Formula(shape, inside), Formula(shape, piece.to(base.dtype).at(indices, inside)), base)


def placed(b: Builder, base: Formula, piece: Formula, dim: int, start: Size, step: Size = 1) -> Formula:
    """`base`, with `piece` in the slice of `dim` that begins at `start`."""
    estimate = b.symbols.estimate
    if base.value.axes and estimate(piece.numel) * _SMALL_SHARE <= estimate(base.numel):
        piece = read(b.copy(piece))  # so that it is ready before the base's memory is taken over
        whole = b.copy(base)
        b.write(_region(whole, piece.shape, dim, start, step), piece)
        return read(whole)
    indices = indices_for(b.shape)
    gap = indexing.shifted(indices[dim], -start)
    indices[dim] = indexing.quotient(gap, step)
    is_on_step = values.apply("eq", values.position(indexing.remainder(gap, step)), values.position(indexing.ZERO))
    inside = all_of([within(gap, tidy(piece.shape[dim] * step)), is_on_step])
    return overlaid(b.shape, base, b.reusable(piece), indices, inside)


def _region(whole: BufferView, shape: Shape, dim: int, start: Size, step: Size = 1) -> BufferView:
    strides = list(whole.strides)
    strides[dim] = tidy(strides[dim] * step)
    return replace(whole, shape=shape, strides=tuple(strides), offset=tidy(start * whole.strides[dim]))


@rule("cat.default")
def concatenate(b: Builder, pieces: Sequence[Formula], dim: int) -> Formula:
    pieces = [piece.to(b.dtype) for piece in pieces]
    starts = [0]
    for piece in pieces:
        starts.append(tidy(starts[-1] + piece.shape[dim]))
    is_light = len(pieces) <= _MOST_MASKED_PIECES and sum(map(b.cost, pieces)) <= 2 * CHEAP
    # Written apart, the pieces of short rows would each touch all the memory. The shortest rows need no masks.
    length, order = b.shape[dim], b.natural_order(pieces[0])
    loads = (value for value in all_values([piece.value for piece in pieces]) if isinstance(value, Load))
    are_given = all(load.buffer in b.foreign for load in loads)  # or else a step could write its result in place
    longest = _SHORT_ROW if are_given else _MOST_MASKED_PIECES
    is_short_row = isinstance(length, int) and length <= longest and order[-1] == dim % len(b.shape) > 0
    if len(pieces) == 1 or (is_light and (is_short_row or not b.will_be_stored)):
        result = None
        for piece, start in zip(pieces, starts):
            indices = indices_for(b.shape)
            indices[dim] = indexing.shifted(indices[dim], -start)
            inside = within(indices[dim], piece.shape[dim]) if len(pieces) > 1 else values.TRUE
            part = Formula(b.shape, piece.at(indices, inside))
            result = part if result is None else where(Formula(b.shape, inside), part, result)
        assert result is not None
        return result
    whole = b.allocate(b.shape, b.dtype, dense_strides(b.shape, order))
    b.pieced.add(whole.buffer)
    of_all = b.sources
    for piece, start, sources in zip(pieces, starts[:-1], b.piece_sources or [of_all] * len(pieces), strict=True):
        b.sources = sources  # or the report would name every piece's nodes for each piece's kernel
        b.write(_region(whole, piece.shape, dim, start), piece)
    b.sources = of_all
    return read(whole)


@rule("stack")
def stack(b: Builder, pieces: Sequence[Formula], dim: int) -> Formula:
    return concatenate(b, [piece.unsqueeze(dim) for piece in pieces], dim)


@rule("slice_scatter")
def slice_scatter(
    b: Builder, base: Formula, piece: Formula, dim: int, start: Size | None, end: Size | None, step: Size
) -> Formula:
    return placed(b, base, piece, dim, slice_start(b, start, b.shape[dim]), step)


@rule("select_scatter")
def select_scatter(b: Builder, base: Formula, piece: Formula, dim: int, place: Size) -> Formula:
    return placed(b, base, piece.unsqueeze(dim), dim, wrapped(b, place, b.shape[dim]))


@rule("slice_backward")
def slice_backward(
    b: Builder, g: Formula, _: object, dim: int, start: Size | None, end: Size | None, step: Size
) -> Formula:
    return slice_scatter(b, scalar(0, b.dtype), g, dim, start, end, step)


@rule("select_backward")
def select_backward(b: Builder, g: Formula, _: object, dim: int, place: Size) -> Formula:
    return select_scatter(b, scalar(0, b.dtype), g, dim, place)


@rule("diagonal_scatter")
def diagonal_scatter(b: Builder, base: Formula, piece: Formula, offset: int, first: int, second: int) -> Formula:
    indices = indices_for(b.shape)
    row, column = indices[first], indices[second]
    others = [index for dim, index in enumerate(indices) if dim not in (first % len(indices), second % len(indices))]
    inside = values.apply("eq", values.position(indexing.shifted(row, offset)), values.position(column))
    piece, place = b.store(piece).to(base.dtype), row if offset >= 0 else column
    on_diagonal = Formula(b.shape, piece.at([*others, place], within(place, piece.shape[-1])))
    return where(Formula(b.shape, inside), on_diagonal, base)


@rule("diag_embed")
def diag_embed(b: Builder, x: Formula, offset: int, first: int, second: int) -> Formula:
    return diagonal_scatter(b, scalar(0, b.dtype), x, offset, first, second)


@rule("diagonal_backward")
def diagonal_backward(b: Builder, g: Formula, _: object, offset: int, first: int, second: int) -> Formula:
    return diag_embed(b, g, offset, first, second)
