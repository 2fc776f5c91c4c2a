"""Builds the LLVM module of one kernel or routine. The module has one entry point, `step`.

`step(frame)` finds all that it needs in `frame`, an array of 8-byte words: the calling thread's `StepContext`, and then
the arguments in the order of their first use. The text holds no names, so steps that differ only in their buffers
are compiled once.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import F32, F64, I8, I16, I32, I64, PTR, VOID, Integer, IrBuilder, Register, Type
from jitnb.backends.cpu.machine import Processor
from jitnb.deferred import sympy
from jitnb.loops.ir import Buffer, BufferView, Size
from jitnb.loops.sizes import Hints, estimate, evaluate

# As elements lie in memory. Half-precision numbers are only moved and converted, so they are plain bits.
STORED_TYPES = {
    **dict.fromkeys([torch.bool, torch.int8, torch.uint8], I8),
    **dict.fromkeys([torch.int16, torch.uint16, torch.float16, torch.bfloat16], I16),
    **dict.fromkeys([torch.int32, torch.uint32], I32),
    **dict.fromkeys([torch.int64, torch.uint64], I64),
    torch.float32: F32,
    torch.float64: F64,
}


class StepContext(ctypes.Structure):
    """What the runtime offers a step. Each calling thread has its own."""

    _fields_ = [
        ("parallel", ctypes.c_void_p),  # void (context, task, closure, count)
        ("reserve", ctypes.c_void_p),  # ptr (context, bytes)
        ("poll", ctypes.c_void_p),  # void (context); see `signals.py`
        ("threads", ctypes.c_int64),
        ("failure", ctypes.c_int64),
        ("interrupted", ctypes.c_int64),
    ]


FAILED_CHECK, OUT_OF_MEMORY = 1, 2  # values of `StepContext.failure`
POLL_EVERY = 1 << 22  # instructions: about a millisecond, or a tenth of a second if they all wait for memory
_LEAVES_BETWEEN_POLLS = 16


class SharedFunction(NamedTuple):
    """A function that serves every size, so that it is compiled once for all programs.

    `emit(builder, *settings, *parameters)` writes its body. It has no buffers, symbols or threads.
    """

    emit: Callable[..., None]  # a module-level function
    settings: tuple[Any, ...]  # plain data whose `repr` says all about it
    parameters: tuple[Type, ...]  # after the frame

    def text(self, machine: Processor) -> str:
        builder = StepBuilder(machine, {})
        with builder.function("step", [builder.frame, *self.parameters], exported=True) as (_, *parameters):
            self.emit(builder, *self.settings, *parameters)
        return builder.text()


Argument: TypeAlias = "Buffer | sympy.Symbol | SharedFunction"


class StepBuilder(IrBuilder):
    longest_optimised_driver = tuning.LONGEST_OPTIMISED_DRIVER

    def __init__(self, machine: Processor, hints: Hints) -> None:
        super().__init__(machine)
        self.hints = hints
        self.arguments: dict[Argument, int] = {}  # -> its word of the frame
        self.may_use_threads = False
        self.frame = Register(self, PTR, "%frame")

    @contextmanager
    def entry(self) -> Iterator[None]:
        with self.function("step", [self.frame], exported=True):
            yield

    def subroutine(self, name: str, emit: Callable[..., None], *arguments: Integer) -> None:
        """Call the function `name`. The first call defines it, by `emit(*parameters)`; numbers are passed as i64.

        It sees the step's buffers and sizes, but none of its caller's registers.
        """
        if not self.defines(name):
            types = [value.type if isinstance(value, Register) else I64 for value in arguments]
            with self.function(name, [self.frame, *types]) as parameters:
                emit(*parameters[1:])
        self.call(name, VOID, self.frame, *arguments)

    # Arguments

    def pointer(self, place: Buffer | BufferView) -> Register:
        """To a buffer's element 0, or to a view's first element."""
        if isinstance(place, BufferView):
            return self.offset(self.pointer(place.buffer), STORED_TYPES[place.buffer.dtype], self.size(place.offset))
        return self._argument(place, PTR)

    def shared(self, function: SharedFunction) -> Register:
        """Its address, to call as `b.call(address, VOID, b.frame, *arguments)` or to hand to another function."""
        return self._argument(function, PTR)

    def number(self, symbol: sympy.Symbol) -> Register:
        return self._argument(symbol, F64)

    def size(self, size: Size) -> Any:
        """An `int`, or a register if the size is symbolic."""
        return evaluate(size, lambda symbol: self._argument(symbol, I64))

    def hint(self, size: Size) -> int:
        return estimate(size, self.hints)

    def _argument(self, key: Argument, type: Type) -> Register:
        return self._word(self.arguments.setdefault(key, len(self.arguments) + 1), type)

    def _word(self, position: int, type: Type) -> Register:
        address = self.pure(PTR, f"getelementptr i64, {self.frame}, i64 {position}", anywhere=True)
        return self.pure(type, f"load {type}, {address}", anywhere=True)

    # The runtime

    def _context(self, field: str) -> Register:
        return self.offset(self._word(0, PTR), I8, getattr(StepContext, field).offset)

    @property
    def threads(self) -> Register:
        """How many threads `parallel` may use: at least 1."""
        return self.load(I64, self._context("threads"))

    def scratch(self, size_in_bytes: Integer) -> Register:
        """Uninitialised memory, aligned to 64 bytes. Ask once in a step, in `step` itself and outside `parallel`."""
        memory = self.call(self.load(PTR, self._context("reserve")), PTR, self._word(0, PTR), size_in_bytes)
        with self.when(self.compare("eq", memory, 0), likely=False):
            self.leave()
        return memory

    def fail_check(self) -> None:
        self.line(f"store atomic i64 {FAILED_CHECK}, {self._context('failure')} monotonic, align 8")

    def poll(self) -> None:
        """Let Python handle signals, and leave the function if a handler has raised."""
        self.call(self.load(PTR, self._context("poll")), VOID, self._word(0, PTR))
        self._leave_if_interrupted()

    def count_leaf(self) -> None:
        """Note that a routine has called a leaf, which may be short or take milliseconds. Every few calls, poll."""
        calls = self.counter()
        calls.value += 1
        with self.when(self.compare("eq", calls.value & (_LEAVES_BETWEEN_POLLS - 1), 0), likely=False):
            self.poll()

    def _leave_if_interrupted(self) -> None:
        flag = self.emit(I64, f"load atomic i64, {self._context('interrupted')} monotonic, align 8")
        with self.when(flag > 0, likely=False):
            self.leave()

    @contextmanager
    def strips(self, start: Integer, stop: Integer, step: int, turns: Integer | None) -> Iterator[Sequence[Any]]:
        """`with b.strips(...) as (start, stop)`: cut a range into strips of so many turns, and poll between them.

        A range of one strip never polls, and the loop over a strip has no call in it. `turns` is None for no cuts.
        """
        length = None if turns is None else turns * step
        is_known = isinstance(start, int) and isinstance(stop, int) and isinstance(length, int)
        if length is None or (is_known and stop - start <= length):
            yield start, stop
            return
        first, last = self.variable(start), self.variable(self.minimum(start + length, stop))
        with self.repeat() as until:
            begin, end = first.value, last.value
            yield begin, end
            with self.when(end < stop, likely=False):
                self.poll()
            until(end >= stop)
            first.value, last.value = end, self.minimum(end + length, stop)

    def turns_between_polls(self, turns: Integer, cost: Integer) -> Integer | None:
        """For a loop of at most so many `turns`, each of `cost` instructions. None if it is known to be short."""
        if isinstance(cost, int):
            most = max(POLL_EVERY // max(cost, 1), 1)
            return None if isinstance(turns, int) and turns <= most else most
        # A division of floats cannot trap, so it is hoisted out of the loops around.
        return self.convert("fptosi", float(POLL_EVERY) / self.convert("uitofp", cost | 1, F64), I64) + 1

    @contextmanager
    def parallel(self, count: Integer, worthwhile: Register | bool = True) -> Iterator[Sequence[Any]]:
        """Share `range(count)` among the threads, and wait for them: `with b.parallel(n) as (begin, end, thread)`.

        The body becomes a function of its own that is called on disjoint ranges, none empty, perhaps several on one
        thread. It may read any register from outside. `thread` is below `threads`. These do not nest.
        """
        if worthwhile is False:
            with self.when(count > 0):
                yield 0, count, 0
            return
        self.may_use_threads = True
        name, known = self._label("task"), set(self._types)
        with self.function(name, [PTR, I64, I64, I64]) as (closure, *task):
            yield task
            # Names are unique in the module, so what the task uses from outside keeps its name inside.
            body = self._scopes[-1]
            used = dict.fromkeys(re.findall(r"%[vi]\d+", "\n".join(body.lines)))
            captured = [self.frame, *(Register(self, self._types[name], name) for name in used if name in known)]
            layout = "{" + ", ".join(str(register.type) for register in captured) + "}"
            rest, body.lines = body.lines, []
            for position, register in enumerate(captured):
                self.line(f"{register.name} = load {register.type}, {self._member(layout, closure, position)}")
            body.lines += rest
        closure = self.stack(Type(layout), 1)
        for position, register in enumerate(captured):
            self.line(f"store {register}, {self._member(layout, closure, position)}")
        for shared in self.branches(worthwhile):
            if shared:
                start = self.load(PTR, self._context("parallel"))
                self.call(start, VOID, self._word(0, PTR), Register(self, PTR, f"@{name}"), closure, count)
            else:
                with self.when(count > 0):
                    self.call(name, VOID, closure, 0, count, 0)
        self._leave_if_interrupted()  # what follows may use the unfinished results as indices

    def _member(self, layout: str, record: Register, position: int) -> Register:
        return self.emit(PTR, f"getelementptr {layout}, {record}, i32 0, i32 {position}")
