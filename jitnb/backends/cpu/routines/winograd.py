"""A 3x3 convolution of stride 1, or a gradient of one, in; its driver by Winograd's method (`transforms.py`) out.

A few tiles at a time are transformed into planes, each plane is multiplied by its own matrix of transformed weights,
and the products are transformed back.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from jitnb.backends.cpu.builder import I32, I64, Register, Type, ceil_div
from jitnb.backends.cpu.routines import transforms
from jitnb.backends.cpu.routines.epilogues import Epilogue
from jitnb.backends.cpu.routines.geometry import AnyConvolution, Images, Weight, operands_in
from jitnb.backends.cpu.routines.operands import (
    THREADED_WORK,
    Count,
    Matrix,
    Scratch,
    blocks,
    bytes_of,
    call_leaf,
    each_block,
    each_task,
    planned_threads,
    round_up,
    share_of,
    spread,
    unravel,
)
from jitnb.backends.cpu.routines.rows import add_rows, fill
from jitnb.backends.cpu.routines.tiles import TALL, multiply, panel_width
from jitnb.backends.cpu.routines.transforms import PLANES, TILE
from jitnb.backends.cpu.step import StepBuilder

_WEIGHT_ROWS = 16  # input channels that one task transforms
_SUMMED_TILES = 24  # at once, in the weight's gradient, where tiles are the depth


class _Tiling:
    """The tiles that cover `result`, numbered image by image and row by row."""

    def __init__(self, b: StepBuilder, result: Images) -> None:
        self.b, self.element, self.result = b, result.pixels.element, result
        self.down, self.across = ceil_div(result.height, TILE), ceil_div(result.width, TILE)
        self.count = result.count * self.down * self.across

    def transform(
        self,
        role: str,
        planes: _Planes,
        images: Images,
        margins: tuple[int, int],
        first: Count,
        count: Count,
        outside: Register,
    ) -> Register:
        """Gives whether a result is spoilt. `outside` is one pixel, of zeros if it will be read."""
        b, channels, spoilt = self.b, images.pixels.row_stride, self.b.stack(I64, 1)
        settings = self.element, role, channels % b.lanes(self.element) != 0
        arguments = [planes.first.pointer, planes.stride, planes.first.row_stride, images.pixels.pointer, images.height]
        arguments += [images.width, channels, *margins, self.down, self.across, first, count, outside, spoilt]
        call_leaf(b, transforms.tiles, settings, *arguments)
        return b.load(I64, spoilt) > 0

    @contextmanager
    def runs_of_pixels(self, first: Count, count: Count) -> Iterator[tuple[Count, Count, Count, Count]]:
        """What these tiles cover, as (image, y, first x, number of pixels)."""
        b = self.b
        with b.loop(first // self.across, ceil_div(first + count, self.across)) as tile_row:
            index, tile_y = unravel(tile_row, self.down)
            x = b.maximum(first - tile_row * self.across, 0) * TILE
            stop = b.minimum((first + count - tile_row * self.across) * TILE, self.result.width)
            with b.loop(tile_y * TILE, b.minimum(tile_y * TILE + TILE, self.result.height)) as y:
                yield index, y, x, stop - x


class _Planes:
    def __init__(self, memory: Register, element: Type, rows: int, row_length: int) -> None:
        self.first, self.stride = Matrix(memory, element, row_length), spread(element, rows * row_length)

    def __getitem__(self, plane: Count) -> Matrix:
        return self.first.moved(plane * self.stride)

    @staticmethod
    def size(element: Type, rows: int, row_length: int, planes: int = PLANES) -> int:
        return planes * spread(element, rows * row_length)


def emit_forward(b: StepBuilder, step: AnyConvolution) -> None:
    image, weight, result = operands_in(b, step)
    _Convolution(b, image, weight, result, step.window.padding, is_flipped=False).emit(Epilogue(b, step))


def emit_image_gradient(b: StepBuilder, step: AnyConvolution) -> None:
    """That is a convolution too: of the result's gradient, by the weight turned about, with its channels exchanged."""
    image, weight, result = operands_in(b, step)
    shape, strides = ((sizes[1], sizes[0], *sizes[2:]) for sizes in (weight.shape, weight.strides))
    top, left = step.window.padding
    exchanged = weight._replace(shape=shape, strides=strides)
    _Convolution(b, result, exchanged, image, (2 - top, 2 - left), is_flipped=True).emit(Epilogue(b, step))


class _Convolution:
    def __init__(
        self, b: StepBuilder, image: Images, weight: Weight, result: Images, margins: tuple[int, int], is_flipped: bool
    ) -> None:
        self.b, self.image, self.weight, self.result = b, image, weight, result
        self.margins, self.is_flipped = margins, is_flipped
        self.element, (self.outputs, self.inputs, *_), self.tiling = weight.element, weight.shape, _Tiling(b, result)
        self.width = min(panel_width(b, self.element), round_up(self.outputs, b.lanes(self.element)))
        self.panels = ceil_div(self.outputs, self.width)
        self.weight_blocks = self.panels * ceil_div(self.inputs, _WEIGHT_ROWS)

    def emit(self, epilogue: Epilogue) -> None:
        b, element, tiling = self.b, self.element, self.tiling
        weight_sizes = [_Planes.size(element, self.panels * self.inputs, self.width, planes) for planes in (9, PLANES)]
        # Weights that stay in a core's own cache are quicker made there than fetched from another's. Larger ones are
        # shared, and each reading of them must serve more tiles.
        weight_bytes = weight_sizes[1] * bytes_of(element)
        is_private = weight_bytes <= b.machine.l2_bytes * 5 // 8
        most = TALL * (8 if not is_private else 2 if weight_bytes > b.machine.l2_bytes // 2 else 4)
        lengths = [round_up(channels, b.lanes(element)) for channels in (self.inputs, self.outputs)]
        private = [*(_Planes.size(element, most, length) for length in lengths), self.outputs, 1]
        shared = [self.inputs]
        (private if is_private else shared).extend(weight_sizes)
        scratch = Scratch(b, element, shared, private)
        zeros, *weight_memory = scratch.shared()
        fill(b, Matrix(zeros, element, 0), 1, self.inputs)
        is_threaded = tiling.count * PLANES * self.inputs * self.outputs >= THREADED_WORK
        if is_private:
            with b.loop(0, b.threads) as thread:
                b.store(b.constant(0, I32), scratch.private(thread)[3])
        else:
            with each_task(b, self.weight_blocks, is_threaded) as (block, _):
                self._transform_weights(block, *self._weight_planes(weight_memory))
        tasks = round_up(ceil_div(tiling.count, most), planned_threads())
        size = round_up(ceil_div(tiling.count, tasks), 2)
        with each_block(b, tiling.count, size, is_threaded) as (first, count, thread):
            source_memory, product_memory, spare, has_weights, *own_memory = scratch.private(thread)
            taps, filters = self._weight_planes(weight_memory or own_memory)
            if is_private:
                with b.when(b.load(I32, has_weights) < 1), b.loop(0, self.weight_blocks) as block:
                    self._transform_weights(block, taps, filters)
                b.store(b.constant(1, I32), has_weights)
            sources, products = (
                _Planes(source_memory, element, most, lengths[0]),
                _Planes(product_memory, element, most, lengths[1]),
            )
            tiling.transform("image", sources, self.image, self.margins, first, count, zeros)
            with b.loop(0, PLANES) as plane:
                self._multiply(products[plane], sources[plane], filters[plane], count)
            is_spoilt = tiling.transform("result", products, self.result, (0, 0), first, count, spare)
            with tiling.runs_of_pixels(first, count) as (index, y, x, pixels):
                pixel = (index * self.result.height + y) * self.result.width + x
                out = self.result.pixels.at(pixel)
                with b.when(is_spoilt, likely=False):
                    self._redo_by_taps(out, taps, index, y, x, pixels)
                epilogue.run(out, pixel, pixels, 0, self.outputs)

    def _weight_planes(self, memory: list[Register]) -> list[_Planes]:
        """The taps, and their transforms. Each plane is packed in panels."""
        return [_Planes(part, self.element, self.panels * self.inputs, self.width) for part in memory]

    def _transform_weights(self, block: Count, taps: _Planes, filters: _Planes) -> None:
        b, width = self.b, self.width
        panel, index = unravel(block, self.weight_blocks // self.panels)
        first, row = index * _WEIGHT_ROWS, panel * self.inputs + index * _WEIGHT_ROWS
        rows, columns = b.minimum(self.inputs - first, _WEIGHT_ROWS), b.minimum(self.outputs - panel * width, width)
        part = self.weight.part(0, panel * width, columns).part(1, first, rows)
        part.copy_to(b, taps[0].at(row).pointer, output=1, input=width, tap=taps.stride)
        start, stride = (taps[8], -taps.stride) if self.is_flipped else (taps[0], taps.stride)
        planes = start.at(row).pointer, stride, filters[0].at(row).pointer, filters.stride
        call_leaf(b, transforms.weights, (self.element, False), *planes, rows * width)

    def _multiply(self, out: Matrix, left: Matrix, weights: Matrix, rows: Count, accumulate: bool = False) -> None:
        shape = rows, self.outputs, self.inputs
        multiply(self.b, out, left, weights, shape, panel_stride=self.inputs * self.width, accumulate=accumulate)

    def _redo_by_taps(self, out: Matrix, taps: _Planes, index: Count, y: Count, x: Count, pixels: Count) -> None:
        """The transforms smear an infinity or a NaN over a whole tile, so then the sums are done as written."""
        b, image = self.b, self.image
        fill(b, out, pixels, self.outputs)
        with b.loop(0, 9) as tap:
            image_y, image_x = y + tap // 3 - self.margins[0], x + tap % 3 - self.margins[1]
            start, stop = b.maximum(0 - image_x, 0), b.minimum(image.width - image_x, pixels)
            with b.when(b.compare("ult", image_y, image.height) & (start < stop)):
                sources = image.pixels.at((index * image.height + image_y) * image.width + image_x + start)
                self._multiply(
                    out.at(start), sources, taps[8 - tap if self.is_flipped else tap], stop - start, accumulate=True
                )


def emit_weight_gradient(b: StepBuilder, step: AnyConvolution) -> None:
    """The forward pass transposed. The tiles are cut into shares, each with sums of its own."""
    image, weight, result = operands_in(b, step)
    element, (outputs, inputs, *_), tiling = weight.element, weight.shape, _Tiling(b, result)
    padded_inputs, padded_outputs = (round_up(channels, b.lanes(element)) for channels in (inputs, outputs))
    most, weight_plane = _SUMMED_TILES, spread(element, inputs * padded_outputs)
    share_tiles = share_of(b, tiling.count, most // 2, planned_threads())
    shares, longest = ceil_div(tiling.count, share_tiles), max(inputs, outputs)
    row_lengths = [spread(element, length) if length > 64 else length for length in (padded_inputs, padded_outputs)]
    private = [_Planes.size(element, most, length) for length in row_lengths]
    scratch = Scratch(b, element, [shares * 9 * weight_plane, longest], [*private, PLANES * weight_plane])
    tap_memory, zeros = scratch.shared()
    taps = _Planes(tap_memory, element, inputs, padded_outputs)
    fill(b, Matrix(zeros, element, 0), 1, longest)
    with each_block(b, tiling.count, share_tiles, True) as (start, length, thread):
        *memory, sum_memory = scratch.private(thread)
        sources, gradients = (_Planes(part, element, most, length) for part, length in zip(memory, row_lengths))
        sums = _Planes(sum_memory, element, inputs, padded_outputs)
        with blocks(b, start, start + length, most) as (first, count):
            tiling.transform("image", sources, image, step.window.padding, first, count, zeros)
            tiling.transform("gradient", gradients, result, (0, 0), first, count, zeros)
            shape = inputs, padded_outputs, count
            with b.loop(0, PLANES) as plane:
                multiply(b, sums[plane], sources[plane].transposed, gradients[plane], shape, accumulate=first > start)
        planes = sum_memory, weight_plane, taps[start // share_tiles * 9].pointer, weight_plane
        call_leaf(b, transforms.weights, (element, True), *planes, inputs * padded_outputs)
    with each_block(b, inputs, _WEIGHT_ROWS, True) as (first, count, _):
        with b.loop(0, 9) as tap:
            add_rows(b, taps[tap].at(first)._replace(row_stride=9 * weight_plane), shares, count * padded_outputs)
        block = weight.part(1, first, count)
        block.copy_from(b, taps[0].at(first).pointer, output=1, input=padded_outputs, tap=weight_plane)
