"""A graph of pure operators to JSON data, and back, for exported programs.

`y = aten.mul(x, 2)` becomes `{"name": "y", "op": "aten.mul.Tensor", "args": [{"node": "x"}, 2], ...}`. Decoding trusts
nothing: it makes only calls of known operators.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from jitnb.autograd import views, writes
from jitnb.graphs import expressions
from jitnb.graphs.notes import annotate, notes
from jitnb.graphs.operators import Draw
from jitnb.torch_private import OpOverload, is_defined_in_python

Json = Mapping[str, Any]

_HELPERS: dict[str, Callable[..., Any]] = {
    **expressions.FUNCTIONS,
    "getitem": operator.getitem,
    "write_strided": views.write_strided,
    "write_overlap": views.write_overlap,
}
_WRAPPERS: dict[str, Any] = {"draw": Draw, "on_copies": writes.OnCopies}
_NOT_PURE = {"from_file", "save", "_print", "set", "set_", "set_data"}  # they reach files, the terminal or raw storage
_OUR_OPERATORS = {"whole_call", "whole_call_backward"}  # the others last only as long as their process
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def encode_value(value: object) -> Any:
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, list | tuple):
        return [encode_value(item) for item in value]
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, _ENUMS):
        return {"torch": str(value).removeprefix("torch.")}
    require(type(value) in (float, complex, torch.device), f"a {type(value).__name__} cannot be saved in a graph")
    return {type(value).__name__: str(value)}


def decode_value(data: object, nodes: Mapping[str, fx.Node]) -> Any:
    if isinstance(data, list):
        return [decode_value(item, nodes) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, text),) = data.items()
    require(isinstance(text, str), f"{data} is not a value")
    if kind == "torch":
        require(isinstance(vars(torch).get(text), _ENUMS), f"torch.{text} is no dtype, layout or memory format")
        return vars(torch)[text]
    return {"node": nodes.__getitem__, "float": float, "complex": complex, "device": torch.device}[kind](text)


def _is_allowed(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    if op.namespace == "aten":
        return name not in _NOT_PURE
    return name in _OUR_OPERATORS if op.namespace == "jitnb" else is_defined_in_python(op)


def _encode_target(node: fx.Node) -> dict[str, str]:
    target = node.target
    wrapper = next((name for name, cls in _WRAPPERS.items() if isinstance(target, cls)), None)
    if isinstance(op := target.op if wrapper else target, OpOverload):
        require(_is_allowed(op), f"{node.name} calls {op}, which a saved program may not do")
        return {"op": str(op), "wrapper": wrapper} if wrapper else {"op": str(op)}
    if name := expressions.name_of(target) or next((name for name, known in _HELPERS.items() if known is target), None):
        return {"op": name}
    raise ValueError(
        f"{node.name} calls {getattr(target, '__name__', target)}, which is no ATen operator. "
        "Export the edited program again, and save that"
    )


def _decode_target(data: Json) -> Callable[..., Any]:
    name = data["op"]
    if name in _HELPERS and "wrapper" not in data:
        return _HELPERS[name]
    parts = name.split(".")
    require(len(parts) == 3 and all(map(_IDENTIFIER.fullmatch, parts)), f"{name!r} is not the name of an operator")
    op: Any = getattr(getattr(getattr(torch.ops, parts[0], None), parts[1], None), parts[2], None)
    require(isinstance(op, OpOverload), f"it calls {name}, which this process does not have")
    require(_is_allowed(op), f"it calls {name}, which a saved program may not do")
    return _WRAPPERS[data["wrapper"]](op) if "wrapper" in data else op


def encode_graph(graph: fx.Graph) -> Json:
    calls = [
        {
            "name": node.name,
            **_encode_target(node),
            "args": encode_value(node.args),
            "kwargs": {key: encode_value(value) for key, value in node.kwargs.items()},
            "type": notes(node).type_text,
        }
        for node in graph.nodes
        if node.op not in ("placeholder", "output")
    ]
    return {"nodes": calls, "returns": encode_value(graph.output_node().args[0])}


def decode_graph(data: Json, inputs: Sequence[str]) -> fx.Graph:
    """fx writes names into Python source as they are, so each must be a plain identifier."""
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for name in inputs:
        node = nodes[name] = graph.placeholder(identifier(name))
        node.target = node.name
    for call in data["nodes"]:
        args = tuple(decode_value(checked(call["args"], list), nodes))
        require(call["op"] != "getitem" or isinstance(args[0], fx.Node), "an item is taken from a constant")
        kwargs = {identifier(key): decode_value(value, nodes) for key, value in call["kwargs"].items()}
        node = graph.create_node("call_function", _decode_target(call), args, kwargs, identifier(call["name"]))
        nodes[call["name"]] = node
        annotate(node, type_text=str(call["type"]))
    graph.output(tuple(decode_value(checked(data["returns"], list), nodes)))
    return graph


def identifier(name: str) -> str:
    require(_IDENTIFIER.fullmatch(name), f"{name!r} is not a name")
    return name


def checked(value: object, *types: type) -> Any:
    require(type(value) in types, f"{value!r:.80} stands where a value of type {types[0].__name__} belongs")
    return value
