"""The register-tiled product at the heart of every routine: `out = left @ right`, for blocks that are in cache.

A tile of `out`, a few rows by a few vectors, stays in registers. Each step along the depth loads one row of `right` as
vectors, broadcasts one element of `left` for each row, and does a multiply-add for each pair. So `left` may have any
strides, while `right` and `out` need dense rows. The columns that one tile spans are a *panel*.
"""

from __future__ import annotations

from jitnb.backends.cpu.builder import I64, PTR, VOID, Register, Type
from jitnb.backends.cpu.routines import lookahead
from jitnb.backends.cpu.routines.operands import Count, Matrix, Truth, ceil_div, choose, is_constant, leaf
from jitnb.backends.cpu.step import StepBuilder

TALL, SHORT = 6, 4  # heights of tiles; together they cover any even number of rows exactly
STRETCH = 32  # steps along the depth between advances of a lookahead


def panel_width(b: StepBuilder, element: Type) -> int:
    """Six rows of four vectors fill 32 registers, with room for the operands; of two vectors, 16."""
    return b.lanes(element) * (4 if b.machine.registers >= 32 else 2)


def multiply(
    b: StepBuilder,
    out: Matrix,
    left: Matrix,
    right: Matrix,
    shape: tuple[Count, Count, Count],
    *,
    accumulate: Truth = False,
    panel_stride: Count | None = None,
    ahead: Register | None = None,
    last_width: Count | None = None,
) -> None:
    """`shape` is (rows, columns, depth), and none is 0.

    `panel_stride` is the distance between the panels of a packed `right`. Where `columns` is known only at run time,
    `last_width` may promise that it is a multiple of the panel width, or else leaves the remainder that this does.
    """
    rows, columns, depth = shape
    width, lanes = panel_width(b, out.element), b.lanes(out.element)
    heights = (1,) if is_constant(rows, 1) else (TALL, SHORT)

    def panel(column: Count, length: Count, variants: list[tuple[int, bool]]) -> None:
        """`variants` are the leaves that may be needed, widest first, as (vectors, whether the last is masked)."""
        start = right.at(0, column) if panel_stride is None else right.moved(column // width * panel_stride)
        arguments = [rows, length, depth, left.pointer, left.row_stride, left.column_stride, start.pointer]
        arguments += [right.row_stride, out.at(0, column).pointer, out.row_stride, choose(accumulate, 1, 0)]
        arguments.append(b.constant(0, PTR) if ahead is None else ahead)
        function, *narrower = (leaf(b, _panel, (out.element, heights, *variant), arguments) for variant in variants)
        for (vectors, _), variant in zip(variants[1:], narrower):
            function = b.select(length <= min(vectors * lanes, width - 1), variant, function)
        b.call(function, VOID, b.frame, *arguments)

    def variant_for(length: int) -> tuple[int, bool]:
        return ceil_div(length, lanes), length % lanes != 0

    if isinstance(columns, int) and columns <= width:
        panel(0, columns, [variant_for(columns)])
        return
    known = columns if isinstance(columns, int) else last_width
    if isinstance(known, int):
        narrow = [variant_for(known % width)] if known % width else []
    else:
        narrow = [(vectors, True) for vectors in range(width // lanes, 0, -1)]
    with b.loop(0, columns, width) as column:
        panel(column, b.minimum(columns - column, width) if narrow else width, [variant_for(width), *narrow])


def _panel(
    b: StepBuilder, element: Type, heights: tuple[int, ...], vectors: int, masked: bool, *parameters: Register
) -> None:
    rows, columns, depth, left_start, left_row, left_step, right_start, right_step, *rest = parameters
    out_start, out_row, accumulate, ahead = rest
    left, right = Matrix(left_start, element, left_row, left_step), Matrix(right_start, element, right_step)
    out = Matrix(out_start, element, out_row)
    lanes = b.lanes(element)
    vector = element.vector(lanes)
    masks = [None] * (vectors - 1) + [b.first_lanes(columns - (vectors - 1) * lanes, lanes) if masked else None]
    looks_ahead = b.compare("ne", ahead, 0)
    stretch = b.select(looks_ahead, STRETCH, depth)

    def load_row(pointer: Register) -> list[Register]:
        return [b.load(vector, pointer, part * lanes, mask) for part, mask in enumerate(masks)]

    def tile(top: Register, height: int) -> None:
        # Rows past the end repeat the last one: they compute the same numbers, and store them to the same place.
        indices = [top] + [b.minimum(top + row, rows - 1) for row in range(1, height)]
        sources = [left.at(index).pointer for index in indices]
        sums = [[b.variable(0, vector) for _ in masks] for _ in indices]
        along, right_row = b.variable(0, I64), b.variable(right.pointer)
        with b.loop(0, depth, stretch) as start:
            with b.when(looks_ahead):
                lookahead.advance(b, ahead)
            with b.loop(0, b.minimum(depth - start, stretch)):
                factors = load_row(right_row.value)
                for source, row in zip(sources, sums):
                    scale = b.splat(b.load(element, source, along.value), lanes)
                    for total, factor in zip(row, factors):
                        total.value = b.fma(scale, factor, total.value)
                along.value += left.column_stride
                right_row.value = b.offset(right_row.value, element, right.row_stride)
        targets = [out.at(index).pointer for index in indices]
        with b.when(accumulate > 0):  # added last, which makes a long sum a blocked one
            for target, row in zip(targets, sums):
                for total, earlier in zip(row, load_row(target)):
                    total.value += earlier
        for target, row in zip(targets, sums):
            for part, (total, mask) in enumerate(zip(row, masks)):
                b.store(total.value, target, part * lanes, mask)

    # As many short tiles as make the rows come out even, and the rest tall.
    short_rows = 0
    if len(heights) > 1:
        short_rows = b.minimum(rows, (TALL - (rows + 1) // 2 * 2 % TALL) % TALL * 2)
        with b.loop(0, short_rows, SHORT) as top:
            tile(top, SHORT)
    with b.loop(short_rows, rows, heights[0]) as top:
        tile(top, heights[0])
