"""Example arguments and `dynamic_shapes` in; out, their tree, and copies with their varying sizes marked."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from jitnb.exporting.dimensions import Dim, dims_of_tensor, linear_form, part_of
from jitnb.exporting.naming import Names
from jitnb.exporting.signature import Input
from jitnb.exporting.structures import CONSTANTS, Tree, path_to, take_apart, with_items
from jitnb.recording import mark_dynamic


@dataclass
class Arguments:
    """With `shrunk`, the named sizes in it are cut down to the sizes given, and nothing is marked."""

    names: Names
    shrunk: Mapping[str, int] | None = None
    inputs: list[tuple[Input, torch.Tensor]] = field(default_factory=list)
    copies: list[torch.Tensor] = field(default_factory=list)  # the inputs, less those of modules
    dims: dict[str, Dim] = field(default_factory=dict)
    examples: dict[str, int] = field(default_factory=dict)  # the size that each name has in the example
    forms: list[tuple[str, int, int]] = field(default_factory=list)  # of each varying size: name, factor, offset

    def least(self, name: str, size: int) -> int:
        """The least value of `name`, from `size` up, at which every size that follows from it is at least `size`."""
        return max(size, *(-((offset - size) // factor) for each, factor, offset in self.forms if each == name))

    def take(self, value: Any, shapes: Any, path: str, is_copied: bool = True) -> tuple[Tree, Any]:
        if isinstance(value, torch.Tensor):
            return self._take_tensor(value, dims_of_tensor(shapes, value.dim(), path), path, is_copied)
        if type(value) in CONSTANTS:
            if shapes is not None:
                raise ValueError(f"dynamic_shapes names {path}, which is no tensor. Pass it as a tensor to let it vary")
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
        tree = Tree(kind, type(value).__name__, tuple(items), tuple(child for child, _ in taken.values()))
        return tree, with_items(value, kind, {key: item for key, (_, item) in taken.items()})

    def _take_tensor(self, tensor: torch.Tensor, dims: dict[int, Dim], path: str, is_copied: bool) -> tuple[Tree, Any]:
        shape = tuple(linear_form(dims[i]) if i in dims else size for i, size in enumerate(tensor.shape))
        if dims and not is_copied:
            raise ValueError(f"dynamic_shapes names {path}, but the sizes of a module's tensors are fixed")
        if is_copied:  # so that the graph assumes neither odd strides nor that two arguments are one tensor
            part = tensor.detach()
            for index, dim in dims.items():
                self._note(dim, tensor.shape[index], f"{path}.shape[{index}]")
                name, factor, offset = linear_form(dim)
                if self.shrunk and name in self.shrunk:
                    part = part.narrow(index, 0, factor * self.shrunk[name] + offset)
            tensor = part.clone(memory_format=torch.contiguous_format).requires_grad_(tensor.requires_grad)
            self.copies.append(tensor)
            if self.shrunk is None:
                mark_dynamic(tensor, list(dims))
        self.inputs.append((Input("user", self.names.new(path), (path,), tensor.dtype, tensor.device, shape), tensor))
        return Tree("tensor", self.inputs[-1][0].name), tensor

    def _note(self, dim: Dim, size: int, place: str) -> None:
        name, factor, offset = linear_form(dim)
        value, first = (size - offset) // factor, self.dims.setdefault(name, dim)
        self.forms.append((name, factor, offset))
        if (first.min, first.max) != (dim.min, dim.max):
            raise ValueError(f"there are two Dims named {name}, with different ranges")
        if size < 2:
            raise ValueError(f"{place} is {size} in the example. A size that varies must be at least 2 there")
        if (size - offset) % factor or self.examples.setdefault(name, value) != value:
            known = f" with {name} = {self.examples[name]}" if name in self.examples else f" for a whole {name}"
            raise ValueError(f"{place} is {size} in the example, which is not {dim}{known}")
        if not (dim.min or 1) <= value <= (dim.max or value):
            raise ValueError(f"{name} is {value} in the example, which is outside its range")


def by_name(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names of the positional parameters, and the arguments by name."""
    try:
        parameters = list(
            inspect.signature(target.forward if isinstance(target, nn.Module) else target).parameters.values()
        )
    except ValueError:  # a builtin
        parameters = []
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    positional = (*named, *(f"args[{i}]" for i in range(len(args) - len(named))))
    if twice := [name for name in positional[: len(args)] if name in kwargs]:
        raise TypeError(f"{twice[0]} is given both by position and by name")
    return positional, dict(zip(positional, args)) | kwargs
