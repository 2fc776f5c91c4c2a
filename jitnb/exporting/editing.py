"""Tools for a graph of ATen operators. None changes the graph that it is given."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from jitnb.torch_private import OpOverload, OpOverloadPacket, pytree

NodeTest = Callable[[fx.Node], Any]


def operator_named(op: str | OpOverload | OpOverloadPacket) -> OpOverloadPacket:
    if isinstance(op, OpOverload | OpOverloadPacket):
        return getattr(op, "overloadpacket", op)
    found = getattr(torch.ops.aten, op.removeprefix("aten."), None) if isinstance(op, str) else None
    if not isinstance(found, OpOverloadPacket):
        raise ValueError(f"{op!r} is not an ATen operator, or the name of one")
    return found


def node_test(what: object) -> NodeTest:
    """From an operator, one overload of it, its name, a node, a function of a node, or a list of those."""
    if isinstance(what, list | tuple):
        tests = [*map(node_test, what)]
        return lambda node: any(test(node) for test in tests)
    if isinstance(what, fx.Node):  # by name, which every copy of its graph keeps
        return lambda node: node.name == what.name
    if isinstance(what, OpOverload):
        return lambda node: node.target is what
    if isinstance(what, str | OpOverloadPacket):
        packet = operator_named(what)
        return lambda node: getattr(node.target, "overloadpacket", None) is packet
    if not callable(what):
        raise TypeError(f"expected an operator, its name, a node or a function of a node, not {what!r}")
    return what


def replaced(module: fx.GraphModule, matches: NodeTest, function: Callable[..., object]) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    for node in module.graph.nodes:
        if node.op == "call_function" and matches(node):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: fx.Proxy(copies[source], tracer))
            result = tracer.create_arg(function(*args, **kwargs))
            copies[node] = result if isinstance(result, fx.Node) else graph.call_function(tuple, (result,))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    for node in graph.nodes:
        if any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves((node.args, node.kwargs))):
            raise ValueError("a replacement may hold no tensor of its own. Make it from an argument, as x.new_ones(3)")
    return fx.GraphModule(module, graph)


def split(module: fx.GraphModule, is_boundary: NodeTest) -> fx.GraphModule:
    """A graph that calls `part_0`, `part_1`, ... in turn. Each boundary node starts a part."""
    runs: list[list[fx.Node]] = []
    for node in module.graph.nodes:
        if node.op not in ("placeholder", "output"):
            if not runs or is_boundary(node):
                runs.append([])
            runs[-1].append(node)
    graph, parts = fx.Graph(), dict[str, fx.GraphModule]()
    copies = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
    for run in runs:
        inner, inside = fx.Graph(), set(run)
        needed = list(dict.fromkeys(source for node in run for source in node.all_input_nodes if source not in inside))
        made = [node for node in run if not inside.issuperset(node.users)]
        local = {source: inner.placeholder(source.name) for source in needed}
        for node in run:
            local[node] = inner.node_copy(node, local.__getitem__)
        inner.output(tuple(local[node] for node in made))
        name = f"part_{len(parts)}"
        parts[name] = fx.GraphModule(nn.Module(), inner)
        call = graph.call_module(name, tuple(copies[source] for source in needed))
        for position, node in enumerate(made):
            copies[node] = graph.create_node("call_function", operator.getitem, (call, position), name=node.name)
    graph.node_copy(module.graph.output_node(), copies.__getitem__)
    return fx.GraphModule(parts, graph)


def inlined(module: fx.GraphModule) -> fx.GraphModule:
    if not module.graph.find_nodes(op="call_module"):
        return module
    graph = fx.Graph()
    graph.output(_copy_into(graph, module, None))
    return fx.GraphModule(nn.Module(), graph)


def _copy_into(graph: fx.Graph, module: fx.GraphModule, arguments: Sequence[fx.Node] | None) -> Any:
    copies: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments or ()))
    for node in module.graph.nodes:
        args = fx.map_arg(node.args, copies.__getitem__)
        if node.op == "call_module":
            copies[node] = _copy_into(graph, module.get_submodule(node.target), args)
        elif node.target is operator.getitem and any(each.op == "call_module" for each in node.all_input_nodes):
            copies[node] = args[0][args[1]]
        elif node.op != "output" and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.map_arg(module.graph.output_node().args[0], copies.__getitem__)
