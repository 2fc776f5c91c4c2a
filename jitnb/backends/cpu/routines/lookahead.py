"""Fetch blocks that will soon be needed from memory, a few lines at a time, while the present ones are multiplied.

A driver aims a *lookahead* at each such block, and hands the chain of them to the tiles, which advance every one
between stretches of arithmetic.
"""

from __future__ import annotations

from jitnb.backends.cpu.builder import I8, I64, PTR, Integer, Register
from jitnb.backends.cpu.routines.operands import LINE_BYTES, Matrix, bytes_of
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.sizes import ceil_div

# The state is kept in memory, a word for each of these, since the tiles have no registers to spare.
_ROW, _POSITION, _ROW_BYTES, _STRIDE, _ROWS_LEFT, _BURST_BYTES, _NEXT = range(7)
_LONGEST_BURST = 24  # in lines; more would fill the processor's queue of misses, and stall it


def aim(
    b: StepBuilder, block: Matrix, rows: Integer, columns: Integer, advances: Integer, chain: Register | None = None
) -> Register:
    """`chain`, and a lookahead that covers `block` in so many advances. The block may be empty, or leave its buffer."""
    if not block.has_dense_rows:
        block, rows, columns = block.transposed, columns, rows
    size = bytes_of(block.element)
    # An advance stops at the end of a row.
    advances_a_row = b.maximum(advances // b.maximum(rows, 1), 1)
    burst = b.minimum(ceil_div(b.maximum(columns, 0) * size, LINE_BYTES * advances_a_row), _LONGEST_BURST)
    words: list[Integer] = [block.pointer, 0, columns * size, block.row_stride * size, rows, burst * LINE_BYTES]
    state = b.stack(I64, len(words) + 1)
    for position, word in enumerate([*words, 0 if chain is None else chain]):
        b.store(b.typed(word, I64), state, position)
    return state


def advance(b: StepBuilder, chain: Register) -> None:
    """`chain` may be null."""
    link = b.variable(chain)
    with b.repeat() as until:
        state = link.value
        until(b.compare("eq", state, 0))
        with b.when(b.load(I64, state, _ROWS_LEFT) > 0):
            row, start = b.load(PTR, state, _ROW), b.load(I64, state, _POSITION)
            stop = b.minimum(start + b.load(I64, state, _BURST_BYTES), b.load(I64, state, _ROW_BYTES))
            with b.loop(start, stop, LINE_BYTES) as position:
                b.prefetch(b.offset(row, I8, position), locality=2)
            b.store(stop, state, _POSITION)
            with b.when(stop >= b.load(I64, state, _ROW_BYTES)):
                b.store(b.offset(row, I8, b.load(I64, state, _STRIDE)), state, _ROW)
                b.store(b.constant(0, I64), state, _POSITION)
                b.store(b.load(I64, state, _ROWS_LEFT) - 1, state, _ROWS_LEFT)
        link.value = b.load(PTR, state, _NEXT)
