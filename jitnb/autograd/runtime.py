"""The code that runs inside torch's autograd engine: one node for each stage, compiled on its first backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.autograd.function import FunctionCtx

from jitnb.ambient import is_autocast_on
from jitnb.autograd import nodes, tuning
from jitnb.autograd.checkpoints import CheckpointedCall
from jitnb.autograd.derivatives import FakeNode
from jitnb.autograd.operands import conformer, is_plain, layout_of, restored, run_uncompiled
from jitnb.autograd.passes import CompileBackward, Held, HeldTensor, Passes, Setbacks, leaves_work
from jitnb.autograd.plan import InputNow, Joint
from jitnb.autograd.replay import Past, Replay
from jitnb.autograd.retrace import Retrace, Settings
from jitnb.autograd.split import Backward
from jitnb.autograd.views import copy_with_strides
from jitnb.compiling import compile_in_progress
from jitnb.graphs.contracts import CompiledGraph, DimOrder
from jitnb.graphs.notes import role_of
from jitnb.journal.timesheet import FOLLOWED, Activity, doing
from jitnb.torch_private import (
    DisableAutocast,
    is_backward_keeping_graph,
    is_pass_to_all_leaves,
    raw_apply,
    top_saved_tensor_hooks,
    will_run,
)


class _Attach(torch.autograd.Function):
    """Gives a `grad_fn` to tensors that the forward graph has already computed."""

    @staticmethod
    def forward(ctx: FunctionCtx, call: tuple[Any, ...], *inputs: torch.Tensor) -> Any:
        ctx.stage, outputs, saved, ctx.numbers, ctx.shapes, past, ctx.histories = call
        unchecked, ctx.held, ctx.spare = ctx.stage.unchecked, None, None
        ctx.unchecked = [(i, saved[i]) for i in unchecked]
        ctx.save_for_backward(*([each for i, each in enumerate(saved) if i not in unchecked] if unchecked else saved))
        ctx.set_materialize_grads(False)
        # A hook, or an assignment to an input's `.data`, may change the layout that the kernels were built for.
        ctx.is_hooked = bool(top_saved_tensor_hooks(False))
        watched = range(len(saved)) if ctx.is_hooked else ctx.stage.saved_inputs
        ctx.layouts = [(i, layout_of(saved[i])) for i in watched]
        if ctx.is_hooked and (checkpointed := CheckpointedCall.in_progress()):
            checkpointed.add_stage(
                ctx.stage, len(saved) - len(unchecked), functools.partial(ctx.stage.save_again, past)
            )
        return outputs

    @staticmethod
    def backward(ctx: FunctionCtx, *tangents: torch.Tensor | None) -> Any:
        if not FOLLOWED:
            return (None, *ctx.stage.backward(ctx, tangents))
        with doing(Activity()):
            return (None, *ctx.stage.backward(ctx, tangents))


def attach_function(name: str) -> Callable[..., None]:
    return raw_apply(_Attach, name)


@dataclass
class GraphRuntime:
    """What the stages of one graph share."""

    joint: Joint
    compile_pass: CompileBackward
    setbacks: Setbacks

    def __post_init__(self) -> None:
        self.settings = Settings()
        self.replay = Replay(self.joint, self.settings)


class StageRunner:
    def __init__(
        self,
        graph: GraphRuntime,
        index: int,
        backward: Backward,
        orders: dict[int, DimOrder],
        compile_backward: Callable[[], CompiledGraph],
    ) -> None:
        self._runtime, self._index, self._stage = graph, index, graph.joint.stages[index]
        self._backward, self._orders, self._compile = backward, orders, compile_backward
        self.unchecked = backward.unchecked
        self._saved = [node for i, node in enumerate(backward.saved) if i not in self.unchecked]
        direct = {node for node in backward.saved if node.op == "placeholder"} - backward.indirect
        self.saved_inputs = {i for i, node in enumerate(backward.saved) if node in direct}
        roles = [role_of(node).kind for node in nodes.placeholders(graph.joint.graph)]
        inputs = enumerate(self._stage.inputs)
        self._parameters = [i for i, each in inputs if isinstance(each, InputNow) and roles[each.index] == "parameter"]
        self._compiled: CompiledGraph | None = None
        tangents = nodes.placeholders(backward.graph.graph)[-len(self._stage.outputs) :]
        self._tangents = [nodes.value(node) for node in tangents]
        self._conformers = [conformer(fake) for fake in self._tangents]
        self._freed = Held((), (), self._stage.savers) if self._saved else None  # what saves nothing can run again
        self._passes: dict[tuple[object, ...], Passes] = {}  # by the values of the symbols

    def backward(self, ctx: FunctionCtx, tangents: Sequence[Any]) -> Sequence[Any]:
        missing = sum(tangent is None for tangent in tangents)
        if missing == len(tangents) or not self._stage.inputs:
            if not is_backward_keeping_graph():
                ctx.histories = ()
            return [None] * (len(ctx.needs_input_grad) - 1)
        if ctx.held is not None:
            return self._run_other_pass(ctx, ctx.held, tangents, ())
        spare, is_last_pass = ctx.spare, not is_backward_keeping_graph()
        if is_last_pass:
            ctx.spare = None
        try:
            saved = list(ctx.saved_tensors) if self._saved else []
        except RuntimeError:  # one has been overwritten, which matters only if this pass reads it
            if spare is None:
                raise
            return self._run_other_pass(ctx, spare, tangents, ())
        for i, tensor in ctx.unchecked:
            saved.insert(i, tensor)
        is_other, is_partial = torch.is_grad_enabled() or missing and not self._stage.zero_fills, False
        if not (is_other or is_pass_to_all_leaves()) and self._runtime.joint.captured:
            is_partial = leaves_work(self._stage.savers, ctx, tangents)
            is_other = is_partial or self._skips_parameters(ctx)
        results = [tensor for tensor in saved if tensor.grad_fn is ctx] if is_other else ()
        for i, layout in ctx.layouts:
            if layout_of(saved[i]) != layout:
                saved[i] = restored(saved[i].detach(), *layout)
        if is_other:
            held = [HeldTensor.of(x, i not in self.unchecked, i in self.saved_inputs) for i, x in enumerate(saved)]
            if is_partial and not (is_last_pass or ctx.is_hooked):
                ctx.spare = Held(held, ctx.histories)
            return self._run_other_pass(ctx, Held(held, ctx.histories), tangents, results)

        if is_last_pass:
            ctx.held, ctx.histories = self._freed, ()
        if missing:
            tangents = [self._zeros(i, ctx.shapes[i]) if t is None else t for i, t in enumerate(tangents)]
        tangents = [conform(tangent) for conform, tangent in zip(self._conformers, tangents)]
        if all(map(is_plain, tangents)):
            compiled = self.compiled()
        else:
            self._runtime.setbacks.note("a backward pass whose gradients are batched or a subclass runs uncompiled")
            compiled = CompiledGraph(lambda inputs: run_uncompiled(self._backward.graph, inputs, len(self._tangents)))
        inputs = [*ctx.numbers, *saved, *tangents]
        # From here `inputs` alone holds the saved tensors, and the kernels can free each one after its last use.
        del saved, tangents, spare
        ctx.maybe_clear_saved_tensors()
        if ctx.is_hooked or not is_last_pass:
            for i in compiled.overwrites:
                inputs[i] = copy_with_strides(inputs[i])
        if is_autocast_on():
            with DisableAutocast():  # the graph holds its casts
                return compiled.run(inputs)
        return compiled.run(inputs)

    def _skips_parameters(self, ctx: FunctionCtx) -> bool:
        """A saliency map or an adversarial attack needs about half of the ordinary backward."""
        if not self._parameters or ctx.numbers:  # with symbols, one backward serves all sizes
            return False
        edges = ctx.next_functions
        return not any(will_run(edges[i][0]) for i in self._parameters)

    def _run_other_pass(
        self, ctx: FunctionCtx, held: Held, tangents: Sequence[Any], results: Sequence[torch.Tensor]
    ) -> Sequence[Any]:
        if self._freed and (left := held.after(ctx, tangents, self._stage.savers)) is not held:
            ctx.held = left
        if not is_backward_keeping_graph():
            ctx.histories = ()
        passes = self._passes.get(ctx.numbers) or self._add_passes(ctx.numbers)
        return passes.run(ctx, held, tangents, results)

    def _add_passes(self, numbers: tuple[object, ...]) -> Passes:
        runtime = self._runtime
        if runtime.joint.captured is None:
            raise RuntimeError("an edited joint graph gives first derivatives only, and needs all of its tangents")
        with runtime.setbacks.timed(), compile_in_progress():
            trace = Retrace(runtime.joint, dict(zip(self._backward.numbers, numbers)), runtime.settings)
            group, stage = trace.groups[self._index], self._stage
            saved: list[fx.Node | None] = list(map(trace.twin_of, self._backward.saved))
        layouts = [trace.layouts[edge] for edge in group.entries]
        node = FakeNode(trace, group.entries, layouts, [*group.exits], saved, self._orders, stage.savers, stage.name)
        if is_late := len(self._passes) >= tuning.SIZES_OF_PASS:
            runtime.setbacks.miss(
                f"with create_graph=True, sizes beyond the first {tuning.SIZES_OF_PASS} run uncompiled"
            )
        if len(self._passes) > tuning.SIZES_OF_PASS:
            self._passes.popitem()
        self._passes[numbers] = Passes(node, None if is_late else runtime.compile_pass, runtime.setbacks)
        return self._passes[numbers]

    def save_again(self, past: Past) -> list[torch.Tensor]:
        why = "a checkpoint's recomputation took another graph, so the first one ran again uncompiled"
        self._runtime.setbacks.note(why)
        return self._runtime.replay.values(self._saved, past)

    def compiled(self) -> CompiledGraph:
        self._compiled = self._compiled or self._compile()
        return self._compiled

    def _zeros(self, index: int, shape: Sequence[int]) -> torch.Tensor:
        return torch.zeros(shape, dtype=self._tangents[index].dtype, device=self._tangents[index].device)
