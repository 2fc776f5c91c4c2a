"""Sizes and numbers that depend on a tensor's values, such as the length of `x[mask]`.

A *reading* is one operator's look at those values. In a graph, a symbol stands for what it finds. Recording makes the
symbol, and notes the reading on the node. Autograd's tracer then gives the same symbol to the same operator. Indexing
by a mask is first rewritten, so that few operators need to count:

    x[mask]    ->    positions = nonzero(mask)    # int64 (u0, 1)
                     x[positions[:, 0]]           # float32 (u0,)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from jitnb.journal.origin import Origin
from jitnb.torch_private import OpOverload

aten = torch.ops.aten
READ = aten._local_scalar_dense.default  # the operator behind `item()`
Subscripts = Sequence[Tensor | None]


@dataclass(frozen=True, eq=False)
class Reading:
    op: Callable[..., object]  # an ATen operator, or Python's arithmetic on numbers that were read earlier
    symbol: torch.SymInt | torch.SymFloat
    dim: int | None  # where the symbol is in the shape of the first result; None if it is the result itself
    origin: Origin | None
    failure: str = ""  # unless empty, the graph checks the size with `checked_size`, and this is the error's message

    def result(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """What the operator returns on fake tensors. Call it under their fake mode."""
        if self.dim is not None:
            return SIZED_BY_DATA[self.op](self.symbol, *args, **kwargs)
        return self.symbol != 0 if getattr(args[0], "dtype", None) is torch.bool else self.symbol


def checked_size(tensor: Tensor, dim: int, failure: str, expected: int | None = None) -> int:
    """A size that an operator has just found. Kernels take it to be at least 2, and maybe equal to an earlier one."""
    size = tensor.shape[dim]
    if size < 2 or (expected is not None and size != expected):
        raise RuntimeError(failure)
    return size


def _unique(count: int, x: Tensor, dim: int | None = None) -> tuple[Tensor, ...]:
    """The values, the inverse and the counts. Python drops those that were not asked for."""
    indices = lambda *shape: x.new_empty(shape, dtype=torch.int64)
    if dim is None:
        return x.new_empty(count), indices(*x.shape), indices(count)
    values = x.new_empty(count, *x.movedim(dim, 0).shape[1:]).movedim(0, dim)
    return values, indices(x.shape[dim]), indices(count)


def _bincount(count: int, x: Tensor, weights: Tensor | None = None, *_: int) -> Tensor:
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype is torch.float32 else torch.float64
    return x.new_empty(count, dtype=dtype)


def counted_dim(op: OpOverload, args: Sequence[object]) -> int:
    """The dimension of the first result whose size depends on data."""
    position = {aten.unique_dim.default: 1, aten.unique_consecutive.default: 3}.get(op, len(args))
    return dim if position < len(args) and isinstance(dim := args[position], int) else 0


# An operator -> its fake result, given the size that depends on data and then the operator's arguments.
SIZED_BY_DATA: dict[object, Callable[..., object]] = {
    aten.nonzero.default: lambda count, x: x.new_empty_strided((count, x.dim()), (1, count), dtype=torch.int64),
    aten.repeat_interleave.Tensor: lambda count, repeats, **_: repeats.new_empty(count),
    aten.bincount.default: _bincount,
    aten._unique2.default: lambda count, x, *_: _unique(count, x),
    aten.unique_dim.default: lambda count, x, dim, *_: _unique(count, x, dim),
    aten.unique_consecutive.default: lambda count, x, *options: _unique(count, x, *options[2:]),
}


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _positions(x: Tensor, indices: Subscripts) -> list[Tensor | None]:
    """The same subscripts, with the positions of its true elements in place of each mask."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is not None and is_mask(index) and index.shape != x.shape[len(found) : len(found) + index.dim()]:
            raise IndexError("the shape of the mask does not match that of the indexed tensor")
        found += aten.nonzero.default(index).unbind(1) if is_mask(index) else [index]
    return found


def _index(x: Tensor, indices: Subscripts) -> Tensor:
    return aten.index.Tensor(x, _positions(x, indices)) if any(map(is_mask, indices)) else NotImplemented


def _index_put(op: OpOverload) -> Callable[..., object]:
    def put(x: Tensor, indices: Subscripts, values: Tensor, *flags: bool) -> object:
        fits_any_count = values.dim() == 0 or not any(map(is_mask, indices))
        return NotImplemented if fits_any_count else op(x, _positions(x, indices), values, *flags)

    return put


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.atleast_1d(torch.broadcast_tensors(x, mask))
    return _index(x, [mask])


# An operator -> its decomposition, which gives `NotImplemented` where there is nothing to count.
WITHOUT_MASKS: dict[object, Callable[..., object]] = {
    aten.index.Tensor: _index,
    aten.masked_select.default: _masked_select,
    **{op: _index_put(op) for op in (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)},
}
