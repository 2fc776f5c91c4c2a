"""Computes a convolution straight from the image, if it has one group and no dilation along its rows.

What a pixel sees through one row of taps is a run of consecutive elements of the image, and its neighbour's run starts
a stride later. So one line of the result is a product whose left side is the image itself, as overlapping rows.
"""

from __future__ import annotations

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import Integer
from jitnb.backends.cpu.routines.copies import copy
from jitnb.backends.cpu.routines.epilogues import Epilogue
from jitnb.backends.cpu.routines.geometry import AnyConvolution, PackedWeight, operands_in, stencil_of
from jitnb.backends.cpu.routines.operands import Matrix, Scratch, blocks, each_task, unravel
from jitnb.backends.cpu.routines.rows import fill
from jitnb.backends.cpu.routines.tiles import multiply
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.sizes import ceil_div

_MOST_PIXELS = 1536  # in one product, so that a long signal does not keep Ctrl-C waiting


def emit_forward(b: StepBuilder, step: AnyConvolution) -> None:
    (image, weight, result), stencil, epilogue = operands_in(b, step), stencil_of(step), Epilogue(b, step)
    element, inputs, outputs, (taps_down, taps_across), window = stencil
    weights, (top, left), length = PackedWeight(b, weight, stencil), window.padding, stencil.taps * inputs

    def lines_seen_by(result_lines: Integer) -> Integer:
        return (result_lines - 1) * window.stride[0] + (taps_down - 1) * window.dilation[0] + 1

    line_length, is_padded = (image.width + 2 * left) * inputs, top > 0 or left > 0
    scratch = Scratch(b, element, [weights.size], [lines_seen_by(tuning.BAND_LINES) * line_length if is_padded else 0])
    packed, bands = weights.pack(scratch.shared()[0]), ceil_div(result.height, tuning.BAND_LINES)
    is_threaded = result.batch * result.area * length * (outputs + tuning.PIXEL_OVERHEAD) >= tuning.THREADED_WORK
    with each_task(b, result.batch * bands, is_threaded) as (task, thread):
        index, band = unravel(task, bands)
        y, stop_y = band * result.height // bands, (band + 1) * result.height // bands
        image_lines = image.pixels.at(index * image.area)._replace(row_stride=image.width * inputs)
        first, lines = y * window.stride[0] - top, lines_seen_by(stop_y - y)
        seen = image_lines.at(first)
        if is_padded:
            seen = Matrix(scratch.private(thread)[0], element, line_length)
            fill(b, seen, 1, lines * line_length)
            start, stop = b.maximum(first, 0), b.minimum(first + lines, image.height)
            copy(b, seen.at(start - first, left * inputs), image_lines.at(start), stop - start, image.width * inputs)
        with b.loop(y, stop_y) as line, blocks(b, 0, result.width, _MOST_PIXELS) as (x, pixels):
            overlapping = seen.at((line - y) * window.stride[0])._replace(row_stride=window.stride[1] * inputs)
            pixel = (index * result.height + line) * result.width + x
            multiply(
                b, result.pixels.at(pixel), overlapping.at(x), packed, (pixels, outputs, length),
                panel_stride=weights.panel_stride, runs=(taps_across * inputs, window.dilation[0] * line_length),
            )  # fmt: skip
            epilogue.run(result.pixels.at(pixel), pixel, pixels, 0, outputs)
