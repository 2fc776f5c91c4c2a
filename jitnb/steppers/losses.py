"""What the steppers of the backward pass share: a call that gives one number, and its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from jitnb.autograd.listing import type_text


def check_loss(result: Any) -> None:
    if not isinstance(result, torch.Tensor) or result.numel() != 1:
        found = type_text(result) if isinstance(result, torch.Tensor) else f"a {type(result).__name__}"
        raise ValueError(f"to step through a backward pass, the call must return one number, not {found}: try .sum()")
    if not result.requires_grad:
        raise ValueError("there is no backward pass to step through: the result depends on nothing that requires grad")


def run_backward(loss: torch.Tensor) -> None:
    """As `loss.backward()`, but no `.grad` changes, and a tape that the arguments brought with them is not freed."""
    nodes = {get_gradient_edge(loss).node: None}
    pending = list(nodes)
    while pending:
        found = {source: None for source, _ in pending.pop().next_functions if source and source not in nodes}
        nodes |= found
        pending += found
    leaves = [node.variable for node in nodes if node.name().endswith("AccumulateGrad")]
    torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True)
