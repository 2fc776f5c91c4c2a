"""Divides eager's autograd graph into stages: groups of nodes that can each run as one node of the engine.

With one node for a whole graph, `backward()` on one output would free what another needs, an unused output would
add zeros or NaNs to the gradients, and a hook on a returned intermediate would miss what flows through it. So
a tensor that the caller can see starts a group, and two nodes share a group only if the same visible tensors lead to
them. Whichever tensors the caller differentiates, a group's nodes then run all together or not at all.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from jitnb.autograd.plan import Saver
from jitnb.torch_private import autograd_history, saves_tensors

# Where a tensor's gradient goes: (grad_fn, output number), or (None, the tensor's id) for a leaf.
Edge = tuple[Any, int]


def edge_of(tensor: torch.Tensor) -> Edge:
    grad_fn = tensor.grad_fn
    return (None, id(tensor)) if grad_fn is None else (grad_fn, tensor.output_nr)


def _next_edges(node: Node) -> Iterator[tuple[int, Edge, GradientEdge]]:
    for slot, (target, number) in enumerate(node.next_functions):
        if target is not None:
            is_leaf = type(target).__name__ == "AccumulateGrad"
            yield slot, (None, id(target.variable)) if is_leaf else (target, number), GradientEdge(target, number)


@dataclass(eq=False)
class Group:
    nodes: list[Any] = field(default_factory=list)
    entries: list[Edge] = field(default_factory=list)  # where gradients come in
    exits: dict[Edge, GradientEdge] = field(default_factory=dict)  # where they leave
    leaving: dict[Any, list[tuple[int, Edge]]] = field(default_factory=lambda: defaultdict(list))  # by node and slot

    @property
    def zero_fills(self) -> bool:
        """Whether eager, too, reads a missing gradient as zeros. `eigh` does not, and zeros can make NaNs there."""
        shared = [node for node, count in Counter(node for node, _ in self.entries).items() if count > 1]
        return all(isinstance(n, BackwardCFunction) or "Split" in n.name() or "Unbind" in n.name() for n in shared)


def find_groups(heads: list[Edge], outside: Collection[Edge], as_one: bool = False) -> list[Group]:
    """Group the nodes behind `heads`. The edges in `outside` lead to inputs, or to views."""
    bits = {node: 1 if as_one else 1 << index for index, node in enumerate(dict.fromkeys(node for node, _ in heads))}
    edges: dict[Any, list[tuple[int, Edge, GradientEdge]]] = {}
    waiting: Counter[Any] = Counter()

    def inner_targets(node: Node) -> list[Any]:
        return [edge[0] for _, edge, _ in edges[node] if edge[0] is not None and edge not in outside]

    pending = list(bits)
    while pending:
        if (node := pending.pop()) not in edges:
            edges[node] = list(_next_edges(node))
            waiting.update(inner_targets(node))
            pending += inner_targets(node)

    reached_from = defaultdict(int, bits)
    groups: dict[int, Group] = defaultdict(Group)
    ready = [node for node in bits if not waiting[node]]
    while ready:
        node = ready.pop()
        groups[reached_from[node]].nodes.append(node)
        for target in inner_targets(node):
            if target not in bits:
                reached_from[target] |= reached_from[node]
            waiting[target] -= 1
            if not waiting[target]:
                ready.append(target)

    entries = dict.fromkeys(heads)
    for label, group in groups.items():
        for node in group.nodes:
            for slot, edge, gradient_edge in edges[node]:
                is_inner = edge[0] is not None and edge not in outside
                if edge in outside or is_inner and reached_from[edge[0]] != label:
                    group.exits[edge] = gradient_edge
                    group.leaving[node].append((slot, edge))
                    if is_inner:
                        entries[edge] = None
    for edge in entries:
        groups[reached_from[edge[0]]].entries.append(edge)
    return list(groups.values())


def savers_of(group: Group) -> frozenset[Saver]:
    outputs: dict[Node, int] = defaultdict(int)
    inputs: dict[Node, int] = defaultdict(int)
    bits = {edge: 1 << index for index, edge in enumerate(group.exits)}
    inner = {node: [edge[0] for _, edge, _ in _next_edges(node) if edge not in bits] for node in group.nodes}
    for index, (node, _) in enumerate(group.entries):
        outputs[node] |= 1 << index
    for node in group.nodes:
        for target in inner[node]:
            outputs[target] |= outputs[node]
    for node in reversed(group.nodes):
        for found in (*(bits[edge] for _, edge in group.leaving.get(node, ())), *map(inputs.__getitem__, inner[node])):
            inputs[node] |= found
    return frozenset(Saver(outputs[node], inputs[node]) for node in group.nodes if saves_tensors(node))


def differentiate(
    groups: list[Group], tangent: Callable[[Edge], torch.Tensor], create_graph: bool = False
) -> list[dict[Edge, torch.Tensor]]:
    """Each group's own gradients at its exits. One run of torch's engine serves all, with the exits cut by hooks."""
    gradients: list[dict[Edge, torch.Tensor]] = [{} for _ in groups]

    def cut(
        found: dict[Edge, torch.Tensor], slots: list[tuple[int, Edge]], incoming: Sequence[torch.Tensor], _: object
    ) -> tuple[Any, ...]:
        results = list(incoming)
        for slot, edge in slots:
            if results[slot] is not None:
                found[edge] = found[edge] + results[slot] if edge in found else results[slot]
                results[slot] = None
        return tuple(results)

    hooks = [
        node.register_hook(functools.partial(cut, found, slots))
        for group, found in zip(groups, gradients)
        for node, slots in group.leaving.items()
    ]
    entries = [edge for group in groups for edge in group.entries]
    exits = {edge: gradient_edge for group in groups for edge, gradient_edge in group.exits.items()}
    # The engine may pass through nodes beyond an exit. A custom function would read the cut gradient there as zeros.
    beyond = autograd_history(node for node, _ in exits).difference(*(group.nodes for group in groups))
    silence = lambda results, _: (None,) * len(results)
    hooks += [node.register_hook(silence) for node in beyond if isinstance(node, BackwardCFunction)]
    try:
        if exits:
            roots, seeds = [GradientEdge(*edge) for edge in entries], [tangent(edge) for edge in entries]
            torch.autograd.grad(roots, list(exits.values()), seeds, True, create_graph, allow_unused=True)
    finally:
        for hook in hooks:
            hook.remove()
    return gradients
