"""`out = left @ right` where `left` is a single row and `right` has dense rows, as when a model decodes one token.

Each element of `right` is used once, so the speed is that of reading it from memory. A few of its rows are read side by
side from end to end, which the processor fetches ahead by itself, and are added to a result that stays in the L1 cache.
"""

from __future__ import annotations

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import VOID, Integer, Register, Type
from jitnb.backends.cpu.routines.operands import Matrix, leaf
from jitnb.backends.cpu.routines.rows import fill, vectors_of
from jitnb.backends.cpu.step import StepBuilder


def multiply_row(b: StepBuilder, out: Matrix, left: Matrix, right: Matrix, columns: Integer, depth: Integer) -> None:
    fill(b, out, 1, columns)
    whole = depth // tuning.STREAMS * tuning.STREAMS
    for start, stop, streams in ((0, whole, tuning.STREAMS), (whole, depth, 1)):
        with b.loop(start, stop, streams) as along:
            scales, rows = left.at(0, along), right.at(along)
            arguments = [columns, scales.pointer, left.column_stride, rows.pointer, right.row_stride, out.pointer]
            b.call(leaf(b, _add_rows, (out.element, streams), arguments), VOID, b.frame, *arguments)
            b.count_leaf()


def _add_rows(b: StepBuilder, element: Type, streams: int, *parameters: Register) -> None:
    columns, left_start, left_column, right_start, right_row, out = parameters
    left, right = Matrix(left_start, element, 0, left_column), Matrix(right_start, element, right_row)
    vector = element.vector(b.lanes(element))
    scales = [b.splat(b.load(element, left.at(0, row).pointer, 0), vector.lanes) for row in range(streams)]
    rows = [right.at(row).pointer for row in range(streams)]
    for column, mask in vectors_of(b, columns, vector.lanes):
        total = b.load(vector, out, column, mask)
        for scale, row in zip(scales, rows):
            total = b.fma(scale, b.load(vector, row, column, mask), total)
        b.store(total, out, column, mask)
