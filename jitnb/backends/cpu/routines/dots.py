"""`out = left @ right` as dot products, where `left` has dense rows and `right` dense columns, as in `x @ weight.T`.

Vectors run along the depth, so both operands are read where they lie. That beats transposing `right` for
`tiles.multiply` when there are few rows to share the cost of it.

A tile takes one column from each quarter of `right`. So memory is read as four long streams, which a core fetches about
half as fast again as it does one stream, or four neighbouring columns.
"""

from __future__ import annotations

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import I8, VOID, Integer, Register
from jitnb.backends.cpu.routines.formats import Format
from jitnb.backends.cpu.routines.operands import Matrix, bytes_of, even_block, is_constant, leaf
from jitnb.backends.cpu.routines.rows import vectors_of
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.sizes import ceil_div

WIDTH = 4  # columns of a tile


def multiply_by_dots(b: StepBuilder, out: Matrix, left: Matrix, right: Matrix, shape: tuple[Integer, ...]) -> None:
    rows, _, depth = shape
    arguments = [*shape, left.pointer, left.row_stride, right.pointer, right.column_stride, out.pointer, out.row_stride]
    vectors = _vectors_a_step(left.format, right.format)
    tallest = (6 if b.machine.registers >= 32 else 3) * 2 // (1 + vectors)
    has_rest = not is_constant(depth % (vectors * b.lanes(out.element)), 0)

    def of_height(height: int) -> Register:
        return leaf(b, _dots, (left.format, right.format, height, has_rest), arguments)

    if isinstance(rows, int):
        heights = range(tallest, tallest - 3, -1) if rows > tallest == 6 else [even_block(rows, tallest)]
        function = of_height(min(heights, key=lambda height: ceil_div(rows, height) * (height + 0.25)))
    else:
        function = b.select(rows > 1, of_height(min(tallest, 4)), of_height(1))
    b.call(function, VOID, b.frame, *arguments)
    b.count_leaf()


def _vectors_a_step(left: Format, right: Format) -> int:
    return 2 if left.has_pairs and right.has_pairs else 1


def _dots(
    b: StepBuilder, of_left: Format, of_right: Format, height: int, has_rest: bool, *parameters: Register
) -> None:
    rows, columns, depth, left_start, left_row, right_start, right_column, out_start, out_row = parameters
    left, right = Matrix(left_start, of_left.element, left_row), Matrix(right_start, of_right.element, 1, right_column)
    out = Matrix(out_start, of_left.wide, out_row)
    lanes, vectors = b.lanes(out.element), _vectors_a_step(of_left, of_right)

    def load(format: Format, start: Register, along: Register, mask: Register | None) -> list[Register]:
        place = lanes, start, along, mask
        return format.load_pairs(*place) if vectors == 2 else [format.load(*place)]

    # What follows in each stream is fetched at an even pace, in bytes a step, while all the rows pass by.
    size, passes, quarter = bytes_of(right.element), ceil_div(rows, height), ceil_div(columns, WIDTH)
    pace, lead = ceil_div(vectors * lanes * size, passes), b.select(passes > 1, right_column * size, tuning.STREAM_LEAD)
    with b.loop(0, quarter) as first:
        # Rows and columns past the end repeat the last one.
        places = [b.minimum(first + part * quarter, columns - 1) for part in range(WIDTH)]
        right_starts, ahead = [right.at(0, column).pointer for column in places], b.variable(lead)
        with b.loop(0, rows, height) as top:
            indices = [top] + [b.minimum(top + row, rows - 1) for row in range(1, height)]
            left_starts = [left.at(index).pointer for index in indices]
            sums = [[b.variable(0, out.element.vector(lanes)) for _ in right_starts] for _ in indices]
            for along, mask in vectors_of(b, depth, vectors * lanes, has_rest):
                scales = [load(of_left, start, along, mask) for start in left_starts]
                for part, start in enumerate(right_starts):
                    b.prefetch(b.offset(start, I8, ahead.value))
                    factors = load(of_right, start, along, mask)
                    for of_row, totals in zip(scales, sums):
                        for scale, factor in zip(of_row, factors):
                            totals[part].value = b.fma(scale, factor, totals[part].value)
                ahead.value += pace
            for index, totals in zip(indices, sums):
                results = _sum_each(b, [total.value for total in totals])
                for part, column in enumerate(places):
                    b.store(b.extract(results, part), out.at(index).pointer, column)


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
