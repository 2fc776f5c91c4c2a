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
from torch.autograd.graph import Node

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
    holders: list[int]  # of each, as counted before the loss had a node

    @classmethod
    def of(
        cls, compile: Callable[[], CompiledGraph], operands: list[object], targets: Sequence[torch.Tensor]
    ) -> PendingBackward:
        return cls(compile, operands, targets, list(map(use_count, targets)))


class _Spend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, boxed: tuple[torch.Tensor, PendingBackward | None], *inputs: torch.Tensor
    ) -> torch.Tensor:
        (tensor, ctx.pending), ctx.gradients = boxed, None
        return tensor.detach()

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
    """`((tensor, its pending backward or None), *inputs) -> tensor`, with a node of this name."""
    return raw_apply(_Spend, name)


def backward_directly(loss: torch.Tensor) -> None:
    """`loss.backward()`."""
    node = loss.grad_fn
    pending = getattr(node, "pending", None)
    if type(pending) is PendingBackward and torch.autograd.backward is _ENGINE:
        was_enabled = torch.is_grad_enabled()
        try:
            set_grad_enabled(False)
            node.gradients = _run(node, _one(loss.shape, loss.dtype, loss.device))
            if _can_store(pending.targets, node.gradients) and not _has_node_hooks(node, pending.holders):
                _store(pending.targets, node.gradients)
                node.gradients = None
                return
        finally:
            set_grad_enabled(was_enabled)
    loss.backward()


@functools.cache
def _one(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.ones(shape, dtype=dtype, device=device)


def _run(node: FunctionCtx, tangent: torch.Tensor) -> list[torch.Tensor | None]:
    operands, outer = node.pending.operands, switch(Activity()) if FOLLOWED else None
    try:
        compiled, node.pending = node.pending.compile(), None
        operands.append(tangent)
        with DisableAutocast():  # the graph holds its casts
            gradients = compiled.run(operands)
    finally:
        if outer:
            switch(outer)
    address = tangent.data_ptr()  # other steps use this tangent too, so no gradient may be a view of it
    return [each.clone() if each is not None and each.data_ptr() == address else each for each in gradients]


def _has_node_hooks(node: Node, holders: list[int]) -> bool:
    """Whether a leaf's own node may have hooks. It holds its leaf, so it is new if nothing but Python held that."""
    if max(holders) == 1:
        return False
    if torch.distributed.is_available() and torch.distributed.is_initialized():  # DDP sets some that cannot be seen
        return True
    return any(any(_hook_tables(leaf_node)) for leaf_node, _ in node.next_functions)


def _hook_tables(node: Node) -> list[dict[int, object]]:
    """The only way to them is through the handle of a hook."""
    metadata = node.metadata
    if (tables := metadata.get(__name__)) is None:
        handles = node.register_prehook(abs), node.register_hook(abs)
        tables = metadata[__name__] = [handle.hooks_dict_ref() for handle in handles]
        for handle in handles:
            handle.remove()
    return tables


def _can_store(targets: Sequence[torch.Tensor], gradients: list[torch.Tensor | None]) -> bool:
    """Whether all that the engine would do is to store each gradient in `.grad`, or to add it there."""
    seen = set()
    for target, gradient in zip(targets, gradients):
        if not target.is_leaf or hooks_of(target) or accumulation_hooks_of(target):
            return False
        if gradient is None:
            continue
        if target.grad_dtype is not gradient.dtype:
            return False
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
