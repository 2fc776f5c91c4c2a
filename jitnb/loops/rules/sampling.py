"""`multinomial`, as eager computes it: each category draws a waiting time, and the largest `weight / time` wins."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import fx

from jitnb.graphs.notes import value_of
from jitnb.graphs.operators import Draw
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, read, scalar
from jitnb.loops.ir import Size
from jitnb.loops.rules.reductions import extreme
from jitnb.loops.rules.sorting import topk
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import dense_strides
from jitnb.torch_private import unset_fake_temporarily

_MOST_CATEGORIES = 2**24  # eager refuses more


@cache
def _eager_races() -> bool:
    """Whether this build of PyTorch draws in that way."""
    with unset_fake_temporarily():
        ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
        weights = torch.arange(1, 65, dtype=torch.float32, device="cpu").view(8, 8)
        winners = (weights / torch.empty_like(weights).exponential_(generator=ours)).argmax(1, keepdim=True)
        is_same = torch.equal(winners, weights.multinomial(1, generator=theirs))
        return is_same and torch.equal(ours.get_state(), theirs.get_state())


def _is_race(node: fx.Node) -> bool:
    """Several draws with replacement are made in another way."""
    weights, count, *replaces = node.args
    is_plain = value_of(weights).is_cpu and value_of(weights).is_floating_point() and not node.kwargs
    return is_plain and isinstance(count, int) and (count == 1 or (count > 1 and not any(replaces)))


@rule("multinomial.default", can_raise=True, draws=True, applies=_is_race)
def multinomial(b: Builder, weights: Formula, count: Size, *_: object, **__: object) -> Formula:
    shape, strides = weights.shape, list(map(b.symbols.estimate, b.symbols.strides(value_of(b.node.args[0]))))
    is_by_rows = weights.ndim == 1 or (weights.ndim == 2 and (shape[0] == 1 or strides[0] > strides[1] > 0))
    if not is_by_rows or not _eager_races():  # eager draws in the order of the weights' memory
        raise Decline
    dtype, weights = weights.dtype, b.reusable(weights).widened()
    categories = scalar(shape[-1], torch.int64)
    b.require((categories >= count) & (categories <= _MOST_CATEGORIES))
    b.require((weights >= 0) & (weights < math.inf))
    b.require(b.reduce("max", weights, [-1]) > 0)
    layout = list(shape), list(dense_strides(shape)), dtype, b.device
    times = b.call(Draw(torch.ops.aten.exponential_.default), layout, shape, dtype, draws=True)
    speeds = (weights / read(times).widened()).to(dtype)
    return (extreme("max", b, speeds, -1, True) if count == 1 else topk(b, speeds, count, -1, True, True))[1]
