"""How a forward value is computed again in the backward: from what, and at what price."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from jitnb.autograd import nodes, tuning
from jitnb.autograd.nodes import aten, byte_count, storage_owner, value
from jitnb.graphs.notes import fill_in, notes
from jitnb.torch_private import OpOverload

# Operators that the loops stage fuses, with the price of recomputing them for each byte that they touch.
_FUSED = {
    **dict.fromkeys(
        [
            *(aten._to_copy, aten.copy, aten.clone, aten.where, aten.masked_fill, aten.lerp, aten.tril, aten.triu),
            *(aten.full, aten.zeros, aten.ones, aten.full_like, aten.zeros_like, aten.ones_like, aten.scalar_tensor),
            *(aten.arange, aten.empty_strided, aten.empty_like),
            *(aten.gelu, aten.silu, aten.elu, aten.mish, aten.softplus, aten.leaky_relu, aten.hardtanh),
            *(aten.hardswish, aten.hardsigmoid, aten.flip, aten.roll, aten.repeat, aten.constant_pad_nd),
        ],
        tuning.POINTWISE_PRICE,
    ),
    **dict.fromkeys([aten.cat, aten.stack, aten.slice_scatter, aten.select_scatter], tuning.REDUCTION_PRICE),
    **dict.fromkeys(
        [aten.sum, aten.mean, aten.amax, aten.amin, aten.var, aten.linalg_vector_norm], tuning.REDUCTION_PRICE
    ),
    **dict.fromkeys(
        [aten._softmax, aten._log_softmax, aten._safe_softmax, aten.max_pool2d_with_indices], tuning.REDUCTION_PRICE
    ),
    **dict.fromkeys([aten.native_layer_norm, aten.native_group_norm, aten.native_batch_norm], tuning.REDUCTION_PRICE),
}


def price(node: fx.Node, library_price: float) -> float:
    """The time that recomputing takes, as the number of saved bytes that it is worth."""
    rate = _fused_rate(node) or library_price
    read = [min(byte_count(value(source)), byte_count(value(storage_owner(source)))) for source in sources(node)]
    return rate * max(1, byte_count(value(node)), *read)


def _fused_rate(node: fx.Node) -> float | None:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and "special" not in node.target.__name__
    if is_pointwise or is_normalised(node):
        return tuning.POINTWISE_PRICE
    return _FUSED.get(getattr(node.target, "overloadpacket", None))


def is_fused(node: fx.Node) -> bool:
    """Whether it, or a result of it, is cheap enough to be recomputed without a memory budget."""
    return _fused_rate(node) is not None or any(map(is_normalised, node.users))


def is_normalised(node: fx.Node) -> bool:
    """Whether this is the result of a batch norm in training, whose statistics are precise enough to redo it from."""
    if node.target is not operator.getitem or node.args[1] != 0:
        return False
    norm = node.args[0]
    return (
        norm.target is aten._native_batch_norm_legit_functional.default
        and value(norm)[1].dtype == value(node).dtype
        and value(node).element_size() >= 4
        and nodes.surely_equal(value(node).stride(), value(norm.args[0]).stride())
        and None not in _statistics(norm)
    )


def _statistics(norm: fx.Node) -> list[fx.Node | None]:
    picked = {user.args[1]: user for user in norm.users if user.target is operator.getitem}
    return [picked.get(1), picked.get(2)]


def _normalising_arguments(node: fx.Node) -> list[Any]:
    norm = node.args[0]
    return [*norm.args[:3], *_statistics(norm)]


def sources(node: fx.Node) -> list[fx.Node]:
    """Batch norm is redone from its saved statistics, since that is pointwise and leaves the running ones alone."""
    if is_normalised(node):
        return [source for source in _normalising_arguments(node) if source is not None]
    return node.all_input_nodes


def normalise_again(graph: fx.Graph, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    def call(op: OpOverload, *args: object) -> fx.Node:
        step = graph.create_node("call_function", op, args, name=f"{node.name}_{op.overloadpacket.__name__}")
        fake = op(*fx.node.map_arg(args, lambda source: value(source).detach()))
        return fill_in(step, fake, notes(node)._replace(is_recomputed=True, forward_node=node))

    def by_channel(vector: fx.Node) -> fx.Node:
        for _ in range(value(node).dim() - 2):
            vector = call(aten.unsqueeze.default, vector, -1)
        return vector

    x, weight, bias, mean, inverse_deviation = map(copies.get, _normalising_arguments(node))
    assert mean is not None and inverse_deviation is not None
    scale = inverse_deviation if weight is None else call(aten.mul.Tensor, inverse_deviation, weight)
    result = call(aten.mul.Tensor, call(aten.sub.Tensor, x, by_channel(mean)), by_channel(scale))
    return result if bias is None else call(aten.add.Tensor, result, by_channel(bias))
