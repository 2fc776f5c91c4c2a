"""`out = left @ right` as dot products, where `left` has dense rows and `right` dense columns, as in `x @ weight.T`.

Vectors run along the depth, so both operands are read where they lie. That beats transposing `right` for
`tiles.multiply` when there are few rows to share the cost of it.
"""

from __future__ import annotations

from jitnb.backends.cpu.builder import I8, VOID, Integer, Register, Type
from jitnb.backends.cpu.routines.operands import Matrix, even_block, leaf
from jitnb.backends.cpu.routines.rows import vectors_of
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.sizes import ceil_div

WIDTH = 4  # columns of a tile


def multiply_by_dots(b: StepBuilder, out: Matrix, left: Matrix, right: Matrix, shape: tuple[Integer, ...]) -> None:
    rows = shape[0]
    arguments = [*shape, left.pointer, left.row_stride, right.pointer, right.column_stride, out.pointer, out.row_stride]
    tallest = 6 if b.machine.registers >= 32 else 3
    if isinstance(rows, int):
        heights = range(tallest, tallest - 3, -1) if rows > tallest == 6 else [even_block(rows, tallest)]
        height = min(heights, key=lambda height: ceil_div(rows, height) * (height + 0.25))
        function = leaf(b, _dots, (out.element, height), arguments)
    else:
        single, several = (leaf(b, _dots, (out.element, height), arguments) for height in (1, min(tallest, 4)))
        function = b.select(rows > 1, several, single)
    b.call(function, VOID, b.frame, *arguments)
    b.count_leaf()


def _dots(b: StepBuilder, element: Type, height: int, *parameters: Register) -> None:
    rows, columns, depth, left_start, left_row, right_start, right_column, out_start, out_row = parameters
    left, right = Matrix(left_start, element, left_row), Matrix(right_start, element, 1, right_column)
    out = Matrix(out_start, element, out_row)
    vector = element.vector(b.lanes(element))
    # Later columns are fetched from memory at an even pace, in bytes a step, while these are in use.
    pace = ceil_div(WIDTH * b.machine.vector_bytes, ceil_div(rows, height))
    with b.loop(0, columns, WIDTH) as column:
        # Rows and columns past the end repeat the last one.
        right_starts = [right.at(0, b.minimum(column + part, columns - 1)).pointer for part in range(WIDTH)]
        ahead = b.variable(right.at(0, column + 2 * WIDTH).pointer)
        with b.loop(0, rows, height) as top:
            indices = [top] + [b.minimum(top + row, rows - 1) for row in range(1, height)]
            left_starts = [left.at(index).pointer for index in indices]
            sums = [[b.variable(0, vector) for _ in right_starts] for _ in indices]
            for along, mask in vectors_of(b, depth, vector.lanes):
                b.prefetch(ahead.value, locality=2)
                ahead.value = b.offset(ahead.value, I8, pace)
                scales = [b.load(vector, start, along, mask) for start in left_starts]
                for part, start in enumerate(right_starts):
                    factor = b.load(vector, start, along, mask)
                    for scale, totals in zip(scales, sums):
                        totals[part].value = b.fma(scale, factor, totals[part].value)
            results = [_sum_each(b, [total.value for total in row]) for row in sums]
            for is_whole in b.branches(column + WIDTH <= columns):
                mask = None if is_whole else b.first_lanes(columns - column, WIDTH)
                for index, result in zip(indices, results):
                    b.store(result, out.at(index, column).pointer, 0, mask)


def _sum_each(b: StepBuilder, vectors: list[Register]) -> Register:
    """A vector of the sums of the lanes of each of `vectors`. Folding two at once shares the shuffles."""
    count, lanes = len(vectors), vectors[0].type.lanes
    held = 1  # lane i of each vector now belongs to the sum i % held
    while len(vectors) > 1 and held < lanes:
        kept = [lane if lane & held == 0 else lanes + lane for lane in range(lanes)]
        crossed = [lane + held if lane & held == 0 else lanes + lane - held for lane in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [b.shuffle(low, high, kept) + b.shuffle(low, high, crossed) for low, high in pairs]
        held *= 2
    total = vectors[0] if len(vectors) == 1 else b.shuffle(vectors[0], vectors[1], range(count))
    while (half := total.type.lanes // 2) >= count:
        total = b.shuffle(total, total, range(half)) + b.shuffle(total, total, range(half, 2 * half))
    return total
