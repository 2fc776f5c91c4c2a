"""A graph and its signature to JSON data, and back. Decoding trusts nothing: it makes only calls of known operators."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from jitnb.autograd import views, writes
from jitnb.exporting import expressions
from jitnb.exporting.signature import INPUT_KINDS, OUTPUT_KINDS, Input, Output, Signature
from jitnb.exporting.structures import KINDS, Tree
from jitnb.torch_private import OpOverload

_HELPERS: dict[str, Callable[..., Any]] = {
    **expressions.FUNCTIONS,
    "getitem": operator.getitem,
    "write_strided": views.write_strided,
}
_WRAPPERS: dict[str, Any] = {"draw": writes.Draw, "on_copies": writes.OnCopies}
_NOT_PURE = {"from_file", "save", "_print", "set", "set_", "set_data"}  # they reach files, the terminal or raw storage
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def encode_value(value: Any) -> Any:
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


def decode_value(data: Any, nodes: Mapping[str, fx.Node]) -> Any:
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


def _encode_target(node: fx.Node) -> dict[str, str]:
    target = node.target
    for wrapper, cls in _WRAPPERS.items():
        if isinstance(target, cls):
            return {"op": str(target.op), "wrapper": wrapper}
    name = expressions.name_of(target) or next((name for name, known in _HELPERS.items() if known is target), None)
    if isinstance(target, OpOverload) or name:
        return {"op": name or str(target)}
    raise ValueError(
        f"{node.name} calls {getattr(target, '__name__', target)}, which is no ATen operator. "
        "Export the edited program again, and save that"
    )


def _decode_target(data: Mapping[str, Any]) -> Callable[..., Any]:
    name = data["op"]
    if name in _HELPERS and "wrapper" not in data:
        return _HELPERS[name]
    parts = name.split(".")
    require(len(parts) == 3 and all(map(_IDENTIFIER.fullmatch, parts)), f"{name!r} is not the name of an operator")
    op = getattr(getattr(getattr(torch.ops, parts[0], None), parts[1], None), parts[2], None)
    require(isinstance(op, OpOverload), f"it calls {name}, which this process does not have")
    assert op is not None
    is_allowed = parts[1] not in _NOT_PURE if parts[0] == "aten" else op._defined_in_python
    require(is_allowed, f"it calls {name}, which a program may not do")
    return _WRAPPERS[data["wrapper"]](op) if "wrapper" in data else op


def encode_graph(graph: fx.Graph) -> dict[str, Any]:
    calls = [
        {
            "name": node.name,
            **_encode_target(node),
            "args": encode_value(node.args),
            "kwargs": {key: encode_value(value) for key, value in node.kwargs.items()},
            "type": node.meta.get("type", ""),
        }
        for node in graph.nodes
        if node.op not in ("placeholder", "output")
    ]
    return {"nodes": calls, "returns": encode_value(graph.output_node().args[0])}


def decode_graph(data: Mapping[str, Any], signature: Signature) -> fx.Graph:
    """fx writes names into Python source as they are, so each must be a plain identifier."""
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for spec in signature.inputs:
        node = nodes[spec.name] = graph.placeholder(_identifier(spec.name))
        node.target = node.name
    for call in data["nodes"]:
        args = tuple(decode_value(list(call["args"]), nodes))
        kwargs = {_identifier(key): decode_value(value, nodes) for key, value in call["kwargs"].items()}
        node = graph.create_node("call_function", _decode_target(call), args, kwargs, _identifier(call["name"]))
        nodes[call["name"]], node.meta["type"] = node, str(call["type"])
    returns = decode_value(list(data["returns"]), nodes)
    require(len(returns) == len(signature.outputs), "the graph and the signature differ in their outputs")
    graph.output(tuple(returns))
    return graph


def _identifier(name: str) -> str:
    require(_IDENTIFIER.fullmatch(name), f"{name!r} is not a name")
    return name


def _encode_tree(tree: Tree) -> dict[str, Any]:
    value = encode_value(tree.value) if tree.kind == "constant" else tree.value
    items = [[key, _encode_tree(child)] for key, child in zip(tree.keys, tree.children)]
    return {"kind": tree.kind, "value": value, "items": items}


def _decode_tree(data: Mapping[str, Any]) -> Tree:
    require(data["kind"] in KINDS, f"{data['kind']!r} is not a kind of argument or result")
    value = decode_value(data["value"], {}) if data["kind"] == "constant" else data["value"]
    keys, children = (tuple(column) for column in zip(*data["items"])) if data["items"] else ((), ())
    return Tree(data["kind"], value, keys, tuple(map(_decode_tree, children)))


def encode_signature(signature: Signature) -> dict[str, Any]:
    inputs = [vars(s) | {"dtype": encode_value(s.dtype), "device": encode_value(s.device)} for s in signature.inputs]
    return vars(signature) | {
        "inputs": inputs,
        "outputs": [vars(spec) for spec in signature.outputs],
        "arguments": _encode_tree(signature.arguments),
        "result": _encode_tree(signature.result),
    }


def decode_signature(data: Mapping[str, Any]) -> Signature:
    inputs = tuple(
        Input(
            spec["kind"],
            spec["name"],
            tuple(spec["targets"]),
            decode_value(spec["dtype"], {}),
            decode_value(spec["device"], {}),
            tuple(size if isinstance(size, int) else tuple(size) for size in spec["shape"]),
            spec["expression"],
        )
        for spec in data["inputs"]
    )
    signature = Signature(
        inputs,
        tuple(Output(spec["kind"], spec["target"]) for spec in data["outputs"]),
        {name: (int(low), high and int(high)) for name, (low, high) in data["ranges"].items()},
        tuple(data["conditions"]),
        tuple(data["positional"]),
        _decode_tree(data["arguments"]),
        _decode_tree(data["result"]),
    )
    _verify(signature)
    return signature


def _verify(signature: Signature) -> None:
    inputs, outputs = signature.inputs, signature.outputs
    names = {spec.name for spec in inputs}
    require(len(names) == len(inputs) and all(spec.kind in INPUT_KINDS for spec in inputs), "the inputs are malformed")
    require(all(spec.kind in OUTPUT_KINDS and spec.target in {"", *names} for spec in outputs), "bad outputs")
    taken = {tree.value for tree in signature.arguments.walk() if tree.kind == "tensor"}
    require(taken == {spec.name for spec in inputs if spec.kind == "user"}, "the arguments and the inputs differ")
    results = list(signature.result.walk())
    require(all(tree.value in range(len(outputs)) for tree in results if tree.kind == "tensor"), "a result is missing")
    numbers = [
        *signature.conditions,
        *(s.expression for s in inputs),
        *(t.value for t in results if t.kind == "number"),
    ]
    sized = {size[0] for spec in inputs for size in spec.shape if not isinstance(size, int)}
    is_known = sized == signature.ranges.keys() and all(expressions.names_in(number) <= sized for number in numbers)
    require(is_known, "a named size is not defined")
