"""The register-tiled product at the heart of every routine: `out = left @ right`, for blocks that are in cache.

A tile of `out`, a few rows by a few vectors, stays in registers. Each step along the depth loads one row of `right` as
vectors, broadcasts one element of `left` for each row, and does a multiply-add for each pair. So `left` may have any
strides, while `right` and `out` need dense rows. The columns that one tile spans are a *panel*.
"""

from __future__ import annotations

from jitnb.backends.cpu.builder import PTR, VOID, Integer, Register, Truth, Type
from jitnb.backends.cpu.routines import lookahead
from jitnb.backends.cpu.routines.operands import Matrix, choose, leaf
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.sizes import ceil_div

TALL, SHORT = 6, 4  # heights of tiles


def panel_width(b: StepBuilder, element: Type) -> int:
    """Six rows of four vectors fill 32 registers, with room for the operands; of two vectors, 16."""
    return b.lanes(element) * (4 if b.machine.registers >= 32 else 2)


def _stretch(b: StepBuilder) -> int:
    """Steps along the depth between advances of a lookahead: some 200 cycles."""
    return 16 if b.machine.registers >= 32 else 32


def stretches_in(b: StepBuilder, element: Type, shape: tuple[Integer, Integer, Integer]) -> Integer:
    """About how often a product of this shape advances a lookahead."""
    rows, columns, depth = shape
    return ceil_div(rows, TALL) * ceil_div(columns, panel_width(b, element)) * ceil_div(depth, _stretch(b))


def multiply(
    b: StepBuilder,
    out: Matrix,
    left: Matrix,
    right: Matrix,
    shape: tuple[Integer, Integer, Integer],
    *,
    accumulate: Truth = False,
    panel_stride: Integer | None = None,
    ahead: Register | None = None,
    last_width: Integer | None = None,
    runs: tuple[int, Integer] | None = None,
) -> None:
    """`shape` is (rows, columns, depth), and none is 0.

    `panel_stride` is the distance between the panels of a packed `right`. Where `columns` is known only at run time,
    `last_width` may promise that it is a multiple of the panel width, or else leaves the remainder that this does.
    With `runs`, a (length, stride), each row of `left` lies in memory as several runs of that length.
    """
    rows, columns, depth = shape
    width, lanes = panel_width(b, out.element), b.lanes(out.element)

    stretch, gap = (runs[0], runs[1] - runs[0]) if runs else (depth if ahead is None else _stretch(b), 0)

    def panel(column: Integer, length: Integer, variants: list[tuple[int, bool]]) -> None:
        """`variants` are the leaves that may be needed, widest first, as (vectors, whether the last is masked)."""
        start = right.at(0, column) if panel_stride is None else right.moved(column // width * panel_stride)
        arguments = [rows, length, depth, left.pointer, left.row_stride, left.column_stride, start.pointer]
        arguments += [right.row_stride, out.at(0, column).pointer, out.row_stride, choose(accumulate, 1, 0)]
        arguments += [stretch, gap, b.constant(0, PTR) if ahead is None else ahead]
        function, *narrower = (leaf(b, _panel, (out.element, *variant), arguments) for variant in variants)
        for (vectors, _), variant in zip(variants[1:], narrower):
            function = b.select(length <= min(vectors * lanes, width - 1), variant, function)
        b.call(function, VOID, b.frame, *arguments)
        b.count_leaf()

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


def _panel(b: StepBuilder, element: Type, vectors: int, masked: bool, *parameters: Register) -> None:
    rows, columns, depth, left_start, left_row, left_step, right_start, right_step, *rest = parameters
    out_start, out_row, accumulate, stretch, gap, ahead = rest
    lanes = b.lanes(element)
    vector = element.vector(lanes)
    masks = [None] * (vectors - 1) + [b.first_lanes(columns - (vectors - 1) * lanes, lanes) if masked else None]

    def load_row(pointer: Register) -> list[Register]:
        return [b.load(vector, pointer, part * lanes, mask) for part, mask in enumerate(masks)]

    def tile(top: Register, height: int) -> None:
        sums = [[b.variable(0, vector) for _ in masks] for _ in range(height)]
        # Frozen, or LLVM would save registers by finding each row from the one before, a chain of adds in every step.
        sources = [
            b.emit(PTR, f"freeze {start}") for start in Matrix(left_start, element, left_row).at(top).row_starts(height)
        ]
        along, right_row, remaining = b.variable(0), b.variable(right_start), b.variable(depth)
        with b.repeat() as until:
            lookahead.advance(b, ahead)
            steps = b.variable(b.minimum(remaining.value, stretch))
            remaining.value -= steps.value
            with b.repeat() as until_stretch_ends:
                factors = load_row(right_row.value)
                for source, totals in zip(sources, sums):
                    scale = b.splat(b.load(element, source, along.value), lanes)
                    for total, factor in zip(totals, factors):
                        total.value = b.fma(scale, factor, total.value)
                along.value += left_step
                right_row.value = b.offset(right_row.value, element, right_step)
                steps.value -= 1
                until_stretch_ends(b.compare("eq", steps.value, 0))
            until(remaining.value <= 0)
            along.value += gap
        targets = Matrix(out_start, element, out_row).at(top).row_starts(height)
        with b.when(accumulate > 0):  # added last, which makes a long sum a blocked one
            for target, totals in zip(targets, sums):
                for total, earlier in zip(totals, load_row(target)):
                    total.value += earlier
        for target, totals in zip(targets, sums):
            for part, (total, mask) in enumerate(zip(totals, masks)):
                b.store(total.value, target, part * lanes, mask)

    # Tiles cover any number of rows from 4 on, but 7. What is left goes one row at a time.
    covered = b.select(rows < SHORT, 0, b.select(b.compare("eq", rows, 7), TALL, rows))
    for height, start, stop in (*tiles_over(covered), (1, covered, rows)):
        with b.loop(start, stop, height) as top:
            tile(top, height)


def tiles_over(rows: Register) -> list[tuple[int, Integer, Integer]]:
    """As few tiles as can be, of 6, 5 and 4 rows: each height, and the rows where its tiles start and stop."""
    spare = (TALL - rows % TALL) % TALL
    middling = rows - spare // 2 * SHORT
    tall = middling - spare % 2 * (TALL - 1)
    return [(TALL, 0, tall), (TALL - 1, tall, middling), (SHORT, middling, rows)]
