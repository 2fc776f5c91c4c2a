"""What the steppers of the backward pass share: a call that gives one number, the tape behind it, and its gradients."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.autograd.graph import Node, get_gradient_edge

from jitnb.graphs.listing import type_text

Edge = tuple[Node, int]  # where a tensor's gradient goes: the node that made it, and which of its results it is

BACKWARD_INSIDE = "the stepper runs the backward pass itself: take backward() out of the function, and return the loss"


def check_loss(result: object) -> None:
    if isinstance(result, (int, float)):
        raise ValueError(
            f"the call returned a Python {type(result).__name__}, which has no gradient: "
            "return the loss as a tensor, without .item()"
        )
    if not isinstance(result, torch.Tensor):
        found = "None" if result is None else f"a {type(result).__name__}"
        raise ValueError(f"to step through a backward pass, the call must return the loss alone, not {found}")
    if result.numel() != 1:
        found = type_text(result)
        raise ValueError(f"to step through a backward pass, the call must return one number, not {found}: try .sum()")
    if not result.requires_grad:
        raise ValueError("there is no backward pass to step through: the result depends on nothing that requires grad")


def edge_of(tensor: object) -> Edge | None:
    """None for whatever can have no gradient."""
    if not isinstance(tensor, torch.Tensor) or not tensor.requires_grad:
        return None
    try:
        edge = get_gradient_edge(tensor)
    except (RuntimeError, AssertionError):  # a view taken under no_grad, or one that a write has cut off
        return None
    return edge.node and (edge.node, edge.output_nr)


def history(last: Node, known: Collection[Node] = ()) -> list[Node]:
    """The nodes that lead to `last`, short of the `known` ones. Each comes after all that it reads."""
    order: dict[Node, None] = {}
    pending = [last]
    while pending:
        sources = (source for source, _ in pending[-1].next_functions)
        missing = next((each for each in sources if each and each not in order and each not in known), None)
        if missing:
            pending.append(missing)
        else:
            order[pending.pop()] = None
    return [node for node in order if node not in known]


def leaf_of(node: Node) -> torch.Tensor | None:
    return node.variable if node.name().endswith("AccumulateGrad") else None  # type: ignore[attr-defined]


def run_backward(loss: torch.Tensor) -> dict[Edge, torch.Tensor]:
    """The leaves' gradients. No `.grad` changes, and a tape that the arguments brought with them is not freed."""
    leaves = {node: leaf for node in history(get_gradient_edge(loss).node) if (leaf := leaf_of(node)) is not None}
    found = torch.autograd.grad(loss, [*leaves.values()], torch.ones_like(loss), retain_graph=True, allow_unused=True)
    return {(node, 0): gradient for node, gradient in zip(leaves, found) if gradient is not None}
