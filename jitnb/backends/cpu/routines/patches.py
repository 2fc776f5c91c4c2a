"""Any convolution, or a gradient of one, as products with its *patches*; its driver out.

A patch is all that one pixel of the result sees, laid out as a row, (tap, channel), with zeros for padding. Patches
are made for a few pixels at a time, and never leave the cache.

    result = patches @ weight        weight gradient = patches.T @ gradient        patch gradient = gradient @ weight.T
"""

from __future__ import annotations

from jitnb.backends.cpu.builder import Register
from jitnb.backends.cpu.routines.epilogues import Epilogue
from jitnb.backends.cpu.routines.geometry import AnyConvolution, Stencil, operands_in, stencil_of
from jitnb.backends.cpu.routines.operands import (
    THREADED_WORK,
    Count,
    Matrix,
    Scratch,
    blocks,
    bytes_of,
    call_leaf,
    ceil_div,
    count_on,
    each_block,
    each_task,
    even_block,
    planned_threads,
    round_up,
    share_of,
    spread,
    unravel,
)
from jitnb.backends.cpu.routines.rows import add_rows, fill
from jitnb.backends.cpu.routines.tiles import TALL, multiply, panel_width
from jitnb.backends.cpu.step import StepBuilder

_CHUNK_PIXELS = 8 * TALL
_SUMMED_PIXELS = 128  # in the weight gradient, where pixels are the depth
_LONGEST_PATCH = 768  # a longer one is made some rows of taps at a time


class _Patches:
    def __init__(self, b: StepBuilder, step: AnyConvolution) -> None:
        self.b, self.stencil = b, stencil_of(step)
        self.image, self.weight, self.result = operands_in(b, step)
        self.element, self.inputs, self.outputs, (self.height, width), window = self.stencil
        self.groups, self.pixels = window.groups, self.result.count * self.result.area
        self.row_length, self.length = width * self.inputs, self.stencil.taps * self.inputs
        self.rows_at_once = even_block(self.height, max(_LONGEST_PATCH // self.row_length, 1))
        self.stride = spread(self.element, self.rows_at_once * self.row_length + b.lanes(self.element))
        self.is_threaded = self.pixels * self.groups * self.length * (self.outputs + 16) >= THREADED_WORK

    def in_memory(self, memory: Register) -> Matrix:
        return Matrix(memory, self.element, self.stride)

    def exchange(self, gathers: bool, memory: Register, group: Count, *ranges: Count) -> None:
        """Fill patches from the image, or add them to it. `ranges`: first pixel, pixels, first row of taps, rows."""
        image = self.image.pixels.at(0, group * self.inputs).pointer
        sizes = self.image.height, self.image.width, self.result.height, self.result.width
        settings = (self.stencil._replace(outputs=0), gathers)
        call_leaf(self.b, _exchange, settings, memory, self.stride, image, *sizes, *ranges)

    def results(self, pixel: Count, group: Count) -> Matrix:
        return self.result.pixels.at(pixel, group * self.outputs)


def emit_forward(b: StepBuilder, step: AnyConvolution) -> None:
    patches, epilogue = _Patches(b, step), Epilogue(b, step)
    element, length, outputs = patches.element, patches.length, patches.outputs
    width = min(panel_width(b, element), round_up(outputs, b.lanes(element)))
    panels = ceil_div(outputs, width)
    scratch = Scratch(b, element, [patches.groups * panels * length * width], [_CHUNK_PIXELS * patches.stride])
    packed = Matrix(scratch.shared()[0], element, width)
    with each_task(b, patches.groups * panels, patches.is_threaded) as (task, _):
        group, panel = unravel(task, panels)
        columns = width if outputs % width == 0 else b.minimum(outputs - panel * width, width)
        part = patches.weight.part(0, group * outputs + panel * width, columns)
        part.copy_to(b, packed.at(task * length).pointer, output=1, input=width, tap=patches.inputs * width)
    # A task takes as many panels of the weight as stay in the L2 cache for the next task.
    panels_at_once = even_block(panels, max(b.machine.l2_bytes // 2 // (length * width * bytes_of(element)), 1))
    parts, chunks = ceil_div(panels, panels_at_once), ceil_div(patches.pixels, _CHUNK_PIXELS)
    chunk_pixels = even_block(patches.pixels, _CHUNK_PIXELS, 2)
    with each_task(b, patches.groups * parts * chunks, patches.is_threaded) as (task, thread):
        group, part_index, chunk = unravel(task, parts, chunks)
        pixel, panel = chunk * chunk_pixels, part_index * panels_at_once
        pixels = b.minimum(patches.pixels - pixel, chunk_pixels)
        columns = b.minimum(outputs - panel * width, panels_at_once * width)
        (memory,), out = scratch.private(thread), patches.results(pixel, group).at(0, panel * width)
        with blocks(b, 0, patches.height, patches.rows_at_once) as (row, rows):
            patches.exchange(True, memory, group, pixel, pixels, row, rows)
            weight = packed.at((group * panels + panel) * length + row * patches.row_length)
            multiply(
                b, out, patches.in_memory(memory), weight, (pixels, columns, rows * patches.row_length),
                accumulate=row > 0, panel_stride=length * width, last_width=outputs,
            )  # fmt: skip
        epilogue.run(out, pixel, pixels, group * outputs + panel * width, columns)


def emit_image_gradient(b: StepBuilder, step: AnyConvolution) -> None:
    """Patches overlap, so a task owns a whole image of one group."""
    patches = _Patches(b, step)
    element, inputs, outputs, image = patches.element, patches.inputs, patches.outputs, patches.image
    stride = spread(element, patches.length)
    scratch = Scratch(b, element, [patches.groups * outputs * stride], [_CHUNK_PIXELS * patches.stride])
    packed = Matrix(scratch.shared()[0], element, stride)
    with each_block(b, patches.groups * outputs, 16, patches.is_threaded) as (first, count, _):
        patches.weight.part(0, first, count).copy_to(b, packed.at(first).pointer, output=stride, input=1, tap=inputs)
    with each_task(b, patches.groups * image.count, patches.is_threaded) as (task, thread):
        group, index = unravel(task, image.count)
        (memory,), area = scratch.private(thread), patches.result.area
        fill(b, image.pixels.at(index * image.area, group * inputs), image.area, inputs)
        with (
            blocks(b, 0, patches.height, patches.rows_at_once) as (row, rows),
            blocks(b, 0, area, even_block(area, _CHUNK_PIXELS, 2)) as (start, pixels),
        ):
            pixel, weight = index * area + start, packed.at(group * outputs, row * patches.row_length)
            shape = pixels, rows * patches.row_length, outputs
            multiply(b, patches.in_memory(memory), patches.results(pixel, group), weight, shape)
            patches.exchange(False, memory, group, pixel, pixels, row, rows)


def emit_weight_gradient(b: StepBuilder, step: AnyConvolution) -> None:
    """The pixels are cut into shares, each with a sum of its own, so the result does not depend on who runs which."""
    patches = _Patches(b, step)
    element, length, outputs, groups = patches.element, patches.length, patches.outputs, patches.groups
    share_pixels = share_of(b, patches.pixels, _SUMMED_PIXELS, ceil_div(planned_threads(), groups))
    shares, size = ceil_div(patches.pixels, share_pixels), groups * length * outputs
    scratch = Scratch(b, element, [shares * size], [_SUMMED_PIXELS * patches.stride])
    sums = Matrix(scratch.shared()[0], element, outputs)
    with each_task(b, shares * groups, patches.is_threaded) as (task, thread):
        share, group = unravel(task, groups)
        (memory,), first = scratch.private(thread), share * share_pixels
        with (
            blocks(b, 0, patches.height, patches.rows_at_once) as (row, rows),
            blocks(b, first, b.minimum(first + share_pixels, patches.pixels), _SUMMED_PIXELS) as (pixel, pixels),
        ):
            patches.exchange(True, memory, group, pixel, pixels, row, rows)
            out, shape = sums.at(task * length + row * patches.row_length), (rows * patches.row_length, outputs, pixels)
            by_tap = patches.in_memory(memory).transposed
            multiply(b, out, by_tap, patches.results(pixel, group), shape, accumulate=pixel > first)
    with each_block(b, size, 4096, size * shares > 1 << 14) as (first, count, _):
        add_rows(b, Matrix(sums.pointer, element, size).at(0, first), shares, count)
    parts = ceil_div(outputs, 16)
    with each_task(b, groups * parts, size > 1 << 13) as (task, _):
        group, part_index = unravel(task, parts)
        first = part_index * 16
        part = patches.weight.part(0, group * outputs + first, b.minimum(outputs - first, 16))
        part.copy_from(b, sums.at(group * length, first).pointer, output=1, input=outputs, tap=patches.inputs * outputs)


def _exchange(b: StepBuilder, stencil: Stencil, gathers: bool, *parameters: Register) -> None:
    patches, patch_stride, image, height, width, result_height, result_width, first, pixels, first_row, rows = (
        parameters
    )
    element, inputs, _, (_, taps_across), window = stencil
    channels, lanes = inputs * window.groups, b.lanes(element)
    vector = element.vector(lanes)
    # A row of taps is one run of consecutive elements of the image, or else a run for each tap.
    runs = 1 if window.dilation[1] == window.groups == 1 else taps_across
    run_length = taps_across * inputs // runs
    whole = run_length - run_length % lanes
    tail = b.first_lanes(run_length % lanes, lanes)

    def move(
        patch: Register, line: Register, index: Count, in_patch: Register | None, in_image: Register | None
    ) -> None:
        present = b.load(vector, line, index, in_image)
        if gathers:  # what is stored past a run's end is overwritten by the next run, or falls between patches
            b.store(present, patch, index)
        else:
            b.store(present + b.load(vector, patch, index, in_patch), line, index, in_image)

    def move_run(patch: Register, line: Register, start: Register, limit: Register) -> None:
        """`start` counts elements from the beginning of a line of the image, which has `limit` of them."""
        for is_inside in b.branches((start >= 0) & (start + run_length <= limit)):
            if is_inside:
                with b.loop(0, whole, lanes) as index:
                    move(patch, line, index, None, None)
                if whole < run_length:
                    move(patch, line, whole, tail, tail)
                continue
            with b.loop(0, run_length, lanes) as index:
                in_patch = b.first_lanes(run_length - index, lanes)
                in_line = b.first_lanes(limit - start - index, lanes) & ~b.first_lanes(0 - start - index, lanes)
                move(patch, line, index, in_patch, in_patch & in_line)

    index, y, x = (b.variable(digit) for digit in unravel(first, result_height, result_width))
    with b.loop(0, pixels) as pixel:
        with b.loop(0, rows) as row, b.loop(0, runs) as run:
            image_y = y.value * window.stride[0] + (first_row + row) * window.dilation[0] - window.padding[0]
            start = (x.value * window.stride[1] + run * window.dilation[1] - window.padding[1]) * channels
            line = b.offset(image, element, (index.value * height + image_y) * width * channels + start)
            patch = b.offset(patches, element, pixel * patch_stride + (row * runs + run) * run_length)
            move_run(patch, line, start, b.select(b.compare("ult", image_y, height), width * channels, 0))
        count_on([index, y, x], [result_height, result_width])
