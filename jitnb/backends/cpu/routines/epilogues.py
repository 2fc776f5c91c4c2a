"""Run a routine's epilogue, if it has one, on a finished block of the result."""

from __future__ import annotations

from jitnb.backends.cpu.builder import Register
from jitnb.backends.cpu.epilogue import call_epilogue
from jitnb.backends.cpu.routines import lookahead
from jitnb.backends.cpu.routines.operands import Count, Matrix
from jitnb.backends.cpu.step import STORED_TYPES, StepBuilder
from jitnb.backends.cpu.sweeps import AxisRange
from jitnb.loops.ir import Load, all_values, roots_of
from jitnb.loops.routines import Routine

_MOST_FETCHED = 3


class Epilogue:
    def __init__(self, b: StepBuilder, routine: Routine) -> None:
        self._builder, self._kernel = b, routine.epilogue

    def run(self, block: Matrix, row: Count, rows: Count, column: Count, columns: Count) -> None:
        """`block` starts at the element (`row`, `column`) of the result."""
        if self._kernel is not None:
            ranges = AxisRange(row, row + rows), AxisRange(column, column + columns)
            call_epilogue(self._builder, self._kernel, block.pointer, block.row_stride, *ranges)

    def aim(
        self, row: Count, rows: Count, column: Count, columns: Count, advances: Count, chain: Register | None
    ) -> Register | None:
        """Add lookaheads for what `run` will read: short pieces of rows, which no processor sees coming."""
        for matrix in self._large_operands()[:_MOST_FETCHED]:
            chain = lookahead.aim(self._builder, matrix.at(row, column), rows, columns, advances, chain)
        return chain

    def _large_operands(self) -> list[Matrix]:
        b, kernel, found = self._builder, self._kernel, []
        if kernel is None:
            return []
        row, column = kernel.axes
        for load in (value for value in all_values(roots_of(kernel)) if isinstance(value, Load)):
            buffer, strides = load.buffer, dict(load.index.terms)
            is_large = b.hint(buffer.length) * buffer.dtype.itemsize > b.machine.l2_bytes // 4
            if is_large and strides.keys() == {row, column} and strides[column] == 1:
                start = Matrix(b.pointer(buffer), STORED_TYPES[buffer.dtype], b.size(strides[row]))
                found.append(start.moved(b.size(load.index.offset)))
        return found
