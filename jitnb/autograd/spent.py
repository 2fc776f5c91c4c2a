"""The autograd node of a result whose history was freed by a `torch.autograd.grad` inside the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd.function import FunctionCtx

from jitnb.torch_private import backward_class_of


class _Spend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, boxed: list[torch.Tensor], leaf: torch.Tensor) -> torch.Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "Trying to backward through the graph a second time. torch.autograd.grad() has freed its saved values. "
            "Specify retain_graph=True in that call."
        )


@functools.cache
def spend_function(name: str) -> Callable[..., torch.Tensor]:
    """`([tensor], a leaf) -> tensor`, with a node of this name, so that the tensor prints as it does in eager."""
    function: Any = type("Spent", (_Spend,), {})
    backward_class_of(function).__name__ = name
    return super(torch.autograd.Function, function).apply
