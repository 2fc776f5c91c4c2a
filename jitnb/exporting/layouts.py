"""Finds out whether a traced call's results could change if its arguments had other strides.

They could if the code reads strides. They also could if it calls something that gives a view or a copy as the strides
allow, such as `reshape`, and then finds out which it was, by a write or with `is`.
"""

from __future__ import annotations

import torch

from jitnb.torch_private import Arguments, Keywords, storage_id

_READERS = {"stride", "is_contiguous", "dim_order", "as_strided", "as_strided_copy", "as_strided_scatter"}
_VIEW_OR_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}


class LayoutWatch:
    def __init__(self) -> None:
        self.matters = False
        self._uncertain: dict[int, torch.Tensor] = {}  # by storage, which the fake keeps alive

    def note_call(self, function: object, args: Arguments, kwargs: Keywords, result: object) -> None:
        name = getattr(function, "__name__", "").partition(".")[0]
        self.matters |= name in _READERS
        converts = "memory_format" in kwargs and name != "clone" and not name.endswith("_like")
        if name in _VIEW_OR_COPY or converts:
            operand = args[0] if args else kwargs.get("input")
            self._uncertain |= {storage_id(each): each for each in (operand, result) if isinstance(each, torch.Tensor)}

    def note_storage(self, storage: int) -> None:
        """The code writes to this storage, or asks about the identity of a tensor in it."""
        self.matters |= storage in self._uncertain
