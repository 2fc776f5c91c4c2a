"""Run a routine's epilogue, if it has one, on a finished block of the result."""

from __future__ import annotations

from functools import partial

from jitnb.backends.cpu import lanes
from jitnb.backends.cpu.builder import Integer, Register
from jitnb.backends.cpu.lanes import Spread
from jitnb.backends.cpu.nest import Nest
from jitnb.backends.cpu.points import LoopPoint
from jitnb.backends.cpu.routines import lookahead
from jitnb.backends.cpu.routines.operands import Matrix
from jitnb.backends.cpu.schedule import choose_tile_schedule
from jitnb.backends.cpu.step import STORED_TYPES, StepBuilder
from jitnb.backends.cpu.sweeps import AxisRange
from jitnb.loops.ir import Kernel, Product, Value, loads_in, values_in
from jitnb.loops.routines import Routine

_MOST_FETCHED = 3


class Epilogue:
    def __init__(self, b: StepBuilder, routine: Routine) -> None:
        self._builder, self._kernel = b, routine.epilogue

    def run(self, block: Matrix, row: Integer, rows: Integer, column: Integer, columns: Integer) -> None:
        """`block` starts at the element (`row`, `column`) of the result."""
        if self._kernel is not None:
            ranges = AxisRange(row, row + rows), AxisRange(column, column + columns)
            _call(self._builder, self._kernel, block.pointer, block.row_stride, *ranges)

    def aim(
        self, row: Integer, rows: Integer, column: Integer, columns: Integer, advances: Integer, chain: Register | None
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
        for load in loads_in(kernel):
            buffer, strides = load.buffer, dict(load.index.terms)
            is_large = b.hint(buffer.length) * buffer.dtype.itemsize > b.machine.l2_bytes // 4
            if is_large and strides.keys() == {row, column} and strides[column] == 1:
                start = Matrix(b.pointer(buffer), STORED_TYPES[buffer.dtype], b.size(strides[row]))
                found.append(start.moved(b.size(load.index.offset)))
        return found


def _call(b: StepBuilder, kernel: Kernel, tile: Register, stride: Integer, rows: AxisRange, columns: AxisRange) -> None:
    """`tile` points to the product's first element in these ranges, and `stride` is in elements. It is not empty."""
    row, column = kernel.axes
    # With constant bounds the last vector of a row needs no mask, which the next row's first load would wait for.
    is_whole = all(isinstance(bound, int) for bound in columns[:2]) and columns[:2] == (0, column.extent)

    def emit(
        tile: Register, stride: Register, top: Register, bottom: Register, left: Register, right: Register
    ) -> None:
        schedule = choose_tile_schedule(kernel, b.machine, b.hints, is_whole)
        corner = Spread.of(-(top * stride + left))

        def load(product: Value, point: LoopPoint) -> Register:
            position = corner.plus(point.axes[row].times(b, stride)).plus(point.axes[column])
            return lanes.load(b, STORED_TYPES[product.dtype], tile, position, point.live, pure=True)

        products = [value for value in values_in(kernel) if isinstance(value, Product)]
        origin = LoopPoint(b, b.pointer, schedule.optional, {product: partial(load, product) for product in products})
        ranges = {
            row: AxisRange(top, bottom),
            column: columns if is_whole else AxisRange(left, right, is_aligned=False),
        }
        Nest(b, kernel, schedule).emit_ranges(origin, ranges)

    b.subroutine("epilogue_of_rows" if is_whole else "epilogue", emit, tile, stride, *rows[:2], *columns[:2])
