"""Splits a joint graph into one forward graph and a backward graph for each stage, given the tensors to save."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from jitnb.autograd import nodes, recompute
from jitnb.autograd.nodes import aten, value
from jitnb.autograd.plan import InputNow, Joint, Result, Write
from jitnb.graphs.notes import Notes, Role, annotate, copy_node, fill_in, notes, origin_of, role_of


@dataclass(frozen=True)
class Backward:
    """Takes `numbers`, `saved` and the stage's tangents, and returns a gradient for each of the stage's inputs."""

    graph: fx.GraphModule
    numbers: list[fx.Node]  # these two are nodes of the joint graph
    saved: list[fx.Node]
    unchecked: list[int]  # the positions in `saved` that `Joint.unchecked` names

    @property
    def indirect(self) -> set[fx.Node]:
        """The saved inputs of which eager saves only a view, or nothing: a later `x.data = ...` must not show."""
        reads_later = lambda user: nodes.is_backward(user) or notes(user).checkpoint is not None
        return {node for node in self.saved if node.op == "placeholder" and not any(map(reads_later, node.users))}


@dataclass(frozen=True)
class Split:
    forward: fx.GraphModule
    inputs: list[fx.Node]  # the nodes of the joint graph that `forward` takes and returns
    outputs: list[fx.Node]
    free_outputs: tuple[int, ...]  # see `Contract`
    kept_writes: list[Write]  # done by `forward` itself
    backwards: list[Backward]
    new_values: dict[fx.Node, fx.Node]  # see `saved_new_values`


def saved_new_values(joint: Joint) -> dict[fx.Node, fx.Node]:
    """The new value of each input that eager saves once it is written, and that input, which is saved in its place."""

    def is_read_later(node: fx.Node) -> bool:
        return any(nodes.is_backward(user) or nodes.is_view(user) and is_read_later(user) for user in node.users)

    results, inputs = nodes.outputs(joint.graph), nodes.placeholders(joint.graph)
    written = {results[w.new.position]: inputs[w.index] for w in joint.writes if isinstance(w.new, Result)}
    return {new: target for new, target in written.items() if not nodes.is_view(new) and is_read_later(new)}


def split(joint: Joint, saved: Collection[fx.Node], keep_input_writes: bool) -> Split:
    backwards = list(_backwards(joint, saved))
    results, inputs = nodes.outputs(joint.graph), nodes.placeholders(joint.graph)
    kept = [w for w in joint.writes if keep_input_writes and not w.tracked and w.index not in joint.overlapping]
    new_values = {write.new.position: inputs[write.index] for write in kept if isinstance(write.new, Result)}

    roles: dict[fx.Node, Role] = {}
    for position in range(joint.result_count):
        if position not in new_values:
            roles.setdefault(results[position], joint.output_roles[position])
    visible, in_inputs = len(roles), saved_new_values(joint)
    for node in (node for backward in backwards for node in (*backward.numbers, *backward.saved)):
        if node.op != "placeholder" and node not in in_inputs:
            roles.setdefault(node, Role("saved", node.name))

    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in joint.graph.nodes:
        if node.op != "output" and not nodes.is_backward(node):
            copies[node] = copy_node(graph, node, copies)
    for position, target in new_values.items():
        write = graph.call_function(aten.copy_.default, (copies[target], copies[results[position]]))
        fill_in(write, value(target), Notes(origin_of(results[position])))
    annotate(graph.output(tuple(copies[node] for node in roles)), output_roles=tuple(roles.values()))
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and nodes.is_number(node) and nodes.cannot_raise(node):
            graph.erase_node(node)

    # A tensor that a visible one views, or that the caller's memory backs, has the layout that eager gave it.
    fixed = {nodes.storage_owner(node) for node in list(roles)[:visible]}
    free = tuple(i for i, node in enumerate(roles) if nodes.is_tensor(node) and node not in fixed and i >= visible)
    taken = [node for node in inputs if not nodes.is_backward(node)]
    return Split(nodes.as_module(graph), taken, list(roles), free, kept, backwards, in_inputs)


def sources_of(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes if nodes.is_backward(node) else recompute.sources(node)


def _backwards(joint: Joint, saved: Collection[fx.Node]) -> Iterator[Backward]:
    results, inputs = nodes.outputs(joint.graph), nodes.placeholders(joint.graph)
    order = {node: position for position, node in enumerate(joint.graph.nodes)}
    symbols = [node for node in order if notes(node).is_symbol]
    effects = [node for node in order if notes(node).stage is not None]
    unchecked = {
        inputs[each.index] if isinstance(each, InputNow) else nodes.storage_owner(results[each.position])
        for each in joint.unchecked
    }
    for index, stage in enumerate(joint.stages):
        gradients = [results[position] for position in stage.gradients]
        roots = [*gradients, *stage.reserves, *(node for node in effects if notes(node).stage == index)]
        used = nodes.ancestors(roots, lambda node: () if node in saved or notes(node).is_symbol else sources_of(node))
        in_order = sorted(used, key=order.__getitem__)
        # Every size symbol comes along, since the shape of a saved tensor may be any expression of them.
        numbers = [node for node in symbols if node in used or not nodes.is_float(node)]
        kept = [node for node in in_order if node in saved]
        taken = [*numbers, *kept, *(inputs[position] for position in stage.tangents)]
        roles = [joint.output_roles[position] for position in stage.gradients]
        graph = backward_graph(taken, list(filter(nodes.is_backward, in_order)), gradients, roles)
        yield Backward(graph, numbers, kept, [i for i, node in enumerate(kept) if node in unchecked])


def backward_graph(
    inputs: Sequence[fx.Node],
    steps: Sequence[fx.Node],
    gradients: Sequence[fx.Node | None],
    roles: Sequence[Role],
    saved: Sequence[fx.Node] = (),
) -> fx.GraphModule:
    """A graph of `steps` that returns `gradients` and `saved`. It recomputes what those read and `inputs` lack."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in inputs:
        is_tangent = role_of(node).kind == "tangent"
        role = role_of(node) if is_tangent else Role("saved", notes(node).variable or node.name)
        copies[node] = fill_in(graph.placeholder(node.name), value(node), Notes(origin_of(node), role=role))
    for node in (*steps, *filter(None, gradients)):
        _copy_with_sources(graph, node, copies)
    end = graph.output((*_unshared(graph, [copies.get(node) for node in gradients]), *map(copies.get, saved)))
    annotate(end, output_roles=tuple(roles))
    return nodes.as_module(graph)


def _copy_with_sources(graph: fx.Graph, root: fx.Node, copies: dict[fx.Node, fx.Node]) -> None:
    """Copy a node, after what it reads. A recomputed value thus appears no sooner than it is needed."""
    pending = [root]
    while pending:
        node = pending[-1]
        if node in copies:
            pending.pop()
        elif missing := [source for source in sources_of(node) if source not in copies]:
            pending += reversed(missing)
        elif nodes.is_backward(node) or nodes.is_number(node):
            copies[node] = copy_node(graph, node, copies)
        else:
            copies[node] = (recompute.normalise_again if recompute.is_normalised(node) else copy_node)(
                graph, node, copies
            )
            annotate(copies[node], is_recomputed=True, forward_node=node)


def _unshared(graph: fx.Graph, gradients: list[fx.Node | None]) -> tuple[Any, ...]:
    """The gradients, with a copy in place of each that views the memory of another, or of a saved tensor.

    A leaf adopts as its `.grad` any tensor that nobody else holds, and later passes add to that memory in place.
    """

    def whole(node: fx.Node) -> fx.Node:
        """The node of which `node` is all the elements, in some other shape."""
        while nodes.is_view(node) and nodes.byte_count(value(node)) >= nodes.byte_count(value(node.args[0])):
            node = node.args[0]
        return node

    owners: dict[fx.Node, fx.Node] = {}
    for gradient in filter(None, gradients):
        owners.setdefault(whole(gradient), gradient)
    for position, gradient in enumerate(gradients):
        viewed = nodes.ancestors([gradient], lambda node: node.args[:1] if nodes.is_view(node) else ())
        is_saved = any(node.op == "placeholder" and role_of(node).kind == "saved" for node in viewed)
        if is_saved or any(owners.get(node, gradient) is not gradient for node in viewed):
            gradients[position] = graph.call_function(aten.clone.default, (gradient,))
            fill_in(gradients[position], nodes.cloned_value(gradient), Notes(origin_of(gradient)))
    return tuple(gradients)
