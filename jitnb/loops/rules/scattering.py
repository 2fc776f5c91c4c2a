"""Writing at places that another tensor gives: copy the base, and then overwrite or add to parts of the copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, Operand, Scalar, indices_for, read, resized, scalar, where
from jitnb.loops.ir import Index, Load, Size, all_values
from jitnb.loops.rules.arithmetic import divide
from jitnb.loops.rules.gathering import along, elementwise, subscripted
from jitnb.loops.rules.promotion import number_as
from jitnb.loops.rules.table import rule
from jitnb.loops.values import HALVES, identity


def scattered(
    b: Builder, base: Formula, indices: Sequence[Index], source: Formula, add: bool, mask: Formula | None = None
) -> Formula:
    if add and b.dtype in (*HALVES, torch.bool):
        raise Decline  # a kernel does no arithmetic in these types
    source = _ready(b, source.to(b.dtype), base)
    result = b.copy(base.expand(b.shape))
    b.scatter(result, indices, source, mask, "sum" if add else "")
    return read(result)


def _ready(b: Builder, source: Formula, base: Formula) -> Formula:
    """A source that reads the base is stored first, since the base's memory may be taken over."""
    home = base.as_view()
    loads = (value for value in all_values([source.value]) if isinstance(value, Load))
    return read(b.copy(source)) if home and any(load.buffer is home.buffer for load in loads) else source


def _source(b: Builder, source: Operand) -> Formula:
    return source if isinstance(source, Formula) else number_as(b, source, b.dtype)


def _scatter(add: bool, b: Builder, x: Formula, dim: int, places: Formula, source: Operand) -> Formula:
    indices, source = elementwise(b, x, dim, places), _source(b, source)
    corner = source.at(indices_for(places.shape)) if source.ndim else source.value
    return scattered(b, x, indices, Formula(places.shape, corner), add)


rule("scatter.src scatter.value", can_raise=True)(partial(_scatter, False))
rule("scatter_add.default", can_raise=True)(partial(_scatter, True))


@rule("scatter_reduce.two", can_raise=True)
def scatter_reduce(
    b: Builder, x: Formula, dim: int, places: Formula, source: Formula, how: str, include_self: bool
) -> Formula:
    reduction = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}.get(how)
    if reduction is None or b.dtype in (*HALVES, torch.bool) or not source.ndim:
        raise Decline
    indices, corner = elementwise(b, x, dim, places), Formula(places.shape, source.at(indices_for(places.shape)))
    everywhere = lambda number: scalar(number, b.dtype).expand(places.shape)
    corner, result = _ready(b, corner, x), b.copy(x)
    if not include_self:
        b.scatter(result, indices, everywhere(identity(reduction, b.dtype)), None, "")
    b.scatter(result, indices, corner, None, reduction)
    if how != "mean":
        return read(result)
    counts = scattered(b, scalar(int(include_self), b.dtype), indices, everywhere(1), add=True)
    return divide(b, read(result), where(counts.eq(0), 1, counts), None if b.dtype.is_floating_point else "floor")


def _write_slices(
    b: Builder, x: Formula, dim: int, places: Formula, source: Operand, add: bool, wraps: bool
) -> Formula:
    if not x.ndim:
        raise Decline
    shape = resized(x.shape, dim, places.numel)
    indices, source = along(b, x, dim, places.reshape([places.numel]), shape, wraps), _source(b, source)
    return scattered(b, x, indices, source.expand(shape), add)


rule("index_copy.default", can_raise=True)(partial(_write_slices, add=False, wraps=False))
rule("index_fill.int_Scalar index_fill.int_Tensor", can_raise=True)(partial(_write_slices, add=False, wraps=True))


@rule("index_add.default", can_raise=True)
def index_add(b: Builder, x: Formula, dim: int, places: Formula, source: Formula, alpha: Scalar) -> Formula:
    return _write_slices(b, x, dim, places, source * number_as(b, alpha, b.dtype), add=True, wraps=False)


@rule("index_put.default _unsafe_index_put", can_raise=True)
def index_put(b: Builder, x: Formula, subscripts: Sequence[Formula | None], source: Formula, add: bool) -> Formula:
    mask = subscripts[0]
    if len(subscripts) == 1 and mask is not None and mask.dtype == torch.bool and source.numel == 1:
        mask, source = mask.reshape((*mask.shape, *[1] * (x.ndim - mask.ndim))), source.reshape(()).to(b.dtype)
        return where(mask, x.widened() + source.widened() if add else source.widened(), x.widened())
    shape, indices = subscripted(b, x, subscripts)
    source = source.reshape(source.shape[max(0, source.ndim - len(shape)) :])
    if any(size not in (1, wanted) for size, wanted in zip(reversed(source.shape), reversed(shape))):
        raise Decline  # tracing does not check this, and eager says what is wrong
    return scattered(b, x, indices, source.expand(shape), add)


@rule("embedding_dense_backward")
def embedding_backward(b: Builder, g: Formula, ids: Formula, count: Size, padding: Size, by_frequency: bool) -> Formula:
    if by_frequency:
        raise Decline
    table = scalar(0, b.dtype).expand(b.shape)
    mask = None if padding == -1 else ids.to(torch.int64).ne(padding).unsqueeze(-1)
    return scattered(b, table, along(b, table, 0, ids, g.shape), g, add=True, mask=mask)
