"""Padding with a constant, a reflection or the edge; and the derivatives of the last two, which fold the margins in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from jitnb.loops import indexing, values
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, Scalar, indices_for, positions, resized, scalar, where
from jitnb.loops.ir import Index, Size
from jitnb.loops.rules.joining import all_of, overlaid, within
from jitnb.loops.rules.promotion import number_as
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import tidy

_LONG_ROW = 8  # from so many elements on, the inside of a row is better copied apart from its edges

Margins = Sequence[tuple[Size, Size]]  # before and after each of the last dimensions


def _margins(padding: Sequence[Size]) -> Margins:
    """ATen lists them from the last dimension back."""
    return list(zip(padding[::2], padding[1::2]))[::-1]


def padded(x: Formula, margins: Margins, filling: Formula | None = None) -> Formula:
    """With zeros, unless `filling` is given."""
    dims, shape = range(-len(margins), 0), x.shape
    for dim, (before, after) in zip(dims, margins):
        shape = resized(shape, dim, tidy(shape[dim] + before + after))
    indices = indices_for(shape)
    for dim, (before, _) in zip(dims, margins):
        indices[dim] = indexing.shifted(indices[dim], -before)
    inside = all_of([within(indices[dim], x.shape[dim]) for dim in dims])
    return overlaid(shape, filling or scalar(0, x.dtype), x, indices, inside)


@rule("constant_pad_nd")
def pad_with_constant(b: Builder, x: Formula, padding: Sequence[Size], value: Scalar) -> Formula:
    return padded(x, _margins(padding), number_as(b, value, b.dtype))


def _mirrored(index: Index, size: Size) -> Index:
    last = Formula((), values.position(indexing.index_of(size - 1)))
    return values.lookup((last - abs(last - abs(Formula((), values.position(index))))).value)


def _clamped(index: Index, size: Size) -> Index:
    low = values.apply("maximum", values.position(index), values.position(indexing.ZERO))
    return values.lookup(values.apply("minimum", low, values.position(indexing.index_of(size - 1))))


def _pad_from_inside(
    source: Callable[[Index, Size], Index], b: Builder, x: Formula, padding: Sequence[Size]
) -> Formula:
    indices = indices_for(b.shape)
    for back, before in enumerate(padding[::2], 1):
        indices[-back] = source(indexing.shifted(indices[-back], -before), x.shape[-back])
    whole, (before, after) = Formula(b.shape, x.at(indices)), padding[:2]
    has_long_rows = b.natural_order(x)[-1] == x.ndim - 1 and b.symbols.estimate(x.shape[-1]) >= _LONG_ROW
    if not (b.will_be_stored and has_long_rows and all(isinstance(n, int) and n > 0 for n in (before, after))):
        return whole
    indices[-1] = indices_for(shape := resized(b.shape, -1, x.shape[-1]))[-1]
    inside = indices_for(b.shape)
    inside[-1] = indexing.shifted(inside[-1], -before)
    return overlaid(b.shape, whole, Formula(shape, x.at(indices)), inside, within(inside[-1], x.shape[-1]))


def _add_reflections(b: Builder, inner: Formula, g: Formula, dim: int, before: int, after: int) -> Formula:
    place, last = indices_for(inner.shape)[dim], inner.shape[dim] - 1
    for first, count, mirror in ((1, before, 0), (last - after, after, last)):
        indices = indices_for(inner.shape)
        indices[dim] = indexing.combine([(place, -1)], 2 * mirror + before)
        is_reflected = within(indexing.shifted(place, -first), count)
        inner += overlaid(inner.shape, scalar(0, g.dtype), g, indices, is_reflected)
    return inner


def _add_to_edges(b: Builder, inner: Formula, g: Formula, dim: int, before: int, after: int) -> Formula:
    size = inner.shape[dim]
    for edge, start, count in ((0, 0, before), (size - 1, before + size, after)):
        if count:
            margin = b.store(b.sum(g.narrow(dim, start, count), [dim]))
            inner += where(positions(inner.shape, dim).eq(edge), margin, 0)
    return inner


def _fold_margins(add: Callable[..., Formula], b: Builder, g: Formula, _: Formula, padding: Sequence[Size]) -> Formula:
    if not all(isinstance(margin, int) and margin >= 0 for margin in padding):
        raise Decline
    g, margins = g.widened(), _margins(padding)
    for dim, (before, after) in zip(range(-len(margins), 0), margins):
        g = b.reusable(g)
        g = add(b, g.narrow(dim, before, b.shape[dim]), g, dim, before, after)
    return g


for _name, _source, _add in (("reflection", _mirrored, _add_reflections), ("replication", _clamped, _add_to_edges)):
    for _rank in (1, 2, 3):
        rule(f"{_name}_pad{_rank}d")(partial(_pad_from_inside, _source))
        rule(f"{_name}_pad{_rank}d_backward", unread=1)(partial(_fold_margins, _add))
