"""The epilogue of a matmul or convolution in; a function that applies it to one tile of the result out."""

from __future__ import annotations

from functools import partial

from jitnb.backends.cpu import lanes
from jitnb.backends.cpu.builder import I64, PTR, Register
from jitnb.backends.cpu.lanes import Spread
from jitnb.backends.cpu.nest import Nest
from jitnb.backends.cpu.points import Point
from jitnb.backends.cpu.schedule import choose_tile_schedule
from jitnb.backends.cpu.step import STORED_TYPES, StepBuilder
from jitnb.backends.cpu.sweeps import Range
from jitnb.loops.ir import Kernel, Product, Value, all_values, roots_of


def epilogue_function(b: StepBuilder, kernel: Kernel) -> Register:
    """The address of `void (frame, product, row stride, first row, end row, first column, end column)`.

    `product` points to the tile's first element, and its stride is in elements. The tile is not empty.
    """
    schedule = choose_tile_schedule(kernel, b.machine, b.hints)
    row, column = kernel.axes
    with b.function("epilogue", [b.frame, PTR, *[I64] * 5]) as (_, tile, stride, top, bottom, left, right):
        corner = Spread.of(-(top * stride + left))

        def load(product: Value, point: Point) -> Register:
            position = corner.plus(point.axes[row].times(b, stride)).plus(point.axes[column])
            return lanes.load(b, STORED_TYPES[product.dtype], tile, position, point.live, pure=True)

        products = [value for value in all_values(roots_of(kernel)) if isinstance(value, Product)]
        origin = Point(b, b.pointer, schedule.optional, {product: partial(load, product) for product in products})
        ranges = {row: Range(top, bottom), column: Range(left, right, is_aligned=False)}
        Nest(b, kernel, schedule).emit_ranges(origin, ranges)
    return Register(b, PTR, "@epilogue")
