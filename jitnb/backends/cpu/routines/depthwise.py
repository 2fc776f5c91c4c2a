"""A convolution with one channel in each group, or a gradient of one, in; its driver out.

There is no product of matrices here. The lanes of a vector are channels, and each leaf does one row of pixels.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jitnb.backends.cpu.builder import Register, Type, Variable
from jitnb.backends.cpu.routines.epilogues import Epilogue
from jitnb.backends.cpu.routines.geometry import AnyConvolution, Images, Stencil, operands_in, stencil_of
from jitnb.backends.cpu.routines.operands import (
    THREADED_WORK,
    Count,
    Matrix,
    Scratch,
    Truth,
    call_leaf,
    ceil_div,
    each_block,
    each_task,
    planned_threads,
    round_up,
    share_of,
    unravel,
)
from jitnb.backends.cpu.routines.rows import add_rows, fill
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import ConvolutionImageGradient

_VECTORS = 4  # of channels, side by side, so that one sum need not wait for another
_THREADED_WORK = THREADED_WORK // 8  # each multiply-add here has loads of its own


def emit_filter(b: StepBuilder, step: AnyConvolution) -> None:
    """The forward pass, or the image's gradient."""
    (source, weight, target), stencil, epilogue = operands_in(b, step), stencil_of(step), Epilogue(b, step)
    is_reversed = isinstance(step, ConvolutionImageGradient)
    if is_reversed:
        source, target = target, source
    channels = step.window.groups
    stride = round_up(channels, b.lanes(stencil.element))
    (taps,) = Scratch(b, stencil.element, [stencil.taps * stride], []).shared()
    weight.copy_to(b, taps, output=1, input=0, tap=stride)
    with each_task(b, target.count * target.height, _is_threaded(target, stencil)) as (line, _):
        index, y = unravel(line, target.height)
        out, sources = target.pixels.at(line * target.width), source.pixels.at(index * source.area)
        arguments = out.pointer, target.width, y, sources.pointer, source.height, source.width, taps, channels
        call_leaf(b, _filter_row, (*_settings(b, stencil), is_reversed), *arguments)
        epilogue.run(out, line * target.width, target.width, 0, channels)


def emit_weight_gradient(b: StepBuilder, step: AnyConvolution) -> None:
    (image, weight, result), stencil = operands_in(b, step), stencil_of(step)
    element, channels, lines = stencil.element, step.window.groups, result.count * result.height
    stride, share_lines = round_up(channels, b.lanes(element)), share_of(b, lines, 4, 4 * planned_threads())
    shares, size = ceil_div(lines, share_lines), stencil.taps * stride
    sums = Matrix(Scratch(b, element, [shares * size], []).shared()[0], element, size)
    with each_block(b, lines, share_lines, _is_threaded(result, stencil)) as (first, count, _):
        taps = sums.at(first // share_lines)
        fill(b, taps, 1, size)
        with b.loop(first, first + count) as line:
            index, y = unravel(line, result.height)
            gradient, sources = result.pixels.at(line * result.width), image.pixels.at(index * image.area)
            arguments = gradient.pointer, result.width, y, sources.pointer, image.height, image.width
            call_leaf(b, _correlate_row, _settings(b, stencil), *arguments, taps.pointer, channels)
    add_rows(b, sums, shares, size)
    weight.copy_from(b, sums.pointer, output=1, input=0, tap=stride)


def _is_threaded(images: Images, stencil: Stencil) -> Truth:
    return images.count * images.area * stencil.taps * max(stencil.window.groups, 16) >= _THREADED_WORK


def _settings(b: StepBuilder, stencil: Stencil) -> tuple[Stencil, int]:
    """Layers share a leaf if they have as many channels left over after the whole blocks."""
    left_over = stencil.window.groups % (_VECTORS * b.lanes(stencil.element))
    return stencil._replace(window=dataclasses.replace(stencil.window, groups=0)), left_over


class _Block(NamedTuple):
    """A few vectors of consecutive channels."""

    vector: Type
    first: Register
    masks: list[Register | None]

    def load(self, pixel: Register) -> list[Register]:
        b, start = pixel.builder, pixel.builder.offset(pixel, self.vector, self.first)
        return [b.load(self.vector, start, part * self.vector.lanes, mask) for part, mask in enumerate(self.masks)]

    def store(self, pixel: Register, values: list[Register]) -> None:
        b, start = pixel.builder, pixel.builder.offset(pixel, self.vector, self.first)
        for part, (value, mask) in enumerate(zip(values, self.masks)):
            b.store(value, start, part * self.vector.lanes, mask)

    def add_products(self, sums: list[Variable], left: Register, right: Register) -> None:
        for total, *factors in zip(sums, self.load(left), self.load(right)):
            total.value = left.builder.fma(factors[0], factors[1], total.value)


def _channel_blocks(b: StepBuilder, vector: Type, channels: Register, left_over: int) -> Iterator[_Block]:
    lanes, whole = vector.lanes, channels - left_over
    with b.loop(0, whole, _VECTORS * lanes) as first:
        yield _Block(vector, first, [None] * _VECTORS)
    if left_over:
        masks = [b.first_lanes(left, lanes) if left < lanes else None for left in range(left_over, 0, -lanes)]
        yield _Block(vector, whole, masks)


def _unrolled_if_few(b: StepBuilder, count: int) -> Iterator[Count]:
    if count <= 7:
        yield from range(count)
        return
    with b.loop(0, count) as index:
        yield index


def _source(b: StepBuilder, stencil: Stencil, axis: int, position: Count, tap: Count, is_reversed: bool) -> Register:
    """Where a tap of the pixel at `position` reads along an axis; negative if nowhere."""
    window = stencil.window
    stride, shift = window.stride[axis], tap * window.dilation[axis] - window.padding[axis]
    if not is_reversed:
        return position * stride + shift
    scaled = position - shift
    return scaled if stride == 1 else b.select((scaled >= 0) & (scaled % stride < 1), scaled // stride, -1)


def _filter_row(b: StepBuilder, stencil: Stencil, left_over: int, is_reversed: bool, *parameters: Register) -> None:
    out, pixels, y, image, height, width, taps, channels = parameters
    element, (taps_down, taps_across) = stencil.element, stencil.size
    vector = element.vector(b.lanes(element))
    tap_stride = round_up(channels, vector.lanes)
    with b.loop(0, pixels) as x:
        for block in _channel_blocks(b, vector, channels, left_over):
            sums = [b.variable(0, vector) for _ in block.masks]
            with b.loop(0, taps_down) as row:
                image_y = _source(b, stencil, 0, y, row, is_reversed)
                with b.when(b.compare("ult", image_y, height)):
                    for column in _unrolled_if_few(b, taps_across):
                        image_x = _source(b, stencil, 1, x, column, is_reversed)
                        with b.when(b.compare("ult", image_x, width)):
                            pixel = b.offset(image, element, (image_y * width + image_x) * channels)
                            tap = b.offset(taps, element, (row * taps_across + column) * tap_stride)
                            block.add_products(sums, pixel, tap)
            block.store(b.offset(out, element, x * channels), [total.value for total in sums])


def _correlate_row(b: StepBuilder, stencil: Stencil, left_over: int, *parameters: Register) -> None:
    gradients, pixels, y, image, height, width, taps, channels = parameters
    element, (taps_down, taps_across) = stencil.element, stencil.size
    vector = element.vector(b.lanes(element))
    tap_stride = round_up(channels, vector.lanes)
    for block in _channel_blocks(b, vector, channels, left_over):
        with b.loop(0, taps_down) as row:
            image_y = _source(b, stencil, 0, y, row, False)
            with b.when(b.compare("ult", image_y, height)), b.loop(0, taps_across) as column:
                sums = [b.variable(0, vector) for _ in block.masks]
                with b.loop(0, pixels) as x:
                    image_x = _source(b, stencil, 1, x, column, False)
                    with b.when(b.compare("ult", image_x, width)):
                        pixel = b.offset(image, element, (image_y * width + image_x) * channels)
                        gradient = b.offset(gradients, element, x * channels)
                        block.add_products(sums, pixel, gradient)
                tap = b.offset(taps, element, (row * taps_across + column) * tap_stride)
                block.store(tap, [earlier + total.value for earlier, total in zip(block.load(tap), sums)])
