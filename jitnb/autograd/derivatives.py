"""Traces a backward pass other than the ordinary one, above all one with `create_graph=True`.

Torch's own engine runs the pass on the fake autograd graph, so the formulas, and which gradients are None, are eager's.
For `y = sin(x)`, whose node has saved `x`, a pass with `create_graph=True` gives

    derivative(x, grad_y):  c = cos(x);  return grad_y * c, c

and a new node for the gradient, which holds `x`, `grad_y` and `c`, and whose inputs are `x` and `grad_y`. The passes of
that node are traced in the same way, and so on to any order. The forward is never run again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx
from torch.autograd.graph import GradientEdge, saved_tensors_hooks

from jitnb.autograd import nodes
from jitnb.autograd.joint import tracing_state
from jitnb.autograd.plan import Saver
from jitnb.autograd.retrace import Retrace
from jitnb.autograd.split import backward_graph, sources_of
from jitnb.autograd.stages import Edge, differentiate, edge_of, find_groups, savers_of
from jitnb.graphs.contracts import DimOrder
from jitnb.graphs.notes import Notes, Role, annotate, notes
from jitnb.torch_private import (
    DisableAutocast,
    FakeTensor,
    next_sequence_number,
    outside_modes,
    pause_saved_tensor_hooks,
    sequence_number_of,
)


class Request(NamedTuple):
    """What the engine asks of one node."""

    tangents: tuple[bool | None, ...]  # for each output: None if no gradient arrives, else whether that has a history
    needed: tuple[bool, ...]  # for each input
    is_to_all_leaves: bool  # as `backward()` without `inputs` is
    create_graph: bool
    results: tuple[int, ...]  # the outputs that the node has saved. A gradient's history may lead to these.


@dataclass(eq=False)
class FakeNode:
    """The part of a fake autograd graph that one real node stands for."""

    trace: Retrace
    outputs: list[Edge]
    layouts: list[torch.Tensor]  # of each output
    inputs: list[Edge]
    saved: list[fx.Node | None]  # for each tensor that the real node holds
    orders: dict[int, DimOrder]  # of those whose layout a back end chose
    savers: frozenset[Saver]
    name: str


@dataclass(frozen=True)
class Derivative:
    """`graph` takes `constants`, the saved tensors at `reads` and the tangents that arrive.

    It returns a gradient or None for each of the node's inputs, and then what `next` holds beyond the node's own saved
    tensors and the tangents.
    """

    graph: fx.GraphModule
    constants: list[torch.Tensor]
    reads: list[int]
    tangents: list[torch.Tensor]  # fakes, in the layouts that `graph` expects
    next: FakeNode | None  # the gradients' own node
    next_outputs: list[int]  # positions among the gradients
    next_inputs: list[int]  # positions among the node's inputs, then `Request.results`, then the tangents that arrive
    has_peeked: bool  # a formula has looked at data, so this holds for one call only


def derive(
    node: FakeNode, request: Request, saved_tensor: Callable[[int], torch.Tensor], given: Sequence[torch.Tensor]
) -> Derivative:
    """The real saved tensors and tangents are read only if a formula looks at data."""
    tracer = node.trace.tracer
    tracer.notes, tracer.in_backward = Notes(), True
    effects = set(tracer.backward_effects)
    packed: list[tuple[int, fx.Node]] = []  # what eager saves, with the number of the autograd node that does
    real: dict[fx.Node, object] = {}

    def real_value(wanted: fx.Node) -> object:
        real.update(tracer.constants | dict(zip(placeholders, given)))
        known = _used([wanted], {*real, *node.saved})
        real.update({each: saved_tensor(i) for i, each in enumerate(node.saved) if each in known})
        taken = [each for each in known if each in real]
        return backward_graph(taken, (), [wanted], ())(*map(real.get, taken))[0]

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            packed.append((next_sequence_number() - 1, nodes.storage_owner(tracer.argument(tensor))))
        return tensor.detach()

    with outside_modes(), tracing_state(node.trace.mode), DisableAutocast():
        tangents = {
            edge: torch.empty_like(layout).requires_grad_(has_history)
            for edge, layout, has_history in zip(node.outputs, node.layouts, request.tangents)
            if has_history is not None
        }
        placeholders = [tracer.add_input("tangent", tangent) for tangent in tangents.values()]
        for placeholder in placeholders:
            annotate(placeholder, role=Role("tangent", "a result"))
        (group,) = find_groups(list(tangents), set(node.inputs), as_one=True)
        needed = {edge for edge, is_needed in zip(node.inputs, request.needed) if is_needed}
        group.exits = {edge: exit for edge, exit in group.exits.items() if edge in needed}
        for each in group.nodes if request.is_to_all_leaves else ():
            if each.name() == "torch::autograd::Error":  # from `once_differentiable`. It leads to no input.
                group.exits.update({edge: GradientEdge(*edge) for edge in each.next_functions if edge[0]})
        pause_saved_tensor_hooks(False)
        tracer.real_value = real_value
        with contextlib.ExitStack() as stack, tracer, saved_tensors_hooks(pack, lambda tensor: tensor):
            stack.callback(setattr, tracer, "real_value", None)
            (found,) = differentiate([group], tangents.__getitem__, request.create_graph)
            fakes = [found.get(edge) if edge in needed else None for edge in node.inputs]
            # Each gets an autograd node of its own, though it may be a tangent itself, or serve two inputs.
            fakes = [None if fake is None else nodes.aten.alias.default(fake) for fake in fakes]
            gradients = tracer.argument(fakes)

    held = {*node.saved, *placeholders, *tracer.constants}
    roots = [*gradients, *(effect for effect in tracer.backward_effects if effect not in effects)]
    outputs = [i for i, fake in enumerate(fakes) if request.create_graph and fake is not None and fake.requires_grad]
    kept, inputs, following = [], [], None
    if outputs:
        ends = [*node.inputs, *(node.outputs[i] for i in request.results), *map(edge_of, tangents.values())]
        heads = [edge_of(fakes[i]) for i in outputs]
        (history,) = find_groups(heads, set(ends), as_one=True)
        live = set(map(sequence_number_of, history.nodes))
        owners = dict.fromkeys(owner for number, owner in packed if number in live)
        kept = [owner for owner in owners if nodes.is_backward(owner) and owner not in held]
        inputs = [ends.index(edge) for edge in history.exits]
        layouts, saved = [fakes[i] for i in outputs], [*node.saved, *placeholders, *kept]
        name = type(heads[0][0].next_functions[0][0]).__name__
        following = FakeNode(node.trace, heads, layouts, [*history.exits], saved, node.orders, savers_of(history), name)

    used = _used([*roots, *kept], held)
    constants = [each for each in tracer.constants if each in used]
    reads = [i for i, each in enumerate(node.saved) if each in used]
    taken = [*constants, *(node.saved[i] for i in reads), *placeholders]
    roles = [Role("gradient", "an input")] * len(gradients) + [Role("saved", each.name) for each in kept]
    steps = [each for each in tracer.graph.nodes if each in used and nodes.is_backward(each)]
    graph = backward_graph(taken, steps, gradients, roles, kept)
    data = [tracer.constants[each] for each in constants]
    return Derivative(graph, data, reads, list(tangents.values()), following, outputs, inputs, bool(real))


def _used(roots: Sequence[fx.Node | None], held: Collection[fx.Node | None]) -> set[fx.Node]:
    used = nodes.ancestors(roots, lambda node: () if node in held else sources_of(node))
    for node in used:
        if node not in held and (node.op == "placeholder" or nodes.has_effect(node) and not nodes.is_backward(node)):
            raise RuntimeError(
                f"jitnb cannot run this backward pass: it reads {notes(node).variable or node.name}, which the "
                "compiled forward pass did not keep. Run this code without compiling it."
            )
    return used
