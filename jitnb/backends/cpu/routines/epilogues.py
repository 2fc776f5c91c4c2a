"""Run a routine's epilogue, if it has one, on a finished block of the result."""

from __future__ import annotations

from jitnb.backends.cpu.builder import VOID
from jitnb.backends.cpu.epilogue import epilogue_function
from jitnb.backends.cpu.routines.operands import Count, Matrix
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import Routine


class Epilogue:
    def __init__(self, b: StepBuilder, routine: Routine) -> None:
        self._builder = b
        self._function = epilogue_function(b, routine.epilogue) if routine.epilogue else None

    def run(self, block: Matrix, row: Count, rows: Count, column: Count, columns: Count) -> None:
        """`block` starts at the element (`row`, `column`) of the result."""
        if self._function is not None:
            b, bounds = self._builder, (row, row + rows, column, column + columns)
            b.call(self._function, VOID, b.frame, block.pointer, block.row_stride, *bounds)
