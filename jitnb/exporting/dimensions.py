"""`Dim`, which names a size that may vary, and the parsing of the `dynamic_shapes` argument."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class NamedSize:
    """`factor * name + offset`"""

    name: str
    factor: int = 1
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.factor}*" * (self.factor != 1) + self.name + (f"{self.offset:+}" if self.offset else "")

    @staticmethod
    def parse(text: str) -> NamedSize:
        found = re.fullmatch(r"(?:([1-9][0-9]*)\*)?([^*+-]+)([+-][0-9]+)?", text)
        if not found or not found[2].isidentifier():
            raise ValueError(f"{text!r} is not a named size")
        return NamedSize(found[2], int(found[1] or 1), int(found[3] or 0))

    def at(self, value: int) -> Any:
        return self.factor * value + self.offset


Range = tuple[int | None, int | None]  # of a name, with both ends included


def is_within(value: int, limits: Range) -> bool:
    low, high = limits
    return (low is None or value >= low) and (high is None or value <= high)


def range_text(name: str, limits: Range) -> str:
    low, high = limits
    if high is None:
        return f"{name} is any int" if low is None else f"{name} >= {low}"
    return f"{name} <= {high}" if low is None else f"{low} <= {name} <= {high}"


class Dim:
    """A size or an int argument that may differ from call to call, from `min` to `max`.

    `2 * n + 1` is one that follows from `n`. Without `min`, a size may be 1 if the program is seen to be right there.
    """

    __module__ = "jitnb"

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"the name of a Dim must be an identifier, not {name!r}")
        for label, bound in (("min", min), ("max", max)):
            if bound is not None and type(bound) is not int:
                raise TypeError(f"Dim {name}: {label} must be an int, not {bound!r}")
        if min is not None and max is not None and min > max:
            raise ValueError(f"Dim {name}: min={min} is above max={max}")
        self._size, self._range = NamedSize(name), (min, max)

    def _derived(self, factor: int, offset: int) -> Dim:
        size = self._size
        if type(factor) is not int or type(offset) is not int or factor < 1:
            raise TypeError(f"a size that follows from {size.name} must be a positive int times it, plus an int")
        derived = copy.copy(self)
        derived._size = NamedSize(size.name, size.factor * factor, size.offset * factor + offset)
        return derived

    def __add__(self, offset: int) -> Dim:
        return self._derived(1, offset)

    def __sub__(self, offset: int) -> Dim:
        return self._derived(1, -offset if type(offset) is int else offset)

    def __mul__(self, factor: int) -> Dim:
        return self._derived(factor, 0)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return str(self._size)


def read_dim(dim: object, place: str) -> tuple[NamedSize, Range]:
    """A string stands for a `Dim` of that name."""
    if not isinstance(dim, Dim | str):
        raise ValueError(f"dynamic_shapes for {place} must be a Dim, a name or None, not {dim!r}")
    dim = Dim(dim) if isinstance(dim, str) else dim
    return dim._size, dim._range


def part_of(shapes: object, key: object, keys: Sequence[object], path: str) -> Any:
    """What `shapes`, which mirrors a container with `keys`, says about one item."""
    if shapes is None:
        return None
    if isinstance(shapes, Mapping):
        if unknown := [name for name in shapes if name not in keys]:
            raise ValueError(f"dynamic_shapes names {unknown[0]!r}, but {path} has only {list(keys)}")
        return shapes.get(key)
    if isinstance(shapes, list | tuple) and len(shapes) == len(keys):
        return shapes[list(keys).index(key)]
    raise ValueError(f"dynamic_shapes for {path} must be a dict, or a tuple of {len(keys)} entries, not {shapes!r}")


def dims_of_tensor(shapes: object, rank: int, path: str) -> dict[int, Any]:
    """By dimension, from `{0: batch}` or `(batch, None)`."""
    if isinstance(shapes, list | tuple) and len(shapes) == rank:
        shapes = dict(enumerate(shapes))
    if not isinstance(shapes, Mapping | None):
        raise ValueError(f"dynamic_shapes for {path} must be a dict, or a tuple of {rank} entries, not {shapes!r}")
    for index in shapes or {}:
        if type(index) is not int or not -rank <= index < rank:
            raise ValueError(f"dynamic_shapes names dimension {index!r} of {path}, which has {rank}")
    return {index % rank: dim for index, dim in (shapes or {}).items() if dim is not None}
