"""A replay is the backward's slow path: it runs the captured graph again under eager autograd, and differentiates that.

It serves `create_graph=True`, whose gradients must themselves have a history, which compiled kernels cannot give.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from jitnb.ambient import AutocastState, RandomState
from jitnb.autograd import nodes, tuning
from jitnb.autograd.checkpoints import CheckpointedCall
from jitnb.autograd.plan import Decompositions, Joint, Place, Stage, StandIn
from jitnb.autograd.views import copy_with_strides
from jitnb.graphs.notes import role_of
from jitnb.torch_private import (
    Arguments,
    DisableAutocast,
    Keywords,
    OpOverload,
    TorchDispatchMode,
    base_of,
    is_cudnn_enabled,
    is_onednn_enabled,
    is_view_tensor,
    set_cudnn_enabled,
    set_onednn_enabled,
    version_of,
)

# How to read and how to set each switch that chooses an operator's kernel or type. Only some kernels have a second
# derivative, so a program may set these around its forward pass alone.
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp),
    (torch.backends.cuda.mem_efficient_sdp_enabled, torch.backends.cuda.enable_mem_efficient_sdp),
    (torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp),
    (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp),
    (is_cudnn_enabled, set_cudnn_enabled),
    (is_onednn_enabled, set_onednn_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
]


@dataclass
class Past:
    """What a replay needs of the forward call. The inputs' versions are checked only if a replay happens."""

    inputs: list[Any]
    versions: list[int]
    random_state: RandomState | None
    switches: list[object]
    is_replayed: bool = False


def keep_history(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose gradient goes where `tensor`'s goes now, whatever is later written to either."""
    if tensor.is_leaf:
        return tensor
    # Neither counts as a view. A method is several times quicker to call than an operator.
    return tensor.unsafe_chunk(1)[0] if tensor.ndim else _unsafe_view(tensor, ())


_unsafe_view = torch.ops.aten._unsafe_view.default


@dataclass
class _Shared:
    """The state that all the `_Graft` nodes of one replay share."""

    is_running: bool = True
    diverted: dict[int, torch.Tensor] = field(default_factory=dict)  # gradients, by the number of the stage's output

    def divert(self, edge: GradientEdge, number: int, shape: torch.Size) -> None:
        """From now on a gradient that reaches `edge` goes to this output, by way of the next graft to run."""
        slot = edge.output_nr

        def take(gradients: tuple[torch.Tensor | None, ...]) -> tuple[Any, ...]:
            if gradients[slot] is not None:
                self.diverted[number] = gradients[slot].reshape(shape)
            return (*gradients[:slot], None, *gradients[slot + 1 :])

        def silence(results: Sequence[object], gradients: tuple[torch.Tensor | None, ...]) -> tuple[None, ...] | None:
            """A custom function would read the gradient that was taken as zeros, of which it can make anything."""
            return (None,) * len(results) if all(each is None for each in gradients) else None

        edge.node.register_prehook(take)
        edge.node.register_hook(silence)


class _Graft(torch.autograd.Function):
    """Gives a tensor another's history: in place, so that its views follow, unless it is a view itself.

    While the replay runs, a gradient is one that the graph itself takes, and follows the tensor's own history.
    It also hands on to the stage's real `results` whatever has been diverted from their replayed twins.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx, tensor: torch.Tensor, history: torch.Tensor, shared: _Shared, *results: torch.Tensor
    ) -> torch.Tensor:
        ctx.shared, ctx.numbers = shared, [result.output_nr for result in results]
        ctx.set_materialize_grads(False)
        if is_view_tensor(tensor):
            return tensor.detach()
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[Any, ...]:
        diverted = [ctx.shared.diverted.pop(number, None) for number in ctx.numbers]
        return (gradient, None, None, *diverted) if ctx.shared.is_running else (None, gradient, None, *diverted)


class _Decomposing(TorchDispatchMode):
    """Replaces the operators that the trace replaced. Philox's draws, for one, are not ATen's."""

    def __init__(self, table: Decompositions) -> None:
        super().__init__()
        self._table = table

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        with self:
            result = self._table[op](*args, **(kwargs or {})) if op in self._table else NotImplemented
        return op(*args, **(kwargs or {})) if result is NotImplemented else result


class EagerReplay:
    def __init__(self, joint: Joint, note_fallback: Callable[[str], None]) -> None:
        self.streak = 0  # how many calls in a row have been replayed
        self._skipped, self._note_fallback = 0, note_fallback
        self._captured, self._graph, self._constants = joint.captured, joint.graph, joint.constants
        self._grad_enabled = joint.grad_enabled
        self._autocast = AutocastState.save()
        self._default_device = torch.get_default_device()
        self._decompositions = joint.decompositions
        inputs = [n for i, n in enumerate(nodes.placeholders(joint.graph)) if i not in joint.constants]
        inputs = [node for node in inputs if not nodes.is_backward(node)]
        tensors = {index: nodes.value(node) for index, node in enumerate(inputs) if nodes.is_tensor(node)}
        self._inputs = inputs
        self._names = [role_of(node).name for node in inputs]
        self._written = {write.index for write in joint.writes} | (joint.overlapping if joint.writes else set())
        self._has_overlaps = bool(joint.overlapping)

        # These get a history whichever stage is replayed, so that the graph's writes and gradients go as they did.
        self._variables = {i for i, fake in tensors.items() if fake.requires_grad}

        # Only the inputs on which some gradient depends must be as they were.
        read = nodes.ancestors(nodes.outputs(joint.graph)[joint.result_count :])
        read -= {node for node in inputs if node.users and all(_only_updates(user, node) for user in node.users)}
        self._copied = [i for i in self._written if inputs[i] in read or self._has_overlaps]
        self._watched = [i for i, t in tensors.items() if inputs[i] in read and i not in self._written]
        # Any tensor but a parameter may come to have this call in its history, and must not be kept alive by it.
        self._detached = [i for i in tensors if role_of(inputs[i]).kind != "parameter" and i not in self._copied]
        self._draws = [node for node in joint.graph.nodes if nodes.has_effect(node) and not nodes.is_backward(node)]
        self._devices = sorted({nodes.device_of(node) for node in self._draws} - {None, torch.device("meta")}, key=str)

    def skips_kernels(self) -> bool:
        """Whether this call should run the captured graph under eager autograd, and so need no replay."""
        if self.streak < tuning.REPLAYS_BEFORE_EAGER or self._captured is None or self._written or self._decompositions:
            return False
        if CheckpointedCall.in_progress():  # which would have to keep all that eager saves
            return False
        self._skipped += 1
        if self._skipped == 1:
            self._note_fallback(
                "every call is differentiated with create_graph=True, so the forward runs uncompiled too"
            )
        return self._skipped % tuning.CALLS_PER_RETRY != 0

    def remember(self, *inputs: Any) -> Past:
        kept = list(inputs)
        for index in self._detached:
            kept[index] = kept[index].detach()
        if self._copied:
            self._copy(kept, self._copied)
        versions = [0 if (tensor := kept[index]).is_inference() else version_of(tensor) for index in self._watched]
        random_state = RandomState.save(self._devices) if self._devices else None
        return Past(kept, versions, random_state, [read() for read, _ in _SWITCHES])

    def _copy(self, inputs: list[torch.Tensor], indices: Collection[int]) -> None:
        tensors = [inputs[index].detach() for index in indices]
        # Deep copies share their memory as the originals do.
        for index, tensor in zip(
            indices, copy.deepcopy(tensors) if self._has_overlaps else map(copy_with_strides, tensors)
        ):
            inputs[index] = tensor

    def values(self, wanted: Sequence[fx.Node], past: Past) -> list[torch.Tensor]:
        """These values of the joint graph's forward part, computed again operator by operator."""
        self._check_unchanged(past, "to recompute a checkpoint")
        placeholders = nodes.placeholders(self._graph)
        values = dict(zip(self._inputs, past.inputs)) | {placeholders[i]: each for i, each in self._constants.items()}
        needed = nodes.ancestors([*wanted, *self._draws])
        with self._as_before(past), torch.no_grad(), DisableAutocast():
            for node in self._graph.nodes:
                if node in needed and node not in values:
                    values[node] = nodes.run_node(node, values)
        return [values[node] for node in wanted]

    def _check_unchanged(self, past: Past, purpose: str) -> None:
        for index, version in zip(self._watched, past.versions):
            if not past.inputs[index].is_inference() and version_of(past.inputs[index]) != version:
                raise RuntimeError(
                    f"{self._names[index]} has been modified by an inplace operation since the forward pass, and "
                    f"compiled code needs it {purpose}. Modify a clone of it instead."
                )

    def gradients(
        self,
        stage: Stage,
        past: Past | None,
        histories: Sequence[torch.Tensor],
        tangents: Sequence[Any],
        results: Sequence[torch.Tensor],
    ) -> tuple[Any, ...]:
        """The stage's gradients. `histories` stand for its inputs, and are where the gradients' own history leads.

        It also leads to `results`, those of the stage's outputs that eager saves, as that of `tanh` does.
        """
        if self._captured is None:
            raise RuntimeError("an edited joint graph gives first derivatives only, and needs all of its tangents")
        if past is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        is_passed = lambda value: stage.replays_past_stand_ins and isinstance(value, StandIn)
        starts = {i: place for i, place in enumerate(stage.input_places) if not is_passed(stage.inputs[i])}
        ends = {i: place for i, place in enumerate(stage.output_places) if tangents[i] is not None}
        if None in starts.values() or None in ends.values():
            raise RuntimeError(
                "jitnb cannot differentiate this compiled code twice: an intermediate is written through a view and "
                "feeds several results. Run this code without compiling it."
            )
        self._check_unchanged(past, "for create_graph=True")
        self.streak += not past.is_replayed
        past.is_replayed, create_graph = True, torch.is_grad_enabled()
        shared = _Shared()
        decomposing = _Decomposing(self._decompositions) if self._decompositions else contextlib.nullcontext()
        with self._as_before(past), decomposing:
            sources, sinks = self._run(self._captured.graph, starts, ends, past, histories, (shared, *results))
        shared.is_running = False
        edges, seeds = zip(*((edge, tangents[i].reshape(shape)) for i, (edge, shape) in sinks.items()))
        slopes = torch.autograd.grad(edges, [*sources.values()], seeds, create_graph=create_graph, allow_unused=True)
        for result in results:
            if result.output_nr in sinks:
                shared.divert(sinks[result.output_nr][0], result.output_nr, result.shape)
        found = {i: slope.reshape(histories[i].shape) for i, slope in zip(sources, slopes) if slope is not None}
        return tuple(map(found.get, range(len(histories))))

    @contextlib.contextmanager
    def _as_before(self, past: Past) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad_enabled))
            # A graft counts as a write, and these hooks turn off the version check that it would fail.
            stack.enter_context(saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor))
            stack.enter_context(self._autocast.in_force())
            if torch.get_default_device() != self._default_device:
                stack.enter_context(self._default_device)
            for (read, write), then in zip(_SWITCHES, past.switches):
                if read() != then:
                    stack.callback(write, read())
                    write(then)
            if past.random_state:
                stack.enter_context(past.random_state.in_force())
            yield

    def _run(
        self,
        graph: fx.Graph,
        starts: dict[int, Place | None],
        ends: dict[int, Place | None],
        past: Past,
        histories: Sequence[torch.Tensor],
        for_grafts: tuple[object, ...],
    ) -> tuple[dict[int, Any], dict[int, Any]]:
        """The edges at the places `starts`, which are given `histories`, and the edges and shapes at `ends`."""
        values: dict[fx.Node, Any] = {}
        # Each gets a version counter of its own.
        inputs = [item.data if isinstance(item, torch.Tensor) else item for item in past.inputs]
        self._copy(inputs, self._written)
        for index, (node, item) in enumerate(zip(nodes.placeholders(graph), inputs)):
            values[node] = item
            if index in self._variables:
                with torch.enable_grad():  # no leaf, since a graft could not be made on one
                    values[node] = _unsafe_view(values[node].requires_grad_(), item.shape)
        sources: dict[int, Any] = {}
        sinks: dict[int, Any] = {}
        grafts, taps = _by_step(starts), _by_step(ends)
        for step in graph.nodes:
            for index, place in grafts.get(step, ()):
                old = _find(place, values)
                with torch.enable_grad():
                    history = histories[index].reshape(old.shape) if place.base else histories[index]
                    new = _Graft.apply(old, history, *for_grafts)
                    sources[index] = get_gradient_edge(new)
                values.update({node: new for node, item in values.items() if item is old})
            for index, place in taps.get(step, ()):
                tensor = _find(place, values)
                sinks[index] = (get_gradient_edge(tensor), tensor.shape)
            if len(sinks) == len(ends) and len(sources) == len(starts):
                break
            if step.op != "placeholder":
                values[step] = nodes.run_node(step, values)
        return sources, sinks


def _only_updates(user: fx.Node, source: fx.Node) -> bool:
    return user.target is nodes.aten._native_batch_norm_legit_functional.default and source in user.args[3:5]


def _find(place: Place, values: Mapping[fx.Node, torch.Tensor]) -> torch.Tensor:
    tensor = values[place.node]
    return base_of(tensor) if place.base and is_view_tensor(tensor) else tensor


def _by_step(places: Mapping[int, Place | None]) -> dict[fx.Node, list[tuple[int, Place]]]:
    found: dict[fx.Node, list[tuple[int, Place]]] = {}
    for index, place in places.items():
        assert place is not None
        found.setdefault(place.step, []).append((index, place))
    return found
