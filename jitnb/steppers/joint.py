"""Makes one step for each node of a call's forward and backward graphs, with the value that the node takes.

The graphs run inside PyTorch's autograd, as any compiled code does. A call that writes to an input has more than one
backward graph, and autograd adds up their shares. So which value is the gradient of what is read off autograd itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from jitnb.autograd import Compilers, nodes
from jitnb.backends.debugging.diagram import Box, Diagram
from jitnb.graphs.contracts import AtenCompiler, CompiledGraph
from jitnb.graphs.listing import operator_name
from jitnb.journal.book import Journal
from jitnb.journal.quoting import shown
from jitnb.options import Options
from jitnb.steppers.labels import memory_of, new_name, value_text
from jitnb.steppers.losses import Edge, check_loss, edge_of, history
from jitnb.steppers.stepper import Step, Stepper, check_size
from jitnb.steppers.whole_call import compile_whole, why_not_compiled


@dataclass(eq=False, repr=False)
class Value:
    """One node, once it has run."""

    name: str
    phase: str
    operator: str  # or "input"
    text: str
    args: Sequence[Any] = ()  # with a `Value` in place of each node
    kwargs: dict[str, Any] = field(default_factory=dict)
    reads: tuple[Value, ...] = ()

    def __repr__(self) -> str:
        return self.name

    @property
    def call(self) -> str:
        arguments = [*map(shown, self.args), *(f"{name}={shown(each)}" for name, each in self.kwargs.items())]
        return "input" if self.operator == "input" else f"{self.operator}({', '.join(arguments)})"


class Evaluator:
    """A back end that runs each graph node by node, and remembers the values."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.inputs: dict[Edge, Value] = {}  # those that need a gradient
        self._forward: dict[str, Value] = {}
        self._results: list[tuple[torch.Tensor, Value]] = []

    def compiler(self, phase: str) -> AtenCompiler:
        return lambda graph: CompiledGraph(partial(self._run, phase, graph.module.graph))

    def maker_of(self, tensor: torch.Tensor) -> Value | None:
        """The node whose result this is, if a graph returned it."""
        return next((value for each, value in self._results if memory_of(each) == memory_of(tensor)), None)

    def _run(self, phase: str, graph: fx.Graph, *inputs: object) -> Any:
        real = dict(zip(nodes.placeholders(graph), inputs))
        values: dict[fx.Node, Value] = {}
        for node in (node for node in graph.nodes if node.op != "output"):
            is_input = node in real
            if is_input and phase == "backward" and node.name in self._forward:  # a saved tensor keeps its name
                values[node] = self._forward[node.name]
                continue
            if not is_input:
                real[node] = nodes.run_node(node, real)
            operator = "input" if is_input else operator_name(node).removeprefix("aten.")
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[arg-type]
            reads = tuple(values[source] for source in node.all_input_nodes)
            text = "not yet filled" if "empty" in operator.split("_") else value_text(real[node])
            values[node] = value = Value(node.name, phase, operator, text, args, kwargs, reads)
            self.values.append(value)
            if phase == "forward":
                self._forward[node.name] = value
                if is_input and (edge := edge_of(real[node])):
                    self.inputs.setdefault(edge, value)
        results = nodes.outputs(graph)
        self._results += [(real[node], values[node]) for node in results if isinstance(real.get(node), torch.Tensor)]
        return fx.node.map_arg(results, real.__getitem__)


def step_joint(target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Stepper:
    evaluator, journal = Evaluator(), Journal()
    forward, backward = evaluator.compiler("forward"), evaluator.compiler("backward")
    compilers: Any = Compilers(forward, backward, forward)
    result = compile_whole(target, Options(compilers, partitioner="save_all"), journal)(*args, **kwargs)
    check_loss(result)
    check_size(len(evaluator.values), "the forward graph alone")
    loss = evaluator.maker_of(result)
    shares = _gradient_shares(result, evaluator) if evaluator.inputs else {}
    if not any(value.phase == "backward" for value in evaluator.values):
        raise ValueError(f"this call has no compiled backward pass: {why_not_compiled(journal)}")
    values = _with_gradients_named(evaluator, loss, shares)
    check_size(len(values), "the joint graph")
    return _stepper(values, names_phase=True)


def step_graph(target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Stepper:
    """The forward graph alone, so the call may return anything."""
    evaluator, journal = Evaluator(), Journal()
    forward = evaluator.compiler("forward")
    compilers: Any = Compilers(forward, evaluator.compiler("backward"), forward)
    compile_whole(target, Options(compilers, partitioner="save_all"), journal)(*args, **kwargs)
    if not evaluator.values:
        raise ValueError(f"this call has no compiled graph: {why_not_compiled(journal)}")
    check_size(len(evaluator.values), "the graph")
    return _stepper(evaluator.values, names_phase=False)


def _stepper(values: list[Value], names_phase: bool) -> Stepper:
    steps: list[Step] = []
    boxes: dict[Hashable, Box] = {}
    for value in values:
        caption = f"{value.phase.title()}: " * names_phase + f"{value.name} = {value.call} = {value.text}"
        about = {"phase": value.phase, "name": value.name, "operator": value.operator, "value": value.text}
        steps.append({"caption": caption, **about})
        tone = "green" if value.phase == "backward" else "blue" if value.operator == "input" else "plain"
        boxes[value] = Box((value.name, value.call, value.text), value.reads, tone)
    diagram = Diagram(boxes)

    def draw(index: int) -> str:
        drawn = {
            key: replace(box, is_current=at == index) if at <= index else Box(box.lines[:2], tone="faint")
            for at, (key, box) in enumerate(boxes.items())
        }
        return diagram.svg(steps[index]["caption"], drawn)

    return Stepper(steps, draw)


def _gradient_shares(loss: torch.Tensor, evaluator: Evaluator) -> dict[Edge, list[torch.Tensor]]:
    """Run the backward pass, and note all that the call's own nodes send to each input. No `.grad` changes."""
    shares: dict[Edge, list[torch.Tensor]] = defaultdict(list)

    def note(node: Node, sent: Sequence[torch.Tensor | None], received: Sequence[torch.Tensor | None]) -> None:
        for edge, gradient in zip(node.next_functions, sent):
            if edge[0] is None or gradient is None:
                continue
            if evaluator.maker_of(gradient):
                parts = [gradient]
            elif received[0] is not None and torch.equal(received[0], gradient):
                parts = shares[node, 0] or [gradient]  # a node of autograd's that only hands on the sum of these
            else:
                parts = [gradient] if gradient.any() else []  # a write sends zeros to the value that it replaced
            shares[edge[0], edge[1]] += parts

    for node in history(get_gradient_edge(loss).node, known={node for node, _ in evaluator.inputs}):
        node.register_hook(partial(note, node))
    ends = [GradientEdge(*edge) for edge in evaluator.inputs]
    torch.autograd.grad(loss, ends, torch.ones_like(loss), retain_graph=True, allow_unused=True)
    return {edge: shares[edge] for edge in evaluator.inputs if shares[edge]}


def _with_gradients_named(
    evaluator: Evaluator, loss: Value | None, shares: dict[Edge, list[torch.Tensor]]
) -> list[Value]:
    """Every value, named so that `grad_v` is the whole gradient of the box `v`, and nothing else is called so."""
    values = list(evaluator.values)
    backward = [value for value in values if value.phase == "backward"]
    tangents = [value for value in backward if value.operator == "input"]
    owners = {tangents[0]: loss} if loss and tangents else {}
    for edge, parts in shares.items():
        makers = [evaluator.maker_of(part) for part in parts]
        whole = makers[0] if len(parts) == 1 else None
        if whole is None or whole.phase == "forward" or whole in owners:
            operands = [maker or Value(value_text(part), "", "", "") for maker, part in zip(makers, parts)]
            total = value_text(sum(parts[1:], parts[0]))
            operator = "sum_by_autograd" if len(parts) > 1 else "same_as"
            whole = Value("", "backward", operator, total, operands, reads=tuple(filter(None, makers)))
            values.append(whole)
        owners[whole] = evaluator.inputs[edge]

    taken = {value.name for value in values if value.phase == "forward"}
    for value, owner in owners.items():
        value.name = new_name(f"grad_{owner.name}", taken)
    for value in (value for value in backward if value not in owners):
        guessed = value.name.startswith("grad_")  # the compiler names a gradient after a variable, which may be reused
        value.name = new_name("tangent" if value in tangents else value.operator if guessed else value.name, taken)
    return values
