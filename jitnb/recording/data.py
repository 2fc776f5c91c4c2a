"""The fake mode that gives a symbol to each size or number that depends on data: see `graphs/readings.py`.

A symbol needs an example value, its *hint*, by which PyTorch's shape rules choose between their cases. Export takes the
hint from the example call, and asserts in the graph whatever is then assumed of the symbol. `jitnb.compile` makes a
hint up, and lets almost nothing be assumed: see `findings.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack

import torch

from jitnb.deferred import sympy
from jitnb.graphs.readings import READ, SIZED_BY_DATA, WITHOUT_MASKS, Reading, counted_dim
from jitnb.journal.origin import Origin
from jitnb.recording import oblivious
from jitnb.recording.example import Example
from jitnb.recording.fakes import RecordingMode
from jitnb.recording.findings import DataSite, Findings
from jitnb.recording.policy import INT64_MAX, can_be_symbol
from jitnb.recording.symbols import SymbolTable, example
from jitnb.torch_private import Arguments, Keywords, OpOverload, pytree, schema_of, storage_id


class DataMode(RecordingMode):
    def __init__(self, symbols: SymbolTable, export_scope: ExitStack | None) -> None:
        # An overflow guard would put a bound on a size that the user of export has left without one.
        super().__init__(symbols.env, guards_overflow=export_scope is None)
        self.takes_shortcuts = export_scope is None  # whose symbols may be 0 or 1
        self.example = Example() if export_scope else None
        self.origin: Origin | None = None  # of the call that is being recorded
        self.site: DataSite | None = None  # of that call, if it may look at data outside an export
        self.findings = Findings(symbols)
        self.readings: list[Reading] = []
        self._symbols, self._export_scope = symbols, export_scope
        self._may_be_small: set[sympy.Symbol] = set()  # the symbols that may be 0 or 1
        # One mask has one count, until it is written to. By the id of the mask, which is kept alive beside it.
        self._masks: dict[int, tuple[torch.Tensor, Reading]] = {}

    def new_free_symbol(self, hint: float, name: str, **provenance: object) -> torch.SymInt | torch.SymFloat:
        """A symbol that is not taken to be at least 2, as the size of an input is."""
        symbol = self._symbols.new_number(hint, name, self.origin, **provenance)
        if self._export_scope:
            if not self._may_be_small:
                self._export_scope.enter_context(oblivious.sizes_may_be_small(True))
            self._may_be_small.add(symbol.node.expr)
        return symbol

    def dispatch(self, func: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None) -> object:
        is_ordinary = not (self.example or self.site or self._masks)
        if is_ordinary or self._is_nested or not isinstance(func, OpOverload) or func.namespace == "prim":
            return super().dispatch(func, types, args, kwargs)
        kwargs = kwargs or {}
        may_read = bool(self.observer and (self.example or self.site))  # later stages are given the readings
        if may_read and func in WITHOUT_MASKS:
            with self:
                if (result := WITHOUT_MASKS[func](*args, **kwargs)) is not NotImplemented:
                    return result
        run = lambda: super(DataMode, self).dispatch(func, types, args, kwargs)
        if may_read and self.observer and (reading := self._reading(func, args, kwargs)):
            self.observer(func, args, kwargs)
            self.readings.append(reading)
            result = self._in_rule(reading.result, args, kwargs)
        elif self._may_be_small:
            result = oblivious.result(self._may_be_small, func, args, kwargs, run, self._in_rule)
        else:
            result = run()
        if schema_of(func).is_mutable:
            written = {storage_id(each) for each in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(each)}
            self._masks = {key: pair for key, pair in self._masks.items() if storage_id(pair[0]) not in written}
        if self.example and may_read:
            self.example.note(func, args, kwargs, result)
        return result

    def _reading(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Reading | None:
        if op is READ:
            return self._number(args) if self.example and args[0].constant is None else None
        if op not in SIZED_BY_DATA or kwargs.get("output_size") is not None:
            return None
        is_mask = op is torch.ops.aten.nonzero.default and args[0].dtype is torch.bool
        if is_mask and id(args[0]) in self._masks:
            return self._masks[id(args[0])][1]
        reading = self._count(op, args, kwargs)
        if is_mask and reading:
            self._masks[id(args[0])] = args[0], reading
        return reading

    def _number(self, args: Arguments) -> Reading | None:
        assert self.example
        real = self.example.result_of(READ, args, {})
        hint = int(real) if type(real) is bool else real
        return Reading(READ, self._new_reading_symbol(hint), None, self.origin) if can_be_symbol(hint) else None

    def _count(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Reading | None:
        dim = counted_dim(op, args)
        if self.site:
            elements = math.prod(map(example, args[0].shape))
            if elements < 2 or not args[0].is_cpu:  # a GPU would have to wait for the size in the middle of a graph
                return None
            return Reading(
                op, self.findings.new_size(self.site, elements // 2, self.origin), dim, self.origin, self.site.failure
            )
        assert self.example
        count = self._new_reading_symbol(pytree.tree_leaves(self.example.result_of(op, args, kwargs))[0].shape[dim])
        self.shape_env.constrain_symbol_range(count.node.expr, 0, INT64_MAX - 1)
        return Reading(op, count, dim, self.origin)

    def _new_reading_symbol(self, hint: float) -> torch.SymInt | torch.SymFloat:
        return self.new_free_symbol(hint, f"u{len(self.readings)}")

    def _in_rule(self, rule: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Run a shape rule. The operators with which it makes its fakes are no part of the program."""
        self._is_nested = True
        try:
            with self:
                return rule(*args, **kwargs)
        finally:
            self._is_nested = False
