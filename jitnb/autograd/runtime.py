"""The code that runs inside torch's autograd engine: one node for each stage, compiled on its first backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from jitnb.ambient import is_autocast_on
from jitnb.autograd import nodes
from jitnb.autograd.checkpoints import CheckpointedCall
from jitnb.autograd.plan import Stage
from jitnb.autograd.replay import EagerReplay, Past
from jitnb.autograd.split import Backward
from jitnb.autograd.views import copy_with_strides
from jitnb.graphs.contracts import CompiledGraph
from jitnb.journal.timesheet import FOLLOWED, Activity, doing
from jitnb.torch_private import (
    DisableAutocast,
    backward_class_of,
    has_storage,
    is_backward_keeping_graph,
    is_zero_tensor,
    top_saved_tensor_hooks,
)


class _Attach(torch.autograd.Function):
    """Gives a `grad_fn` to tensors that the forward graph has already computed."""

    @staticmethod
    def forward(ctx: FunctionCtx, call: tuple[Any, ...], *inputs: torch.Tensor) -> Any:
        ctx.stage, outputs, saved, ctx.numbers, ctx.shapes, ctx.past, ctx.histories = call
        unchecked = ctx.stage.unchecked
        ctx.unchecked = [(i, saved[i]) for i in unchecked]
        ctx.save_for_backward(*([each for i, each in enumerate(saved) if i not in unchecked] if unchecked else saved))
        ctx.set_materialize_grads(False)
        # A hook, or an assignment to an input's `.data`, may change the layout that the kernels were built for.
        ctx.is_hooked = bool(top_saved_tensor_hooks(False))
        watched = range(len(saved)) if ctx.is_hooked else ctx.stage.saved_inputs
        ctx.layouts = [(i, _layout(saved[i])) for i in watched]
        if ctx.is_hooked and (checkpointed := CheckpointedCall.in_progress()):
            checkpointed.add_stage(
                ctx.stage, len(saved) - len(unchecked), functools.partial(ctx.stage.save_again, ctx.past)
            )
        return outputs

    @staticmethod
    def backward(ctx: FunctionCtx, *tangents: torch.Tensor | None) -> Any:
        if not FOLLOWED:
            return (None, *ctx.stage.backward(ctx, tangents))
        with doing(Activity()):
            return (None, *ctx.stage.backward(ctx, tangents))


@functools.cache
def attach_function(name: str) -> Callable[..., None]:
    """`_Attach.apply`, less its Python checks, for a node with eager's name: a tensor prints as it does in eager."""
    function: Any = type("Compiled", (_Attach,), {})
    backward_class_of(function).__name__ = name
    return super(torch.autograd.Function, function).apply


class StageRunner:
    def __init__(
        self,
        stage: Stage,
        backward: Backward,
        compile_backward: Callable[[], CompiledGraph],
        replay: EagerReplay,
        note_fallback: Callable[[str], None],
    ) -> None:
        self._stage, self._graph, self._replay = stage, backward.graph, replay
        self._compile, self._note_fallback = compile_backward, note_fallback
        self.unchecked = backward.unchecked
        self._saved = [node for i, node in enumerate(backward.saved) if i not in self.unchecked]
        direct = {node for node in backward.saved if node.op == "placeholder"} - backward.indirect
        self.saved_inputs = [i for i, node in enumerate(backward.saved) if node in direct]
        self._compiled: CompiledGraph | None = None
        self._tangents = [nodes.value(node) for node in nodes.placeholders(backward.graph.graph)[-len(stage.outputs) :]]
        self._conformers = [_conformer(fake) for fake in self._tangents]

    def backward(self, ctx: FunctionCtx, tangents: Sequence[Any]) -> Sequence[Any]:
        # This raises as eager does if one is freed or overwritten. A node that saves nothing can run again.
        saved = list(ctx.saved_tensors) if self._saved else []
        for i, tensor in ctx.unchecked:
            saved.insert(i, tensor)
        past, histories, is_last_pass = ctx.past, ctx.histories, not is_backward_keeping_graph()
        if is_last_pass:
            ctx.past = ctx.histories = None
        missing = sum(tangent is None for tangent in tangents)
        if missing == len(tangents) or not self._stage.inputs:
            return [None] * (len(ctx.needs_input_grad) - 1)
        if torch.is_grad_enabled() or missing and not self._stage.zero_fills:
            why = "with create_graph=True" if torch.is_grad_enabled() else "for some of one operator's results"
            self._note_fallback(f"a backward pass {why} runs uncompiled")
            own_results = [tensor for tensor in saved if tensor.grad_fn is ctx]
            return self._replay.gradients(self._stage, past, histories, tangents, own_results)
        if past and not past.is_replayed:
            self._replay.streak = 0
        if missing:
            tangents = [self._zeros(i, ctx.shapes[i]) if t is None else t for i, t in enumerate(tangents)]
        for i, layout in ctx.layouts:
            if _layout(saved[i]) != layout:
                saved[i] = _restored(saved[i], *layout)
        tangents = [self._zeros(i, t.shape) if _is_zeros_without_memory(t) else t for i, t in enumerate(tangents)]
        if all(map(_is_plain, tangents)):
            compiled = self._compiled or self._compile_once()
        else:
            self._note_fallback("a backward pass whose gradients are batched, sparse or a subclass runs uncompiled")
            compiled = CompiledGraph(lambda inputs: self._graph(*inputs))
            tangents = [tangent.to_dense() if tangent.is_sparse else tangent for tangent in tangents]
        inputs = [*ctx.numbers, *saved, *(conform(tangent) for conform, tangent in zip(self._conformers, tangents))]
        # From here `inputs` alone holds the saved tensors, and the kernels can free each one after its last use.
        del saved, past, histories
        ctx.maybe_clear_saved_tensors()
        if ctx.is_hooked or not is_last_pass:
            for i in compiled.overwrites:
                inputs[i] = copy_with_strides(inputs[i])
        if is_autocast_on():
            with DisableAutocast():  # the graph holds its casts
                return compiled.run(inputs)
        return compiled.run(inputs)

    def save_again(self, past: Past) -> list[torch.Tensor]:
        self._note_fallback("a checkpoint's recomputation took another graph, so the first one ran again uncompiled")
        return self._replay.values(self._saved, past)

    def _compile_once(self) -> CompiledGraph:
        with DisableAutocast():
            self._compiled = self._compile()
        return self._compiled

    def _zeros(self, index: int, shape: Sequence[int]) -> torch.Tensor:
        return torch.zeros(shape, dtype=self._tangents[index].dtype, device=self._tangents[index].device)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _restored(
    tensor: torch.Tensor, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if tensor.shape != shape:
        raise RuntimeError(f"a tensor saved for backward had the shape {list(shape)}, and now has {list(tensor.shape)}")
    return copy_with_strides(tensor.to(device, dtype), strides)


def _is_plain(tangent: torch.Tensor) -> bool:
    return type(tangent) is torch.Tensor and has_storage(tangent)


def _is_zeros_without_memory(tangent: torch.Tensor) -> bool:
    """Some derivatives, such as that of `sgn`, give these."""
    return type(tangent) is torch.Tensor and is_zero_tensor(tangent)


def _conformer(fake: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that brings a gradient into the layout for which the backward was traced."""
    order = sorted(range(fake.dim()), key=lambda dim: -nodes.hint(fake.stride(dim)))
    inverse = sorted(range(fake.dim()), key=order.__getitem__)
    moving = [dim for dim in order if nodes.hint(fake.shape[dim]) != 1]
    if fake.is_complex():
        return lambda tangent: tangent.resolve_conj().permute(order).contiguous().permute(inverse)
    if moving == sorted(moving):
        return lambda tangent: tangent.contiguous().resolve_neg() if tangent.is_neg() else tangent.contiguous()
    return lambda tangent: tangent.resolve_neg().permute(order).contiguous().permute(inverse)
