"""What eager recorded of a tensor, in the loop IR's terms."""

from __future__ import annotations

from typing import Any

import torch

from jitnb.loops.ir import Size
from jitnb.loops.sizes import dense_strides
from jitnb.loops.symbols import Symbols
from jitnb.loops.values import DTYPES


def is_plain(value: Any, symbols: Symbols) -> bool:
    """Whether generated code can work on it."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.dtype in DTYPES
        and not (value.is_nested or value.is_neg() or value.device.type == "meta")
        and 0 not in symbols.shape(value)
    )


def overlaps_itself(tensor: torch.Tensor, symbols: Symbols) -> bool:
    reach = 1
    dims = zip(symbols.strides(tensor), symbols.shape(tensor))
    for stride, size in sorted((symbols.estimate(stride), symbols.estimate(size)) for stride, size in dims):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def given_strides(meta: dict[str, Any], symbols: Symbols) -> tuple[Size, ...]:
    """Of an input: eager's, unless the forward program that saved it chose its layout."""
    order = meta.get("order")
    return symbols.strides(meta["val"]) if order is None else dense_strides(symbols.shape(meta["val"]), order)
