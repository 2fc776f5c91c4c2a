"""Copy a block with any strides to one with dense rows: how operands are packed for `tiles.multiply`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import NamedTuple

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import Integer, Register, Type
from jitnb.backends.cpu.routines.formats import Format
from jitnb.backends.cpu.routines.operands import Matrix, blocks, call_leaf, is_constant
from jitnb.backends.cpu.routines.rows import vectors_of
from jitnb.backends.cpu.routines.tiles import panel_width
from jitnb.backends.cpu.step import StepBuilder
from jitnb.backends.cpu.transpose import transpose_here


def copy(b: StepBuilder, target: Matrix, source: Matrix, rows: Integer, columns: Integer) -> None:
    emit = _copy_rows if source.has_dense_rows else _transpose if is_constant(source.row_stride, 1) else _copy_elements
    places = [target.pointer, target.row_stride, source.pointer, source.row_stride, source.column_stride]
    call_leaf(b, emit, (target.format, source.format), *places, rows, columns)


def widened(b: StepBuilder, memory: Register, source: Matrix, rows: Integer, columns: Integer) -> Matrix:
    """`source` in the type to compute in, as tiles need it: itself, or else a copy in `memory`."""
    if not source.half:
        return source
    copy(b, target := Matrix(memory, source.format.wide, columns), source, rows, columns)
    return target


def pack_panels(
    b: StepBuilder, memory: Register, source: Matrix, depth: Integer, columns: Integer
) -> tuple[Matrix, Integer]:
    """Lay each panel of `source` out densely, as tiles read it. Gives the first, and their stride."""
    width = panel_width(b, source.format.wide)
    packed = Matrix(memory, source.format.wide, width)
    with blocks(b, 0, columns, width) as (column, length):
        copy(b, packed.moved(column * depth), source.at(0, column), depth, length)
    return packed, width * depth


class Dimension(NamedTuple):
    extent: Integer
    target_stride: int
    source_stride: int


def rearrange(b: StepBuilder, element: Type, target: Register, source: Register, dimensions: list[Dimension]) -> None:
    """Copy a tensor of any rank, as blocks whose sides are the dimensions in which each of the two is dense."""
    merged: list[Dimension] = []
    for outer in sorted(dimensions, key=lambda dimension: abs(dimension.target_stride)):
        inner = merged[-1] if merged and isinstance(merged[-1].extent, int) else None
        if inner and outer[1:] == (inner.extent * inner.target_stride, inner.extent * inner.source_stride):
            merged[-1] = inner._replace(extent=inner.extent * outer.extent)
        elif not is_constant(outer.extent, 1):
            merged.append(outer)
    columns = merged.pop(0) if merged and merged[0].target_stride == 1 else Dimension(1, 1, 1)
    merged.sort(key=lambda dimension: dimension.source_stride)
    rows = merged.pop(0) if merged else Dimension(1, 1, 1)
    to = Matrix(target, element, rows.target_stride)
    of = Matrix(source, element, rows.source_stride, columns.source_stride)
    with ExitStack() as loops:
        for dimension in reversed(merged):
            index = loops.enter_context(b.loop(0, dimension.extent))
            to, of = to.moved(index * dimension.target_stride), of.moved(index * dimension.source_stride)
        copy(b, to, of, rows.extent, columns.extent)


def _matrices(to: Format, of: Format, parameters: tuple[Register, ...]) -> tuple[Matrix, Matrix, Register, Register]:
    target, target_row, source, source_row, source_column, rows, columns = parameters
    return Matrix(target, to.element, target_row), Matrix(source, of.element, source_row, source_column), rows, columns


def _copy_elements(b: StepBuilder, to: Format, of: Format, *parameters: Register) -> None:
    target, source, rows, columns = _matrices(to, of, parameters)
    with b.loop(0, rows) as row, b.loop(0, columns) as column:
        to.store(of.load(1, source.at(row, column).pointer), target.at(row, column).pointer)


def _copy_rows(b: StepBuilder, to: Format, of: Format, *parameters: Register) -> None:
    target, source, rows, columns = _matrices(to, of, parameters)
    lanes = b.lanes(of.wide)
    with b.loop(0, rows) as row:
        for column, mask in vectors_of(b, columns, lanes):
            to.store(of.load(lanes, source.at(row).pointer, column, mask), target.at(row).pointer, column, mask)


def _transpose(b: StepBuilder, to: Format, of: Format, *parameters: Register) -> None:
    """The source has dense columns, and the target is of the type to compute in."""
    target, source, rows, columns = _matrices(to, of, parameters)
    lanes, source = b.lanes(of.wide), source._replace(row_stride=1)
    with (
        blocks(b, 0, rows, tuning.TRANSPOSED_ROWS) as (top, height),
        b.loop(0, columns, lanes) as left,
        b.loop(top, top + height, lanes) as first,
    ):
        # The last square overlaps the one before, since a part of one is much slower.
        row, column = (b.minimum(start, b.maximum(end - lanes, 0)) for start, end in ((first, rows), (left, columns)))
        places = (
            (source.at(row, column).pointer, source.column_stride),
            (target.at(row, column).pointer, target.row_stride),
        )
        sizes = b.minimum(columns - column, lanes), b.minimum(rows - row, lanes)
        transpose_here(b, of.wide.vector(lanes), *places, *sizes, of.load)
