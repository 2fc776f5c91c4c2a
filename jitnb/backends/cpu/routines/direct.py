"""The drivers of a direct convolution and of its gradients, which all come down to the leaves in `boxes.py`.

The image's gradient is a convolution of the result's gradient with the weight turned about. The weight's gradient is
one too, in which the pixels of the result are the taps, and the taps are the pixels.

A task owns a *band* of the pixels and a *part* of the channels, and goes through its band a *chunk* at a time. It packs
only what it needs itself, into a block that fits the L2 cache. So a packed weight never goes out to memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import I64, Integer, Register, Truth
from jitnb.backends.cpu.routines import lookahead
from jitnb.backends.cpu.routines.boxes import LONGEST_RUN, RUN_WORDS, Panels, Side, Tile, multiply_boxes, multiply_list
from jitnb.backends.cpu.routines.copies import copy
from jitnb.backends.cpu.routines.epilogues import Epilogue
from jitnb.backends.cpu.routines.geometry import AnyConvolution, operands_in, stencil_of
from jitnb.backends.cpu.routines.operands import (
    Matrix,
    Scratch,
    blocks,
    bytes_of,
    choose,
    each_task,
    even_block,
    is_constant,
    planned_threads,
    round_up,
    spread,
    unravel,
)
from jitnb.backends.cpu.routines.rows import add_rows
from jitnb.backends.cpu.routines.tiles import TALL, panel_width
from jitnb.backends.cpu.step import StepBuilder
from jitnb.backends.cpu.sweeps import product
from jitnb.loops.routines import ConvolutionImageGradient
from jitnb.loops.sizes import ceil_div, dense_strides

_FEW_COLUMNS = 3  # whose dot products with a short tile's rows fit 16 registers


class Span(NamedTuple):
    first: Integer
    length: Integer

    @property
    def stop(self) -> Integer:
        return self.first + self.length


class _Chunk(NamedTuple):
    pixels: Span  # counted through all the images
    spans: list[Span]  # the same in each dimension, the batch first


class _Driver:
    """The *source* is the image that the taps see, and the *result* the other one."""

    def __init__(self, b: StepBuilder, step: AnyConvolution) -> None:
        self.b, self.stencil, self.is_reversed = b, stencil_of(step), isinstance(step, ConvolutionImageGradient)
        self.source, self.weight, self.result = operands_in(b, step)
        self.element, self.inputs, self.outputs, _, window = self.stencil
        self.window = window
        if self.is_reversed:
            self.source, self.result, self.inputs, self.outputs = self.result, self.source, self.outputs, self.inputs
        self.taps, self.pixels = self.stencil.taps, self.result.batch * self.result.area
        # For each dimension: taps, stride, padding and dilation. The batch is one more, with one tap.
        self.windows = [(1, 1, 0, 1), *zip(self.stencil.size, window.stride, window.padding, window.dilation)]
        # Groups that fit a panel each are done together. Wider ones are separate *families* of panels.
        self.tile = Tile(self.element, min(self.outputs, self.widest_panel()))
        self.families = self.window.groups if self.outputs > self.tile.columns else 1
        self.panel_step = self.inputs if self.window.groups > self.families else 0  # in the source's channels
        self.columns = self.outputs * self.window.groups // self.families
        self.panels, self.width = (
            ceil_div(self.columns, self.tile.columns),
            round_up(self.tile.columns, b.lanes(self.element)),
        )
        self.room = b.machine.l2_bytes // 4 // bytes_of(self.element)
        work = self.families * self.panels * self.width * (self.taps * self.inputs + tuning.PIXEL_OVERHEAD)
        self.is_threaded: Truth = self.pixels >= ceil_div(tuning.THREADED_WORK * 2, work)

    def widest_panel(self) -> int:
        return panel_width(self.b, self.element)

    def cuts(self, most_pixels: int, bands: Integer) -> list[Integer]:
        """Into how many pieces to cut each dimension for the chunks: more than needed, if that evens the bands."""
        least = round_up(ceil_div(self.pixels, most_pixels), bands)
        if not isinstance(least, int) or not isinstance(bands, int) or bands == 1:
            return self._cuts(least)

        def cost(cuts: list[Integer]) -> float:
            chunks = product(cuts)
            starts = [self._chunk(cuts, band * chunks // bands).pixels.first for band in range(bands + 1)]
            return max(map(operator.sub, starts[1:], starts)) + tuning.CHUNK_COST * chunks / bands

        return min((self._cuts(least * more) for more in range(1, 5)), key=cost)

    def _cuts(self, chunks: Integer) -> list[Integer]:
        """For at least so many chunks. The outer dimensions go first, so that a chunk's pixels are consecutive."""
        cuts = []
        for extent in (self.result.batch, *self.result.extents):
            cuts.append(self.b.minimum(chunks, extent))
            chunks = ceil_div(chunks, extent)
        return cuts

    def _chunk(self, cuts: list[Integer], index: Integer) -> _Chunk:
        spans, first = list(map(_share, unravel(index, *cuts[1:]), cuts, (self.result.batch, *self.result.extents))), 0
        for span, extent in zip(spans, (0, *self.result.extents)):
            first = first * extent + span.first
        return _Chunk(Span(first, product([span.length for span in spans])), spans)

    @contextmanager
    def chunks(self, cuts: list[Integer], band: Integer, bands: Integer) -> Iterator[tuple[_Chunk, Truth]]:
        """Each chunk of a band, and whether it is the first."""
        own = _share(band, bands, product(cuts))
        with blocks(self.b, own.first, own.stop, 1) as (index, _):
            yield self._chunk(cuts, index), index <= own.first

    def part(self, index: Integer, parts: Integer) -> Span:
        """Its columns."""
        if is_constant(parts, 1):
            return Span(0, self.columns)
        panels, size = _share(index, parts, self.panels), self.tile.columns
        first, length = panels.first * size, panels.length * size
        return Span(first, self.b.minimum(length, self.columns - first) if self.columns % size else length)

    def first_input(self, family: Integer, columns: Span) -> Integer:
        """The first of the source's channels that these columns are made from."""
        return (columns.first // self.outputs if self.panel_step else family) * self.inputs

    def multiply(
        self, panels: Panels[Integer], columns: Integer, sides: Sequence[Side[Integer]], spacings: Sequence[int]
    ) -> None:
        b, size = self.b, self.tile.columns
        multiply_boxes(b, multiply_list, self.tile, panels._replace(number=columns // size), sides, spacings)
        if self.columns % size:
            with b.when(columns % size > 0):
                weights = b.offset(panels.weights, self.element, columns // size * panels.weight_step)
                last = panels._replace(
                    weights=weights, target=b.offset(panels.target, self.element, columns // size * size)
                )
                multiply_boxes(b, multiply_list, self.tile._replace(columns=self.columns % size), last, sides, spacings)

    def words(self, count: Integer) -> Integer:
        """So many 64-bit words, in elements."""
        return count * (I64.bits // self.element.bits)


def _share(index: Integer, shares: Integer, extent: Integer) -> Span:
    if is_constant(shares, 1) and not isinstance(index, int):  # the index is then 0
        return Span(0, extent)
    if isinstance(extent, int) and isinstance(shares, int) and extent % shares == 0:
        return Span(index * (extent // shares), extent // shares)
    return Span(first := index * extent // shares, (index + 1) * extent // shares - first)


class FilterDriver(_Driver):
    """For the forward pass and the image's gradient."""

    def __init__(self, b: StepBuilder, step: AnyConvolution) -> None:
        super().__init__(b, step)
        self.epilogue, taps, lanes = Epilogue(b, step), self.taps, b.lanes(self.element)
        self.spacings = self.window.stride if self.is_reversed else (1,) * len(self.window.stride)
        self.block = self.input_block()
        # The strides of a packed panel: (output, input, tap).
        self.strides = 1, self.width, self.block * self.width
        if self.outputs <= _FEW_COLUMNS and self.inputs % lanes == self.block % lanes == 0:
            self.tile, self.strides = self.tile._replace(by_dots=True), (taps * self.block, 1, self.block)
        elif self.inputs >= tuning.LONG_TAP and self.weight.strides[1] == taps and not self.is_reversed:
            count, _, *extents = map(b.hint, step.out.shape)
            if not self.repays_slow_packing(count * math.prod(extents)):
                self.strides = 1, taps * self.width, self.width  # from PyTorch's usual layout, one transposition
        self.panel_size = taps * self.block * self.width

    def emit(self) -> None:
        b, fewest_parts = self.b, ceil_div(self.panels, max(self.room // self.panel_size, 1))
        most_panels = ceil_div(self.panels, fewest_parts)
        bands, parts = self._grid(fewest_parts)
        cuts = self.cuts(self.chunk_pixels(most_panels), bands)
        bands, runs = b.minimum(bands, product(cuts)), self.taps * ceil_div(self.block, LONGEST_RUN)
        scratch = Scratch(b, self.element, [], [most_panels * self.panel_size, self.words(runs * RUN_WORDS)])
        with each_task(b, bands * self.families * parts, self.is_threaded) as (task, thread):
            band, family, part = unravel(task, self.families, parts)
            columns, (packed, listed) = self.part(part, parts), scratch.private(thread)
            with blocks(b, 0, self.inputs, self.block) as block:
                self._pack(packed, family, inputs := Span(*block), columns)
                ahead = self._aim_at_next_block(inputs, columns, self.pixels // bands)
                with self.chunks(cuts, band, bands) as (chunk, _):
                    self._convolve(chunk, family, inputs, columns, packed, listed, ahead)

    def repays_slow_packing(self, pixels: int) -> bool:
        return pixels >= tuning.SLOW_PACKING_PIXELS * planned_threads()

    def input_block(self) -> int:
        deepest, lanes = max(min(tuning.MEDIUM, tuning.DEEPEST_TAPS // self.taps), 1), self.b.lanes(self.element)
        return min(even_block(self.inputs, deepest, lanes if deepest >= lanes else 1), self.inputs)

    def chunk_pixels(self, panels: int) -> int:
        """A chunk stays in the cache for the epilogue. But if it has edges, each needs enough pixels to fill tiles."""
        if any(self.window.padding) or (self.is_reversed and self.taps > 1):
            return min(max(self.room // (panels * self.width), 2 * tuning.CHUNK_ROWS), tuning.CHUNK_PIXELS)
        return 2 * tuning.CHUNK_ROWS

    def _grid(self, parts: int) -> tuple[Integer, Integer]:
        """How many bands and parts. Each band packs all the weights, so a few pixels are rather shared by channels."""
        b, sharers = self.b, choose(self.is_threaded, ceil_div(planned_threads(), self.families), 1)
        rounds = b.minimum(self.pixels // (tuning.BAND_PIXELS * sharers), ceil_div(tuning.TASKS_PER_THREAD, parts))
        is_mostly_source = self.source.batch * self.source.area >= 2 * self.taps * self.outputs  # so read it only once
        rounds = b.maximum(rounds, choose(is_mostly_source & (self.pixels >= tuning.CHUNK_ROWS * sharers), 1, 0))
        more_parts = b.minimum(round_up(parts, sharers), self.panels)
        bands = choose(rounds > 0, rounds * sharers, ceil_div(sharers, more_parts))
        return bands, choose(rounds > 0, parts, more_parts)

    def _pack(self, memory: Register, family: Integer, inputs: Span, columns: Span) -> None:
        b, size, (output, input, tap) = self.b, self.tile.columns, self.strides
        with b.loop(0, ceil_div(columns.length, size)) as panel:
            first, packed = columns.first + panel * size, b.offset(memory, self.element, panel * self.panel_size)
            count = b.minimum(self.columns - first, size) if self.columns % size else size
            group, first = (family, first) if self.outputs > size else (first // size, 0)
            if self.is_reversed:
                part = self.weight.part(0, group * self.inputs + inputs.first, inputs.length).part(1, first, count)
                part.copy_to(b, b.offset(packed, self.element, (self.taps - 1) * tap), input, output, -tap)
            else:
                self.weight.part(0, group * self.outputs + first, count).part(1, *inputs).copy_to(
                    b, packed, output, input, tap
                )

    def _aim_at_next_block(self, inputs: Span, columns: Span, pixels: Integer) -> Register | None:
        """Prefetch what will be packed next: further inputs, or else the first ones of the next columns."""
        b, weight, is_last = self.b, self.weight, inputs.stop >= self.inputs
        if self.window.groups > 1 or self.taps * self.inputs * self.outputs <= self.room:
            return None
        column = choose(is_last, columns.stop, columns.first)
        spans = [
            (column, b.minimum(columns.length, self.outputs - column)),
            (choose(is_last, 0, inputs.stop), self.block),
        ]
        rows, along = reversed(spans) if self.is_reversed else spans
        lines = 1 if weight.strides[1] == self.taps else self.taps  # of a channels-last weight, each tap is one
        block = Matrix(weight.part(0, *rows).part(1, *along).pointer, self.element, weight.strides[0] // lines)
        return lookahead.aim(
            b, block, rows[1] * lines, along[1] * self.taps // lines, self.advances_in(pixels, columns)
        )

    def advances_in(self, pixels: Integer, columns: Span) -> Integer:
        """About how often a lookahead advances. The edges have fewer runs, so this errs low."""
        runs = max(self.taps * self.block * 3 // (4 * LONGEST_RUN * math.prod(self.spacings)), 1)
        return pixels // TALL * (columns.length // self.tile.columns) * runs

    def _convolve(
        self,
        chunk: _Chunk,
        family: Integer,
        inputs: Span,
        columns: Span,
        packed: Register,
        listed: Register,
        ahead: Register | None,
    ) -> None:
        b, (pixel, pixels), (output, input, tap) = self.b, chunk.pixels, self.strides
        column, is_last = family * self.outputs + columns.first, inputs.stop >= self.inputs
        advances = self.advances_in(pixels, columns)
        ahead = self.epilogue.aim(pixel, choose(is_last, pixels, 0), column, columns.length, advances, ahead)
        source = self.source.pixels.at(0, self.first_input(family, columns) + inputs.first).pointer
        is_dense = self.window.groups == self.window.dilation[-1] == self.spacings[-1] == 1
        panels = Panels(
            source, packed, self.result.pixels.at(0, column).pointer, listed, 0 if ahead is None else ahead,
            number=1, source_step=self.panel_step, weight_step=self.panel_size, column_step=output,
            run_length=inputs.length, joins_taps=int(is_dense and tap == self.inputs * input),
            source_run_step=1, weight_run_step=input, accumulates=inputs.first,
        )  # fmt: skip
        self.multiply(panels, columns.length, list(self._sides(chunk)), (1, *self.spacings))
        with b.when(is_last):
            self.epilogue.run(self.result.pixels.at(pixel, column), pixel, pixels, column, columns.length)

    def _sides(self, chunk: _Chunk) -> Iterator[Side[Integer]]:
        size = 1, *self.stencil.size
        steps = zip(self.result.strides, self.source.strides, (self.strides[2] * step for step in dense_strides(size)))
        extents = self.source.batch, *self.source.extents
        for span, extent, (taps, stride, padding, dilation), step in zip(chunk.spans, extents, self.windows, steps):
            motion = stride, padding, dilation, 1
            if self.is_reversed:
                motion = 1, (taps - 1) * dilation - padding, dilation, stride // math.gcd(stride, dilation)
            yield Side(span.first, span.stop, extent, taps, *motion, *step)


class WeightGradientDriver(_Driver):
    """A task sums a *block* of the weight, with a row for each (input, tap), over its band.

    Each band has sums of its own, so the result does not depend on which thread runs what.
    """

    def __init__(self, b: StepBuilder, step: AnyConvolution) -> None:
        super().__init__(b, step)
        parts = ceil_div(self.panels, max(tuning.SUMMED_COLUMNS // self.width, 1))
        self.widest = ceil_div(self.panels, parts) * self.width
        rows = max(tuning.SUMMED_ROWS // self.taps, 1)
        self.block = min(even_block(self.inputs, min(rows, tuning.MEDIUM), 8 if rows >= 8 else 1), self.inputs)
        self.places = self.families, parts, ceil_div(self.inputs, self.block)
        count, threads = math.prod(self.places), planned_threads()
        wanted = 1 if count >= tuning.TASKS_PER_THREAD * threads else threads // math.gcd(count, threads)
        bands = choose(self.is_threaded, b.minimum(wanted, ceil_div(self.pixels, tuning.SUMMED_PIXELS // 2)), 1)
        self.pieces = self.cuts(tuning.SUMMED_PIXELS, bands)
        self.bands = b.minimum(bands, product(self.pieces))
        self.spans = list(map(ceil_div, (self.result.batch, *self.result.extents), self.pieces))
        # What a chunk sees of the source is packed with a row for each channel, so that a run stays in few cache lines.
        *outer, lines, across = (seen.length for seen in self._seen([Span(0, span) for span in self.spans]))
        plane = (lines - 1) * self.source.width + across
        self.packed_strides = [*(product([*outer[n + 1 :], plane]) for n in range(len(outer))), self.source.width, 1]
        self.channel_stride = spread(self.element, product([*outer, plane]))

    def emit(self) -> None:
        b, element, bands, count = self.b, self.element, self.bands, math.prod(self.places)
        size, is_shared = self.block * self.taps * self.widest, not is_constant(bands, 1)
        runs = product([*self.spans[:-1], ceil_div(self.spans[-1], LONGEST_RUN)])
        channels = (self.widest // self.width - 1) * self.panel_step + self.block
        private = [product(self.spans) * self.widest, channels * self.channel_stride, self.words(runs * RUN_WORDS)]
        scratch = Scratch(b, element, [bands * count * size * is_shared], [0 if is_shared else size, *private])
        with each_task(b, bands * count, self.is_threaded) as (task, thread):
            place, (own, *memory) = self._place(unravel(task, count)[1]), scratch.private(thread)
            sums = b.offset(scratch.shared()[0], element, task * size) if is_shared else own
            with self.chunks(self.pieces, task // count, bands) as (chunk, is_first):
                self._correlate(chunk, *place, sums, memory, is_first)
            if not is_shared:
                self._store(*place, sums)
        if is_shared:
            pieces = ceil_div(self.block, tuning.COPIED_INPUTS)
            with each_task(b, count * pieces, bands * count * size >= tuning.THREADED_COPY) as (task, _):
                index, piece = unravel(task, pieces)
                (family, columns, inputs), first = self._place(index), piece * tuning.COPIED_INPUTS
                length, row = b.minimum(inputs.length - first, tuning.COPIED_INPUTS), self.taps * self.widest
                of_bands = Matrix(scratch.shared()[0], element, count * size).moved(index * size + first * row)
                with b.when(length > 0):
                    add_rows(b, of_bands, bands, length * row)
                    self._store(family, columns, Span(inputs.first + first, length), of_bands.pointer)

    def _place(self, index: Integer) -> tuple[Integer, Span, Span]:
        """Of a block: its family, columns and inputs."""
        (family, part, which), block = unravel(index, *self.places[1:]), self.block
        length = self.b.minimum(self.inputs - which * block, block) if self.inputs % block else block
        return family, self.part(part, self.places[1]), Span(which * block, length)

    def _seen(self, spans: list[Span]) -> Iterator[Span]:
        """The places of the source that these of the result see, with the padding."""
        for span, (taps, stride, padding, dilation) in zip(spans, self.windows):
            yield Span(span.first * stride - padding, (span.length - 1) * stride + (taps - 1) * dilation + 1)

    def _pack_source(self, memory: Register, seen: list[Span], channels: Span) -> None:
        """A plane at a time, as one stretch from the first pixel that is seen to the last."""
        b, source = self.b, self.source
        *outer, (top, bottom), (left, right) = (
            (b.maximum(span.first, 0), b.minimum(span.stop, extent))
            for span, extent in zip(seen, (source.batch, *source.extents))
        )
        with ExitStack() as loops:
            loops.enter_context(b.when((top < bottom) & (left < right)))
            corner = [*(loops.enter_context(b.loop(*limits)) for limits in outer), top, left]
            of = source.pixels.at(0, channels.first).moved(sum(map(operator.mul, corner, source.strides)))
            start = sum((place - span.first) * step for place, span, step in zip(corner, seen, self.packed_strides))
            to = Matrix(memory, self.element, self.channel_stride).moved(start)
            copy(b, to, of.transposed, channels.length, (bottom - top - 1) * source.width + right - left)

    def _correlate(
        self,
        chunk: _Chunk,
        family: Integer,
        columns: Span,
        inputs: Span,
        sums: Register,
        memory: list[Register],
        is_first: Truth,
    ) -> None:
        b, (pixel, pixels), size = self.b, chunk.pixels, self.tile.columns
        (packed, channels, listed), seen = memory, list(self._seen(chunk.spans))
        gradients = self.result.pixels.at(pixel, family * self.outputs + columns.first)
        read, panel_step = gradients, size
        if self.result.strides[-1] > tuning.SUMMED_COLUMNS:  # or else the lines of a panel lie close enough as they are
            read, panel_step = Matrix(packed, self.element, self.width), pixels * self.width
            with blocks(b, 0, columns.length, size) as (column, length):
                copy(b, read.moved(column // size * panel_step), gradients.at(0, column), pixels, length)
        others = (columns.length // size - 1) * self.panel_step if self.panel_step else 0
        taken = Span(self.first_input(family, columns) + inputs.first, others + inputs.length)
        self._pack_source(channels, seen, taken)
        advances = ceil_div(inputs.length * self.taps, TALL) * ceil_div(columns.length, size) * chunk.spans[-2].length
        ahead = lookahead.aim(b, gradients.at(pixels), pixels, columns.length, advances)
        scale = math.prod(self.window.stride)  # about so many of the source's pixels go to one of the result
        following = self.source.pixels.at((pixel + pixels) * scale, taken.first)
        ahead = lookahead.aim(b, following, pixels * scale + self.source.width, taken.length, advances, ahead)
        corner = sum(span.first * step for span, step in zip(seen[1:], self.packed_strides[1:]))
        panels = Panels(
            b.offset(channels, self.element, 0 - corner), read.pointer, sums, listed, ahead,
            number=1, source_step=self.panel_step * self.channel_stride, weight_step=panel_step, column_step=1,
            run_length=1, joins_taps=1, source_run_step=self.window.stride[-1], weight_run_step=read.row_stride,
            accumulates=choose(is_first, 0, 1),
        )  # fmt: skip
        tap_steps = (self.widest * step for step in dense_strides((1, *self.stencil.size)))
        pixel_steps = (product([*self.result.extents[n:], read.row_stride]) for n in range(len(seen)))
        first, *steps = zip(tap_steps, self.packed_strides, pixel_steps)
        # The outermost dimension has the input channels for places, and the images for taps.
        motion, whole = (self.channel_stride, 0, first[1], 1), inputs.length * self.channel_stride
        sides = [Side(0, inputs.length, whole, chunk.spans[0].length, *motion, first[0], 1, first[2])]
        for span, view, extent, (taps, stride, _, dilation), step in zip(
            chunk.spans[1:], seen[1:], self.source.extents, self.windows[1:], steps
        ):
            sides.append(Side(0, taps, extent, span.length, dilation, 0 - view.first, stride, 1, *step))
        self.multiply(panels, columns.length, sides, (1,) * len(sides))

    def _store(self, family: Integer, columns: Span, inputs: Span, sums: Register) -> None:
        part = self.weight.part(0, family * self.outputs + columns.first, columns.length).part(1, *inputs)
        part.copy_from(self.b, sums, 1, self.taps * self.widest, self.widest)
