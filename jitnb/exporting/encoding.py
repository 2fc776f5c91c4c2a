"""A graph and its interface to JSON data, and back. Decoding trusts nothing: it makes only calls of known operators."""

from __future__ import annotations

import dataclasses
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from jitnb.autograd import views, writes
from jitnb.exporting import expressions
from jitnb.exporting.dimensions import NamedSize
from jitnb.exporting.signature import INPUT_KINDS, OUTPUT_KINDS, Demands, Input, Interface, Output, Signature
from jitnb.exporting.structures import CONSTANTS, CONTAINER_KINDS, LEAF_KINDS, Tree
from jitnb.graphs.notes import annotate, notes
from jitnb.torch_private import OpOverload

_HELPERS: dict[str, Callable[..., Any]] = {
    **expressions.FUNCTIONS,
    "getitem": operator.getitem,
    "write_strided": views.write_strided,
}
_WRAPPERS: dict[str, Any] = {"draw": writes.Draw, "on_copies": writes.OnCopies}
_NOT_PURE = {"from_file", "save", "_print", "set", "set_", "set_data"}  # they reach files, the terminal or raw storage
_OUR_OPERATORS = {"whole_call", "whole_call_backward"}  # the others last only as long as their process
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


def _is_allowed(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    if op.namespace == "aten":
        return name not in _NOT_PURE
    return name in _OUR_OPERATORS if op.namespace == "jitnb" else op._defined_in_python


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


def _decode_target(data: Mapping[str, Any]) -> Callable[..., Any]:
    name = data["op"]
    if name in _HELPERS and "wrapper" not in data:
        return _HELPERS[name]
    parts = name.split(".")
    require(len(parts) == 3 and all(map(_IDENTIFIER.fullmatch, parts)), f"{name!r} is not the name of an operator")
    op: Any = getattr(getattr(getattr(torch.ops, parts[0], None), parts[1], None), parts[2], None)
    require(isinstance(op, OpOverload), f"it calls {name}, which this process does not have")
    require(_is_allowed(op), f"it calls {name}, which a saved program may not do")
    return _WRAPPERS[data["wrapper"]](op) if "wrapper" in data else op


def encode_graph(graph: fx.Graph) -> dict[str, Any]:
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


def decode_graph(data: Mapping[str, Any], signature: Signature) -> fx.Graph:
    """fx writes names into Python source as they are, so each must be a plain identifier."""
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for spec in signature.inputs:
        node = nodes[spec.name] = graph.placeholder(spec.name)
        node.target = node.name
    for call in data["nodes"]:
        args = tuple(decode_value(_checked(call["args"], list), nodes))
        require(call["op"] != "getitem" or isinstance(args[0], fx.Node), "an item is taken from a constant")
        kwargs = {_identifier(key): decode_value(value, nodes) for key, value in call["kwargs"].items()}
        node = graph.create_node("call_function", _decode_target(call), args, kwargs, _identifier(call["name"]))
        nodes[call["name"]] = node
        annotate(node, type_text=str(call["type"]))
    returns = decode_value(_checked(data["returns"], list), nodes)
    require(len(returns) == len(signature.outputs), "the graph and the signature differ in their outputs")
    graph.output(tuple(returns))
    return graph


def _identifier(name: str) -> str:
    require(_IDENTIFIER.fullmatch(name), f"{name!r} is not a name")
    return name


def _encode_tree(tree: Tree) -> dict[str, Any]:
    if tree.kind in LEAF_KINDS:
        return {"kind": tree.kind, "value": encode_value(tree.value)}
    items = [[key, _encode_tree(child)] for key, child in zip(tree.keys, tree.children)]
    extras: Any = {"module": {"settings": tree.settings}, "dict": {"ordered": tree.is_ordered}}.get(tree.kind, {})
    if tree.fingerprints:
        extras["fingerprints"] = tree.fingerprints
    return {"kind": tree.kind, "label": tree.value, "items": items, **extras}


def _decode_tree(data: Mapping[str, Any]) -> Tree:
    kind = _one_of(data["kind"], (*LEAF_KINDS, *CONTAINER_KINDS))
    if kind in LEAF_KINDS:
        return Tree(kind, _checked(decode_value(data["value"], {}), *CONSTANTS))
    keys = tuple(_checked(key, str, int) for key, _ in data["items"])
    children = tuple(_decode_tree(child) for _, child in data["items"])
    settings = {path: _checked(text, str) for path, text in data["settings"].items()} if kind == "module" else {}
    is_ordered = kind == "dict" and _checked(data["ordered"], bool)
    fingerprints = {what: _checked(digest, str) for what, digest in data.get("fingerprints", {}).items()}
    return Tree(kind, _checked(data["label"], str), keys, children, settings, is_ordered, fingerprints=fingerprints)


def _encode_input(spec: Input) -> dict[str, Any]:
    tensor = {"dtype": encode_value(spec.dtype), "device": encode_value(spec.device), "shape": spec.shape}
    return {"kind": spec.kind, "name": spec.name, "targets": spec.targets, **({} if spec.kind == "size" else tensor)}


def _decode_input(data: Mapping[str, Any]) -> Input:
    kind, name = _one_of(data["kind"], INPUT_KINDS), _identifier(data["name"])
    targets = tuple(_checked(target, str) for target in _checked(data["targets"], list))
    require(targets, f"{name} has no target")
    if kind == "size":
        return Input(kind, name, targets)
    dtype, device = decode_value(data["dtype"], {}), decode_value(data["device"], {})
    shape = tuple(_checked(size, int, str) for size in _checked(data["shape"], list))
    return Input(kind, name, targets, _checked(dtype, torch.dtype), _checked(device, torch.device), shape)


def encode_interface(interface: Interface) -> dict[str, Any]:
    return {
        "name": interface.name,
        "inputs": [_encode_input(spec) for spec in interface.signature.inputs],
        "outputs": [{"kind": spec.kind, "target": spec.target} for spec in interface.signature.outputs],
        "ranges": interface.ranges,
        "conditions": interface.conditions,
        "positional": interface.positional,
        "defaults": {name: encode_value(value) for name, value in interface.defaults.items()},
        "arguments": _encode_tree(interface.arguments),
        "result": _encode_tree(interface.result),
        "demands": dataclasses.asdict(interface.demands),
    }


def decode_interface(data: Mapping[str, Any]) -> Interface:
    bound = lambda value: _checked(value, int, type(None))
    outputs = tuple(Output(_one_of(spec["kind"], OUTPUT_KINDS), spec["target"]) for spec in data["outputs"])
    interface = Interface(
        _checked(data["name"], str),
        Signature(tuple(map(_decode_input, data["inputs"])), outputs),
        {name: (bound(low), bound(high)) for name, (low, high) in data["ranges"].items()},
        tuple(data["conditions"]),
        tuple(_checked(name, str) for name in data["positional"]),
        {name: _checked(decode_value(value, {}), *CONSTANTS) for name, value in data["defaults"].items()},
        _decode_tree(data["arguments"]),
        _decode_tree(data["result"]),
        Demands(
            bound(data["demands"]["by_position"]),
            tuple(_checked(name, str) for name in data["demands"]["distinct"]),
            _checked(data["demands"]["contiguous"], bool),
        ),
    )
    _verify(interface)
    return interface


def _verify(interface: Interface) -> None:
    inputs, outputs = interface.signature.inputs, interface.signature.outputs
    tensors = {spec.name for spec in inputs if spec.kind != "size"}
    require(len({spec.name for spec in inputs}) == len(inputs), "two inputs have one name")
    for spec in outputs:
        has_target = spec.kind in ("mutation", "gradient")
        require(spec.target in (tensors if has_target else [""]), f"an output has the target {spec.target!r}")
    arguments = interface.arguments
    require(arguments.kind == "dict" and all(type(key) is str for key in arguments.keys), "an argument has no name")
    taken = {tree.value for tree in arguments.walk() if tree.kind == "tensor"}
    require(taken == {spec.name for spec in inputs if spec.kind == "user"}, "the arguments and the inputs differ")
    require(taken.issuperset(interface.demands.distinct), "a demand is made of something that is no argument")
    results = [tree.value for tree in interface.result.walk() if tree.kind in ("tensor", "number")]
    require(all(_checked(position, int) in range(len(outputs)) for position in results), "a result is missing")
    named = {NamedSize.parse(text).name for text in interface.varying()}
    needed = {spec.targets[0] for spec in inputs if spec.kind == "size"}
    needed.update(*map(expressions.names_in, interface.conditions))
    require(needed <= named == interface.ranges.keys(), "a named size is not defined")


def _checked(value: Any, *types: type) -> Any:
    require(type(value) in types, f"{value!r:.80} stands where a value of type {types[0].__name__} belongs")
    return value


def _one_of(kind: Any, kinds: tuple[str, ...]) -> str:
    require(kind in kinds, f"{kind!r:.80} is not one of the kinds {', '.join(kinds)}")
    return kind
