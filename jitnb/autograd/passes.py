"""Runs the backward passes that a stage's ordinary backward cannot serve. Each kind is compiled when it first occurs.

They are: a pass with `create_graph=True`; any pass through the gradients that it gave; a pass that wants no parameter's
gradient, or after which eager would allow another to other inputs; and a pass in which only some of one operator's
results have a gradient.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.function import FunctionCtx

from jitnb.autograd import tuning
from jitnb.autograd.checkpoints import CheckpointedCall
from jitnb.autograd.derivatives import Derivative, FakeNode, Request, derive
from jitnb.autograd.operands import Layout, conformer, is_plain, layout_of, restored, row_by_row, run_uncompiled
from jitnb.autograd.plan import Saver
from jitnb.autograd.spent import FREED
from jitnb.compiling import compile_in_progress
from jitnb.graphs.contracts import CompiledGraph, DimOrder
from jitnb.journal.timesheet import Activity, doing
from jitnb.torch_private import (
    DisableAutocast,
    are_functorch_transforms_active,
    is_backward_keeping_graph,
    is_pass_to_all_leaves,
    raw_apply,
    version_of,
    will_run,
)

Tangents = Sequence[torch.Tensor | None]
# From a graph and the layouts of its inputs to a function that takes those in one list.
CompileBackward = Callable[[torch.fx.GraphModule, dict[int, DimOrder]], CompiledGraph]


class HeldTensor(NamedTuple):
    """A saved tensor that the engine neither frees nor checks, since it would do either for all of a node's at once."""

    tensor: torch.Tensor
    version: int | None  # None if it may be overwritten
    layout: Layout | None  # None unless the caller has this very object, and so can assign to its `.data`

    @classmethod
    def of(cls, tensor: torch.Tensor, is_checked: bool = True, is_input: bool = False) -> HeldTensor:
        version = version_of(tensor) if is_checked and not tensor.is_inference() else None
        return cls(tensor if tensor.is_leaf else tensor.detach(), version, layout_of(tensor) if is_input else None)

    def read(self) -> torch.Tensor:
        if self.version is not None and version_of(self.tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{self.tensor.type()} {list(self.tensor.shape)}] is at version {version_of(self.tensor)}; "
                f"expected version {self.version} instead."
            )
        is_swapped = self.layout and layout_of(self.tensor) != self.layout
        return restored(self.tensor, *self.layout) if self.layout and is_swapped else self.tensor


class Held(NamedTuple):
    """What one node holds between passes."""

    saved: Sequence[Any]  # each a `HeldTensor`, or None once it has been freed
    histories: Sequence[torch.Tensor]  # tensors whose gradients go where those of the node's inputs do
    spent: frozenset[Saver] = frozenset()  # eager has freed these nodes' saved tensors

    def after(self, ctx: FunctionCtx, tangents: Tangents, savers: frozenset[Saver]) -> Held:
        """What is left after this pass. Raises if eager would find that a saved tensor has been freed."""
        if is_backward_keeping_graph() and not self.spent:
            return self
        running = running_savers(savers, ctx, tangents)
        if running & self.spent:
            raise RuntimeError(FREED)
        if is_backward_keeping_graph():
            return self
        spent = self.spent | running
        return self._replace(spent=spent) if has_other_paths(savers, spent) else Held((), (), savers)


def needed_inputs(ctx: FunctionCtx) -> tuple[bool, ...]:
    if is_pass_to_all_leaves():
        return ctx.needs_input_grad[1:]
    return tuple(will_run(target) for target, _ in ctx.next_functions)


def leaves_work(savers: frozenset[Saver], ctx: FunctionCtx, tangents: Tangents) -> bool:
    """Whether eager would keep saved tensors for a later pass to other inputs. Mostly one input settles it."""
    edges, free = ctx.next_functions, _sharing(savers, None)
    if not savers or (len(edges) == 1 and all(tangent is not None for tangent in tangents)):
        return False  # a sole input is wanted, or this would not run; and asking about a leaf is slow
    for index, (target, _) in enumerate(edges):
        if free >> index & 1 and will_run(target) and not (free := free & ~_sharing(savers, index)):
            return False
    return has_other_paths(savers, running_savers(savers, ctx, tangents))


@functools.lru_cache(tuning.PATHS_REMEMBERED)
def _sharing(savers: frozenset[Saver], index: int | None) -> int:
    """A bit for each input that shares a saver with this one, or for None, that has any."""
    return functools.reduce(operator.or_, (s.inputs for s in savers if index is None or s.inputs >> index & 1), 0)


def running_savers(savers: frozenset[Saver], ctx: FunctionCtx, tangents: Tangents) -> frozenset[Saver]:
    return _between(savers, tuple(tangent is not None for tangent in tangents), needed_inputs(ctx))


@functools.lru_cache(tuning.PATHS_REMEMBERED)
def _between(savers: frozenset[Saver], given: tuple[bool, ...], needed: tuple[bool, ...]) -> frozenset[Saver]:
    outputs, inputs = (sum(flag << i for i, flag in enumerate(flags)) for flags in (given, needed))
    return frozenset(saver for saver in savers if saver.outputs & outputs and saver.inputs & inputs)


@functools.lru_cache(tuning.PATHS_REMEMBERED)
def has_other_paths(savers: frozenset[Saver], spent: frozenset[Saver]) -> bool:
    """Whether a later pass could need saved tensors, and none of those that have been freed."""
    outputs = inputs = 0
    for saver in spent:
        outputs, inputs = outputs | saver.outputs, inputs | saver.inputs
    return any(saver.outputs & ~outputs or saver.inputs & ~inputs for saver in savers - spent)


@dataclass
class Setbacks:
    """Where the passes of one graph fall short. Some cost more than eager's, and if those persist, eager takes over."""

    note: Callable[[str], None]  # for the report
    timed: Callable[[], AbstractContextManager[object]]  # the report counts its block as compile time
    debt: int = 0  # in calls. Such a pass adds to it, and each compiled call pays off one.
    _skipped: int = 0

    def miss(self, why: str) -> None:
        self.note(why)
        self.debt = min(self.debt + tuning.CALLS_PER_MISS, tuning.DEBT_BEFORE_EAGER)

    def skips_kernels(self) -> bool:
        """Whether this call should run the captured graph under eager autograd."""
        if self.debt < tuning.DEBT_BEFORE_EAGER or CheckpointedCall.in_progress():
            self.debt -= 1
            return False
        self._skipped += 1
        self.note("its backward passes cannot be compiled, so the forward runs uncompiled too")
        if is_retry := self._skipped % tuning.CALLS_PER_RETRY == 0:
            self.debt -= 1
        return not is_retry


class _Pass:
    def __init__(self, derivative: Derivative, run: CompiledGraph, following: Passes | None) -> None:
        self.derivative, self.run, self.following = derivative, run.run, following
        self.conformers = [conformer(fake) for fake in derivative.tangents]


class Passes:
    """The passes of one fake node. Without `compile`, they run operator by operator."""

    def __init__(self, node: FakeNode, compile: CompileBackward | None, setbacks: Setbacks) -> None:
        self.node, self._compile, self._setbacks = node, compile, setbacks
        self._passes: dict[Request, _Pass] = {}

    def run(self, ctx: FunctionCtx, held: Held, tangents: Tangents, results: Sequence[torch.Tensor] = ()) -> Tangents:
        """The gradients of the node's inputs. `results` are those of its outputs that it has saved."""
        create_graph = torch.is_grad_enabled()
        if create_graph and (are_functorch_transforms_active() or not all(map(is_plain, tangents))):
            once = lambda row: self.run(ctx, held, row, results)
            if (gradients := row_by_row(once, tangents)) is not None:
                self._setbacks.miss("a batched backward pass with create_graph=True runs once for each row")
                return gradients
        kinds = tuple(None if each is None else create_graph and each.requires_grad for each in tangents)
        numbers = tuple(result.output_nr for result in results) if create_graph else ()
        request = Request(kinds, needed_inputs(ctx), is_pass_to_all_leaves(), create_graph, numbers)
        given = [tangent for tangent in tangents if tangent is not None]
        found = self._passes.get(request) or self._add(request, held, given)
        derivative, count = found.derivative, len(self.node.inputs)
        if derivative.reads and not (held.saved and all(held.saved[i] for i in derivative.reads)):
            raise RuntimeError(FREED)

        with torch.no_grad(), DisableAutocast():
            conformed = [conform(tangent) for conform, tangent in zip(found.conformers, given)]
            inputs = [*derivative.constants, *(held.saved[i].read() for i in derivative.reads), *conformed]
            if all(map(is_plain, conformed)):
                outputs = list(found.run(inputs))
            else:
                self._setbacks.note("a backward pass whose gradients are batched or a subclass runs uncompiled")
                outputs = list(run_uncompiled(derivative.graph, inputs, len(conformed)))
        if not create_graph:
            return outputs
        gradients = [None if each is None else each.detach() for each in outputs[:count]]
        if found.following:
            if not held.histories and any(i < count for i in derivative.next_inputs):
                raise RuntimeError(FREED)
            ends = [*(held.histories or [None] * count), *results, *given]
            sources = [ends[i] for i in derivative.next_inputs] or [_UNREAD_LEAF]
            earlier = held.saved or [None] * len(self.node.saved)
            saved = [*earlier, *map(HeldTensor.of, (*(tangent.detach() for tangent in conformed), *outputs[count:]))]
            histories = [end if i < count else keep_history(end) for i, end in zip(derivative.next_inputs, sources)]
            call = found.following, Held(saved, histories), tuple(gradients[i] for i in derivative.next_outputs)
            raw_apply(_AttachToGradients, found.following.node.name)(call, *sources)
        return gradients

    def _add(self, request: Request, held: Held, given: Sequence[torch.Tensor]) -> _Pass:
        with self._setbacks.timed(), compile_in_progress():
            derivative = derive(self.node, request, lambda i: held.saved[i].read(), given)
        compile = self._compile if len(self._passes) < tuning.KINDS_OF_PASS and not derivative.has_peeked else None
        if compile:
            first = len(derivative.constants)
            orders = {first + n: self.node.orders[i] for n, i in enumerate(derivative.reads) if i in self.node.orders}
            run = compile(derivative.graph, orders)
        else:
            if derivative.has_peeked:
                self._setbacks.miss("a backward pass whose formulas look at data runs uncompiled")
            elif self._compile:
                self._setbacks.note(f"backward passes beyond the first {tuning.KINDS_OF_PASS} kinds run uncompiled")
            run = CompiledGraph(lambda inputs: derivative.graph.forward(*inputs))
        found = _Pass(derivative, run, Passes(derivative.next, compile, self._setbacks) if derivative.next else None)
        if not derivative.has_peeked:
            self._passes[request] = found
        return found


class _AttachToGradients(torch.autograd.Function):
    """Gives a `grad_fn` to gradients that have already been computed."""

    @staticmethod
    def forward(ctx: FunctionCtx, call: tuple[Passes, Held, Tangents], *inputs: torch.Tensor) -> Tangents:
        ctx.passes, ctx.held, gradients = call
        ctx.set_materialize_grads(False)
        return gradients

    @staticmethod
    def backward(ctx: FunctionCtx, *tangents: torch.Tensor | None) -> Any:
        held, node = ctx.held, ctx.passes.node
        if all(tangent is None for tangent in tangents):
            return (None,) * len(ctx.needs_input_grad)
        ctx.held = held.after(ctx, tangents, node.savers)
        with doing(Activity()):
            return (None, *(ctx.passes.run(ctx, held, tangents) or [None]))  # the unread leaf gets nothing


_UNREAD_LEAF = torch.empty((), device="cpu", requires_grad=True)
_unsafe_view = torch.ops.aten._unsafe_view.default


def keep_history(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose gradient goes where `tensor`'s goes now, whatever is later written to either."""
    if tensor.is_leaf:
        return tensor
    # Neither counts as a view. A method is several times quicker to call than an operator.
    return tensor.unsafe_chunk(1)[0] if tensor.ndim else _unsafe_view(tensor, ())
