"""How a write to a view becomes a new value of the tensor that it views: one inverse for each view operator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from jitnb.autograd.nodes import aten, value
from jitnb.graphs.operators import by_name, defaults_of
from jitnb.strides import span
from jitnb.torch_private import Arguments, Keywords, OpOverload

Call = Callable[..., fx.Node]  # appends `operator(*args)` to the graph


@dataclass(frozen=True, eq=False)
class ViewCall:
    """One call of a view operator, less its first argument."""

    op: OpOverload
    args: Arguments
    kwargs: Keywords
    grad_enabled: bool

    def named(self) -> dict[str, Any]:
        """The arguments by name, with defaults filled in."""
        _, *rest = (defaults_of(self.op) | by_name(self.op, (None, *self.args), self.kwargs)).items()
        return dict(rest)


@dataclass(frozen=True)
class WriteBack:
    """What an inverse needs: `new` is the value that `view(parent)[piece]` is to have."""

    call: Call
    parent: fx.Node
    view: ViewCall
    piece: int | None
    new: fx.Node


def _reshape(w: WriteBack) -> fx.Node:
    new = w.new
    if not value(new).is_contiguous():
        new = w.call(aten.clone.default, new, memory_format=torch.contiguous_format)
    return w.call(aten.view.default, new, list(value(w.parent).shape))


def _own_inverse(w: WriteBack) -> fx.Node:
    return w.call(w.view.op, w.new, *w.view.args)


def _permute(w: WriteBack) -> fx.Node:
    dims = w.view.args[0]
    return w.call(aten.permute.default, w.new, sorted(range(len(dims)), key=lambda i: dims[i] % len(dims)))


def _scatter(op: OpOverload) -> Callable[[WriteBack], fx.Node]:
    return lambda w: w.call(op, w.parent, w.new, *w.view.named().values())


def _split(w: WriteBack) -> fx.Node:
    sizes, dim = w.view.named().values()
    start = sum(sizes[: w.piece]) if isinstance(sizes, (list, tuple)) else sizes * w.piece
    return w.call(aten.slice_scatter.default, w.parent, w.new, dim, start, start + value(w.new).shape[dim])


def _unbind(w: WriteBack) -> fx.Node:
    return w.call(aten.select_scatter.default, w.parent, w.new, w.view.named()["dim"], w.piece)


# These change nothing that a pure graph can see, and so get no node.
IDENTITIES = {aten.alias.default, aten.detach.default}

INVERSES: dict[OpOverload, Callable[[WriteBack], fx.Node]] = {
    **dict.fromkeys(IDENTITIES, lambda w: w.new),
    aten.view.default: _reshape,
    aten._reshape_alias.default: _reshape,
    aten.squeeze.default: _reshape,
    aten.squeeze.dim: _reshape,
    aten.squeeze.dims: _reshape,
    aten.unsqueeze.default: _reshape,
    aten.t.default: _own_inverse,
    aten.transpose.int: _own_inverse,
    aten.permute.default: _permute,
    aten.slice.Tensor: _scatter(aten.slice_scatter.default),
    aten.select.int: _scatter(aten.select_scatter.default),
    aten.diagonal.default: _scatter(aten.diagonal_scatter.default),
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: _unbind,
    aten.view_as_real.default: lambda w: w.call(
        aten.complex.default, *(w.call(aten.select.int, w.new, -1, i) for i in (0, 1))
    ),
}


def may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    spans = []
    for tensor in (first, second):
        start = tensor.storage_offset()
        end = start + span(tensor.shape, tensor.stride())
        if not isinstance(end, int):
            return True
        spans.append((start * tensor.element_size(), end * tensor.element_size()))
    return first.numel() > 0 and second.numel() > 0 and spans[0][0] < spans[1][1] and spans[1][0] < spans[0][1]


def _fill(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`copy_`, which also takes an expanded target."""
    distinct = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[distinct].copy_(source[distinct])
    return target


def copy_with_strides(tensor: torch.Tensor, strides: tuple[int, ...] | None = None) -> torch.Tensor:
    return _fill(tensor.new_empty_strided(tensor.shape, strides or tensor.stride()), tensor)


def write_strided(base: torch.Tensor, new: torch.Tensor, strides: list[int], offset: int) -> torch.Tensor:
    """The inverse of any other view: a copy of `base` with `new` written at these strides, counted in its own dtype."""
    result = copy_with_strides(base)
    _fill(new.new_empty(0).set_(result.untyped_storage(), offset, new.shape, strides), new)
    return result


def write_overlap(seen: torch.Tensor, current: torch.Tensor, written: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The value of the input `seen`, until now `current`, once `new` is written to an input that overlaps it."""
    pair = (seen, written)
    start = min(t.storage_offset() for t in pair)
    end = max(t.storage_offset() + span(t.shape, t.stride()) for t in pair)
    memory = seen.new_empty(end - start)
    result, target = (memory.as_strided(t.shape, t.stride(), t.storage_offset() - start) for t in pair)
    _fill(result, current)
    _fill(target, new)
    return result
