"""Named dimensions, and reading the `dynamic_shapes` argument that attaches them to tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any


class Dim:
    """A size that may differ from call to call, from `min` to `max`. `2 * n + 1` is a size that follows from `n`.

    Without `min`, size 1 is allowed if the program is seen to be right there.
    """

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"the name of a Dim must be an identifier, not {name!r}")
        for label, bound in (("min", min), ("max", max)):
            if bound is not None and (type(bound) is not int or bound < 1):
                raise ValueError(f"Dim {name}: {label} must be an int of at least 1, not {bound!r}")
        if min and max and min > max:
            raise ValueError(f"Dim {name}: min={min} is above max={max}")
        self.name, self.min, self.max = name, min, max
        self._factor, self._offset = 1, 0

    def _derived(self, factor: Any, offset: Any) -> Dim:
        if type(factor) is not int or type(offset) is not int or factor < 1:
            raise TypeError(f"a size that follows from {self.name} must be a positive int times it, plus an int")
        derived = copy.copy(self)
        derived._factor, derived._offset = self._factor * factor, self._offset * factor + offset
        return derived

    def __add__(self, offset: int) -> Dim:
        return self._derived(1, offset)

    def __sub__(self, offset: int) -> Dim:
        return self._derived(1, -offset if type(offset) is int else offset)

    def __mul__(self, factor: int) -> Dim:
        return self._derived(factor, 0)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return linear_text(self.name, self._factor, self._offset)


def linear_text(name: str, factor: int, offset: int) -> str:
    return f"{factor}*" * (factor != 1) + name + (f"{offset:+}" if offset else "")


def linear_form(dim: Dim) -> tuple[str, int, int]:
    return dim.name, dim._factor, dim._offset


def part_of(shapes: Any, key: Any, keys: Sequence[Any], path: str) -> Any:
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


def dims_of_tensor(shapes: Any, rank: int, path: str) -> dict[int, Dim]:
    """From `{0: batch}` or `(batch, None)`. A string stands for a `Dim` of that name."""
    if isinstance(shapes, list | tuple) and len(shapes) == rank:
        shapes = dict(enumerate(shapes))
    if not isinstance(shapes, Mapping | None):
        raise ValueError(f"dynamic_shapes for {path} must be a dict, or a tuple of {rank} entries, not {shapes!r}")
    found = {}
    for index, dim in (shapes or {}).items():
        if type(index) is not int or not -rank <= index < rank:
            raise ValueError(f"dynamic_shapes names dimension {index!r} of {path}, which has {rank}")
        if not isinstance(dim, Dim | str | None):
            raise ValueError(f"dynamic_shapes for {path}.shape[{index}] must be a Dim, a name or None, not {dim!r}")
        if dim is not None:
            found[index % rank] = Dim(dim) if isinstance(dim, str) else dim
    return found
