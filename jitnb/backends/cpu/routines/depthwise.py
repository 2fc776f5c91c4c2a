"""The drivers of a depthwise convolution, which has one channel in each group, and of its gradients.

There is no product of matrices here. The lanes of a vector are channels, and each leaf does one line of pixels, a few
at a time, so that a pixel that is loaded once serves every tap that sees it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import Integer, Register, Truth, Type
from jitnb.backends.cpu.routines.epilogues import Epilogue
from jitnb.backends.cpu.routines.geometry import AnyConvolution, Images, Stencil, operands_in, stencil_of
from jitnb.backends.cpu.routines.operands import (
    Matrix,
    Scratch,
    call_leaf,
    each_block,
    each_task,
    even_block,
    planned_threads,
    round_up,
    share_of,
    unravel,
)
from jitnb.backends.cpu.routines.rows import add_rows, fill
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import ConvolutionImageGradient
from jitnb.loops.sizes import ceil_div


class _LineLayout(NamedTuple):
    """What a leaf is specialised to. The *target* is the line that it walks, and the *source* what the taps see."""

    element: Type
    rows: int  # of taps
    stride: int  # this and the next two are downwards
    padding: int
    dilation: int
    is_reversed: bool  # the source is the convolution's result, and the target its image
    span: int  # target pixels at a time
    source_span: int  # how far the source moves from one span to the next
    links: tuple[tuple[int, int, int], ...]  # in a span and a row of taps: (source pixel, tap, target pixel)
    taps_across: int
    is_masked: bool
    is_whole: bool  # the span is the whole line, and no link leaves the source


def _layout(b: StepBuilder, stencil: Stencil, source: Images, target: Images, is_reversed: bool) -> _LineLayout:
    window, (rows, taps_across) = stencil.window, stencil.size
    stride, padding, dilation = window.stride[1], window.padding[1], window.dilation[1]
    multiple = stride if is_reversed else 1
    width = target.width if isinstance(target.width, int) else 8
    is_whole = isinstance(source.width, int) and isinstance(target.width, int) and width <= tuning.WHOLE_LINE
    span = width if is_whole else even_block(width, 8, multiple)
    pairs = [(tap * dilation - padding, tap, x) for tap in range(taps_across) for x in range(span)]
    if is_reversed:
        links = [((x - shift) // stride, tap, x) for shift, tap, x in pairs if (x - shift) % stride == 0]
    else:
        links = [(x * stride + shift, tap, x) for shift, tap, x in pairs]
    links = sorted(link for link in links if not is_whole or 0 <= link[0] < source.width)
    downwards = window.stride[0], window.padding[0], window.dilation[0]
    spans = span, span // stride if is_reversed else span * stride
    is_masked = window.groups % b.lanes(stencil.element) != 0
    return _LineLayout(
        stencil.element, rows, *downwards, is_reversed, *spans, tuple(links), taps_across, is_masked, is_whole
    )


def emit_filter(b: StepBuilder, step: AnyConvolution) -> None:
    """The forward pass, or the image's gradient."""
    (source, weight, target), stencil, epilogue = operands_in(b, step), stencil_of(step), Epilogue(b, step)
    is_reversed = isinstance(step, ConvolutionImageGradient)
    if is_reversed:
        source, target = target, source
    channels, layout = step.window.groups, _layout(b, stencil, source, target, is_reversed)
    stride = round_up(channels, b.lanes(stencil.element))
    (taps,) = Scratch(b, stencil.element, [stencil.taps * stride], []).shared()
    weight.copy_to(b, taps, output=1, input=0, tap=stride)
    with each_task(b, target.batch * target.height, _is_threaded(target, stencil)) as (line, _):
        call_leaf(b, _filter_line, (layout,), *_line_arguments(source, target, line), taps)
        b.count_leaf()
        epilogue.run(target.pixels.at(line * target.width), line * target.width, target.width, 0, channels)


def emit_weight_gradient(b: StepBuilder, step: AnyConvolution) -> None:
    """The lines are cut into shares, each with sums of its own."""
    (image, weight, result), stencil = operands_in(b, step), stencil_of(step)
    element, lines, layout = stencil.element, result.batch * result.height, _layout(b, stencil, image, result, False)
    stride, share_lines = round_up(step.window.groups, b.lanes(element)), share_of(b, lines, 4, 4 * planned_threads())
    shares, size = ceil_div(lines, share_lines), stencil.taps * stride
    sums = Matrix(Scratch(b, element, [shares * size], []).shared()[0], element, size)
    with each_block(b, lines, share_lines, _is_threaded(result, stencil)) as (first, count, _):
        taps = sums.at(first // share_lines)
        fill(b, taps, 1, size)
        with b.loop(first, first + count) as line:
            call_leaf(b, _correlate_line, (layout,), *_line_arguments(image, result, line), taps.pointer)
            b.count_leaf()
    add_rows(b, sums, shares, size)
    weight.copy_from(b, sums.pointer, output=1, input=0, tap=stride)


def _is_threaded(images: Images, stencil: Stencil) -> Truth:
    return images.batch * images.area * max(stencil.window.groups, 16) >= tuning.THREADED_COPY


def _line_arguments(source: Images, target: Images, line: Integer) -> list[Integer]:
    index, y = unravel(line, target.height)
    sources, targets = source.pixels.at(index * source.area), target.pixels.at(line * target.width)
    return [sources.pointer, source.height, source.width, targets.pointer, target.width, y, targets.row_stride]


class _LineSpan(NamedTuple):
    first: Integer  # target pixel
    source: Integer  # the source pixel that its links count from
    is_inside: bool  # it reaches past the end of neither line, so no address needs a check


class _Line:
    """The loops and addresses of a leaf."""

    def __init__(self, b: StepBuilder, layout: _LineLayout, parameters: tuple[Register, ...]) -> None:
        self.b, self.layout, self.vector = b, layout, layout.element.vector(b.lanes(layout.element))
        self.sources, self.height, self.width, self.targets, self.pixels, self.y, self.channels, self.taps = parameters
        # Stand-ins for the pixels beyond an edge: one to read, and one to write.
        self.zeros, self.spare = (b.stack(layout.element, self.vector.lanes) for _ in range(2))
        b.store(b.constant(0, self.vector), self.zeros)

    def spans(self) -> Iterator[_LineSpan]:
        """`for span in line.spans()` writes a loop, with its body once for the inside and once for the ends."""
        b, layout = self.b, self.layout
        if layout.is_whole:
            yield _LineSpan(0, 0, True)
            return
        with b.loop(0, ceil_div(self.pixels, layout.span)) as index:
            first, source = index * layout.span, index * layout.source_span
            sees_pixels = (source + layout.links[0][0] >= 0) & (source + layout.links[-1][0] < self.width)
            for is_inside in b.branches(sees_pixels & (first + layout.span <= self.pixels)):
                yield _LineSpan(first, source, is_inside)

    @contextmanager
    def channel_vectors(self) -> Iterator[tuple[Register, Register | None]]:
        b, lanes = self.b, self.vector.lanes
        with b.loop(0, self.channels, lanes) as channel:
            yield channel, b.first_lanes(self.channels - channel, lanes) if self.layout.is_masked else None

    @contextmanager
    def tap_rows(self, channel: Register) -> Iterator[tuple[list[Register], Register]]:
        """For each row of taps that sees the source: where those taps are, and the line that they see."""
        b, layout, stride = self.b, self.layout, round_up(self.channels, self.vector.lanes)
        with b.loop(0, layout.rows) as row:
            shift = row * layout.dilation - layout.padding
            y = self.y * layout.stride + shift
            if layout.is_reversed:
                scaled = self.y - shift
                y = b.select((scaled >= 0) & (scaled % layout.stride < 1), scaled // layout.stride, -1)
            with b.when(b.compare("ult", y, self.height)):
                taps = Matrix(self.taps, layout.element, stride).at(row * layout.taps_across, channel)
                line = b.offset(self.sources, layout.element, y * self.width * self.channels + channel)
                yield taps.row_starts(layout.taps_across), line

    def address(self, line: Register, first: Integer, x: int, limit: Register, beyond: Register | None) -> Register:
        """Of the pixel `first + x` in a line of `limit` pixels. `beyond` stands in for it, if it may be outside."""
        pointer = Matrix(line, self.layout.element, self.channels).at(first).at(x).pointer
        return pointer if beyond is None else self.b.select(self.b.compare("ult", first + x, limit), pointer, beyond)

    def target_addresses(self, span: _LineSpan, channel: Register, beyond: Register) -> list[Register]:
        line, stand_in = self.b.offset(self.targets, self.layout.element, channel), None if span.is_inside else beyond
        return [self.address(line, span.first, x, self.pixels, stand_in) for x in range(self.layout.span)]

    def links(self, line: Register, span: _LineSpan, mask: Register | None) -> Iterator[tuple[Register, int, int]]:
        """`_LineLayout.links`, with each source pixel loaded."""
        for x, links in itertools.groupby(self.layout.links, key=lambda link: link[0]):
            address = self.address(line, span.source, x, self.width, None if span.is_inside else self.zeros)
            pixel = self.b.load(self.vector, address, 0, mask)
            yield from ((pixel, tap, target) for _, tap, target in links)


def _filter_line(b: StepBuilder, layout: _LineLayout, *parameters: Register) -> None:
    line = _Line(b, layout, parameters)
    for span in line.spans():
        with line.channel_vectors() as (channel, mask):
            sums = [b.variable(0, line.vector) for _ in range(layout.span)]
            with line.tap_rows(channel) as (taps, sources):
                weights = [b.load(line.vector, tap, 0, mask) for tap in taps]
                for pixel, tap, x in line.links(sources, span, mask):
                    sums[x].value = b.fma(pixel, weights[tap], sums[x].value)
            for total, address in zip(sums, line.target_addresses(span, channel, line.spare)):
                b.store(total.value, address, 0, mask)


def _correlate_line(b: StepBuilder, layout: _LineLayout, *parameters: Register) -> None:
    line, copies = _Line(b, layout, parameters), 2 if layout.taps_across * 3 <= b.machine.registers else 1
    with line.channel_vectors() as (channel, mask), line.tap_rows(channel) as (taps, sources):
        # Two sums for each tap if they fit the registers, so that fewer wait for one another.
        sums = [[b.variable(0, line.vector) for _ in range(copies)] for _ in taps]
        for span in line.spans():
            addresses = line.target_addresses(span, channel, line.zeros)
            gradients = [b.load(line.vector, address, 0, mask) for address in addresses]
            for pixel, tap, x in line.links(sources, span, mask):
                total = sums[tap][x % copies]
                more = b.fma(pixel, gradients[x], total.value)
                # A zero that stands in for a gradient past the line's end would turn an infinite pixel into NaN.
                total.value = b.select(span.is_inside or span.first + x < line.pixels, more, total.value)
        for address, totals in zip(taps, sums):
            b.store(sum((total.value for total in totals), b.load(line.vector, address)), address)
