"""Takes the example call apart into a tree, and copies its tensors with the sizes in `dynamic_shapes` marked."""

from __future__ import annotations

import inspect
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from jitnb.capture.twins import original_of
from jitnb.exporting.dimensions import NamedSize, Range, dims_of_tensor, is_within, part_of, read_dim
from jitnb.exporting.fingerprints import fingerprints_of
from jitnb.exporting.program import ExportedProgram
from jitnb.exporting.signature import Input, NodeNames
from jitnb.exporting.structures import CONSTANTS, Record, Tree, label_of, path_to, settings_of, take_apart, with_items
from jitnb.recording import is_traceable, mark_dynamic
from jitnb.torch_private import Arguments, Keywords, forward_hooks, forward_pre_hooks


class VaryingInt(int):
    """An int argument that is traced as a symbol."""

    size: NamedSize


@dataclass
class ExampleCall:
    """With `shrunk`, the names in it are cut down to the values given, and nothing is marked."""

    shrunk: Mapping[str, int] | None = None
    shared: Container[int] = ()  # the ids of the tensors that have one copy, however often they are passed
    names: NodeNames = field(default_factory=NodeNames)
    inputs: list[tuple[Input, torch.Tensor]] = field(default_factory=list)
    copies: list[torch.Tensor] = field(default_factory=list)  # the inputs, less those of modules
    originals: dict[str, torch.Tensor] = field(default_factory=dict)  # the example's own, by the input's name
    ranges: dict[str, Range] = field(default_factory=dict)  # as the user gave them
    examples: dict[str, int] = field(default_factory=dict)  # the value that each name has in the example
    sizes: list[NamedSize] = field(default_factory=list)  # those of tensors that vary

    def least(self, name: str, size: int) -> int | None:
        """The least value of `name`, from `size` up, at which its sizes are all at least that, if it has any."""
        values = [-((each.offset - size) // each.factor) for each in self.sizes if each.name == name]
        return max(size, *values) if values else None

    def traced_ranges(self) -> dict[str, Range]:
        """Tracing takes every size to be at least 2."""
        found = dict(self.ranges)
        for name, (low, high) in self.ranges.items():
            if least := self.least(name, 2):
                found[name] = max(low or least, least), high
        return found

    def take(self, value: object, shapes: object, path: str, is_copied: bool = True) -> tuple[Tree, Any]:
        if isinstance(value, torch.Tensor):
            return self._take_tensor(value, dims_of_tensor(shapes, value.dim(), path), path, is_copied)
        if type(value) is int and shapes is not None:
            return self._take_int(value, self._note(shapes, value, path))
        if type(value) in CONSTANTS:
            if shapes is not None:
                raise ValueError(f"dynamic_shapes names {path}, which is no tensor or int. Pass it as a tensor")
            return Tree("constant", value), value
        if (parts := take_apart(value)) is None:
            raise TypeError(
                f"{path} is a {type(value).__name__}. An exported program takes tensors, numbers, strings, None, "
                "and tuples, lists, dicts with string or int keys, dataclasses and modules of those"
            )
        kind, items = parts
        taken = {
            key: self.take(item, part_of(shapes, key, list(items), path), path_to(path, kind, key), kind != "module")
            for key, item in items.items()
        }
        settings = settings_of(value) if kind == "module" else {}
        has_code = kind == "module" or (kind == "object" and not isinstance(value, Record))
        children, fingerprints = tuple(child for child, _ in taken.values()), fingerprints_of(value) if has_code else {}
        tree = Tree(kind, label_of(value), tuple(items), children, settings, fingerprints=fingerprints)
        return tree, with_items(value, kind, {key: item for key, (_, item) in taken.items()})

    def _take_int(self, value: int, size: NamedSize) -> tuple[Tree, Any]:
        if self.shrunk is not None:
            return Tree("number", str(size)), self._shrink(size, value)
        marked = VaryingInt(value)
        marked.size = size
        return Tree("number", str(size)), marked

    def _take_tensor(
        self, tensor: torch.Tensor, dims: dict[int, object], path: str, is_copied: bool
    ) -> tuple[Tree, Any]:
        if not is_traceable(tensor):
            raise TypeError(f"{path} is sparse, nested, quantized or of a subclass. Pass a plain dense tensor")
        if dims and not is_copied:
            raise ValueError(f"dynamic_shapes names {path}, but the sizes of a module's tensors are fixed")
        sizes = {i: self._note_size(dim, tensor.shape[i], f"{path}.shape[{i}]") for i, dim in dims.items()}
        shape = tuple(str(sizes[i]) if i in sizes else size for i, size in enumerate(tensor.shape))
        original = tensor
        for spec, copied in self.inputs if id(original) in self.shared else ():
            if self.originals[spec.name] is original:
                return Tree("tensor", spec.name), copied
        if is_copied:  # so that the graph assumes neither odd strides nor that two arguments are one tensor
            part = tensor.detach()
            for index, size in sizes.items():
                part = part.narrow(index, 0, self._shrink(size, tensor.shape[index]))
            tensor = part.clone(memory_format=torch.contiguous_format).requires_grad_(tensor.requires_grad)
            self.copies.append(tensor)
            if self.shrunk is None:
                mark_dynamic(tensor, list(sizes))
        name = self.names.new(path)
        self.inputs.append((Input("user", name, (path,), tensor.dtype, tensor.device, shape), tensor))
        self.originals[name] = original
        return Tree("tensor", name), tensor

    def _shrink(self, size: NamedSize, example: int) -> int:
        return size.at(self.shrunk[size.name]) if self.shrunk and size.name in self.shrunk else example

    def _note_size(self, dim: object, example: int, place: str) -> NamedSize:
        size = self._note(dim, example, place)
        if example < 2:
            raise ValueError(f"{place} is {example} in the example. A size that varies must be at least 2 there")
        if (low := self.ranges[size.name][0]) is not None and low < 1:
            raise ValueError(f"{size.name} names {place}, so its min must be at least 1, not {low}")
        self.sizes.append(size)
        return size

    def _note(self, dim: object, example: int, place: str) -> NamedSize:
        size, limits = read_dim(dim, place)
        name, (value, remainder) = size.name, divmod(example - size.offset, size.factor)
        if self.ranges.setdefault(name, limits) != limits:
            raise ValueError(f"there are two Dims named {name}, with different ranges")
        if remainder or self.examples.setdefault(name, value) != value:
            known = f" with {name} = {self.examples[name]}" if name in self.examples else f" for a whole {name}"
            raise ValueError(f"{place} is {example} in the example, which is not {size}{known}")
        if not is_within(value, limits):
            raise ValueError(f"{name} is {value} in the example, which is outside its range")
        return size


def _parameters(target: Any, follow_wrapped: bool) -> list[inspect.Parameter]:
    function = target.forward if isinstance(target, nn.Module) else target
    try:
        return list(inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values())
    except ValueError:  # a builtin
        return []


def _positional_names(target: object) -> Sequence[str]:
    if isinstance(target, ExportedProgram):
        return target._interface.positional
    parameters = _parameters(target, follow_wrapped=True)
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def takes_any_arguments(target: object) -> bool:
    """Whether something sees them before they are bound to names, as a decorator or a module's pre-hook does."""
    if isinstance(target, ExportedProgram):
        return target._interface.demands.by_position is not None
    if isinstance(target, nn.Module):
        has_own_call = type(original_of(target)).__call__ is not nn.Module.__call__
        if has_own_call or forward_pre_hooks(target) or forward_hooks(target):
            return True
    function = target.forward if isinstance(target, nn.Module) else target
    return hasattr(original_of(getattr(function, "__func__", function)), "__wrapped__")


def defaults_of(target: object) -> dict[str, Any]:
    """Not those behind a decorator, which can tell an argument that is left out from one that is given."""
    if isinstance(target, ExportedProgram):
        return target._interface.defaults
    parameters = _parameters(target, follow_wrapped=False)
    return {each.name: each.default for each in parameters if type(each.default) in CONSTANTS}


def by_name(target: object, args: Arguments, kwargs: Keywords) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names of the positional parameters, and the arguments by name."""
    named = _positional_names(target)
    positional = (*named, *(f"args[{i}]" for i in range(len(args) - len(named))))
    if twice := [name for name in positional[: len(args)] if name in kwargs]:
        raise TypeError(f"{twice[0]} is given both by position and by name")
    return positional, dict(zip(positional, args)) | kwargs
