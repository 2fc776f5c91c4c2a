"""The calls that turn a tensor into a Python value, as export records them.

A number that is read becomes a symbol. A branch is followed the way that the example goes, and the graph asserts that:

    if x.sum() > 0: ...    ->    _assert_async(ne(x.sum() > 0, 0), "the program was exported with the test at ...")
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

import torch
from torch import Tensor

from jitnb.graphs.readings import READ
from jitnb.journal.origin import Origin
from jitnb.recording.data import DataMode
from jitnb.torch_private import Arguments, FakeTensor, Keywords

_TRUTH_TESTS = (bool, operator.truth, Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)
_SUBSCRIPTS = (operator.getitem, operator.setitem, Tensor.__getitem__, Tensor.__setitem__)
CONVERSIONS = {Tensor.item: None, READ: None, int: int, Tensor.__int__: int, float: float, Tensor.__float__: float}
# A comparison of whole tensors -> that of their elements.
_COMPARISONS = {torch.equal: torch.eq, Tensor.equal: torch.eq, torch.allclose: torch.isclose}
_COMPARISONS[Tensor.allclose] = torch.isclose


def place_of(origin: Origin | None) -> str:
    """Without its folders, since the text is saved with the program."""
    return f"{PurePath(origin.file).name}, line {origin.line}" if origin else "an unknown line"


def read_number(tensor: Tensor) -> None:
    """The graph gets the number as an input, and this call marks where it is read."""
    tensor.item()


def _scattered_indices(index: object, values: object) -> list[Tensor | None] | None:
    """For `x[mask] = values`, the indices of `index_put_`. Assignment itself would ask whether `len(values)` is 1."""
    parts = index if type(index) is tuple else (index,)
    varies = isinstance(values, FakeTensor) and values.dim() and isinstance(values.shape[0], torch.SymInt)
    others = [part for part in parts if type(part) is not FakeTensor]
    is_plain = len(others) < len(parts) and all(type(each) is slice and each == slice(None) for each in others)
    return [part if type(part) is FakeTensor else None for part in parts] if varies and is_plain else None


@dataclass
class ValueReads:
    """Records one call as the simpler calls that it comes to."""

    mode: DataMode
    record: Callable[[object, Arguments, Keywords], FakeTensor]
    compute: Callable[..., object]

    def call(self, function: object, args: Arguments, kwargs: Keywords) -> object:
        if args and type(tensor := args[0]) is FakeTensor:
            if function in _SUBSCRIPTS:
                args = tensor, self._subscript(args[1]), *args[2:]
                if args[2:] and (indices := _scattered_indices(*args[1:])):
                    return self.record(torch.ops.aten.index_put_.default, (tensor, indices, args[2]), {})
            if function is torch.ops.aten.sym_size.int:  # as a program that is exported again reads a size
                function = Tensor.size
            if function in _COMPARISONS:
                if _COMPARISONS[function] is torch.eq and tensor.shape != args[1].shape:
                    return False
                alike = self.record(_COMPARISONS[function], args, kwargs)
                return self._assume(self.record(torch.all, (alike,), {}))
            if function is Tensor.tolist and tensor.constant is None:
                return self._as_list(tensor)
            if function in (*_TRUTH_TESTS, *CONVERSIONS) and tensor.constant is None and tensor.numel() == 1:
                if function in _TRUTH_TESTS:
                    return self._assume(tensor)
                number = self._read(tensor)
                return self.compute(convert, number) if (convert := CONVERSIONS[function]) else number
        return self.record(function, args, kwargs)

    def _assume(self, tensor: FakeTensor) -> bool:
        assert self.mode.example
        outcome = self.mode.example.result_of(bool, (tensor,), {})
        holds = self.record(torch.ne if outcome else torch.eq, (tensor, 0), {})
        message = f"the program was exported with the test at {place_of(self.mode.origin)} being {outcome}"
        self.record(torch.ops.aten._assert_async.msg, (holds, message), {})
        return outcome

    def _read(self, tensor: FakeTensor) -> object:
        self.record(read_number, (tensor,), {})
        return self.mode.readings[-1].result((tensor,), {})

    def _subscript(self, index: object) -> object:
        """Indexing reads a subscript that is one integer, and would take it for a constant."""
        if type(index) is tuple:
            return tuple(map(self._subscript, index))
        if type(index) is slice:
            return slice(*map(self._subscript, (index.start, index.stop, index.step)))
        is_number = (
            isinstance(index, FakeTensor)
            and not index.dim()
            and index.constant is None
            and index.dtype in (torch.int32, torch.int64)
        )
        return self._read(index) if is_number else index

    def _as_list(self, tensor: FakeTensor) -> object:
        if not tensor.dim():
            return self._read(tensor)
        return [self._as_list(row) for row in self.record(torch.unbind, (tensor,), {})]
