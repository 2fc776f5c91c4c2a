"""Reads the layouts of the graph's fake tensors, which are the layouts that eager would give."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from jitnb.graphs.notes import value_of
from jitnb.loops.symbols import Symbols
from jitnb.loops.values import DTYPES


def is_plain(value: Any, symbols: Symbols) -> bool:
    """Whether generated code can work on it."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and (value.dtype in DTYPES or value.dtype in (torch.complex64, torch.complex128))
        and not (value.is_nested or value.device.type == "meta")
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


def offset_within(view: fx.Node, owner: fx.Node) -> Any:
    """How many real numbers after the start of `owner` a view of it starts."""

    def taken_again(node: fx.Node) -> Any:
        if node is owner:
            return whole
        args, kwargs = fx.node.map_arg((node.args[1:], node.kwargs), lambda other: value_of(other))
        return node.target(taken_again(node.args[0]), *args, **kwargs)

    part, whole = value_of(view), value_of(owner)
    # A view of a tensor that was written to is recorded as part of that tensor, whose offset its new value lacks.
    if part.untyped_storage() is not whole.untyped_storage():
        part = taken_again(view)
    start = lambda tensor: tensor.storage_offset() * (1 + tensor.dtype.is_complex)
    return start(part) - start(whole)
