"""Results whose history is freed before the caller can use it, by `autograd.grad` or by the `backward()` that follows.

Such a result needs no real history, only a node that raises as eager's would. For

    logits = model(x);  loss = criterion(logits, y);  loss.backward()

both results get one. That of `loss` holds the compiled backward until `backward()` calls it, without the autograd
engine, and stores the gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.autograd.function import FunctionCtx

from jitnb.graphs.contracts import CompiledGraph
from jitnb.journal.timesheet import FOLLOWED, Activity, switch
from jitnb.torch_private import (
    DisableAutocast,
    accumulation_hooks_of,
    hooks_of,
    is_view_tensor,
    raw_apply,
    set_grad_enabled,
    use_count,
)

FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already been "
    "freed). Saved intermediate values of the graph are freed when you call .backward() or autograd.grad(). Specify "
    "retain_graph=True if you need to backward through the graph a second time or if you need to access saved tensors "
    "after calling backward."
)
_ENGINE = torch.autograd.backward


class PendingBackward(NamedTuple):
    compile: Callable[[], CompiledGraph]
    operands: list[object]  # all but the tangent. Nothing else holds them, so the kernels can free each in turn
    targets: Sequence[torch.Tensor]  # the inputs that get the gradients


class _Spend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, boxed: tuple[torch.Tensor, PendingBackward | None], *inputs: torch.Tensor
    ) -> torch.Tensor:
        tensor, ctx.pending = boxed
        return tensor.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, tangent: torch.Tensor) -> tuple[None, None]:
        if ctx.pending is None:
            raise RuntimeError(FREED)
        _finish(ctx, tangent)  # the `backward()` that was to follow has been interrupted, or is not torch's own
        return None, None


def spend_function(name: str) -> Callable[..., torch.Tensor]:
    """`((tensor, its pending backward or None), a leaf, *inputs) -> tensor`, with a node of this name."""
    return raw_apply(_Spend, name)


def backward_directly(loss: torch.Tensor) -> None:
    """`loss.backward()`."""
    node = loss.grad_fn
    if type(getattr(node, "pending", None)) is not PendingBackward or torch.autograd.backward is not _ENGINE:
        return loss.backward()
    return _finish(node, _one(loss.shape, loss.dtype, loss.device))


@functools.cache
def _one(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.ones(shape, dtype=dtype, device=device)


def _finish(node: FunctionCtx, tangent: torch.Tensor) -> None:
    compile, operands, targets = node.pending
    outer = switch(Activity()) if FOLLOWED else None
    was_enabled = torch.is_grad_enabled()
    try:
        set_grad_enabled(False)
        compiled, node.pending = compile(), None
        operands.append(tangent)
        with DisableAutocast():  # the graph holds its casts
            gradients = list(compiled.run(operands))
        address = tangent.data_ptr()  # other steps use this tangent too, so no gradient may be a view of it
        gradients = [each.clone() if each is not None and each.data_ptr() == address else each for each in gradients]
        if _can_store(targets, gradients):
            _store(targets, gradients)
        else:
            set_grad_enabled(True)
            _hand_over([gradients], *targets).backward()
    finally:
        set_grad_enabled(was_enabled)
        if outer:
            switch(outer)


def _can_store(targets: Sequence[torch.Tensor], gradients: list[torch.Tensor | None]) -> bool:
    """Whether all that the engine would do is to store each gradient in `.grad`, or to add it there."""
    seen = set()
    for target, gradient in zip(targets, gradients):
        # Hooks on a leaf's own node, as DDP sets, cannot be listed. But a node that is alive holds its leaf.
        if use_count(target) > 1 or not target.is_leaf or hooks_of(target) or accumulation_hooks_of(target):
            return False
        if gradient is None:
            continue
        if (earlier := target.grad) is not None:
            if type(earlier) is not torch.Tensor or earlier.layout is not torch.strided:
                return False
        elif id(gradient) in seen or gradient.stride() != target.stride() or not _is_dense(target):
            return False  # the engine would make a copy
        seen.add(id(gradient))
    return True


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _store(targets: Sequence[torch.Tensor], gradients: list[torch.Tensor | None]) -> None:
    for target, gradient in zip(targets, gradients):
        if gradient is None:
            continue
        if (earlier := target.grad) is None:
            target.grad = gradient.detach() if is_view_tensor(gradient) else gradient
        else:
            earlier.add_(gradient)


class _HandOver(torch.autograd.Function):
    """Lets the engine deliver finished gradients. It is left their only holder, and so need not copy them."""

    @staticmethod
    def forward(ctx: FunctionCtx, boxed: list[list[torch.Tensor | None]], *targets: torch.Tensor) -> torch.Tensor:
        (ctx.gradients,) = boxed
        return targets[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: FunctionCtx, tangent: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = None, *ctx.gradients
        ctx.gradients.clear()
        return gradients


_hand_over = raw_apply(_HandOver, "CompiledBackward")
