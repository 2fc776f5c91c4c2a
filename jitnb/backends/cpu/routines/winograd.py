"""A 3x3 convolution of stride 1, or a gradient of one, in; its driver by Winograd's method (`transforms.py`) out.

A few tiles at a time are transformed into planes, each plane is multiplied by its own matrix of transformed weights,
and the products are transformed back.
"""

from __future__ import annotations

from jitnb.backends.cpu.builder import I64, Register, Type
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
    ceil_div,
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


class _Tiling:
    """The tiles that cover `result`, numbered image by image and row by row."""

    def __init__(self, b: StepBuilder, result: Images) -> None:
        self.b, self.element = b, result.pixels.element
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


class _Planes:
    def __init__(self, memory: Register, element: Type, rows: int, row_length: int) -> None:
        self.first, self.stride = Matrix(memory, element, row_length), spread(element, rows * row_length)

    def __getitem__(self, plane: Count) -> Matrix:
        return self.first.moved(plane * self.stride)


def emit_forward(b: StepBuilder, step: AnyConvolution) -> None:
    image, weight, result = operands_in(b, step)
    _convolve(b, image, weight, result, step.window.padding, Epilogue(b, step), is_flipped=False)


def emit_image_gradient(b: StepBuilder, step: AnyConvolution) -> None:
    """That is a convolution too: of the result's gradient, by the weight turned about, with its channels exchanged."""
    image, weight, result = operands_in(b, step)
    shape, strides = ((sizes[1], sizes[0], *sizes[2:]) for sizes in (weight.shape, weight.strides))
    top, left = step.window.padding
    exchanged = weight._replace(shape=shape, strides=strides)
    _convolve(b, result, exchanged, image, (2 - top, 2 - left), Epilogue(b, step), is_flipped=True)


def _convolve(
    b: StepBuilder,
    image: Images,
    weight: Weight,
    result: Images,
    margins: tuple[int, int],
    epilogue: Epilogue,
    is_flipped: bool,
) -> None:
    element, (outputs, inputs, *_), tiling = weight.element, weight.shape, _Tiling(b, result)
    padded_inputs, padded_outputs = (round_up(channels, b.lanes(element)) for channels in (inputs, outputs))
    width = min(panel_width(b, element), padded_outputs)
    panels = ceil_div(outputs, width)
    weight_plane = spread(element, panels * inputs * width)
    # Few tiles keep their planes in cache. But weights too large for it must be read for many tiles at once.
    fits = PLANES * weight_plane * bytes_of(element) <= b.machine.l2_bytes * 3 // 4
    most = 4 * TALL if fits else 8 * TALL
    private = [PLANES * spread(element, most * channels) for channels in (padded_inputs, padded_outputs)]
    scratch = Scratch(b, element, [9 * weight_plane, PLANES * weight_plane, inputs], [*private, outputs])
    tap_memory, filter_memory, zeros = scratch.shared()
    taps, filters = (_Planes(memory, element, panels * inputs, width) for memory in (tap_memory, filter_memory))
    fill(b, Matrix(zeros, element, 0), 1, inputs)
    parts = ceil_div(inputs, _WEIGHT_ROWS)
    is_threaded = tiling.count * PLANES * inputs * outputs >= THREADED_WORK
    with each_task(b, panels * parts, is_threaded) as (task, _):
        panel, part = unravel(task, parts)
        first, row = part * _WEIGHT_ROWS, panel * inputs + part * _WEIGHT_ROWS
        rows, columns = b.minimum(inputs - first, _WEIGHT_ROWS), b.minimum(outputs - panel * width, width)
        block = weight.part(0, panel * width, columns).part(1, first, rows)
        block.copy_to(b, taps[0].at(row).pointer, output=1, input=width, tap=weight_plane)
        sources = (taps[8].at(row).pointer, -weight_plane) if is_flipped else (taps[0].at(row).pointer, weight_plane)
        call_leaf(
            b, transforms.weights, (element, False), *sources, filters[0].at(row).pointer, weight_plane, rows * width
        )

    def times_weights(out: Matrix, left: Matrix, right: Matrix, rows: Count, accumulate: bool) -> None:
        multiply(b, out, left, right, (rows, outputs, inputs), accumulate=accumulate, panel_stride=inputs * width)

    def redo_directly(out: Matrix, index: Count, y: Count, x: Count, pixels: Count) -> None:
        """The transforms smear an infinity or a NaN over a whole tile, so a run of pixels is summed tap by tap."""
        fill(b, out, pixels, outputs)
        with b.loop(0, 9) as tap:
            image_y, image_x = y + tap // 3 - margins[0], x + tap % 3 - margins[1]
            start, stop = b.maximum(0 - image_x, 0), b.minimum(image.width - image_x, pixels)
            with b.when(b.compare("ult", image_y, image.height) & (start < stop)):
                sources = image.pixels.at((index * image.height + image_y) * image.width + image_x + start)
                times_weights(out.at(start), sources, taps[8 - tap if is_flipped else tap], stop - start, True)

    size = b.minimum(
        round_up(ceil_div(tiling.count, round_up(ceil_div(tiling.count, most), planned_threads())), 2), most
    )
    with each_block(b, tiling.count, size, is_threaded) as (first, count, thread):
        source_memory, product_memory, spare = scratch.private(thread)
        sources = _Planes(source_memory, element, most, padded_inputs)
        products = _Planes(product_memory, element, most, padded_outputs)
        tiling.transform("image", sources, image, margins, first, count, zeros)
        with b.loop(0, PLANES) as plane:
            times_weights(products[plane], sources[plane], filters[plane], count, False)
        is_spoilt = tiling.transform("result", products, result, (0, 0), first, count, spare)
        # The tiles, as runs of pixels.
        with b.loop(first // tiling.across, ceil_div(first + count, tiling.across)) as tile_row:
            index, tile_y = unravel(tile_row, tiling.down)
            x = b.maximum(first - tile_row * tiling.across, 0) * TILE
            pixels = b.minimum((first + count - tile_row * tiling.across) * TILE, result.width) - x
            with b.loop(tile_y * TILE, b.minimum(tile_y * TILE + TILE, result.height)) as y:
                pixel = (index * result.height + y) * result.width + x
                with b.when(is_spoilt, likely=False):
                    redo_directly(result.pixels.at(pixel), index, y, x, pixels)
                epilogue.run(result.pixels.at(pixel), pixel, pixels, 0, outputs)


def emit_weight_gradient(b: StepBuilder, step: AnyConvolution) -> None:
    """The forward pass transposed. The tiles are cut into shares, each with sums of its own."""
    image, weight, result = operands_in(b, step)
    element, (outputs, inputs, *_), tiling = weight.element, weight.shape, _Tiling(b, result)
    padded_inputs, padded_outputs = (round_up(channels, b.lanes(element)) for channels in (inputs, outputs))
    most, weight_plane = 48, spread(element, inputs * padded_outputs)
    share_tiles = share_of(b, tiling.count, most // 2, planned_threads())
    shares, longest = ceil_div(tiling.count, share_tiles), max(inputs, outputs)
    row_lengths = [spread(element, length) if length > 64 else length for length in (padded_inputs, padded_outputs)]
    private = [PLANES * spread(element, most * length) for length in row_lengths]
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
            with b.loop(0, PLANES) as plane:
                shape = inputs, padded_outputs, count
                multiply(b, sums[plane], sources[plane].transposed, gradients[plane], shape, accumulate=first > start)
        planes = sum_memory, weight_plane, taps[start // share_tiles * 9].pointer, weight_plane
        call_leaf(b, transforms.weights, (element, True), *planes, inputs * padded_outputs)
    with each_block(b, inputs, _WEIGHT_ROWS, True) as (first, count, _):
        with b.loop(0, 9) as tap:
            add_rows(b, taps[tap].at(first)._replace(row_stride=9 * weight_plane), shares, count * padded_outputs)
        block = weight.part(1, first, count)
        block.copy_from(b, taps[0].at(first).pointer, output=1, input=padded_outputs, tap=weight_plane)
