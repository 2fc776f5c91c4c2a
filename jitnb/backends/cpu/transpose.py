"""Transposes square tiles in registers, so that buffers with different inner axes can all be read as vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from jitnb.backends.cpu.builder import Integer, Register, Type
from jitnb.backends.cpu.step import StepBuilder

Strided = tuple[Register, Integer]  # a first element, and the distance between rows


def transpose(b: StepBuilder, tile: Type, source: Strided, target: Strided, rows: Integer, columns: Integer) -> None:
    """Transpose in a subroutine, so that a kernel has the code once however many buffers need it."""

    is_whole = all(isinstance(side, int) and side == tile.lanes for side in (rows, columns))

    def emit(of: Register, down: Register, to: Register, across: Register, *sides: Register) -> None:
        load = lambda lanes, *place: b.load(tile.vector(lanes), *place)
        height, width = (rows, columns) if is_whole else sides
        transpose_here(b, tile, (of, down), (to, across), height, width, load)

    b.subroutine(f"transpose_{'whole_' * is_whole}{tile.suffix}", emit, *source, *target, rows, columns)


def transpose_here(
    b: StepBuilder,
    tile: Type,
    source: Strided,
    target: Strided,
    rows: Integer,
    columns: Integer,
    load: Callable[..., Register],
) -> None:
    """`source` has at least 1 and at most `tile.lanes` rows and columns. `load(lanes, pointer, index)` reads it."""
    (of, down), (to, across), size = source, target, tile.lanes
    for is_whole in b.branches(b.minimum(rows, columns) >= size):
        if is_whole:
            for column, vector in enumerate(_columns(b, tile, source, load)):
                b.store(vector, to, across * column)
        elif b.machine.has_avx512:
            # Rows past the last repeat it. Columns past the last are written to its place, before it is.
            in_row, in_column = b.first_lanes(columns, size), b.first_lanes(rows, size)
            vectors = [load(size, of, down * b.minimum(row, rows - 1), in_row) for row in range(size)]
            for column, vector in reversed(list(enumerate(_transposed(vectors)))):
                b.store(vector, to, across * b.minimum(column, columns - 1), in_column)
        else:
            with b.loop(0, rows) as i, b.loop(0, columns) as j:
                b.store(load(1, of, down * i + j), to, across * j + i)


def _columns(b: StepBuilder, tile: Type, source: Strided, load: Callable[..., Register]) -> Iterator[Register]:
    (of, down), size, half = source, tile.lanes, tile.lanes // 2
    if b.machine.has_avx512 or tile.bits * size <= 128:
        yield from _transposed([load(size, of, down * row) for row in range(size)])
        return
    # Moving lanes between the halves of a register is slow, but each half can be loaded from its own row.
    for column in (0, half):
        halves = [load(half, of, down * row + column) for row in range(size)]
        yield from _transposed([b.shuffle(low, high, range(size)) for low, high in zip(halves, halves[half:])])


def _transposed(vectors: list[Register]) -> list[Register]:
    """Transpose each of the squares that lie side by side in `vectors`.

    Each round of interleaving rotates the bits of (row, column) by one, so log2(size) rounds swap the two.
    """
    b, size, lanes = vectors[0].builder, len(vectors), vectors[0].type.lanes
    half = size // 2
    zips = [
        [lane // size * size + lane % size // 2 + start + lanes * (lane % 2) for lane in range(lanes)]
        for start in (0, half)
    ]
    for _ in range(size.bit_length() - 1):
        vectors = [b.shuffle(vectors[row], vectors[row + half], picks) for row in range(half) for picks in zips]
    return vectors
