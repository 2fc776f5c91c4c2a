"""A call's arguments in; its tensors by name and its sizes out, or a refusal that says what was expected and what came.

An exported graph cannot be compiled again, so everything that it assumes is checked on each call.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from jitnb.exporting.dimensions import linear_text
from jitnb.exporting.expressions import evaluate, names_in, text_of
from jitnb.exporting.signature import Input, Signature
from jitnb.exporting.structures import Tree, path_to, take_apart

# What may stand in for each kind of container. A process that loads a program may not have the model's classes.
_ACCEPTED = {
    "tuple": ("tuple", "list"),
    "list": ("tuple", "list"),
    "dict": ("dict",),
    "namedtuple": ("namedtuple", "object", "dict"),
    "object": ("namedtuple", "object", "dict"),
    "module": ("module", "dict"),
}


def _refusal(path: str, expected: Any, came: Any) -> ValueError:
    return ValueError(f"{path}: expected {expected}, got {came}")


def accept(
    signature: Signature, inputs: Mapping[str, Input], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
    names = signature.arguments.keys
    given = dict(zip(signature.positional, args))
    if len(args) > len(signature.positional) or any(name in given for name in kwargs):
        raise TypeError(f"expected the arguments {list(names)}, got {len(args)} by position and {list(kwargs)}")
    given.update(kwargs)
    if len(given) != len(names) or any(name not in given for name in names):
        raise TypeError(f"expected the arguments {list(names)}, got {list(given)}")
    tensors: dict[str, torch.Tensor] = {}
    for name, tree in zip(names, signature.arguments.children):
        _match(tree, given[name], name, tensors)
    sizes: dict[str, int] = {}
    for name, tensor in tensors.items():
        _check_tensor(inputs[name], tensor, signature, sizes)
    for condition in signature.conditions:
        if not evaluate(condition, sizes):
            values = ", ".join(f"{name} = {sizes[name]}" for name in sorted(names_in(condition)))
            raise _refusal("sizes", f"{text_of(condition)}, as when the program was exported", values)
    return tensors, sizes


def _match(tree: Tree, value: Any, path: str, tensors: dict[str, torch.Tensor]) -> None:
    if tree.kind == "tensor":
        if not isinstance(value, torch.Tensor):
            raise _refusal(path, "a tensor", f"a {type(value).__name__}")
        tensors[tree.value] = value
    elif tree.kind == "constant":
        # By their texts, since NaN must match NaN, and 0.0 must not match -0.0.
        if type(value) is not type(tree.value) or repr(value) != repr(tree.value):
            came = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
            raise _refusal(path, f"{tree.value!r}, which is part of the program", came)
    else:
        parts = take_apart(value)
        if parts is None or parts[0] not in _ACCEPTED[tree.kind]:
            raise _refusal(path, f"a {tree.value}", f"a {type(value).__name__}")
        items = parts[1]
        if len(items) != len(tree.keys) or any(key not in items for key in tree.keys):
            if tree.kind in ("tuple", "list"):
                raise _refusal(path, f"{len(tree.keys)} items", len(items))
            raise _refusal(path, f"the keys {list(tree.keys)}", list(items))
        for key, child in zip(tree.keys, tree.children):
            _match(child, items[key], path_to(path, tree.kind, key), tensors)


def _check_tensor(expected: Input, tensor: torch.Tensor, signature: Signature, sizes: dict[str, int]) -> None:
    path = expected.targets[0]
    if tensor.dtype != expected.dtype:
        raise _refusal(f"{path}.dtype", expected.dtype, tensor.dtype)
    if tensor.device != expected.device:
        raise _refusal(f"{path}.device", expected.device, tensor.device)
    if tensor.dim() != len(expected.shape):
        raise _refusal(f"{path}.dim()", len(expected.shape), tensor.dim())
    for dim, wanted in enumerate(expected.shape):
        size, place = tensor.shape[dim], f"{path}.shape[{dim}]"
        if isinstance(wanted, int):
            if size != wanted:
                raise _refusal(place, wanted, f"{size}. To let it vary, export again with dynamic_shapes")
            continue
        name, factor, offset = wanted
        if name in sizes:
            if size != factor * sizes[name] + offset:
                raise _refusal(place, f"{linear_text(*wanted)} = {factor * sizes[name] + offset}", size)
            continue
        if (size - offset) % factor:
            raise _refusal(place, f"{linear_text(*wanted)} for a whole {name}", size)
        sizes[name], (low, high) = (size - offset) // factor, signature.ranges[name]
        if sizes[name] < low or (high is not None and sizes[name] > high):
            bounds = f"{name} >= {low}" if high is None else f"{low} <= {name} <= {high}"
            raise _refusal(place, bounds, f"{name} = {sizes[name]}")
