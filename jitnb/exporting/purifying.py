"""Makes a captured graph pure. Its outputs are the new values of inputs, then the results, then the gradients."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from jitnb.autograd import nodes
from jitnb.autograd.joint import trace_joint
from jitnb.autograd.plan import Result
from jitnb.autograd.tracer import AtenTracer
from jitnb.errors import Unsupported
from jitnb.exporting.capturing import Capture
from jitnb.graphs.notes import Role, annotate, fill_in, notes, role_of, set_value
from jitnb.torch_private import OpOverload, schema_of


@dataclass
class Pure:
    graph: fx.Graph
    inputs: list[Any]  # for each placeholder, the real tensor or symbolic number
    written: list[int]  # positions among the inputs
    differentiated: list[int]


def purify(capture: Capture, loss: int | None, kept: Collection[object]) -> Pure:
    """`loss` is a position among the captured graph's outputs."""
    graph = capture.graph.graph
    symbols = _add_inputs_for_symbols(capture)
    results, inputs = nodes.outputs(graph), nodes.placeholders(graph)
    wanting = (
        [] if loss is None else [i for i, fake in enumerate(capture.fakes) if getattr(fake, "requires_grad", False)]
    )
    missing: set[int] = set()

    def gradients(loss: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
        found = torch.autograd.grad(loss, tensors, retain_graph=True, allow_unused=True)
        missing.update(position for position, gradient in zip(wanting, found) if gradient is None)
        return [loss if gradient is None else gradient for gradient in found]

    # The backward pass is traced as more of the forward. Every result is a copy, so none shares memory or history.
    with graph.inserting_before(graph.output_node()):
        if loss is not None:
            whole = graph.call_function(gradients, (results[loss], *(inputs[i] for i in wanting)))
            annotate(whole, python_dispatcher=bool(capture.symbols.variables))
            results += [graph.call_function(operator.getitem, (whole, i)) for i in range(len(wanting))]
        graph.output_node().args = (tuple(graph.call_function(_detached_copy, (node,)) for node in results),)
    try:
        joint = trace_joint(capture.graph, [*capture.fakes, *symbols], tracer=AtenTracer({}, kept))
    except Unsupported as error:
        raise ValueError(f"cannot export this call: {error}") from None
    if tracked := [write for write in joint.writes if write.tracked]:
        name = role_of(inputs[tracked[0].index]).name
        raise ValueError(f"cannot export a joint graph that writes to {name}, which requires grad")
    computed = nodes.outputs(joint.graph)
    new_values, outputs = (
        [computed[value.position] for value in values if isinstance(value, Result)]
        for values in ([write.new for write in joint.writes], joint.outputs)
    )
    first_gradient = len(outputs) - len(wanting)
    outputs[first_gradient:] = [node for i, node in zip(wanting, outputs[first_gradient:]) if i not in missing]
    joint.graph.output_node().args = ((*new_values, *_without_needless_copies(outputs)),)
    for node in reversed(joint.graph.nodes):
        if node.op == "call_function" and not node.users and not nodes.has_effect(node) and _is_harmless(node):
            joint.graph.erase_node(node)
    _spell_out_default_dtype(joint.graph)
    real = [*capture.inputs, *symbols, *(joint.constants[position] for position in sorted(joint.constants))]
    real += _sizes_as_inputs(joint.graph)
    return Pure(
        joint.graph,
        real,
        [write.index for write in joint.writes],
        [i for i in wanting if i not in missing],
    )


def _add_inputs_for_symbols(capture: Capture) -> list[Any]:
    """The tracer builds each number from the graph's inputs, so for now those read from data are inputs too."""
    graph, symbols = capture.graph.graph, [reading.symbol for reading in capture.readings]
    for symbol in symbols:
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            set_value(graph.placeholder("reading"), symbol)
    return symbols


def _sizes_as_inputs(graph: fx.Graph) -> list[Any]:
    """The caller works the sizes out anyway, in order to check them."""
    reads = [node for node in graph.nodes if node.target is torch.ops.aten.sym_size.int]
    for node in reads:
        with graph.inserting_after(nodes.placeholders(graph)[-1]):
            size = graph.placeholder(node.name)
        fill_in(size, nodes.value(node), notes(node)._replace(role=Role("size", node.name)))
        node.replace_all_uses_with(size)
        graph.erase_node(node)
    return [nodes.value(node) for node in reads]


def _spell_out_default_dtype(graph: fx.Graph) -> None:
    """`ones(3)` and `integers / 2` follow torch's default dtype, which may be another where the program is called."""
    is_inexact = lambda value: isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    for node in graph.nodes:
        if not isinstance(node.target, OpOverload) or not is_inexact(result := nodes.value(node)):
            continue
        tensors = [source for source in node.all_input_nodes if isinstance(nodes.value(source), torch.Tensor)]
        if any(is_inexact(nodes.value(source)) for source in tensors):
            continue
        if any(each.name == "dtype" and each.kwarg_only for each in schema_of(node.target).arguments):
            node.update_kwarg("dtype", result.dtype)
        elif torch.Tag.pointwise in node.target.tags:
            for source in tensors:
                with graph.inserting_before(node):
                    cast = graph.call_function(torch.ops.aten._to_copy.default, (source,), {"dtype": result.dtype})
                set_value(cast, nodes.value(source).to(result.dtype))
                node.replace_input_with(source, cast)


def _detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _is_harmless(node: fx.Node) -> bool:
    return nodes.cannot_raise(node) or node.target is torch.ops.aten.clone.default


def _without_needless_copies(copies: list[fx.Node]) -> list[fx.Node]:
    outputs, owners = [], set()
    for copy in copies:
        source = copy.args[0]
        owner = nodes.storage_owner(source)
        is_needed = owner.op == "placeholder" or owner in owners
        is_needed |= not nodes.surely_equal(nodes.value(source).stride(), nodes.value(copy).stride())
        outputs.append(copy if is_needed else source)
        owners.add(owner)
    return outputs
