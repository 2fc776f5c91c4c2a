"""A tile of memory in; its transpose out. So buffers that disagree on the inner axis are still read in vectors."""

from __future__ import annotations

from jitnb.backends.cpu.builder import Integer, Register, Type
from jitnb.backends.cpu.step import StepBuilder

Strided = tuple[Register, Integer]  # a first element, and the distance between rows


def transpose(b: StepBuilder, tile: Type, source: Strided, target: Strided, rows: Integer, columns: Integer) -> None:
    """`source` has at most `tile.lanes` rows and columns."""
    size = tile.lanes

    def emit(
        source: Register, down: Register, target: Register, across: Register, rows: Register, columns: Register
    ) -> None:
        for is_whole in b.branches(b.minimum(rows, columns) >= size):
            if is_whole:
                vectors = [b.load(tile, source, down * row) for row in range(size)]
                for column, vector in enumerate(_transposed(vectors)):
                    b.store(vector, target, across * column)
            else:
                with b.loop(0, rows) as i, b.loop(0, columns) as j:
                    b.store(b.load(tile.scalar, source, down * i + j), target, across * j + i)

    b.subroutine(f"transpose_{tile.suffix}", emit, *source, *target, rows, columns)


def _transposed(vectors: list[Register]) -> list[Register]:
    """Each round of interleaving rotates the bits of (row, column) by one, so log2(size) rounds swap the two."""
    b, size = vectors[0].builder, len(vectors)
    half = size // 2
    zips = [[lane // 2 + start + size * (lane % 2) for lane in range(size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        vectors = [b.shuffle(vectors[row], vectors[row + half], picks) for row in range(half) for picks in zips]
    return vectors
