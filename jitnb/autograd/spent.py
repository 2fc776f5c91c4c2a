"""The autograd node of a result whose history was freed by a `torch.autograd.grad` inside the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

import torch
from torch.autograd.function import FunctionCtx

from jitnb.torch_private import raw_apply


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


def spend_function(name: str) -> Callable[..., torch.Tensor]:
    """`([tensor], a leaf) -> tensor`, with a node of this name."""
    return raw_apply(_Spend, name)
