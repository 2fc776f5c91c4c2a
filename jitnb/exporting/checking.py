"""Checks a call's arguments against a program's interface, and finds its tensors and sizes by name.

An exported graph cannot be compiled again, so everything that it assumes is checked on each call.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch
from torch import nn

from jitnb.capture import disable
from jitnb.exporting.dimensions import NamedSize, is_within, range_text
from jitnb.exporting.fingerprints import fingerprints_of
from jitnb.exporting.signature import Input, Interface
from jitnb.exporting.structures import Tree, label_of, path_to, settings_of, take_apart
from jitnb.graphs.expressions import evaluate, names_in, text_of
from jitnb.recording.inputs import address_span, intersect
from jitnb.torch_private import Arguments, Keywords

# What may stand in for each kind of container. A process that loads a program may not have the model's classes.
_ACCEPTED = {
    "tuple": ("tuple",),  # `x[(0, 1)]` is not `x[[0, 1]]`
    "list": ("list",),
    "dict": ("dict",),
    "namedtuple": ("namedtuple", "object", "dict"),
    "object": ("namedtuple", "object", "dict"),
    "module": ("module", "dict"),
}


def _refusal(path: str, expected: object, came: object) -> ValueError:
    return ValueError(f"{path}: expected {expected}, got {came}")


def _a(name: str) -> str:
    return f"{'an' if name[:1] in tuple('AEIOUaeiou') else 'a'} {name}"


def _is_same_constant(value: object, constant: object) -> bool:
    """By their texts, since NaN must match NaN, and 0.0 must not match -0.0."""
    return type(value) is type(constant) and repr(value) == repr(constant)


class Checker:
    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.inputs = {spec.name: spec for spec in interface.signature.inputs}
        self.sizes = {text: NamedSize.parse(text) for text in interface.varying()}
        written = {output.target for output in interface.signature.outputs if output.kind == "mutation"}
        self.written = [name for name, spec in self.inputs.items() if name in written and spec.kind == "user"]
        self.written_state = [name for name in self.inputs if name in written and name not in self.written]
        self.arguments = [name for name, spec in self.inputs.items() if spec.kind == "user"]

    def accept(self, args: Arguments, kwargs: Keywords) -> tuple[dict[str, Any], dict[str, int]]:
        positional, arguments = self.interface.positional, self.interface.arguments
        names, given = arguments.keys, dict(zip(positional, args))
        if len(args) > len(positional) or any(name in given for name in kwargs):
            raise TypeError(f"expected the arguments {list(names)}, got {len(args)} by position and {list(kwargs)}")
        given.update(kwargs)
        if (count := self.interface.demands.by_position) is not None and (len(args), tuple(given)) != (count, names):
            expected = f"{count} by position and then {list(names[count:])}, since the code sees how they are passed"
            raise _refusal("the arguments", expected, f"{len(args)} and then {list(kwargs)}")
        for name, default in self.interface.defaults.items():
            if name in names:
                given.setdefault(name, default)
            elif name in given and _is_same_constant(given[name], default):
                del given[name]
        if len(given) != len(names) or any(name not in given for name in names):
            raise TypeError(f"expected the arguments {list(names)}, got {list(given)}")
        tensors: dict[str, torch.Tensor] = {}
        sizes: dict[str, int] = {}
        for name, tree in zip(names, arguments.children):
            self._match(tree, given[name], name, tensors, sizes)
        for first, second in itertools.combinations(self.interface.demands.distinct, 2):
            if tensors[first] is tensors[second]:
                expected = f"another tensor than {self.inputs[first].targets[0]}, since the code asks which it is"
                raise _refusal(self.inputs[second].targets[0], expected, "the same one")
        for condition in self.interface.conditions:
            if not evaluate(condition, sizes):
                values = ", ".join(f"{name} = {sizes[name]}" for name in sorted(names_in(condition)))
                raise _refusal("sizes", f"{text_of(condition)}, as when the program was exported", values)
        return tensors, sizes

    def require_own_memory(self, tensors: dict[str, torch.Tensor]) -> None:
        """The graph takes it that a write to an argument changes nothing else that it reads."""
        # Compiled code does not break its graph to see whether the program's own buffer is passed to it.
        for name in self.written if torch.compiler.is_compiling() else self.written + self.written_state:
            memory = address_span(tensors[name].untyped_storage())
            for other in tensors if name in self.written else self.arguments:
                tensor = tensors[other]
                if other != name and tensor.numel() and intersect(memory, address_span(tensor.untyped_storage())):
                    written, shared = self.inputs[name].targets[0], self.inputs[other].targets[0]
                    raise _refusal(written, "memory of its own, as it is written to", f"that of {shared}")

    def _match(
        self, tree: Tree, value: object, path: str, tensors: dict[str, torch.Tensor], sizes: dict[str, int]
    ) -> None:
        if tree.kind == "tensor":
            self._check_tensor(self.inputs[tree.value], value, path, sizes)
            if tensors.setdefault(tree.value, value) is not value:
                expected = f"the very tensor that {self.inputs[tree.value].targets[0]} is, since the code asks"
                raise _refusal(path, expected, "another")
        elif tree.kind == "number":
            if type(value) is not int:
                raise _refusal(path, "an int", _a(type(value).__name__))
            self._bind(self.sizes[tree.value], value, path, sizes)
        elif tree.kind == "constant":
            if not _is_same_constant(value, tree.value):
                came = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
                raise _refusal(path, f"{tree.value!r}, which is part of the program", came)
        else:
            items = _items(tree, value, path)
            for key, child in zip(tree.keys, tree.children):
                self._match(child, items[key], path_to(path, tree.kind, key), tensors, sizes)

    def _check_tensor(self, expected: Input, tensor: object, path: str, sizes: dict[str, int]) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise _refusal(path, "a tensor", _a(type(tensor).__name__))
        if tensor.layout is not torch.strided:
            raise _refusal(f"{path}.layout", torch.strided, tensor.layout)
        if tensor.dtype != expected.dtype:
            raise _refusal(f"{path}.dtype", expected.dtype, tensor.dtype)
        if tensor.device != expected.device:
            raise _refusal(f"{path}.device", expected.device, tensor.device)
        if tensor.dim() != len(expected.shape):
            raise _refusal(f"{path}.dim()", len(expected.shape), tensor.dim())
        if self.interface.demands.contiguous and not tensor.is_contiguous():
            came = f"the strides {tensor.stride()}"
            raise _refusal(path, "a contiguous tensor, since the code depends on its layout", came)
        for dim, wanted in enumerate(expected.shape):
            size, place = tensor.shape[dim], f"{path}.shape[{dim}]"
            if isinstance(wanted, str):
                self._bind(self.sizes[wanted], size, place, sizes)
            elif size != wanted:
                raise _refusal(place, wanted, f"{size}. To let it vary, export again with dynamic_shapes")

    def _bind(self, wanted: NamedSize, size: int, place: str, sizes: dict[str, int]) -> None:
        """The first size with a name gives it its value, and later ones must agree."""
        name = wanted.name
        if name in sizes:
            if size != wanted.at(sizes[name]):
                raise _refusal(place, f"{wanted} = {wanted.at(sizes[name])}", size)
            return
        if (size - wanted.offset) % wanted.factor:
            raise _refusal(place, f"{wanted} for a whole {name}", size)
        sizes[name], limits = (size - wanted.offset) // wanted.factor, self.interface.ranges[name]
        if not is_within(sizes[name], limits):
            raise _refusal(place, range_text(name, limits), f"{name} = {sizes[name]}")


def _items(tree: Tree, value: object, path: str) -> dict[Any, Any]:
    parts = take_apart(value)
    has_code = isinstance(value, nn.Module) or (tree.kind == "object" and dataclasses.is_dataclass(value))
    if parts is None or parts[0] not in _ACCEPTED[tree.kind] or (has_code and label_of(value) != tree.value):
        raise _refusal(path, _a(tree.value), _a(label_of(value)))
    items = parts[1]
    if len(items) != len(tree.keys) or any(key not in items for key in tree.keys):
        if tree.kind in ("tuple", "list"):
            raise _refusal(path, f"{len(tree.keys)} items", len(items))
        raise _refusal(path, f"the keys {list(tree.keys)}", list(items))
    if tree.is_ordered and tuple(items) != tree.keys:
        raise _refusal(path, f"the keys in the order {list(tree.keys)}, since the code walks them", list(items))
    if isinstance(value, nn.Module) and (settings := settings_of(value)) != tree.settings:
        name = next(name for name in (*tree.settings, *settings) if settings.get(name) != tree.settings.get(name))
        expected = f"{tree.settings.get(name, 'nothing')}, which is part of the program"
        raise _refusal(f"{path}.{name}", expected, settings.get(name, "nothing"))
    if has_code and tree.fingerprints:
        require_same_code(tree, value, path)
    return items


@disable
def require_same_code(tree: Tree, value: object, path: str) -> None:
    found = fingerprints_of(value)
    for what in (*tree.fingerprints, *found):
        if found.get(what) != tree.fingerprints.get(what):
            raise ValueError(
                f"{path}{what}: expected the example's, which became part of the program (code differs under another "
                "version of Python too). To use the program's, pass a dict of the argument's contents"
            )
