"""Fetch the next block of an operand from memory, a few lines at a time, while the current block is multiplied.

A driver aims a `Lookahead` at the block, and hands it to the leaves, which advance it between stretches of arithmetic.
"""

from __future__ import annotations

from jitnb.backends.cpu.builder import I8, I64, PTR, Register
from jitnb.backends.cpu.routines.operands import LINE_BYTES, Count, Matrix, bytes_of, ceil_div
from jitnb.backends.cpu.step import StepBuilder

# The state is kept in memory, a word for each of these, since the leaves have no registers to spare.
_ROW, _POSITION, _ROW_BYTES, _STRIDE, _ROWS_LEFT, _BURST = range(6)
_LONGEST_BURST = 24  # in lines; more would fill the processor's queue of misses, and stall it


def aim(b: StepBuilder, block: Matrix, rows: Count, columns: Count, advances: Count) -> Register:
    """A lookahead that covers `block` in about so many advances. It may be empty, or leave its buffer."""
    if not block.has_dense_rows:
        block, rows, columns = block.transposed, columns, rows
    size = bytes_of(block.element)
    lines = rows * ceil_div(columns * size, LINE_BYTES)
    burst = b.minimum(lines // advances + 1, _LONGEST_BURST)
    state = b.stack(I64, 6)
    for word, value in enumerate([block.pointer, 0, columns * size, block.row_stride * size, rows, burst]):
        b.store(b.typed(value, I64), state, word)
    return state


def advance(b: StepBuilder, state: Register) -> None:
    with b.when(b.load(I64, state, _ROWS_LEFT) > 0):
        start = b.load(I64, state, _POSITION)
        stop = b.minimum(start + b.load(I64, state, _BURST) * LINE_BYTES, b.load(I64, state, _ROW_BYTES))
        row = b.load(PTR, state, _ROW)
        with b.loop(start, stop, LINE_BYTES) as position:
            b.prefetch(b.offset(row, I8, position), locality=2)
        b.store(stop, state, _POSITION)
        with b.when(stop >= b.load(I64, state, _ROW_BYTES)):
            b.store(b.offset(row, I8, b.load(I64, state, _STRIDE)), state, _ROW)
            b.store(b.constant(0, I64), state, _POSITION)
            b.store(b.load(I64, state, _ROWS_LEFT) - 1, state, _ROWS_LEFT)
