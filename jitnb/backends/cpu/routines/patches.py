"""Computes any convolution, or a gradient of one, as matrix products with its *patches* (the im2col method).

A patch is all that one pixel of the result sees, laid out as a row, (tap, channel), with zeros for padding. Patches
are made for a few pixels at a time, and never leave the cache.

    result = patches @ weight        weight gradient = patches.T @ gradient        patch gradient = gradient @ weight.T
"""

from __future__ import annotations

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import I32, I64, Integer, Register
from jitnb.backends.cpu.routines.epilogues import Epilogue
from jitnb.backends.cpu.routines.geometry import AnyConvolution, PackedWeight, Stencil, operands_in, stencil_of
from jitnb.backends.cpu.routines.operands import (
    Matrix,
    Scratch,
    blocks,
    bytes_of,
    call_leaf,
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
from jitnb.backends.cpu.routines.tiles import TALL, cost_per_step, multiply
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.sizes import ceil_div

_Span = tuple[Integer, Integer]


class _PatchMaker:
    def __init__(self, b: StepBuilder, step: AnyConvolution) -> None:
        self.b, self.stencil = b, stencil_of(step)
        self.image, self.weight, self.result = operands_in(b, step)
        self.element, self.inputs, self.outputs, (self.height, width), window = self.stencil
        self.groups, self.pixels = window.groups, self.result.batch * self.result.area
        self.row_length, self.length = width * self.inputs, self.stencil.taps * self.inputs
        self.rows_at_once = even_block(self.height, max(tuning.LONGEST_PATCH // self.row_length, 1))
        self.stride = spread(self.element, self.rows_at_once * self.row_length + b.lanes(self.element))
        # As many pixels as keep their patches in the L1 cache, within reason.
        fitting = b.machine.l1_bytes // 2 // (self.stride * bytes_of(self.element))
        self.chunk = min(max(fitting // TALL, 8), 24) * TALL
        self.is_threaded = (
            self.pixels * self.groups * self.length * (self.outputs + tuning.PIXEL_OVERHEAD) >= tuning.THREADED_WORK
        )

    def in_memory(self, memory: Register) -> Matrix:
        return Matrix(memory, self.element, self.stride)

    def exchange(
        self, memory: Register, group: Integer, pixels: _Span, tap_rows: _Span, added_to: _Span | None = None
    ) -> None:
        """Fill the patches of these pixels from the image; or add them to the range of its lines that is given."""
        image = self.image.pixels.at(0, group * self.inputs).pointer
        sizes = self.image.height, self.image.width, self.result.height, self.result.width
        settings, lines = (self.stencil._replace(outputs=0), added_to is None), added_to or (0, self.image.height)
        call_leaf(self.b, _exchange, settings, memory, self.stride, image, *sizes, *pixels, *tap_rows, *lines)

    def results(self, pixel: Integer, group: Integer) -> Matrix:
        return self.result.pixels.at(pixel, group * self.outputs)


def emit_forward(b: StepBuilder, step: AnyConvolution) -> None:
    patches, epilogue = _PatchMaker(b, step), Epilogue(b, step)
    element, length, outputs = patches.element, patches.length, patches.outputs
    weights = PackedWeight(b, patches.weight, patches.stencil)
    width, panels = weights.width, weights.panels
    scratch = Scratch(b, element, [weights.size], [patches.chunk * patches.stride])
    packed = weights.pack(scratch.shared()[0])
    # A task takes as many panels of the weight as stay in the L2 cache for the next task.
    panels_at_once = even_block(panels, max(b.machine.l2_bytes // 2 // (length * width * bytes_of(element)), 1))
    parts, chunks = ceil_div(panels, panels_at_once), ceil_div(patches.pixels, patches.chunk)
    chunk_pixels = even_block(patches.pixels, patches.chunk, 2)
    with each_task(b, patches.groups * parts * chunks, patches.is_threaded) as (task, thread):
        _, group, part, chunk = unravel(task, patches.groups, parts, chunks)
        pixel, panel = chunk * chunk_pixels, part * panels_at_once
        pixels = b.minimum(patches.pixels - pixel, chunk_pixels)
        columns = b.minimum(outputs - panel * width, panels_at_once * width)
        (memory,), out = scratch.private(thread), patches.results(pixel, group).at(0, panel * width)
        with blocks(b, 0, patches.height, patches.rows_at_once) as (row, rows):
            patches.exchange(memory, group, (pixel, pixels), (row, rows))
            weight = packed.at((group * panels + panel) * length + row * patches.row_length)
            multiply(
                b, out, patches.in_memory(memory), weight, (pixels, columns, rows * patches.row_length),
                accumulate=row > 0, panel_stride=length * width, last_width=outputs,
            )  # fmt: skip
        epilogue.run(out, pixel, pixels, group * outputs + panel * width, columns)


def emit_image_gradient(b: StepBuilder, step: AnyConvolution) -> None:
    """Patches overlap, so a task owns a band of one image's lines, or all of them, and adds only to those."""
    patches = _PatchMaker(b, step)
    element, inputs, outputs, image = patches.element, patches.inputs, patches.outputs, patches.image
    stride, window = spread(element, patches.length), step.window
    scratch = Scratch(b, element, [patches.groups * outputs * stride], [patches.chunk * patches.stride])
    packed = Matrix(scratch.shared()[0], element, stride)
    with each_block(b, patches.groups * outputs, tuning.COPIED_OUTPUTS, patches.is_threaded) as (first, count, _):
        patches.weight.part(0, first, count).copy_to(b, packed.at(first).pointer, output=stride, input=1, tap=inputs)
    bands = b.minimum(ceil_div(planned_threads(), patches.groups * image.batch), image.height)
    with each_task(b, patches.groups * image.batch * bands, patches.is_threaded) as (task, thread):
        group, index, band = unravel(task, image.batch, bands)
        (memory,), result = scratch.private(thread), patches.result
        top, bottom = band * image.height // bands, (band + 1) * image.height // bands
        owned = image.pixels.at(index * image.area + top * image.width, group * inputs)
        fill(b, owned, (bottom - top) * image.width, inputs)
        # The lines of the result that see the band.
        reach = (patches.height - 1) * window.dilation[0] - window.padding[0]
        first_line = ceil_div(b.maximum(top - reach, 0), window.stride[0])
        stop_line = b.minimum(ceil_div(bottom + window.padding[0], window.stride[0]), result.height)
        first, stop = ((index * result.height + line) * result.width for line in (first_line, stop_line))
        with (
            blocks(b, 0, patches.height, patches.rows_at_once) as (row, rows),
            blocks(b, first, stop, even_block(result.area, patches.chunk, 2)) as (pixel, pixels),
        ):
            weight = packed.at(group * outputs, row * patches.row_length)
            shape = pixels, rows * patches.row_length, outputs
            multiply(b, patches.in_memory(memory), patches.results(pixel, group), weight, shape)
            patches.exchange(memory, group, (pixel, pixels), (row, rows), added_to=(top, bottom))


def emit_weight_gradient(b: StepBuilder, step: AnyConvolution) -> None:
    """The pixels are cut into shares, each with a sum of its own, so the result does not depend on who runs which."""
    patches = _PatchMaker(b, step)
    element, length, outputs, groups = patches.element, patches.length, patches.outputs, patches.groups
    share_pixels = share_of(b, patches.pixels, tuning.SUMMED_PIXELS, ceil_div(planned_threads(), groups))
    shares, size = ceil_div(patches.pixels, share_pixels), groups * length * outputs
    scratch = Scratch(b, element, [shares * size], [tuning.SUMMED_PIXELS * patches.stride])
    (memory,) = scratch.shared()
    # Vectors run along the outputs, or along the patch if that leaves fewer lanes idle.
    is_by_output = cost_per_step(b, element, length, outputs) <= cost_per_step(b, element, outputs, length)
    sums = Matrix(memory, element, outputs, 1) if is_by_output else Matrix(memory, element, 1, length)
    with each_task(b, shares * groups, patches.is_threaded) as (task, thread):
        share, group = unravel(task, groups)
        (memory,), first = scratch.private(thread), share * share_pixels
        with (
            blocks(b, 0, patches.height, patches.rows_at_once) as (row, rows),
            blocks(b, first, b.minimum(first + share_pixels, patches.pixels), tuning.SUMMED_PIXELS) as (pixel, pixels),
        ):
            patches.exchange(memory, group, (pixel, pixels), (row, rows))
            out, taps = sums.moved(task * length * outputs).at(row * patches.row_length), rows * patches.row_length
            seen, gradients = patches.in_memory(memory), patches.results(pixel, group)
            if is_by_output:
                multiply(b, out, seen.transposed, gradients, (taps, outputs, pixels), accumulate=pixel > first)
            else:
                multiply(
                    b, out.transposed, gradients.transposed, seen, (outputs, taps, pixels), accumulate=pixel > first
                )
    with each_block(b, size, 4096, size >= tuning.THREADED_COPY) as (first, count, _):
        add_rows(b, Matrix(sums.pointer, element, size).at(0, first), shares, count)
    parts = ceil_div(outputs, tuning.COPIED_OUTPUTS)
    with each_task(b, groups * parts, size >= tuning.THREADED_COPY) as (task, _):
        group, index = unravel(task, parts)
        first, source = index * tuning.COPIED_OUTPUTS, sums.moved(group * length * outputs)
        part = patches.weight.part(0, group * outputs + first, b.minimum(outputs - first, tuning.COPIED_OUTPUTS))
        strides = (1, outputs, patches.inputs * outputs) if is_by_output else (length, 1, patches.inputs)
        part.copy_from(b, source.at(0, first).pointer, *strides)


def _exchange(b: StepBuilder, stencil: Stencil, gathers: bool, *parameters: Register) -> None:
    patches, patch_stride, image, height, width, result_height, result_width, first, pixels, *rest = parameters
    element, inputs, _, (_, taps_across), window = stencil
    channels, (first_row, rows, top, bottom) = inputs * window.groups, rest
    # A row of taps is one run of consecutive elements of the image, or else a run for each tap.
    runs = 1 if window.dilation[1] == window.groups == 1 else taps_across
    run_taps = taps_across // runs
    run_length = run_taps * inputs
    lanes = min(b.lanes(element), max(1 << (run_length - 1).bit_length(), 2))
    vector, whole = element.vector(lanes), run_length - run_length % lanes

    def move(patch: Register, source: Register, index: Integer, mask: Register | None) -> None:
        present = b.load(vector, source, index, mask)
        if gathers:  # what is stored past a run's end is overwritten by the next run, or falls between patches
            b.store(present, patch, index)
        else:
            b.store(present + b.load(vector, patch, index), source, index, mask)

    def move_runs(
        patch_zero: Register, line: Register, limit: Register, shift: Integer, xs: tuple[Integer, Integer]
    ) -> None:
        """One run of each pixel in `range(*xs)`. The image's line has `limit` pixels, and x = 0 looks at `shift`."""
        stride = window.stride[1]
        inner_start = b.minimum(b.maximum(ceil_div(b.maximum(0 - shift, 0), stride), xs[0]), xs[1])
        inner_stop = ceil_div(b.maximum(limit - shift - run_taps + 1, 0), stride)
        inner_stop = b.minimum(b.maximum(inner_stop, inner_start), xs[1])

        def places(x: Register) -> tuple[Register, Register]:
            return b.offset(patch_zero, element, x * patch_stride), b.offset(
                line, element, (x * stride + shift) * channels
            )

        with b.loop(inner_start, inner_stop) as x:
            with blocks(b, 0, whole, lanes) as (index, _):
                move(*places(x), index, None)
            if whole < run_length:
                move(*places(x), whole, b.first_lanes(run_length - whole, lanes))
        with b.loop(xs[0], xs[1] - (inner_stop - inner_start)) as outer:  # those that see padding
            x = b.select(outer < inner_start, outer, outer + (inner_stop - inner_start))
            start = b.convert("trunc", (x * stride + shift) * channels, I32)
            with blocks(b, 0, round_up(run_length, lanes), lanes) as (index, _):
                in_run = b.constant(range(lanes), I32.vector(lanes)) + b.convert("trunc", b.typed(index, I64), I32)
                is_in_line = b.compare("ult", in_run + start, b.convert("trunc", limit * channels, I32))
                move(*places(x), index, (in_run < run_length) & is_in_line)

    with b.loop(first // result_width, ceil_div(first + pixels, result_width)) as result_line:
        index, y = unravel(result_line, result_height)
        before = first - result_line * result_width
        xs = b.maximum(before, 0), b.minimum(before + pixels, result_width)
        with b.loop(0, rows) as row, blocks(b, 0, runs, 1) as (run, _):
            image_y = y * window.stride[0] + (first_row + row) * window.dilation[0] - window.padding[0]
            line = b.offset(image, element, (index * height + image_y) * width * channels)
            patch_zero = b.offset(patches, element, (row * runs + run) * run_length - before * patch_stride)
            limit = b.select((image_y >= top) & (image_y < bottom), width, 0)
            move_runs(patch_zero, line, limit, run * window.dilation[1] - window.padding[1], xs)
