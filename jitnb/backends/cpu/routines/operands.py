"""What all routines are written with: strided memory, sizes that may be known only at run time, and calls of leaves.

A routine has two layers. Its *driver* is a few loops, written into the step, where constant sizes fold away in Python.
The arithmetic is in *leaves*: functions that take every size as an argument, and so are compiled once for all programs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from jitnb.backends.cpu.builder import I64, VOID, Integer, Register, Truth, Type
from jitnb.backends.cpu.routines.formats import Format
from jitnb.backends.cpu.step import STORED_TYPES, SharedFunction, StepBuilder
from jitnb.loops.ir import BufferView
from jitnb.loops.sizes import ceil_div
from jitnb.loops.values import HALVES

LINE_BYTES = 64


class Matrix(NamedTuple):
    pointer: Register
    element: Type
    row_stride: Integer
    column_stride: Integer = 1
    half: torch.dtype | None = None  # as in `Format`

    @property
    def format(self) -> Format:
        return Format(self.element, self.half)

    def at(self, row: Integer, column: Integer = 0) -> Matrix:
        """The part that starts at this element."""
        return self.moved(_times(row, self.row_stride) + _times(column, self.column_stride))

    def moved(self, elements: Integer) -> Matrix:
        return self._replace(pointer=self.pointer.builder.offset(self.pointer, self.element, elements))

    def every(self, rows: Integer) -> Matrix:
        """One row in so many."""
        return self._replace(row_stride=self.row_stride * rows)

    def row_starts(self, rows: int) -> list[Register]:
        """Each is found from the one before, which takes the fewest registers."""
        starts = [self]
        while len(starts) < rows:
            starts.append(starts[-1].at(1))
        return [start.pointer for start in starts]

    @property
    def transposed(self) -> Matrix:
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)

    @property
    def has_dense_rows(self) -> bool:
        return is_constant(self.column_stride, 1)


def matrix_of(b: StepBuilder, view: BufferView, *leading: Integer) -> Matrix:
    """The last two dimensions of `view`, at these indices of the others."""
    shape, strides = ([b.size(size) for size in sizes] for sizes in (view.shape, view.strides))
    last_two = [1 if is_constant(extent, 1) else stride for extent, stride in zip(shape[-2:], strides[-2:])]
    start = sum(_times(index, stride) for index, stride in zip(leading, strides))
    half = view.buffer.dtype if view.buffer.dtype in HALVES else None
    return Matrix(b.pointer(view), element_of(view), last_two[0], last_two[1], half).moved(start)


def element_of(view: BufferView) -> Type:
    return STORED_TYPES[view.buffer.dtype]


def bytes_of(element: Type) -> int:
    return element.bits // 8


class Scratch:
    """A step's working memory: parts that all threads share, and parts that each has to itself, sized in elements."""

    def __init__(self, b: StepBuilder, element: Type, shared: list[Integer], private: list[Integer]) -> None:
        self._element = element
        line = LINE_BYTES // bytes_of(element)
        self._shared, self._private = ([round_up(size, line) for size in sizes] for sizes in (shared, private))
        self._start = b.scratch((sum(self._shared) + b.threads * sum(self._private)) * bytes_of(element))

    def shared(self) -> list[Register]:
        return self._parts(0, self._shared)

    def private(self, thread: Integer) -> list[Register]:
        return self._parts(sum(self._shared) + thread * sum(self._private), self._private)

    def _parts(self, start: Integer, sizes: list[Integer]) -> list[Register]:
        b = self._start.builder
        return [b.offset(self._start, self._element, start + sum(sizes[:part])) for part in range(len(sizes))]


def leaf(b: StepBuilder, emit: Callable[..., None], settings: tuple[object, ...], arguments: list[Integer]) -> Register:
    """The address of the leaf that `emit(builder, *settings, *parameters)` writes, for arguments like these."""
    types = tuple(argument.type if isinstance(argument, Register) else I64 for argument in arguments)
    return b.shared(SharedFunction(emit, settings, types))


def call_leaf(b: StepBuilder, emit: Callable[..., None], settings: tuple[object, ...], *arguments: Integer) -> None:
    b.call(leaf(b, emit, settings, list(arguments)), VOID, b.frame, *arguments)


def planned_threads() -> int:
    """Work is cut up for the threads that PyTorch has while compiling. Any number may then run the pieces."""
    return torch.get_num_threads()


@contextmanager
def each_task(b: StepBuilder, count: Integer, worthwhile: Truth) -> Iterator[tuple[Integer, Integer]]:
    """`with each_task(...) as (task, thread)`: the tasks run in any order, on several threads if that is worthwhile."""
    if is_constant(count, 1):
        yield 0, 0
        return
    with b.parallel(count, worthwhile) as (begin, end, thread), b.loop(begin, end) as task:
        yield task, thread


@contextmanager
def each_block(
    b: StepBuilder, extent: Integer, size: Integer, worthwhile: Truth
) -> Iterator[tuple[Integer, Integer, Integer]]:
    """`with each_block(...) as (first, length, thread)`: a task for each piece of `range(extent)`."""
    with each_task(b, ceil_div(extent, size), worthwhile) as (task, thread):
        yield task * size, size if is_constant(extent % size, 0) else b.minimum(extent - task * size, size), thread


@contextmanager
def blocks(b: StepBuilder, start: Integer, stop: Integer, size: Integer) -> Iterator[tuple[Integer, Integer]]:
    """`with blocks(...) as (first, length)`: cut a range into pieces of `size`. What is constant stays so."""
    if all(isinstance(value, int) for value in (start, stop, size)):
        if 0 < stop - start <= size:
            yield start, stop - start
            return
        if (stop - start) % size == 0:
            with b.loop(start, stop, size) as first:
                yield first, size
            return
    with b.loop(start, stop, size) as first:
        yield first, b.minimum(stop - first, size)


def unravel(index: Integer, *extents: Integer) -> list[Integer]:
    """The digits of `index`, outermost first. The outermost extent is not given."""
    digits = []
    for extent in reversed(extents):
        digit, index = (0, index) if is_constant(extent, 1) else (index % extent, index // extent)
        digits.append(digit)
    return [index, *reversed(digits)]


def choose(condition: Truth, if_true: Integer, if_false: Integer) -> Integer:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return condition.builder.select(condition, if_true, if_false)


def first_that_holds(
    b: StepBuilder, choices: list[tuple[Truth, Callable[[], None]]], otherwise: Callable[[], None]
) -> None:
    """An `if`, `elif` and `else`, of which only the arms that can be taken are written."""
    if not choices:
        otherwise()
        return
    (condition, emit), *others = choices
    for taken in b.branches(condition):
        if taken:
            emit()
        else:
            first_that_holds(b, others, otherwise)


def is_constant(value: Integer, constant: int) -> bool:
    return isinstance(value, int) and value == constant


def round_up(value: Integer, multiple: Integer) -> Any:
    return ceil_div(value, multiple) * multiple


def even_block(extent: Integer, limit: Integer, multiple: Integer = 1) -> Any:
    """The size that cuts `extent` into the fewest blocks of about `limit` at most, all nearly alike."""
    return round_up(ceil_div(extent, ceil_div(extent, limit)), multiple)


def share_of(b: StepBuilder, extent: Integer, least: int, shares: Integer) -> Integer:
    """The size that cuts `extent` into so many shares, or into fewer if they would be smaller than `least`."""
    return b.maximum(ceil_div(extent, shares), least)


def spread(element: Type, length: Integer) -> Any:
    """A stride for rows of this length: an odd number of cache lines, so that a column uses all the cache's sets."""
    line = LINE_BYTES // bytes_of(element)
    return (ceil_div(length, line) | 1) * line


def _times(left: Integer, right: Integer) -> Integer:
    return 0 if is_constant(left, 0) or is_constant(right, 0) else left * right
