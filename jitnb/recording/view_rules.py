"""The layouts of the commonest views, as eager gives them. torch's fake views reach the same by a much longer way.

Every size is 1 or known to be more. A rule gives None for whatever is unusual or wrong, and torch then deals with it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jitnb.recording.policy import INT64_MAX
from jitnb.recording.symbols import Size, example, identity, is_same
from jitnb.torch_private import OpOverload, statically_known_true

aten = torch.ops.aten


class Axis(NamedTuple):
    size: Size
    stride: Size


Axes = list[Axis]


class Part(NamedTuple):
    """A view that may begin further on in memory than its base does."""

    axes: Axes
    offset: Size = 0


def _has(axes: Axes, *dims: int) -> bool:
    return all(-len(axes) <= dim < len(axes) for dim in dims)


def _permute(axes: Axes, dims: Sequence[int]) -> Axes | None:
    is_valid = _has(axes, *dims) and len(dims) == len(axes) == len({dim % len(axes) for dim in dims})
    return [axes[dim] for dim in dims] if is_valid else None


def _transpose(axes: Axes, first: int, second: int) -> Axes | None:
    if not _has(axes, first, second):
        return None
    axes[first], axes[second] = axes[second], axes[first]
    return axes


def _unsqueeze(axes: Axes, dim: int) -> Axes | None:
    if not -len(axes) - 1 <= dim <= len(axes):
        return None
    dim %= len(axes) + 1
    axes.insert(dim, Axis(1, axes[dim].size * axes[dim].stride if dim < len(axes) else 1))
    return axes


def _expand(axes: Axes, sizes: Sequence[Size]) -> Axes | None:
    if len(sizes) != len(axes):
        return None
    for dim, size in enumerate(sizes):
        if identity(size) != -1 and not is_same(size, axes[dim].size):
            if identity(axes[dim].size) != 1 or example(size) < 2:
                return None
            axes[dim] = Axis(size, 0)
    return axes


def _view(axes: Axes, shape: Sequence[Size]) -> Axes | None:
    """Each run of axes that is one stretch of memory is divided among the new sizes, from the last to the first."""
    sizes = list(shape)
    unknown = [dim for dim, size in enumerate(sizes) if identity(size) == -1]
    if len(unknown) > 1 or not axes or any(example(size) < 1 for size in sizes if identity(size) != -1):
        return None
    for dim in unknown:
        sizes[dim] = _quotient([each.size for each in axes], sizes[:dim] + sizes[dim + 1 :])
    viewed: Axes = []
    count: Size = 1
    base = axes[-1].stride
    for dim in reversed(range(len(axes))):
        count = count * axes[dim].size
        if dim and (identity(axes[dim - 1].size) == 1 or is_same(axes[dim - 1].stride, count * base)):
            continue
        if dim and example(axes[dim - 1].stride) == example(count) * example(base):  # perhaps only by chance
            return None
        taken: Size = 1
        while sizes and (example(taken) < example(count) or identity(sizes[-1]) == 1):
            viewed.append(Axis(sizes[-1], taken * base))
            taken = taken * sizes.pop()
        if not is_same(taken, count):
            return None
        count, base = 1, axes[dim - 1].stride
    return None if sizes else viewed[::-1]


def _quotient(above: list[Size], below: list[Size]) -> Size:
    """Equal factors are cancelled first, since sympy divides slowly."""
    rest = []
    for size in below:
        if (dim := next((dim for dim, each in enumerate(above) if is_same(each, size)), None)) is None:
            rest.append(size)
        else:
            del above[dim]
    return math.prod(above) // math.prod(rest) if rest else math.prod(above)


def _position(index: Size, size: Size) -> Size | None:
    """Counted from the start, if it is known to be from 0 to `size`."""
    position = index + size if example(index) < 0 else index
    is_negative = statically_known_true(index < 0)
    is_inside = statically_known_true(position >= 0) and statically_known_true(position <= size)
    return position if is_inside and (is_negative or statically_known_true(index >= 0)) else None


def _select(axes: Axes, dim: int, index: Size) -> Part | None:
    if not _has(axes, dim) or (position := _position(index, axes[dim].size)) is None:
        return None
    size, stride = axes.pop(dim)
    return Part(axes, position * stride) if statically_known_true(position < size) else None


def _slice(axes: Axes, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1) -> Part | None:
    if not _has(axes, dim) or identity(step) != 1:
        return None
    size, stride = axes[dim]
    start = _position(0 if start is None else start, size)
    end = size if end is None or identity(end) == INT64_MAX else _position(end, size)
    if start is None or end is None or not statically_known_true(start < end):
        return None
    axes[dim] = Axis(end - start, stride)
    return Part(axes, start * stride)


def _split(axes: Axes, length: Size, dim: int = 0) -> tuple[Part | None, ...] | None:
    if (
        not _has(axes, dim)
        or type(size := identity(axes[dim].size)) is not int
        or type(length) is not int
        or length < 1
    ):
        return None
    return tuple(_slice(axes.copy(), dim, start, min(start + length, size)) for start in range(0, size, length))


def _unbind(axes: Axes, dim: int = 0) -> tuple[Part | None, ...] | None:
    if not _has(axes, dim) or type(size := identity(axes[dim].size)) is not int:
        return None
    return tuple(_select(axes.copy(), dim, index) for index in range(size))


def parts_of(op: OpOverload, x: torch.Tensor, arguments: Sequence[object]) -> list[Part] | None:
    """One for each of the view's results."""
    found = VIEW_RULES[op](list(map(Axis, x.shape, x.stride())), *arguments)
    parts = found if type(found) is tuple else [Part(found) if type(found) is list else found]
    return list(parts) if all(parts) else None


# A rule gives the axes of a view that begins where its base does, or a `Part`, or a tuple of them.
VIEW_RULES: dict[OpOverload, Callable[..., Any]] = {
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.unbind.int: _unbind,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.t.default: lambda axes: axes[::-1] if len(axes) == 2 else None,
    aten.unsqueeze.default: _unsqueeze,
    aten.expand.default: _expand,
    aten.detach.default: list,
    aten.alias.default: list,
}
