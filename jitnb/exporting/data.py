"""An operator that needs a tensor's data in; out, a fake result in which a new symbol stands for what the data decides.

That is a number, as of `item`, or a size, as of `nonzero`. The symbol's example value comes from running the operators
so far on the example call. Whatever the trace then assumes of the symbol becomes an assertion in the exported graph.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from jitnb.autograd.writes import by_name
from jitnb.exporting import oblivious
from jitnb.exporting.example import Example
from jitnb.exporting.layouts import LayoutWatch
from jitnb.exporting.masks import WITHOUT_MASKS
from jitnb.journal.origin import Origin
from jitnb.recording.fakes import RecordingMode
from jitnb.recording.policy import INT64_MAX, can_be_symbol
from jitnb.recording.symbols import Symbols
from jitnb.torch_private import OpOverload, pytree

aten = torch.ops.aten
READ = aten._local_scalar_dense.default  # what `item()` comes to


def _unique(count: Any, self: Any, dim: int | None = None, **flags: Any) -> tuple[Any, ...]:
    """The values, the inverse and the counts. Python drops those that were not asked for."""
    indices = lambda *shape: self.new_empty(shape, dtype=torch.int64)
    if dim is None:
        return self.new_empty(count), indices(*self.shape), indices(count)
    values = self.new_empty(count, *self.movedim(dim, 0).shape[1:]).movedim(0, dim)
    return values, indices(self.shape[dim]), indices(count)


def _bincount(count: Any, self: Any, weights: Any = None, **others: Any) -> Any:
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype is torch.float32 else torch.float64
    return self.new_empty(count, dtype=dtype)


# An operator -> its fake result, given the size that the data decides and the arguments by name.
_SIZED_BY_DATA: dict[Any, Callable[..., Any]] = {
    aten.nonzero.default: lambda count, self: self.new_empty_strided(
        (count, self.dim()), (1, count), dtype=torch.int64
    ),
    aten.repeat_interleave.Tensor: lambda count, repeats, **others: repeats.new_empty(count),
    aten.bincount.default: _bincount,
    **dict.fromkeys((aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default), _unique),
}


@dataclass(frozen=True)
class Reading:
    """One operator's look at the data."""

    op: OpOverload
    symbol: Any  # a SymInt or SymFloat
    dim: int | None  # where the symbol is in the shape of the first result; None if it is the result
    origin: Origin | None


class DataMode(RecordingMode):
    """`scope` lasts until the graph has been made pure."""

    guards_overflow = False  # that would put a bound on a size that the user has left without one

    def __init__(self, symbols: Symbols, example: Example, scope: contextlib.ExitStack) -> None:
        super().__init__(symbols.env)
        self.origin: Origin | None = None  # of the call that is being recorded
        self.readings: list[Reading] = []
        self.latest: Reading | None = None  # for the tracer that puts it in the pure graph
        self.layouts = LayoutWatch()
        self._symbols, self._example, self._scope = symbols, example, scope
        self._free: set[Any] = set()  # the symbols that may be 0 or 1
        # One mask has one count, until it is written to. By the id of the mask, which is kept alive beside it.
        self._masks: dict[int, tuple[Any, Reading]] = {}
        self._replay: deque[Reading] | None = None

    def replay(self) -> None:
        """The captured graph is about to be traced again. Each reading is to give the symbol that it gave before."""
        self._replay, self._masks = deque(self.readings), {}

    def new_symbol(self, value: float, name: str) -> Any:
        """Unlike a size of an input, it is not taken to be at least 2."""
        if not self._free:
            self._scope.enter_context(oblivious.sizes_may_be_small(True))
        symbol = self._symbols.new_number(value, name, self.origin)
        self._free.add(symbol.node.expr)
        return symbol

    def dispatch(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_nested or not isinstance(func, OpOverload) or func.namespace == "prim":
            return super().dispatch(func, types, args, kwargs)
        if func in WITHOUT_MASKS:
            with self:
                if (result := WITHOUT_MASKS[func](*args, **kwargs)) is not NotImplemented:
                    return result
        if reading := self._reading(func, args, kwargs):
            result = self._result_of(reading, args, kwargs)
        else:
            run = lambda: super(DataMode, self).dispatch(func, types, args, kwargs)
            result = oblivious.result(self._free, func, args, kwargs, run, self._in_rule) if self._free else run()
        if func._schema.is_mutable and any(getattr(each, "dtype", None) is torch.bool for each in args):
            self._masks.clear()
        if self._replay is None:
            self.layouts.note_operator(func, args, kwargs)
            self._example.note(func, args, kwargs, result)
        return result

    def _reading(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Reading | None:
        is_known = args[0].constant is not None if op is READ else kwargs.get("output_size") is not None
        if is_known or (op is not READ and op not in _SIZED_BY_DATA):
            return None
        is_mask = op is aten.nonzero.default and args[0].dtype is torch.bool
        counted = self._masks[id(args[0])][1] if is_mask and id(args[0]) in self._masks else None
        if self._replay is not None:  # the backward pass comes last, and may count the masks again
            reading = self._replay.popleft() if self._replay and self._replay[0].op is op else counted
        elif reading := counted or self._read_example(op, args, kwargs):
            self.readings.append(reading)
        if is_mask and reading:
            self._masks[id(args[0])] = args[0], reading
        self.latest = reading
        return reading

    def _read_example(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Reading | None:
        real, name = self._example.result_of(op, args, kwargs), f"u{len(self.readings)}"
        if op is READ:
            number = int(real) if type(real) is bool else real
            return Reading(op, self.new_symbol(number, name), None, self.origin) if can_be_symbol(number) else None
        dim = by_name(op, tuple(args), kwargs).get("dim") or 0
        count = self.new_symbol(pytree.tree_leaves(real)[0].shape[dim], name)
        self.shape_env.constrain_symbol_range(count.node.expr, 0, INT64_MAX - 1)
        return Reading(op, count, dim, self.origin)

    def _result_of(self, reading: Reading, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.observer:
            self.observer(reading.op, args, kwargs)
        if reading.op is READ:
            return reading.symbol != 0 if args[0].dtype is torch.bool else reading.symbol
        return self._in_rule(_SIZED_BY_DATA[reading.op], reading.symbol, **by_name(reading.op, tuple(args), kwargs))

    def _in_rule(self, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The operators with which a rule makes its fakes are no part of the program."""
        self._is_nested = True
        try:
            with self:
                return rule(*args, **kwargs)
        finally:
            self._is_nested = False
