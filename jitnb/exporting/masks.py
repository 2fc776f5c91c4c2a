"""Indexing by a boolean mask in; out, `nonzero` and indexing by positions, so that one operator alone counts a mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitnb.torch_private import OpOverload

aten = torch.ops.aten


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _positions(x: torch.Tensor, indices: Sequence[Any]) -> list[Any]:
    """The same subscripts, with the positions of its true elements in place of each mask."""
    found: list[Any] = []
    for index in indices:
        if _is_mask(index) and index.shape != x.shape[len(found) : len(found) + index.dim()]:
            raise IndexError("the shape of the mask does not match that of the indexed tensor")
        found += aten.nonzero.default(index).unbind(1) if _is_mask(index) else [index]
    return found


def _index(x: torch.Tensor, indices: Sequence[Any]) -> Any:
    return aten.index.Tensor(x, _positions(x, indices)) if any(map(_is_mask, indices)) else NotImplemented


def _index_put(op: OpOverload) -> Callable[..., Any]:
    def put(x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, *flags: Any) -> Any:
        fits_any_count = values.dim() == 0 or not any(map(_is_mask, indices))
        return NotImplemented if fits_any_count else op(x, _positions(x, indices), values, *flags)

    return put


def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.atleast_1d(torch.broadcast_tensors(x, mask))
    return _index(x, [mask])


# An operator -> its decomposition, which gives `NotImplemented` where there is nothing to count.
WITHOUT_MASKS: dict[Any, Callable[..., Any]] = {
    aten.index.Tensor: _index,
    aten.masked_select.default: _masked_select,
    **{op: _index_put(op) for op in (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)},
}
