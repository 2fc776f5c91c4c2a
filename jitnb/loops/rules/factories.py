"""Tensors made from nothing but numbers."""

from __future__ import annotations

from typing import Any

import torch

from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, Operand, positions, scalar, where
from jitnb.loops.ir import Size
from jitnb.loops.rules.promotion import number_as
from jitnb.loops.rules.resampling import multiply_add
from jitnb.loops.rules.table import rule


@rule("zeros empty.memory_format empty_strided")
@rule("zeros_like new_zeros zero empty_like new_empty new_empty_strided", unread=0)
def zeros(b: Builder, *_: object, **__: object) -> Formula:
    return scalar(0, b.dtype)


@rule("ones")
@rule("ones_like new_ones", unread=0)
def ones(b: Builder, *_: object, **__: object) -> Formula:
    return scalar(1, b.dtype)


@rule("full.default scalar_tensor")
@rule("full_like new_full fill", unread=0)
def full(b: Builder, *args: Any, **_: object) -> Formula:
    return args[-1] if isinstance(args[-1], Formula) else number_as(b, args[-1], b.dtype)


@rule("arange")
def arange(b: Builder, *bounds: Any, **_: object) -> Formula:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not b.dtype.is_floating_point and any(isinstance(bound, float) for bound in bounds):
        raise Decline
    real = torch.promote_types(b.dtype, torch.float32) if b.is_on_gpu else torch.float64  # as in eager
    dtype = real if b.dtype.is_floating_point else torch.int64
    steps = positions(b.shape, 0).to(dtype) * step
    return steps if start == 0 and dtype == torch.int64 else steps + start


@rule("linspace.default")
def linspace(b: Builder, start: Operand, end: Operand, count: Size, **_: object) -> Formula:
    if b.dtype not in (torch.float32, torch.float64):
        raise Decline
    start, end, place = scalar(start, b.dtype), scalar(end, b.dtype), positions(b.shape, 0)
    if count == 1:
        return start
    # Each half is counted from its own end, so that both ends are exact.
    step, is_early = (end - start) / (count - 1), place * 2 + 1 < count
    steps = where(is_early, place, place - (count - 1)).to(b.dtype)
    return multiply_add(step, steps, where(is_early, start, end))


@rule("eye")
def eye(b: Builder, *_: object, **__: object) -> Formula:
    return positions(b.shape, 0).eq(positions(b.shape, 1))
