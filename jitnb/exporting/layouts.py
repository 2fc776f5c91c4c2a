"""The calls of a trace in; out, whether its results could be other ones if its arguments had other strides.

They could if the code reads strides. They also could if it calls something that gives a view or a copy as the strides
allow, such as `reshape`, and then finds out which it was, by a write or with `is`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from jitnb.autograd.writes import by_name
from jitnb.recording.inputs import storage_id
from jitnb.torch_private import OpOverload, pytree

_READERS = {"stride", "is_contiguous", "dim_order", "as_strided", "as_strided_copy", "as_strided_scatter"}
_VIEW_OR_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}


class LayoutWatch:
    def __init__(self) -> None:
        self.matters = False
        self._uncertain: dict[int, torch.Tensor] = {}  # by storage, which the fake keeps alive

    def note_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(function, "__name__", "").partition(".")[0]
        self.matters |= name in _READERS
        converts = "memory_format" in kwargs and name != "clone" and not name.endswith("_like")
        if name in _VIEW_OR_COPY or converts:
            operand = args[0] if args else kwargs.get("input")
            self._uncertain |= {storage_id(each): each for each in (operand, result) if isinstance(each, torch.Tensor)}

    def note_operator(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if self._uncertain and op._schema.is_mutable:
            values = by_name(op, tuple(args), kwargs)
            written = [values.get(each.name) for each in op._schema.arguments if each.is_write]
            for tensor in pytree.tree_leaves(written):
                self.note_identity(tensor)

    def note_identity(self, value: object) -> None:
        self.matters |= isinstance(value, torch.Tensor) and storage_id(value) in self._uncertain
