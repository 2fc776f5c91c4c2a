"""The epilogue of a matmul or convolution in; a call that applies it to one tile of the result out."""

from __future__ import annotations

from functools import partial

from jitnb.backends.cpu import lanes
from jitnb.backends.cpu.builder import Integer, Register
from jitnb.backends.cpu.lanes import Spread
from jitnb.backends.cpu.nest import Nest
from jitnb.backends.cpu.points import Point
from jitnb.backends.cpu.schedule import choose_tile_schedule
from jitnb.backends.cpu.step import STORED_TYPES, StepBuilder
from jitnb.backends.cpu.sweeps import AxisRange
from jitnb.loops.ir import Kernel, Product, Value, all_values, roots_of


def call_epilogue(
    b: StepBuilder, kernel: Kernel, tile: Register, stride: Integer, rows: AxisRange, columns: AxisRange
) -> None:
    """`tile` points to the product's first element in these ranges, and `stride` is in elements. It is not empty."""
    row, column = kernel.axes
    # With constant bounds the last vector of a row needs no mask, which the next row's first load would wait for.
    is_whole = all(isinstance(bound, int) for bound in columns[:2]) and columns[:2] == (0, column.extent)

    def emit(
        tile: Register, stride: Register, top: Register, bottom: Register, left: Register, right: Register
    ) -> None:
        schedule = choose_tile_schedule(kernel, b.machine, b.hints, is_whole)
        corner = Spread.of(-(top * stride + left))

        def load(product: Value, point: Point) -> Register:
            position = corner.plus(point.axes[row].times(b, stride)).plus(point.axes[column])
            return lanes.load(b, STORED_TYPES[product.dtype], tile, position, point.live, pure=True)

        products = [value for value in all_values(roots_of(kernel)) if isinstance(value, Product)]
        origin = Point(b, b.pointer, schedule.optional, {product: partial(load, product) for product in products})
        ranges = {
            row: AxisRange(top, bottom),
            column: columns if is_whole else AxisRange(left, right, is_aligned=False),
        }
        Nest(b, kernel, schedule).emit_ranges(origin, ranges)

    b.subroutine("epilogue_of_rows" if is_whole else "epilogue", emit, tile, stride, *rows[:2], *columns[:2])
