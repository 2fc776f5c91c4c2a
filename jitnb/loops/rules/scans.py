"""Running sums and products. A short one is a kernel; a long one is a routine."""

from __future__ import annotations

from functools import partial

import torch

from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, apply, positions, read, scalar, where
from jitnb.loops.ir import REDUCTIONS, BufferView
from jitnb.loops.routines import Scan
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import dense_strides, product

_SHORT = 8  # a scan written as a kernel may take quadratic time


def _scan(op: str, b: Builder, x: Formula, dim: int, **_: object) -> Formula:
    x = x.to(b.dtype)
    length = x.shape[dim] if x.ndim else 1
    if b.dtype == torch.bool:
        raise Decline
    if length == 1:
        return x
    return (_written_out if isinstance(length, int) and length <= _SHORT else _by_routine)(op, b, x, dim % x.ndim)


def _written_out(op: str, b: Builder, x: Formula, dim: int) -> Formula:
    """Every running result of a row, of which each element picks its own."""
    is_wider = b.dtype == torch.float32 and not b.is_on_gpu  # as eager accumulates
    terms, place = b.store(x).to(torch.float64 if is_wider else b.dtype).widened(), positions(x.shape, dim)
    running = result = scalar(int(op == "prod"), terms.dtype)
    for step in range(x.shape[dim]):
        running = apply(REDUCTIONS[op], running, terms.narrow(dim, step, 1))
        result = where(place.eq(step), running, result) if step else running
    return result


def _by_routine(op: str, b: Builder, x: Formula, dim: int) -> Formula:
    order = b.natural_order(x)
    sizes, place = [x.shape[each] for each in order], order.index(dim)
    shape = product(sizes[:place]), sizes[place], product(sizes[place + 1 :])
    if b.device.type != "cpu" or not (b.dtype.is_floating_point or b.dtype == torch.int64):
        raise Decline
    source = b.view(x, order)
    out = b.allocate(x.shape, x.dtype, source.strides)
    folded = [BufferView(view.buffer, shape, dense_strides(shape), view.offset) for view in (source, out)]
    b.offer(Scan(folded[0], folded[1], op))
    return read(out)


rule("cumsum.default")(partial(_scan, "sum"))
rule("cumprod.default")(partial(_scan, "prod"))
