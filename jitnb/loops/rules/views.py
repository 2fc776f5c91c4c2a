"""Views and other rearrangements. They move no data: each only rewrites a formula's indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitnb.deferred import sympy
from jitnb.loops import indexing
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, indices_for, positions, where
from jitnb.loops.ir import Size
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import exact_quotient, surely_at_most, tidy


def wrapped(b: Builder, place: Size, size: Size) -> Size:
    """A subscript, counted from the end if it is negative."""
    if surely_at_most(0, place):
        return place
    if surely_at_most(place, -1):
        return tidy(place + size)
    return b.symbols.polynomial(place + size * sympy.Min(1, sympy.Max(0, -place)))


def slice_start(b: Builder, start: Size | None, size: Size) -> Size:
    """Where a slice that is not empty begins."""
    place = wrapped(b, start or 0, size)
    return place if surely_at_most(0, place) else b.symbols.polynomial(sympy.Max(place, 0))


@rule("alias detach lift_fresh", is_view=True)
@rule("clone _to_copy lift_fresh_copy alias_copy detach_copy")
def identity(b: Builder, x: Formula, **_: object) -> Formula:
    return x


@rule("copy.default", unread=0)
def overwrite(b: Builder, _: Formula, source: Formula, non_blocking: bool) -> Formula:
    return source


def _view(names: str) -> Any:
    """Register a view, and its twin that returns a copy."""
    twins = " ".join(name.replace(".", "_copy.") if "." in name else f"{name}_copy" for name in names.split())
    return lambda function: rule(twins)(rule(names, is_view=True)(function))


@_view("view.default _unsafe_view squeeze unsqueeze _reshape_alias")
def reshape(b: Builder, x: Formula, *_: object) -> Formula:
    return x.reshape(b.shape)


@_view("expand")
def expand(b: Builder, x: Formula, *_: object, **__: object) -> Formula:
    return x.expand(b.shape)


@_view("permute")
def permute(b: Builder, x: Formula, order: Sequence[int]) -> Formula:
    return x.permute([dim % x.ndim for dim in order])


@_view("t transpose.int")
def transpose(b: Builder, x: Formula, first: int = 0, second: int = -1) -> Formula:
    return x.transpose(first, second) if x.ndim > 1 else x


@_view("select.int")
def select(b: Builder, x: Formula, dim: int, place: Size) -> Formula:
    indices = indices_for(b.shape)
    indices.insert(dim % x.ndim, indexing.index_of(wrapped(b, place, x.shape[dim])))
    return Formula(b.shape, x.at(indices))


@_view("slice.Tensor")
def slice_(b: Builder, x: Formula, dim: int, start: Size | None, end: Size | None, step: Size) -> Formula:
    return x.narrow(dim, slice_start(b, start, x.shape[dim]), b.shape[dim], step)


@_view("split_with_sizes unsafe_split_with_sizes")
def split_with_sizes(b: Builder, x: Formula, sizes: Sequence[Size], dim: int) -> list[Formula]:
    return [x.narrow(dim, tidy(sum(sizes[:i])), size) for i, size in enumerate(sizes)]


@_view("split.Tensor unsafe_split.Tensor")
def split(b: Builder, x: Formula, size: Size, dim: int) -> list[Formula]:
    count = -(-b.symbols.estimate(x.shape[dim]) // b.symbols.estimate(size))  # capture has guarded the count
    return split_with_sizes(b, x, [size] * (count - 1) + [tidy(x.shape[dim] - size * (count - 1))], dim)


@_view("unbind.int")
def unbind(b: Builder, x: Formula, dim: int) -> list[Formula]:
    return [select(b, x, dim, place) for place in range(b.symbols.estimate(x.shape[dim]))]


@_view("diagonal.default")
def diagonal(b: Builder, x: Formula, offset: int, first: int, second: int) -> Formula:
    *others, along = indices_for(b.shape)
    placed = {
        first % x.ndim: indexing.shifted(along, max(-offset, 0)),
        second % x.ndim: indexing.shifted(along, max(offset, 0)),
    }
    return Formula(b.shape, x.at([placed.get(dim) or others.pop(0) for dim in range(x.ndim)]))


@_view("unfold")
def unfold(b: Builder, x: Formula, dim: int, size: int, step: int) -> Formula:
    *indices, within = indices_for(b.shape)
    if x.ndim:
        indices[dim] = indexing.combine([(indices[dim], step), (within, 1)])
    return Formula(b.shape, b.reusable(x).at(indices))


@rule("flip")
def flip(b: Builder, x: Formula, dims: Sequence[int]) -> Formula:
    for dim in dims if x.ndim else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@rule("roll")
def roll(b: Builder, x: Formula, shifts: Sequence[Size], dims: Sequence[int]) -> Formula:
    if not dims:
        return roll(b, x.reshape([x.numel]), shifts, [0]).reshape(x.shape)
    indices = indices_for(x.shape)
    for shift, dim in zip(shifts, dims):
        size = x.shape[dim]
        ahead = -shift % size if isinstance(size + shift, int) else b.symbols.polynomial(sympy.Mod(-shift, size))
        indices[dim] = indexing.remainder(indexing.shifted(indices[dim], ahead), size)
    return Formula(x.shape, x.at(indices))


@rule("repeat")
def repeat(b: Builder, x: Formula, repeats: Sequence[Size]) -> Formula:
    indices = indices_for(b.shape)[len(b.shape) - x.ndim :]
    x = b.broadcastable(x, b.shape)
    return Formula(b.shape, x.at([indexing.remainder(index, size) for index, size in zip(indices, x.shape)]))


@rule("pixel_shuffle")
def pixel_shuffle(b: Builder, x: Formula, factor: int) -> Formula:
    *_, height, width = x.shape
    planes = exact_quotient(x.numel, tidy(height * width * factor * factor))
    if planes is None:
        raise Decline
    return x.reshape([planes, factor, factor, height, width]).permute([0, 3, 1, 4, 2]).reshape(b.shape)


@rule("pixel_unshuffle")
def pixel_unshuffle(b: Builder, x: Formula, factor: int) -> Formula:
    *leading, height, width = (*x.shape[:-2], *b.shape[-2:])
    n = len(leading)
    return (
        x.reshape([*leading, height, factor, width, factor])
        .permute([*range(n), n + 1, n + 3, n, n + 2])
        .reshape(b.shape)
    )


@rule("channel_shuffle")
def channel_shuffle(b: Builder, x: Formula, groups: Size) -> Formula:
    if (channels := exact_quotient(x.shape[1], groups)) is None:
        raise Decline
    return x.reshape([x.shape[0], groups, channels, *x.shape[2:]]).transpose(1, 2).reshape(x.shape)


@rule("tril")
def lower_triangle(b: Builder, x: Formula, diagonal: Size) -> Formula:
    return where(positions(x.shape, -1) - positions(x.shape, -2) <= diagonal, x, 0)


@rule("triu")
def upper_triangle(b: Builder, x: Formula, diagonal: Size) -> Formula:
    return where(positions(x.shape, -1) - positions(x.shape, -2) >= diagonal, x, 0)
