"""Results whose history is freed before the caller can use it, by `autograd.grad` or by the `backward()` that follows.

Such a result needs no real history, only a node that raises as eager's would. For

    logits = model(x);  loss = criterion(logits, y);  loss.backward()

both results get one. That of `loss` holds the compiled backward until `backward()` calls it, without the autograd
engine, and stores the gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from jitnb.graphs.contracts import CompiledGraph
from jitnb.journal.timesheet import FOLLOWED, Activity, switch
from jitnb.torch_private import (
    DisableAutocast,
    accumulation_hooks_of,
    hooks_of,
    is_any_autocast_enabled,
    is_view_tensor,
    raw_apply,
    set_grad_enabled,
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
    one: torch.Tensor  # the tangent
    targets: Sequence[torch.Tensor]  # the inputs that get the gradients
    holders: int  # the most that any of them had before the loss had a node
    are_apart: bool  # whether the targets are dense, and no two get the same tensor. If not, the engine makes copies


class _Spend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, boxed: tuple[torch.Tensor, PendingBackward | None], *inputs: torch.Tensor
    ) -> torch.Tensor:
        (tensor, ctx.pending), ctx.gradients = boxed, None
        return tensor

    @staticmethod
    def backward(ctx: FunctionCtx, tangent: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """The engine is left the gradients' only holder, and so need not copy them."""
        gradients, ctx.gradients = ctx.gradients, None
        if ctx.pending:  # the `backward()` that was to follow has been interrupted, or is not torch's own
            gradients = _run(ctx, tangent)
        if gradients is None:
            raise RuntimeError(FREED)
        return None, *gradients


def spend_function(name: str) -> Callable[..., torch.Tensor]:
    """`((tensor, its pending backward or None), *inputs)` gives the tensor a node of this name, and returns it."""
    return raw_apply(_Spend, name)


class _Add(torch.autograd.Function):
    """For `x @ w + b`: adding frees nothing, so `b` can still be reached. The engine sums over what was broadcast."""

    @staticmethod
    def forward(ctx: FunctionCtx, boxed: tuple[torch.Tensor], *terms: torch.Tensor) -> torch.Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: FunctionCtx, tangent: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *[tangent] * len(ctx.next_functions)


def add_function(name: str) -> Callable[..., torch.Tensor]:
    return raw_apply(_Add, name)


def backward_directly(loss: torch.Tensor) -> bool:
    """Do what `loss.backward()` does, or return False. The engine then does what is left."""
    node = loss.grad_fn
    pending = getattr(node, "pending", None)
    if type(pending) is not PendingBackward or torch.autograd.backward is not _ENGINE:
        return False
    gradients = node.gradients = _run(node, pending.one)
    if not pending.are_apart or (pending.holders > 1 and _has_node_hooks(node)):
        return False
    earlier_ones = []
    for target in pending.targets:
        if not target.is_leaf or hooks_of(target) or accumulation_hooks_of(target):
            return False
        earlier_ones.append(earlier := target.grad)
        if earlier is not None and (
            type(earlier) is not torch.Tensor or earlier.layout is not torch.strided or earlier.requires_grad
        ):
            return False
    for target, gradient, earlier in zip(pending.targets, gradients, earlier_ones):
        if gradient is None:
            continue
        if earlier is not None:
            earlier.add_(gradient)
        elif gradient.stride() == target.stride() or _has_layout_of(target, gradient):
            target.grad = gradient.detach() if is_view_tensor(gradient) else gradient
        else:
            target.grad = gradient.new_empty_strided(target.shape, target.stride()).copy_(gradient)
    node.gradients = None
    return True


def _has_layout_of(target: torch.Tensor, gradient: torch.Tensor) -> bool:
    """As the engine judges it. If not, it stores a copy."""
    dimensions = zip(target.shape, target.stride(), gradient.stride())
    return all(found != 0 if size == 1 else found == wanted for size, wanted, found in dimensions)


def _run(node: FunctionCtx, tangent: torch.Tensor) -> list[torch.Tensor | None]:
    operands, outer = node.pending.operands, switch(Activity()) if FOLLOWED else None
    was_enabled = torch.is_grad_enabled()
    try:
        set_grad_enabled(False)
        compiled, node.pending = node.pending.compile(), None
        operands.append(tangent)
        if is_any_autocast_enabled():
            with DisableAutocast():  # the graph holds its casts
                return compiled.run(operands)
        return compiled.run(operands)
    finally:
        set_grad_enabled(was_enabled)
        if outer:
            switch(outer)


def _has_node_hooks(node: Node) -> bool:
    """Whether a leaf's own node may have hooks. Such a node holds its leaf, so it is new if only Python held that."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():  # DDP sets some that cannot be seen
        return True
    return any(any(each.metadata.get(__name__) or _hook_tables(each)) for each, _ in node.next_functions)


def _hook_tables(node: Node) -> list[dict[int, object]]:
    """The only way to them is through the handle of a hook, so they are kept on the node."""
    handles = node.register_prehook(abs), node.register_hook(abs)
    tables = node.metadata[__name__] = [handle.hooks_dict_ref() for handle in handles]
    for handle in handles:
        handle.remove()
    return tables
