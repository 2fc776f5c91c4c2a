"""Generates the *driver*: the Python function that allocates a program's tensors, launches its runs and calls ATen.

It is straight-line source, so a call has no loops or lookups. For `(x * 2).exp().sum(1)` it is:

    def inference(x):
        buf2 = _new_float32_((8,), (1,))
        _run_(x, buf2)  # mul_exp_sum_0
        return (buf2,)
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from jitnb.backends.pages import is_worth_huge_pages, on_huge_pages
from jitnb.backends.snapshots import conform_result, read_timer
from jitnb.deferred import sympy
from jitnb.errors import FailedAfterWrite
from jitnb.loops.ir import Buffer, BufferView, Size
from jitnb.loops.pairs import FormedView, form_of, tensor_layout
from jitnb.loops.printer import function_name
from jitnb.loops.program import Handle, LibraryCall, Program, ProgramOutput, reads, tensors_in, writes
from jitnb.loops.sizes import buffer_length
from jitnb.loops.target import DeviceClock, Run
from jitnb.torch_private import PythonPrinter
from jitnb.writing import FunctionWriter, tuple_text

Stage = Run | LibraryCall


@dataclass(frozen=True)
class Driver:
    function: Callable[..., tuple[Any, ...]]
    source: str
    clocks: dict[LibraryCall, Callable[[], tuple[int, float]]]


def generate_driver(
    program: Program,
    stages: Sequence[Stage],
    launchers: Mapping[int, Callable[..., object]],
    device_clocks: Mapping[LibraryCall, DeviceClock | None],
    name: str,
    takes_addresses: bool,
) -> Driver:
    """`launchers` has the launch function of each run, by its position in `stages`."""
    writer = _DriverWriter(program, stages)
    last_use = {buffer: position for position, stage in enumerate(stages) for buffer in _buffers_of(stage)}
    callers, clocks = program.callers, {}
    kept = callers | program.returned

    def write_stages(positions: range) -> None:
        for position in positions:
            stage = stages[position]
            if isinstance(stage, Run):
                writer.launch(stage, launchers[position], takes_addresses)
            else:
                clocks[stage] = writer.call(stage, device_clocks[stage])
            if dead := [b.name for b in _buffers_of(stage) if last_use[b] == position and b not in kept]:
                writer.line(f"del {', '.join(dead)}")

    late = next((position + 1 for position, stage in enumerate(stages) if _writes_input(stage, callers)), len(stages))
    write_stages(range(late))
    if late < len(stages):
        with writer.block("try:"):
            write_stages(range(late, len(stages)))
        with writer.block("except (RuntimeError, MemoryError) as _error:"):
            writer.line(f"raise {writer.share('_FailedAfterWrite', FailedAfterWrite)}(str(_error)) from _error")
    source = writer.finish(name)
    return Driver(writer.define(name, source, f"<jitnb {name}>"), source, clocks)


def _writes_input(stage: Stage, callers: set[Buffer]) -> bool:
    return bool(stage.indivisible) if isinstance(stage, Run) else not callers.isdisjoint(writes(stage))


def _buffers_of(stage: Stage) -> list[Buffer]:
    return list(stage.tensors if isinstance(stage, Run) else dict.fromkeys(reads(stage) + writes(stage)))


class _DriverWriter(FunctionWriter):
    def __init__(self, program: Program, stages: Sequence[Stage]) -> None:
        super().__init__()
        self.program = program
        self.parameters = [item.buffer.name if item else f"_number{i}" for i, item in enumerate(program.inputs)]
        self.globals |= {"_now": time.perf_counter, "_conform": conform_result, "math": math, "torch": torch}
        self.allocators: dict[tuple[torch.dtype, torch.device], str] = {}
        self.symbols: set[sympy.Symbol] = set()  # those that the function uses
        self.found_at: dict[sympy.Symbol, int] = {}  # how many lines come before a call has given each its value
        self.unchecked: list[BufferView] = []  # results of calls, whose sizes the next call finds
        calls = [stage for stage in stages if isinstance(stage, LibraryCall)]
        outputs = [item for item in program.outputs if isinstance(item, ProgramOutput)]
        # The Python variable named after a buffer holds a tensor with this layout.
        self.foreign = tensors_in([program.inputs, list(program.constants), [call.results for call in calls]])
        arguments = [item for call in calls for item in tensors_in((call.args, call.kwargs)) if _covers(item)]
        self.bases: dict[Buffer, BufferView | Handle] = {}
        for item in [*self.foreign, *(output.view for output in outputs if output.is_base), *arguments]:
            self.bases.setdefault(item.buffer, item)
        self.defined = {item.buffer for item in self.foreign}
        self.foreign_buffers = set(self.defined)
        views = [*(item for call in calls for item in tensors_in((call.args, call.kwargs))), *(o.view for o in outputs)]
        # Where a library's result is read by its strides, and not only passed on.
        self.addressed = {buffer for stage in stages if isinstance(stage, Run) for buffer in stage.tensors}
        self.addressed |= {view.buffer for view in views if view != self.bases.get(view.buffer)}
        self.globals.update({item.buffer.name: tensor for item, tensor in program.constants.items()})

    def finish(self, name: str) -> str:
        self.line(f"return {tuple_text([self._output(item) for item in self.program.outputs])}")
        for position, line in sorted(self._symbol_lines(), key=lambda pair: pair[0])[::-1]:
            self.lines.insert(position, line)
        if self.program.handed_over is None:
            return self.source(name, self.parameters)
        self.lines[:0] = [f"[{', '.join(self.parameters)}] = _inputs", "_inputs.clear()"]
        return self.source(name, ["_inputs"])

    def launch(self, run: Run, launcher: Callable[..., object], takes_addresses: bool) -> None:
        for buffer in run.tensors:
            if buffer not in self.defined:
                self._allocate(buffer)
        arguments = [buffer.name if takes_addresses else self._memory(buffer) for buffer in run.tensors]
        arguments += map(self._size, run.integers + run.floats)
        steps = ", ".join(step.name for step in run.steps)
        self.line(f"{self._constant(launcher, 'run')}({', '.join(arguments)})  # {steps}")

    def call(self, call: LibraryCall, device_clock: DeviceClock | None) -> Callable[[], tuple[int, float]]:
        arguments = [*map(self._tree, call.args), *(f"{key}={self._tree(arg)}" for key, arg in call.kwargs.items())]
        if call.finds_symbol and call.results in self.found_at:  # two sizes are taken to be equal
            arguments.append(f"expected={call.results}")
        function = self._constant(call.function, function_name(call.function).rpartition(".")[2].strip("<>"))
        expression = f"{function}({', '.join(arguments)})"
        assignment = f"{self._pattern(call.results)} = " if tensors_in(call.results) else ""
        if call.finds_symbol:
            assignment = f"{call.results} = "
        if device_clock:
            self.line(f"{assignment}{self._constant(device_clock.run, 'timed')}(lambda: {expression})")
            clock = device_clock.read
        else:
            counters = [0, 0.0]
            timer = self._constant(counters, "timer")
            self.line("_start = _now()")
            self.line(assignment + expression)
            self.line(f"{timer}[1] += _now() - _start; {timer}[0] += 1")
            clock = partial(read_timer, counters)
        if call.finds_symbol:
            self.found_at.setdefault(call.results, len(self.lines))
        results = [view for view in tensors_in(call.results) if isinstance(view, BufferView)]
        waiting, self.unchecked = self.unchecked + [view for view in results if view.buffer in self.addressed], []
        missing = self.program.symbols.found - self.found_at.keys()
        for view in waiting:
            if missing and any(not isinstance(size, int) and size.free_symbols & missing for size in view.shape):
                self.unchecked.append(view)
            else:
                self._check_layout(view)
        return clock

    def _check_layout(self, view: BufferView) -> None:
        name, (*sizes, kind) = view.buffer.name, tensor_layout(view)
        (shape, strides), dtype = map(self._sizes, sizes), self._constant(kind, "dtype")
        self.line(f"if {name}.stride() != {strides} or {name}.shape != {shape} or {name}.dtype is not {dtype}:")
        self.line(f"    {name} = _conform({name}, {shape}, {strides}, {dtype})")
        if isinstance(view, FormedView):
            self.line(f"{name} = {self._constant(view.form.impose, 'with_flags')}({name})")

    def _allocate(self, buffer: Buffer) -> None:
        base = self.bases.setdefault(buffer, BufferView(buffer, (buffer.length,), (1,)))
        assert isinstance(base, BufferView)
        shape, strides, dtype = tensor_layout(base)
        kind = (dtype, buffer.device)
        if kind not in self.allocators:
            # A method of an empty tensor: it is quick to call, and heeds no default dtype or device.
            allocator = torch.empty(0, dtype=dtype, device=buffer.device).new_empty_strided
            self.allocators[kind] = self._constant(allocator, f"new_{str(dtype).removeprefix('torch.')}_")
        allocation = f"{self.allocators[kind]}({self._sizes(shape)}, {self._sizes(strides)})"
        if is_worth_huge_pages(self.program.symbols.estimate(buffer.length) * buffer.dtype.itemsize, buffer.device):
            allocation = f"{self._constant(on_huge_pages, 'on_huge_pages')}({allocation})"
        if (form := form_of(base)).is_conj or form.is_neg:
            allocation = f"{self._constant(form.flagged, 'flagged')}({allocation})"
        self.line(f"{buffer.name} = {allocation}")
        self.defined.add(buffer)

    def _memory(self, buffer: Buffer) -> str:
        """The buffer as a real tensor, which is what kernels and strides are in terms of."""
        form = form_of(self.bases[buffer])
        return f"{self._constant(form.take_off, 'as_real')}({buffer.name})" if any(form) else buffer.name

    def _constant(self, value: object, stem: str) -> str:
        """No buffer's name starts with an underscore."""
        return self.share(f"_{stem.strip('_') if stem.isidentifier() else 'value'}_", value)

    def _size(self, size: Size) -> str:
        if not isinstance(size, int):
            self.symbols |= size.free_symbols
        return str(size)

    def _sizes(self, sizes: Sequence[Size]) -> str:
        return tuple_text([self._size(size) for size in sizes])

    def _symbol_lines(self) -> list[tuple[int, str]]:
        """The assignment of each symbol that is used, with the number of lines that must come before it."""
        symbols, lines = self.program.symbols, []
        for expression, symbol in reversed(symbols.derived.items()):
            if symbol in self.symbols:
                self.symbols |= expression.free_symbols
        for symbol, binding in symbols.bound.items():
            if symbol in self.symbols:
                reading = self.parameters[binding.position] + binding.reading
                if (binding.factor, binding.offset) != (1, 0):
                    reading = f"({reading} - {binding.offset}) // {binding.factor}"
                lines.append((0, f"{symbol} = {reading}"))
        for expression, symbol in symbols.derived.items():
            if symbol in self.symbols:
                self.found_at[symbol] = max(self.found_at.get(each, 0) for each in expression.free_symbols)
                lines.append((self.found_at[symbol], f"{symbol} = {PythonPrinter().doprint(expression)}"))
        return lines

    def _view(self, view: BufferView) -> str:
        name, offset = self._memory(view.buffer), self._size(view.offset)
        if view.buffer in self.foreign_buffers:
            offset = f"{name}.storage_offset() + {offset}"
        start = "" if view.offset == 0 else f", {offset}"
        real = f"{name}.as_strided({self._sizes(view.shape)}, {self._sizes(view.strides)}{start})"
        return f"{self._constant(view.form.put_on, 'in_form')}({real})" if isinstance(view, FormedView) else real

    def _tree(self, item: object) -> str:
        if isinstance(item, Handle | BufferView):
            return item.buffer.name if isinstance(item, Handle) or item == self.bases[item.buffer] else self._view(item)
        if isinstance(item, list | tuple):
            parts = [self._tree(part) for part in item]
            return f"[{', '.join(parts)}]" if isinstance(item, list) else tuple_text(parts)
        if isinstance(item, sympy.Expr):
            return self._size(item)
        is_literal = item is None or type(item) in (bool, int) or (type(item) is float and math.isfinite(item))
        return repr(item) if is_literal else self._constant(item, "value")

    def _pattern(self, results: Any) -> str:
        if isinstance(results, list | tuple):
            return f"[{', '.join(map(self._pattern, results))}]"
        return results.buffer.name if results else "_"

    def _output(self, item: object) -> str:
        if isinstance(item, ProgramOutput):
            return item.view.buffer.name if item.is_base else self._view(item.view)
        return self._tree(item)


def _covers(item: BufferView | Handle) -> bool:
    return (
        isinstance(item, BufferView)
        and item.offset == 0
        and buffer_length(item.shape, item.strides) == item.buffer.length
    )
