"""Questions about the nodes of an ATen graph that every step of this stage asks, and an interpreter."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from jitnb.graphs.notes import is_backward as is_backward
from jitnb.graphs.notes import notes, value_of
from jitnb.graphs.operators import by_name, defaults_of, is_random
from jitnb.torch_private import SYMBOLIC, LazyGraphModule, OpOverload

aten = torch.ops.aten
value = value_of


# These share memory with their argument, though their schemas do not say so.
_UNDECLARED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}

_FILLS = {aten.empty, aten.empty_like, aten.empty_strided, aten.zeros, aten.ones, aten.full, aten.copy}


def is_number(node: fx.Node) -> bool:
    return isinstance(value(node), (*SYMBOLIC, int, float))


def is_float(node: fx.Node) -> bool:
    return isinstance(value(node), (torch.SymFloat, float))


def device_of(node: fx.Node) -> Any:
    fake = value(node)
    return getattr(fake[0] if isinstance(fake, (tuple, list)) else fake, "device", None)


def is_tensor(node: fx.Node) -> bool:
    return isinstance(value(node), torch.Tensor)


def is_dense(node: fx.Node) -> bool:
    """Whether a tensor's elements fill its memory, in any order. Asking adds no guard."""
    fake, extent = value(node), 1
    for stride, size in sorted(zip(fake.stride(), fake.shape), key=lambda pair: tuple(map(hint, pair))):
        if not surely_equal([size], [1]) and not surely_equal([stride], [extent]):
            return False
        extent *= size
    return True


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target in _UNDECLARED_VIEWS)


def has_effect(node: fx.Node) -> bool:
    """Whether the node must run exactly once, in its turn: it draws random numbers or checks something."""
    if notes(node).is_effect or not is_random(op := node.target):
        return notes(node).is_effect
    return (defaults_of(op) | by_name(op, node.args, node.kwargs)).get("dropout_p") != 0  # attention seldom draws


def cannot_raise(node: fx.Node) -> bool:
    if node.target is operator.getitem or is_view(node) or isinstance(value(node), torch.SymInt):
        return not has_effect(node)
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) and is_tensor(node):
        return value(node).is_floating_point()
    return getattr(node.target, "overloadpacket", None) in _FILLS


def cloned_value(node: fx.Node) -> torch.Tensor:
    with value(node).fake_mode:  # outside its mode, a fake makes torch import DTensor
        return value(node).detach().clone()


def storage_owner(node: fx.Node) -> fx.Node:
    """The node whose memory `node` views, or `node` itself."""
    while is_view(node):
        node = node.args[0]
    return node


def hint(size: int | torch.SymInt) -> int:
    """A size's value at the call being compiled. Reading it adds no guard."""
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def byte_count(fake: object) -> int:
    if isinstance(fake, (tuple, list)):
        return sum(map(byte_count, fake))
    return math.prod(map(hint, fake.shape)) * fake.element_size() if isinstance(fake, torch.Tensor) else 0


def ample_storage(device: torch.device) -> torch.Tensor:
    """Bytes in which any view fits. Call it under a fake mode, where they cost nothing."""
    return torch.empty(1 << 56, dtype=torch.uint8, device=device)


def surely_equal(first: Sequence[int | torch.SymInt], second: Sequence[int | torch.SymInt]) -> bool:
    """Whether two lists of sizes are equal for every value of their symbols. Asking adds no guard."""

    def expressions(sizes: Sequence[int | torch.SymInt]) -> list[Any]:
        return [size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes]

    return expressions(first) == expressions(second)


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])


def ancestors(
    roots: Iterable[object], sources: Callable[[fx.Node], Iterable[fx.Node]] = lambda node: node.all_input_nodes
) -> set[fx.Node]:
    """The nodes among `roots`, and all that they read."""
    pending = [root for root in roots if isinstance(root, fx.Node)]
    found = set(pending)
    while pending:
        fresh = [source for source in sources(pending.pop()) if source not in found]
        found.update(fresh)
        pending += fresh
    return found


def as_module(graph: fx.Graph) -> fx.GraphModule:
    """A module whose Python code is generated only if it is called or printed."""
    return LazyGraphModule(torch.nn.Module(), graph)


def run_node(node: fx.Node, values: Mapping[fx.Node, object]) -> Any:
    """Run one node that is neither input nor output on the `values` of its arguments."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_function":
        return node.target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    attribute = operator.attrgetter(node.target)(node.graph.owning_module)
    return attribute if node.op == "get_attr" else attribute(*args, **kwargs)
