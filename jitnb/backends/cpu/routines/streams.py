"""`out = left @ right` where `left` has a few rows and `right` has dense rows, as when a model decodes a token.

Each element of `right` is used only a few times, so the speed is that of reading it from memory. Its rows are cut into
`STREAMS` parts, and one row of each is read side by side: long streams, which the processor fetches ahead by itself.
Their products are added to a result that stays in the L1 cache.
"""

from __future__ import annotations

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import Integer, Register
from jitnb.backends.cpu.routines.formats import Format
from jitnb.backends.cpu.routines.operands import Matrix, blocks, call_leaf, is_constant
from jitnb.backends.cpu.routines.rows import fill, vectors_of
from jitnb.backends.cpu.step import StepBuilder

_DEEPEST = 4096  # in one call of the leaf, so that Ctrl-C does not wait


def multiply_by_streams(
    b: StepBuilder, out: Matrix, left: Matrix, right: Matrix, shape: tuple[Integer, ...], whole_width: Integer
) -> None:
    """There are at most `STREAMED_ROWS` rows. The columns end in a partial vector only if `whole_width` does."""
    rows, columns, depth = shape
    settings = (
        left.format,
        right.format,
        is_constant(rows, 1),
        not is_constant(whole_width % (2 * b.lanes(out.element)), 0),
    )
    fill(b, out, rows, columns)
    with blocks(b, 0, depth, _DEEPEST) as (along, length):
        places = (
            left.at(0, along).pointer,
            left.row_stride,
            left.column_stride,
            right.at(along).pointer,
            right.row_stride,
        )
        call_leaf(b, _add_products, settings, rows, columns, length, *places, out.pointer, out.row_stride)
        b.count_leaf()


def _add_products(
    b: StepBuilder, of_left: Format, of_right: Format, is_one_row: bool, has_rest: bool, *parameters: Register
) -> None:
    rows, columns, depth, left_start, left_row, left_column, right_start, right_row, out_start, out_row = parameters
    left, right = (
        Matrix(left_start, of_left.element, left_row, left_column),
        Matrix(right_start, of_right.element, right_row),
    )
    out, height = Matrix(out_start, of_left.wide, out_row), 1 if is_one_row else rows
    vector = out.element.vector(2 * b.lanes(out.element))  # two registers, which share each broadcast
    scales = Matrix(b.stack(out.element, tuning.STREAMED_ROWS * tuning.STREAMS), out.element, tuning.STREAMS)

    def add_rows(first: Register, gap: Integer, streams: int) -> None:
        with b.loop(0, height) as row, b.loop(0, streams) as number:
            b.store(of_left.load(1, left.at(row, first + number * gap).pointer), scales.at(row, number).pointer)
        starts = [right.at(first + stream * gap).pointer for stream in range(streams)]
        for column, mask in vectors_of(b, columns, vector.lanes, has_rest):
            factors = [of_right.load(vector.lanes, start, column, mask) for start in starts]
            with blocks(b, 0, height, 1) as (row, _):
                total = b.constant(0, vector)
                for stream, factor in enumerate(factors):
                    total = b.fma(b.load(out.element, scales.at(row).pointer, stream), factor, total)
                b.store(total + b.load(vector, out.at(row).pointer, column, mask), out.at(row).pointer, column, mask)

    part = depth // tuning.STREAMS
    with b.loop(0, part) as first:
        add_rows(first, part, tuning.STREAMS)
    with b.loop(part * tuning.STREAMS, depth) as first:
        add_rows(first, 0, 1)
