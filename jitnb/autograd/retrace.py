"""Runs a captured graph on fake tensors once more, to get back the autograd graph that eager would have built.

The joint graph holds only the ordinary backward pass. Any other is traced when it is first asked for, from this second
trace. It has the sizes and numbers of the call at hand, since many of torch's second derivatives take no symbols.
Its forward nodes are paired with the first trace's, so that it can read the tensors that the compiled forward saved.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from jitnb.ambient import AutocastState
from jitnb.autograd import nodes
from jitnb.autograd.aliases import fresh_like
from jitnb.autograd.joint import NEEDS_DATA, Trace, tracing_state
from jitnb.autograd.partition import add_copy
from jitnb.autograd.plan import Joint, Value
from jitnb.autograd.stages import Edge, Group
from jitnb.autograd.tracer import AtenTracer
from jitnb.deferred import sympy
from jitnb.graphs.notes import annotate, copy_node, notes, origin_of, set_value
from jitnb.torch_private import (
    SYMBOLIC,
    Arguments,
    FakeTensorMode,
    Keywords,
    LazyGraphModule,
    OpOverload,
    is_cudnn_enabled,
    is_onednn_enabled,
    negated_view,
    outside_modes,
    pytree,
    set_cudnn_enabled,
    set_onednn_enabled,
    storage_id,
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


class Settings:
    """The settings under which a graph was first traced."""

    def __init__(self) -> None:
        self._grad_enabled, self._autocast = torch.is_grad_enabled(), AutocastState.save()
        self._device, self._switches = torch.get_default_device(), [read() for read, _ in _SWITCHES]

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad_enabled))
            stack.enter_context(self._autocast.in_force())
            if torch.get_default_device() != self._device:
                stack.enter_context(self._device)
            for (read, write), then in zip(_SWITCHES, self._switches):
                if read() != then:
                    stack.callback(write, read())
                    write(then)
            yield


class PeekingTracer(AtenTracer):
    """A few derivative formulas look at data. Given a way to compute it, this tracer follows them for one call."""

    real_value: Callable[[fx.Node], object] | None = None

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        except RuntimeError as error:
            if self.real_value is None or not isinstance(error, NEEDS_DATA):
                raise
        operands = self.argument(args)
        with outside_modes():
            real = op(*fx.node.map_arg(operands, self.real_value), **(kwargs or {}))
        if isinstance(real, int | float | complex):
            return real
        fake = pytree.tree_map(fresh_like, real)
        return self.track(fake, self.emit(op, args, kwargs or {}, fake))


class Retrace(Trace):
    """`numbers` are the values that the joint graph's symbols have in this call."""

    tracer: PeekingTracer

    def __init__(self, joint: Joint, numbers: dict[fx.Node, object], settings: Settings) -> None:
        assert joint.captured is not None
        self.groups: list[Group] = []
        self.mode = FakeTensorMode()
        inputs = [node for i, node in enumerate(nodes.placeholders(joint.graph)) if i not in joint.constants]
        fixing = _Fixing(numbers)
        with outside_modes(), settings.in_force(), tracing_state(self.mode):
            examples = [fixing.example(example) for example in joint.examples]
            super().__init__(fixing.module(joint.captured), examples, PeekingTracer(joint.decompositions))
            self.forward()
            self.backward()
        self._twins = dict(zip(inputs, self.inputs))
        ours = _by_kind(self.tracer.forward_nodes)
        for kind, theirs in _by_kind(joint.traced).items():
            if len(theirs) == len(ours[kind]):
                self._twins.update(zip(theirs, ours[kind]))
        self._traced = set(joint.traced)
        for first, twin in self._twins.items():
            twin.name = first.name  # by which reports link a backward node to its forward node

    def trace_stages(self, groups: list[Group], made: dict[Edge, Value], links: dict[Edge, Value]) -> None:
        self.groups = groups

    def twin_of(self, saved: fx.Node) -> fx.Node | None:
        """This trace's node for one that the first trace saves. The partitioner's copies are made again."""
        if saved not in self._twins and saved not in self._traced and saved.target is nodes.aten.clone.default:
            self._twins[saved] = add_copy(self._twins[saved.args[0]])
        return self._twins.get(saved)


def _by_kind(forward: Sequence[fx.Node]) -> dict[object, list[fx.Node]]:
    """Fixed sizes can change which views an operator takes, so nodes are counted for each line and operator."""
    found: dict[object, list[fx.Node]] = defaultdict(list)
    for node in forward:
        found[id(origin_of(node)), node.target].append(node)
    return found


class _Fixing:
    """Replaces each symbol by its value. One that the backward does not read keeps its value from the first call."""

    def __init__(self, numbers: dict[fx.Node, object]) -> None:
        self._values = {nodes.value(node).node.expr: sympy.sympify(number) for node, number in numbers.items()}
        self._storages: dict[int, torch.Tensor] = {}

    def number(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        expression = number.node.expr.xreplace(self._values).xreplace(number.node.shape_env.backed_var_to_val)
        return number.node.pytype(expression)

    def example(self, example: object) -> object:
        if not isinstance(example, torch.Tensor):
            return self.number(example)
        if storage_id(example) not in self._storages:
            self._storages[storage_id(example)] = nodes.ample_storage(example.device)
        layout = fx.node.map_aggregate((tuple(example.shape), example.stride(), example.storage_offset()), self.number)
        fake = self._storages[storage_id(example)].view(example.dtype).as_strided(*layout)
        fake = fake.conj() if example.is_conj() else fake
        fake = (negated_view(fake) if example.is_neg() else fake).detach().requires_grad_(example.requires_grad)
        with torch.enable_grad():
            return fake if example.is_leaf else fake.view_as(fake)

    def module(self, captured: fx.GraphModule) -> fx.GraphModule:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in captured.graph.nodes:
            copy = copies[node] = copy_node(graph, node, copies)
            fixed = [dataclasses.replace(each, symbol=self.number(each.symbol)) for each in notes(node).readings]
            annotate(copy, readings=tuple(fixed))
            set_value(copy, None)
        return LazyGraphModule(captured, graph)
