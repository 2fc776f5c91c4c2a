"""Reads the autograd history of a fake tensor, for the two stages that must agree on what it shows."""

from __future__ import annotations

import torch
from torch.autograd.graph import Node


def split_sum(tensor: torch.Tensor) -> tuple[list[torch.Tensor], set[Node]]:
    """The leaves that were simply added to make `tensor`, and the last nodes of its other terms."""
    leaves: list[torch.Tensor] = []
    sums: set[Node] = set()
    others: set[Node] = set()
    pending = [tensor.grad_fn]
    for node in filter(None, pending):
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        elif node in sums or tensor.is_complex() or not _is_plain_sum(node):
            others.add(node)
        else:
            sums.add(node)
            pending += [term for term, _ in node.next_functions]
    return leaves, others


def _is_plain_sum(node: Node) -> bool:
    alpha = getattr(node, "_saved_alpha", None) if node.name() == "AddBackward0" else None
    return type(alpha) is int and alpha == 1
