"""A call in; out, one step for each node of its forward and backward graphs, with the value that the node takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from jitnb import api
from jitnb.autograd import Compilers, nodes
from jitnb.autograd.listing import operator_name
from jitnb.capture import Compiler
from jitnb.journal.book import Journal
from jitnb.journal.quoting import shown
from jitnb.options import Options
from jitnb.steppers.diagram import Box, Diagram, check_size, value_text
from jitnb.steppers.losses import check_loss, run_backward
from jitnb.steppers.stepper import Step, Stepper


def step_joint(target: Any, args: Any, kwargs: dict[str, Any]) -> Stepper:
    # The two halves keep the joint graph's names, so a saved tensor has one name in both, and is seen once.
    seen: dict[str, tuple[fx.Node, str, str]] = {}

    def evaluate(phase: str, graph: fx.GraphModule, *inputs: Any) -> Any:
        values = dict(zip(nodes.placeholders(graph.graph), inputs))
        for node in graph.graph.nodes:
            if node.op != "output":
                if node not in values:
                    values[node] = nodes.run_node(node, values)
                seen.setdefault(node.name, (node, phase, value_text(values[node])))
        return fx.node.map_arg(nodes.outputs(graph.graph), values.__getitem__)

    def compiler(phase: str) -> Callable[..., Any]:
        return lambda graph, _inputs: partial(evaluate, phase, graph)

    compilers: Any = Compilers(compiler("forward"), compiler("backward"), compiler("forward"))
    options = Options(compilers, fullgraph=True, dynamic=False, partitioner="save_all")
    result = Compiler(api.compile_graph, Journal()).compile(target, options)(*args, **kwargs)
    check_loss(result)
    run_backward(result)
    if not seen:
        raise ValueError("this call has no joint graph: no tensor operation was captured")
    check_size(len(seen), "the joint graph")

    steps: list[Step] = []
    boxes: dict[Any, Box] = {}
    for name, (node, phase, value) in seen.items():
        is_input = node.op == "placeholder"
        operation = "input" if is_input else operator_name(node).removeprefix("aten.")
        call = operation if is_input else f"{operation}({', '.join(map(shown, node.args))})"
        caption = f"{phase.title()}: {name} = {call} = {value}"
        steps.append({"caption": caption, "phase": phase, "name": name, "operator": operation, "value": value})
        tone = "green" if phase == "backward" else "blue" if is_input else "plain"
        boxes[name] = Box((name, call, value), tuple(source.name for source in node.all_input_nodes), tone)
    diagram = Diagram(boxes)

    def draw(index: int) -> str:
        shown = {
            name: replace(box, is_current=at == index) if at <= index else Box(box.lines[:2], tone="faint")
            for at, (name, box) in enumerate(boxes.items())
        }
        return diagram.svg(steps[index]["caption"], shown)

    return Stepper(steps, draw)
