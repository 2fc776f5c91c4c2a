"""Arguments and results as trees of plain data, with tensors at the leaves.

A tree names no class, so a saved program needs none of the model's source.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

CONSTANTS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
LEAF_KINDS = ("tensor", "number", "constant")
CONTAINER_KINDS = ("tuple", "list", "dict", "namedtuple", "object", "module")


@dataclass(frozen=True)
class Tree:
    kind: str
    # A constant; a container's label; a result's position among the outputs; an argument's input, or named size.
    value: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()
    settings: dict[str, str] = dataclasses.field(default_factory=dict)  # of a module argument
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict, kw_only=True)  # of a module or dataclass
    is_ordered: bool = False  # a dict argument whose order the code saw

    def walk(self) -> Iterator[Tree]:
        yield self
        for child in self.children:
            yield from child.walk()


class Record(Mapping[str, Any]):
    """A result that was a dataclass or another object. Its fields are read as attributes, by name or by position.

    As in the output classes of model libraries, a field that is None has no position and is not among the keys.
    """

    _name: str
    _fields: dict[str, Any]

    def __init__(self, name: str, fields: dict[str, object]) -> None:
        vars(self).update(fields, _name=name, _fields=fields)  # a field named `values` comes before the method

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, str):
            return self._fields[key]
        return tuple(self._fields[name] for name in self)[key]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._fields.get(name) is not None

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._fields if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{name}={value!r}' for name, value in self._fields.items())})"


def take_apart(value: object) -> tuple[str, dict[Any, Any]] | None:
    """The kind of container that `value` is, and its items."""
    if isinstance(value, nn.Module):
        tensors = (*value.named_parameters(), *value.named_buffers(), *_tensor_attributes(value))
        return "module", dict(tensors)
    if isinstance(value, Record):
        return "object", dict(value._fields)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        attributes = getattr(value, "__dict__", {}).items()  # with what `__post_init__` has added
        plain = {name: item for name, item in attributes if isinstance(item, torch.Tensor) or type(item) in CONSTANTS}
        return "object", fields | plain
    if isinstance(value, tuple) and (
        names := getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
    ):
        return "namedtuple", dict(zip(names, value))
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", dict(enumerate(value))
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return "dict", dict(value)
    return None


def _tensor_attributes(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for path, each in module.named_modules():
        for name, value in vars(each).items():
            if isinstance(value, torch.Tensor):
                yield f"{path}.{name}" if path else name, value


def label_of(value: object) -> str:
    """What a container is called. A module's code is part of the program, so another must have the same label."""
    name = value._name if isinstance(value, Record) else type(value).__name__
    return f"{name} in {'training' if value.training else 'eval'} mode" if isinstance(value, nn.Module) else name


def settings_of(module: nn.Module) -> dict[str, str]:
    """As text, by path: the class and mode of each submodule, and the attributes that are constants or functions."""
    settings = {}
    for path, each in module.named_modules(remove_duplicate=False):
        if path:
            settings[path] = label_of(each)
        for name, value in vars(each).items():
            if not name.startswith("_") and name != "training" and (text := _setting_text(value)):
                settings[f"{path}.{name}" if path else name] = text
    return settings


def _setting_text(value: object) -> str | None:
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return value.__name__
    parts = value if type(value) is tuple or type(value) is list else (value,)
    return repr(value) if all(type(part) in CONSTANTS for part in parts) else None


def with_order(tree: Tree, value: object, walked: Container[int]) -> Tree:
    """The tree of `value`, with the dicts marked whose ids are in `walked`."""
    if tree.kind in (*LEAF_KINDS, "module") or (parts := take_apart(value)) is None:
        return tree
    children = tuple(with_order(child, item, walked) for child, item in zip(tree.children, parts[1].values()))
    holders = value, *getattr(value, "__dict__", {}).values()  # another mapping keeps a dict in an attribute
    is_ordered = tree.kind == "dict" and any(id(each) in walked for each in holders)
    return dataclasses.replace(tree, children=children, is_ordered=is_ordered)


def with_items(value: Any, kind: str, items: dict[Any, object]) -> Any:
    """A container like `value`, which is left as it is."""
    if kind == "module":
        return value
    if isinstance(value, Record):
        return Record(value._name, items)
    if isinstance(value, tuple):
        return value._make(items.values()) if hasattr(value, "_make") else type(value)(items.values())
    changed = copy.copy(value)
    for key, item in items.items():
        if kind == "object":
            object.__setattr__(changed, key, item)
        else:
            changed[key] = item
    return changed


def path_to(path: str, kind: str, key: object) -> str:
    return f"{path}.{key}" if kind in ("object", "module", "namedtuple") else f"{path}[{key!r}]"


def describe_result(value: object, leaf: Callable[[object], Tree | None], path: str = "the result") -> Tree:
    if found := leaf(value):
        return found
    if type(value) in CONSTANTS:
        return Tree("constant", value)
    parts = None if isinstance(value, nn.Module) else take_apart(value)
    if parts is None:
        if callable(value) or not hasattr(value, "__dict__"):
            raise TypeError(f"{path} is a {type(value).__name__}, which an exported program cannot return")
        parts = "object", {name: item for name, item in vars(value).items() if not callable(item)}
    kind, items = parts
    children = tuple(describe_result(item, leaf, path_to(path, kind, key)) for key, item in items.items())
    return Tree(kind, label_of(value), tuple(items), children)


def named_tuple_classes(tree: Tree) -> dict[tuple[Any, ...], Any]:
    shapes = {(each.value, each.keys) for each in tree.walk() if each.kind == "namedtuple"}
    return {(name, keys): collections.namedtuple(name, keys, rename=True) for name, keys in shapes}


def build_result(tree: Tree, outputs: Sequence[object], classes: Mapping[tuple[object, ...], type]) -> Any:
    if tree.kind in ("tensor", "number"):
        return outputs[tree.value]
    if tree.kind == "constant":
        return tree.value
    items = [build_result(child, outputs, classes) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return tuple(items) if tree.kind == "tuple" else items
    if tree.kind == "namedtuple":
        return classes[tree.value, tree.keys](*items)
    fields = dict(zip(tree.keys, items))
    return fields if tree.kind == "dict" else Record(tree.value, fields)
