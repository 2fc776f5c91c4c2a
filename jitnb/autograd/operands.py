"""Brings the real tensors of a backward pass into the form that its compiled graph was traced for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jitnb.autograd import nodes
from jitnb.autograd.views import copy_with_strides
from jitnb.torch_private import has_storage, is_zero_tensor, unbatched

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]
Gradients = Sequence[torch.Tensor | None]


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def restored(
    tensor: torch.Tensor, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if tensor.shape != shape:
        raise RuntimeError(f"a tensor saved for backward had the shape {list(shape)}, and now has {list(tensor.shape)}")
    return copy_with_strides(tensor.to(device, dtype), strides)


def is_plain(tangent: torch.Tensor | None) -> bool:
    return tangent is None or type(tangent) is torch.Tensor and has_storage(tangent)


def conformer(fake: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that gives a gradient the layout of `fake`."""
    order = sorted(range(fake.dim()), key=lambda dim: -nodes.hint(fake.stride(dim)))
    inverse = sorted(range(fake.dim()), key=order.__getitem__)
    moving = [dim for dim in order if nodes.hint(fake.shape[dim]) != 1]
    is_complex, is_contiguous = fake.is_complex(), moving == sorted(moving)

    def conform(tangent: torch.Tensor) -> torch.Tensor:
        if tangent.is_sparse:
            tangent = tangent.to_dense()
        elif type(tangent) is torch.Tensor and is_zero_tensor(tangent):  # as from `sgn`: it has no memory
            tangent = torch.zeros(tangent.shape, dtype=tangent.dtype, device=tangent.device)
        if is_complex or tangent.is_neg():
            tangent = tangent.resolve_conj().resolve_neg()
        return tangent.contiguous() if is_contiguous else tangent.permute(order).contiguous().permute(inverse)

    return conform


def row_by_row(backward: Callable[[Gradients], Gradients], tangents: Gradients) -> Gradients | None:
    """What `backward` gives under `vmap`, by a loop. None if the tangents are not under one."""
    with unbatched(tangents) as (stacks, as_batched):
        if stacks is None:
            return None
        count = max(len(stack) for stack in stacks if stack is not None)
        rows = [backward([None if stack is None else stack[row] for stack in stacks]) for row in range(count)]
        stacked = [None if column[0] is None else torch.stack(column) for column in zip(*rows)]
    return [None if each is None else as_batched(each) for each in stacked]


def run_uncompiled(backward: fx.GraphModule, inputs: Sequence[Any], tangents: int) -> Gradients:
    """The last inputs are tangents that are batched or a subclass. `vmap` has no rule for our own operators."""
    if any(getattr(node.target, "namespace", "") == "jitnb" for node in backward.graph.nodes):
        once = lambda row: run_uncompiled(backward, [*inputs[:-tangents], *row], tangents)
        if (gradients := row_by_row(once, inputs[-tangents:])) is not None:
            return gradients
    return backward.forward(*inputs)
