"""The recorder of an export. Where `jitnb.compile` would end the graph to look at a tensor, this one goes on.

A number that is read becomes a symbol. A branch is followed the way that the example goes, and the graph asserts that.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from jitnb.capture.tracing.values import is_tensor
from jitnb.exporting.data import READ, DataMode
from jitnb.exporting.example import Example
from jitnb.journal.origin import Origin
from jitnb.recording import History, Recorder, Refusal
from jitnb.recording.inputs import Inputs

_TRUTH_TESTS = (bool, operator.truth, Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)
_SUBSCRIPTS = (operator.getitem, operator.setitem, Tensor.__getitem__, Tensor.__setitem__)
_CONVERSIONS = {Tensor.item: None, READ: None, int: int, Tensor.__int__: int, float: float, Tensor.__float__: float}
# A comparison of whole tensors -> that of their elements.
_COMPARISONS = {torch.equal: torch.eq, Tensor.equal: torch.eq, torch.allclose: torch.isclose}
_COMPARISONS[Tensor.allclose] = torch.isclose


def place_of(origin: Origin | None) -> str:
    """Without its folders, since the text is saved with the program."""
    return f"{PurePath(origin.file).name}, line {origin.line}" if origin else "an unknown line"


def read_number(tensor: Tensor) -> None:
    """The graph gets the number as an input, and this call marks where it is read."""
    tensor.item()


def _scattered_indices(index: Any, values: Any) -> list[Any] | None:
    """For `x[mask] = values`, the indices of `index_put_`. Assignment itself would ask whether `len(values)` is 1."""
    parts = index if type(index) is tuple else (index,)
    varies = is_tensor(values) and values.dim() and isinstance(values.shape[0], torch.SymInt)
    others = [part for part in parts if not is_tensor(part)]
    is_plain = (
        varies and len(others) < len(parts) and all(type(each) is slice and each == slice(None) for each in others)
    )
    return [part if is_tensor(part) else None for part in parts] if is_plain else None


class AssumingRecorder(Recorder):
    holds_custom_operators = True

    def __init__(self, scope: contextlib.ExitStack) -> None:
        super().__init__(History(), dynamic=False)
        self._reals: dict[int, Tensor] = {}  # by the id of an input's fake
        self._example = Example(lambda fake: self._reals.get(id(fake)))
        self._mode = self.mode = DataMode(self.symbols, self._example, scope)
        self._inputs = Inputs(self._mode, self.symbols, self._policy)
        self.refusal: Refusal | None = None  # the latest

    def add_tensor(self, tensor: Tensor, key: Hashable, name: str, kind: str, origin: Origin | None) -> Any:
        fake = super().add_tensor(tensor, key, name, kind, origin)
        self._reals[id(fake)] = tensor
        return fake

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], origin: Origin) -> Any:
        self.mode.origin = origin
        try:
            result = self._call_on_data(function, args, kwargs, origin)
        except Refusal as refusal:
            self.refusal = refusal
            raise
        self.mode.layouts.note_call(function, args, kwargs, result)
        return result

    def _call_on_data(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], origin: Origin) -> Any:
        if args and is_tensor(tensor := args[0]):
            if function in _SUBSCRIPTS:
                args = tensor, self._subscript(args[1], origin), *args[2:]
                if args[2:] and (indices := _scattered_indices(*args[1:])):
                    return super().call(torch.ops.aten.index_put_.default, (tensor, indices, args[2]), {}, origin)
            if function is torch.ops.aten.sym_size.int:  # as a program that is exported again reads a size
                function = Tensor.size
            if function in _COMPARISONS:
                if _COMPARISONS[function] is torch.eq and tensor.shape != args[1].shape:
                    return False
                alike = self.call(_COMPARISONS[function], args, kwargs, origin)
                return self._assume(self.call(torch.all, (alike,), {}, origin), origin)
            if function is Tensor.tolist and tensor.constant is None:
                return self._as_list(tensor, origin)
            if function in (*_TRUTH_TESTS, *_CONVERSIONS) and tensor.constant is None and tensor.numel() == 1:
                if function in _TRUTH_TESTS:
                    return self._assume(tensor, origin)
                number = self._read(tensor, origin)
                return self.compute(convert, number) if (convert := _CONVERSIONS[function]) else number
        return super().call(function, args, kwargs, origin)

    def _assume(self, tensor: Any, origin: Origin) -> bool:
        outcome = self._example.result_of(bool, (tensor,), {})
        holds = self.call(torch.ne if outcome else torch.eq, (tensor, 0), {}, origin)
        message = f"the program was exported with the test at {place_of(origin)} being {outcome}"
        self.call(torch.ops.aten._assert_async.msg, (holds, message), {}, origin)
        return outcome

    def _read(self, tensor: Any, origin: Origin) -> Any:
        self.call(read_number, (tensor,), {}, origin)
        symbol = self.mode.readings[-1].symbol
        return symbol != 0 if tensor.dtype is torch.bool else symbol

    def _subscript(self, index: Any, origin: Origin) -> Any:
        """Indexing reads a subscript that is one integer, and would take it for a constant."""
        if type(index) is tuple:
            return tuple(self._subscript(part, origin) for part in index)
        if type(index) is slice:
            return slice(*self._subscript((index.start, index.stop, index.step), origin))
        is_number = is_tensor(index) and not index.dim() and index.dtype in (torch.int32, torch.int64)
        return self._read(index, origin) if is_number and index.constant is None else index

    def _as_list(self, tensor: Any, origin: Origin) -> Any:
        if not tensor.dim():
            return self._read(tensor, origin)
        return [self._as_list(row, origin) for row in self.call(torch.unbind, (tensor,), {}, origin)]
