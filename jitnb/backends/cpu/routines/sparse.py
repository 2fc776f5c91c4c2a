"""A direct convolution that skips the zeros of its source, which are more than half of what a ReLU gives.

The leaf takes one pixel at a time, and holds its sums for a panel of outputs in registers. It makes a bit mask of the
inputs that are not zero, and adds a row of weights for each set bit. So every multiply-add loads a vector of weights,
and those must come from the L1 cache: all the pixels pass by one run of them before the next run is begun.

No sum changes, since zero times a finite weight adds nothing. A run with any other weight is multiplied in full.
"""

from __future__ import annotations

from collections.abc import Sequence

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import BOOL, I64, Integer, Register, StackVariable, Type
from jitnb.backends.cpu.routines import lookahead
from jitnb.backends.cpu.routines.boxes import (
    LISTED_PIXELS,
    LONGEST_RUN,
    RUN_WORDS,
    Panels,
    Side,
    Tile,
    multiply_boxes,
    panels_at,
)
from jitnb.backends.cpu.routines.direct import FilterDriver, Span
from jitnb.backends.cpu.routines.geometry import AnyConvolution, stencil_of
from jitnb.backends.cpu.routines.operands import LINE_BYTES, blocks, bytes_of, even_block, unravel
from jitnb.backends.cpu.step import StepBuilder

_VECTORS = 8  # of sums: enough to hide the latency of a multiply-add
_LEAD = 2  # pixels by which the masks are ahead. The list repeats its last pixel for one more than that


def can_skip_zeros(b: StepBuilder, step: AnyConvolution) -> bool:
    """It has been timed only with 256-bit vectors. With wider ones, a run's weights would fill the L1 cache."""
    _, inputs, outputs, _, window = stencil = stencil_of(step)
    has_whole_runs = inputs % LONGEST_RUN == outputs % LONGEST_RUN == 0 and window.groups == 1
    return step.is_sparse and b.machine.vector_bytes == 32 and has_whole_runs and stencil.taps <= tuning.SPARSE_RUNS


class SparseDriver(FilterDriver):
    def widest_panel(self) -> int:
        return _VECTORS * self.b.lanes(self.element)

    def repays_slow_packing(self, pixels: int) -> bool:
        return False  # the weights are read from the L1 cache, where their order does not matter

    def input_block(self) -> int:
        return even_block(self.inputs, tuning.SPARSE_RUNS // self.taps * LONGEST_RUN, LONGEST_RUN)

    def chunk_pixels(self, panels: int) -> int:
        return LISTED_PIXELS // min(panels, 2)

    def advances_in(self, pixels: Integer, columns: Span) -> Integer:
        return pixels * (columns.length // self.tile.columns) * max(self.taps * self.block * 3 // (4 * LONGEST_RUN), 1)

    def multiply(
        self, panels: Panels[Integer], columns: Integer, sides: Sequence[Side[Integer]], spacings: Sequence[int]
    ) -> None:
        """A tap at a time, so that the pixels at the edges share a pass over its weights with the others."""
        b = self.b
        with blocks(b, 0, self.taps, 1) as (tap, _):
            of_tap = panels._replace(
                weights=b.offset(panels.weights, self.element, tap * self.strides[2]),
                number=columns // self.tile.columns,
                accumulates=panels.accumulates + tap,
            )
            places = zip(sides, unravel(tap, *self.stencil.size))
            narrow = [side._replace(taps=1, padding=side.padding - place * side.dilation) for side, place in places]
            multiply_boxes(b, _multiply_nonzeros, self.tile, of_tap, narrow, spacings)


def _multiply_nonzeros(
    b: StepBuilder, tile: Tile, given: Register, listed: Register, pixels: Register, words: Register
) -> None:
    element, columns, _ = tile
    panels, vector, masks = panels_at(b, given), element.vector(b.lanes(element)), b.stack(I64, LISTED_PIXELS + _LEAD)
    starts = range(0, columns, vector.lanes)

    def row(first: Register, pixel: Integer, word: int) -> Register:
        return b.offset(first, element, b.load(I64, listed, 2 * pixel + word))

    def weighted_rows(inputs: Register, mask: Register, weights: Register) -> list[StackVariable]:
        sums, remaining = [b.variable(0, vector) for _ in starts], b.variable(mask)
        with b.when(b.compare("ne", mask, 0)), b.repeat() as until:
            bits = remaining.value
            channel = b.call("llvm.cttz.i64", I64, bits, b.constant(True, BOOL))
            scale = b.splat(b.load(element, inputs, channel), vector.lanes)
            factors = b.offset(weights, element, channel * panels.weight_run_step)
            for start, total in zip(starts, sums):
                total.value = b.fma(scale, b.load(vector, factors, start), total.value)
            remaining.value = bits & (bits - 1)
            until(b.compare("eq", remaining.value, 0))
        return sums

    sees_nothing_yet = b.compare("eq", words + panels.accumulates, 0)
    with (
        b.when(sees_nothing_yet),
        b.loop(0, pixels) as pixel,
        b.loop(0, panels.number * columns, vector.lanes) as column,
    ):
        b.store(b.constant(0, vector), row(panels.target, pixel, 1), column)
    with b.loop(0, words, RUN_WORDS) as run, b.loop(0, panels.number) as panel:
        along, weight = (b.load(I64, panels.runs, run + word) for word in range(2))
        source, target = b.offset(panels.source, element, along), b.offset(panels.target, element, panel * columns)
        weights = b.offset(panels.weights, element, panel * panels.weight_step + weight)
        unskipped = b.select(_are_finite(b, vector, weights, panels.weight_run_step), 0, -1)
        with b.loop(-_LEAD, pixels) as pixel:
            for line in range(0, LONGEST_RUN, LINE_BYTES // bytes_of(element)):
                b.prefetch(b.offset(row(source, pixel + _LEAD + 1, 0), element, line))
            with b.when(panel < 1):
                b.store(_nonzeros(b, element, row(source, pixel + _LEAD, 0)), masks, pixel + _LEAD)
            with b.when(pixel >= 0):
                lookahead.advance(b, panels.ahead)
                outputs = row(target, pixel, 1)
                sums = weighted_rows(row(source, pixel, 0), b.load(I64, masks, pixel) | unskipped, weights)
                with b.when(run + panels.accumulates > 0):
                    for start, total in zip(starts, sums):
                        total.value += b.load(vector, outputs, start)
                for start, total in zip(starts, sums):
                    b.store(total.value, outputs, start)


def _nonzeros(b: StepBuilder, element: Type, inputs: Register) -> Register:
    """A bit for each input of a run. A NaN is not zero."""
    flags = b.compare("ne", b.load(element.vector(LONGEST_RUN), inputs), 0)
    return b.pure(I64, f"bitcast {flags} to i64", flags)


def _are_finite(b: StepBuilder, vector: Type, weights: Register, stride: Register) -> Register:
    """Whether the sum of a run's weights is. Finding that also brings them into the L1 cache."""
    sums = [b.variable(0, vector) for _ in range(_VECTORS)]
    with b.loop(0, LONGEST_RUN) as channel:
        for part, total in enumerate(sums):
            total.value += b.load(vector, b.offset(weights, vector, channel * stride), part * vector.lanes)
    return b.all_finite(sum((total.value for total in sums[1:]), sums[0].value))
