"""Small leaves that work along dense rows, and the loop that they share."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from jitnb.backends.cpu.builder import Integer, Register, Type
from jitnb.backends.cpu.routines.formats import Format
from jitnb.backends.cpu.routines.operands import Matrix, call_leaf, is_constant
from jitnb.backends.cpu.step import StepBuilder


def vectors_of(
    b: StepBuilder, length: Register, lanes: int, has_rest: bool = True
) -> Iterator[tuple[Register, Register | None]]:
    """`for start, mask in vectors_of(...)` writes its body twice: for whole vectors, and for a masked rest."""
    whole = length & -lanes
    with b.loop(0, whole, lanes) as start:
        yield start, None
    if has_rest:
        with b.when(whole < length):
            yield whole, b.first_lanes(length - whole, lanes)


def fill(b: StepBuilder, target: Matrix, rows: Integer, columns: Integer, value: float = 0.0) -> None:
    filling = b.constant(value, target.element)
    call_leaf(b, _fill, (target.element,), target.pointer, target.row_stride, rows, columns, filling)


def scale_rows(
    b: StepBuilder, target: Matrix, source: Matrix, rows: Integer, columns: Integer, factors: Register
) -> None:
    places = target.pointer, target.row_stride, source.pointer, source.row_stride
    call_leaf(b, _scale_rows, (target.format,), *places, rows, columns, factors)


def dot_rows(b: StepBuilder, results: Register, left: Matrix, right: Matrix, rows: Integer, columns: Integer) -> None:
    places = left.pointer, left.row_stride, right.pointer, right.row_stride
    call_leaf(b, _dot_rows, (right.format,), results, *places, rows, columns)


def add_rows(b: StepBuilder, source: Matrix, rows: Integer, columns: Integer) -> None:
    """Add the other rows to the first."""
    if not is_constant(rows, 1):
        call_leaf(b, _add_rows, (source.element,), source.pointer, source.row_stride, rows, columns)


def _add_rows(b: StepBuilder, element: Type, *parameters: Register) -> None:
    source, stride, rows, columns = parameters
    vector = element.vector(b.lanes(element))
    for column, mask in vectors_of(b, columns, vector.lanes):
        total = b.variable(0, vector)
        with b.loop(0, rows) as row:
            total.value += b.load(vector, source, row * stride + column, mask)
        b.store(total.value, source, column, mask)


def _fill(b: StepBuilder, element: Type, *parameters: Register) -> None:
    target, stride, rows, columns, value = parameters
    filling = b.splat(value, b.lanes(element))
    with b.loop(0, rows) as row:
        for column, mask in vectors_of(b, columns, b.lanes(element)):
            b.store(filling, target, row * stride + column, mask)


def _scale_rows(b: StepBuilder, of_target: Format, *parameters: Register) -> None:
    target, target_stride, source, source_stride, rows, columns, factors = parameters
    vector = of_target.wide.vector(b.lanes(of_target.wide))
    with b.loop(0, rows) as row:
        factor = b.load(vector.scalar, factors, row)
        for column, mask in vectors_of(b, columns, vector.lanes):
            scaled = b.load(vector, source, row * source_stride + column, mask) * factor
            of_target.store(scaled, target, row * target_stride + column, mask)


def _dot_rows(b: StepBuilder, of_right: Format, *parameters: Register) -> None:
    results, left, left_stride, right, right_stride, rows, columns = parameters
    vector = of_right.wide.vector(b.lanes(of_right.wide))
    with b.loop(0, rows) as row:
        total = b.variable(0, vector)
        for column, mask in vectors_of(b, columns, vector.lanes):
            first = b.load(vector, left, row * left_stride + column, mask)
            total.value = b.fma(
                first, of_right.load(vector.lanes, right, row * right_stride + column, mask), total.value
            )
        b.store(b.fold(total.value, operator.add), results, row)
