"""A program's interface to JSON data, and back. Decoding trusts nothing. The graph has `autograd/encoding.py`."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from jitnb.autograd.encoding import Json, checked, decode_value, encode_value, identifier, require
from jitnb.exporting.dimensions import NamedSize
from jitnb.exporting.signature import INPUT_KINDS, OUTPUT_KINDS, Demands, Input, Interface, Output, Signature
from jitnb.exporting.structures import CONSTANTS, CONTAINER_KINDS, LEAF_KINDS, Tree
from jitnb.graphs import expressions


def _encode_tree(tree: Tree) -> dict[str, Any]:
    if tree.kind in LEAF_KINDS:
        return {"kind": tree.kind, "value": encode_value(tree.value)}
    items = [[key, _encode_tree(child)] for key, child in zip(tree.keys, tree.children)]
    extras: Any = {"module": {"settings": tree.settings}, "dict": {"ordered": tree.is_ordered}}.get(tree.kind, {})
    if tree.fingerprints:
        extras["fingerprints"] = tree.fingerprints
    return {"kind": tree.kind, "label": tree.value, "items": items, **extras}


def _decode_tree(data: Json) -> Tree:
    kind = _one_of(data["kind"], (*LEAF_KINDS, *CONTAINER_KINDS))
    if kind in LEAF_KINDS:
        return Tree(kind, checked(decode_value(data["value"], {}), *CONSTANTS))
    keys = tuple(checked(key, str, int) for key, _ in data["items"])
    children = tuple(_decode_tree(child) for _, child in data["items"])
    settings = {path: checked(text, str) for path, text in data["settings"].items()} if kind == "module" else {}
    is_ordered = kind == "dict" and checked(data["ordered"], bool)
    fingerprints = {what: checked(digest, str) for what, digest in data.get("fingerprints", {}).items()}
    return Tree(kind, checked(data["label"], str), keys, children, settings, is_ordered, fingerprints=fingerprints)


def _encode_input(spec: Input) -> dict[str, Any]:
    tensor = {"dtype": encode_value(spec.dtype), "device": encode_value(spec.device), "shape": spec.shape}
    return {"kind": spec.kind, "name": spec.name, "targets": spec.targets, **({} if spec.kind == "size" else tensor)}


def _decode_input(data: Json) -> Input:
    kind, name = _one_of(data["kind"], INPUT_KINDS), identifier(data["name"])
    targets = tuple(checked(target, str) for target in checked(data["targets"], list))
    require(targets, f"{name} has no target")
    if kind == "size":
        return Input(kind, name, targets)
    dtype, device = decode_value(data["dtype"], {}), decode_value(data["device"], {})
    shape = tuple(checked(size, int, str) for size in checked(data["shape"], list))
    return Input(kind, name, targets, checked(dtype, torch.dtype), checked(device, torch.device), shape)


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


def decode_interface(data: Json) -> Interface:
    bound = lambda value: checked(value, int, type(None))
    outputs = tuple(Output(_one_of(spec["kind"], OUTPUT_KINDS), spec["target"]) for spec in data["outputs"])
    interface = Interface(
        checked(data["name"], str),
        Signature(tuple(map(_decode_input, data["inputs"])), outputs),
        {name: (bound(low), bound(high)) for name, (low, high) in data["ranges"].items()},
        tuple(data["conditions"]),
        tuple(checked(name, str) for name in data["positional"]),
        {name: checked(decode_value(value, {}), *CONSTANTS) for name, value in data["defaults"].items()},
        _decode_tree(data["arguments"]),
        _decode_tree(data["result"]),
        Demands(
            bound(data["demands"]["by_position"]),
            tuple(checked(name, str) for name in data["demands"]["distinct"]),
            checked(data["demands"]["contiguous"], bool),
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
    require(all(checked(position, int) in range(len(outputs)) for position in results), "a result is missing")
    named = {NamedSize.parse(text).name for text in interface.varying()}
    needed = {spec.targets[0] for spec in inputs if spec.kind == "size"}
    needed.update(*map(expressions.names_in, interface.conditions))
    require(needed <= named == interface.ranges.keys(), "a named size is not defined")


def _one_of(kind: str, kinds: tuple[str, ...]) -> str:
    require(kind in kinds, f"{kind!r:.80} is not one of the kinds {', '.join(kinds)}")
    return kind
