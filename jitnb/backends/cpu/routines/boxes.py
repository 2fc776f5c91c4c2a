"""The leaves of a direct convolution, which multiplies the pixels where they lie and never multiplies padding.

The *target* is the image that is written, and the *source* the one that is read. A *box* is a set of the target's
pixels that all see the source through the same taps: the inside of the image, an edge or a corner. One leaf cuts a part
of the target into boxes, and makes two lists for each. The other multiplies, with a tile of sums in registers.

- The list of pixels has a pair of offsets for each: into the source, and into the target.
- The list of *runs* has the stretches of elements that each pixel reads: where one starts in the source, counted from
  the pixel's offset, where its weights start, and its length.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Generic, NamedTuple, TypeVar

from jitnb.backends.cpu.builder import I64, PTR, VOID, Integer, Register, Type
from jitnb.backends.cpu.routines import lookahead
from jitnb.backends.cpu.routines.operands import blocks, call_leaf, leaf
from jitnb.backends.cpu.routines.tiles import SHORT, TALL, tiles_over
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.sizes import ceil_div

LONGEST_RUN = 64  # the end of a longer loop is mispredicted, and a lookahead advances only between runs
RUN_WORDS = 3
LISTED_PIXELS = 40 * TALL

Number = TypeVar("Number", Register, Integer)


class Side(NamedTuple, Generic[Number]):
    """One dimension. A tap sees the source at `(place * stride + tap * dilation - padding) / spacing`, if whole."""

    start: Number  # of the target's places that are to be computed
    stop: Number
    source_extent: Number
    taps: Number
    stride: Number
    padding: Number
    dilation: Number
    tap_period: Number  # from one tap that sees a whole place to the next
    target_step: Number  # these three are in elements
    source_step: Number
    weight_step: Number


class Tile(NamedTuple):
    """What the leaf that multiplies is specialised to."""

    element: Type
    columns: int  # of a panel
    by_dots: bool = False  # the columns would leave most lanes idle, so vectors lie along the runs instead


class Panels(NamedTuple, Generic[Number]):
    """The operands of one call. Steps are in elements."""

    source: Register
    weights: Register
    target: Register
    runs: Register  # memory for their list
    ahead: Number  # a chain of lookaheads, or 0
    number: Number  # of panels, which lie side by side in the target
    source_step: Number  # from one panel to the next
    weight_step: Number
    column_step: Number  # in the weights; it is 1 unless the tile goes by dots
    run_length: Number  # for one tap
    joins_taps: Number  # whether the run of one tap goes on in the next
    source_run_step: Number
    weight_run_step: Number
    accumulates: Number


def multiply_boxes(
    b: StepBuilder,
    emit: Callable[..., None],
    tile: Tile,
    panels: Panels[Integer],
    sides: Sequence[Side[Integer]],
    spacings: Sequence[int],
) -> None:
    """`emit` writes the leaf that multiplies, as `multiply_list` does."""
    given = b.stack(I64, len(panels))  # the leaf that multiplies has no registers to spare for them
    for word, value in enumerate(panels):
        b.store(b.typed(value, I64), given, word)
    multiplier = leaf(b, emit, (tile,), [given, given, 0, 0])
    call_leaf(b, _list_boxes, (tuple(spacings),), multiplier, given, *(number for side in sides for number in side))
    b.count_leaf()


def panels_at(b: StepBuilder, given: Register) -> Panels[Register]:
    """What is not used is dropped by LLVM."""
    pointers = Panels._fields.index("number")
    return Panels(*(b.load(PTR if word < pointers else I64, given, word) for word in range(len(Panels._fields))))


class _Progression(NamedTuple):
    """Pairs of offsets: a pixel's in the source and the target, or a tap's in the source and the weights."""

    length: Integer
    starts: tuple[Integer, Integer]
    steps: tuple[Integer, Integer]


@contextmanager
def _stretches(b: StepBuilder, side: Side[Register], spacing: int) -> Iterator[tuple[_Progression, _Progression]]:
    """The sides of the boxes in one dimension: their pixels, and the taps through which those see the source."""
    gap = side.dilation * side.tap_period // spacing
    with blocks(b, 0, spacing, 1) as (phase, _):
        corner = (side.start + phase) * side.stride - side.padding
        first_tap: Integer = 0
        if spacing > 1:
            found = b.variable(side.taps)
            with b.loop(0, b.minimum(side.tap_period, side.taps)) as tap:
                is_whole = b.compare("eq", b.binary("srem", corner + tap * side.dilation, spacing), 0)
                found.value = b.select(is_whole, tap, found.value)
            first_tap = found.value
            corner = b.binary("sdiv", corner + first_tap * side.dilation, spacing)
        taps, places = ceil_div(side.taps - first_tap, side.tap_period), ceil_div(side.stop - side.start, spacing)
        places = b.select(side.start + phase + (places - 1) * spacing < side.stop, places, places - 1)
        done = b.variable(0)
        with b.repeat() as until:
            index = done.value
            until(index >= places)
            seen = corner + index * side.stride
            # How many taps fall before each end of the source, and for how many more places that stays so.
            counts, length = [], places - index
            for room in (0 - seen, side.source_extent - seen):
                counts.append(count := b.minimum(ceil_div(b.maximum(room, 0), gap), taps))
                lasting = ceil_div(b.maximum(room - (count - 1) * gap, 0), side.stride)
                length = b.select(count > 0, b.minimum(length, lasting), length)
            yield (
                _Progression(
                    length,
                    (seen * side.source_step, (side.start + phase + index * spacing) * side.target_step),
                    (side.stride * side.source_step, spacing * side.target_step),
                ),
                _Progression(
                    counts[1] - counts[0],
                    (counts[0] * gap * side.source_step, (first_tap + counts[0] * side.tap_period) * side.weight_step),
                    (gap * side.source_step, side.tap_period * side.weight_step),
                ),
            )
            done.value = index + length


@contextmanager
def _each_pair(b: StepBuilder, progressions: Sequence[_Progression]) -> Iterator[list[Register]]:
    offsets = [b.typed(sum(starts), I64) for starts in zip(*(progression.starts for progression in progressions))]
    with ExitStack() as loops:
        for progression in progressions:
            index = loops.enter_context(b.loop(0, progression.length))
            offsets = [offset + index * step for offset, step in zip(offsets, progression.steps)]
        yield offsets


def _list_boxes(
    b: StepBuilder, spacings: tuple[int, ...], multiplier: Register, given: Register, *rest: Register
) -> None:
    numbers, listed = iter(rest), b.stack(I64, 2 * (LISTED_PIXELS + SHORT))
    sides = [Side(*(next(numbers) for _ in Side._fields)) for _ in spacings]
    with ExitStack() as loops:
        pixels, taps = zip(*(loops.enter_context(_stretches(b, *each)) for each in zip(sides, spacings)))
        panels, across, words = panels_at(b, given), taps[-1].length, b.variable(0)
        joined = b.select(panels.joins_taps > 0, across, 1)
        with (
            _each_pair(b, [*taps[:-1], taps[-1]._replace(length=across - joined + 1)]) as (seen, weight),
            blocks(b, 0, joined * panels.run_length, LONGEST_RUN) as (first, count),
        ):
            run = seen + first * panels.source_run_step, weight + first * panels.weight_run_step, count
            for word, value in enumerate(run):
                b.store(b.typed(value, I64), panels.runs, words.value + word)
            words.value += RUN_WORDS
        held, left = b.variable(0), b.variable(b.typed(1, I64))
        for progression in pixels:
            left.value *= progression.length
        with _each_pair(b, pixels) as offsets:
            pair = b.offset(listed, I64, held.value * 2)
            for word, offset in enumerate(offsets):
                b.store(offset, pair, word)
            held.value += 1
            with b.when(held.value >= b.minimum(left.value, LISTED_PIXELS), likely=False):
                for word in range(2, 2 * SHORT):  # a tile that has too few pixels repeats the last
                    b.store(offsets[word % 2], pair, word)
                b.call(multiplier, VOID, b.frame, given, listed, held.value, words.value)
                left.value -= held.value
                held.value = 0


def multiply_list(
    b: StepBuilder, tile: Tile, given: Register, listed: Register, pixels: Register, words: Register
) -> None:
    element, columns, by_dots = tile
    panels, lanes = panels_at(b, given), b.lanes(element)
    vector, starts = element.vector(lanes), range(0, columns, 1 if by_dots else lanes)
    masks = [None if by_dots or start + lanes <= columns else b.first_lanes(columns - start, lanes) for start in starts]
    stride = lanes if by_dots else 1

    def multiply_tile(pairs: Register, height: int, panel: Register) -> None:
        def rows(first: Register, word: int) -> list[Register]:
            return [b.offset(first, element, b.load(I64, pairs, 2 * row + word)) for row in range(height)]

        sums = [[b.variable(0, vector) for _ in starts] for _ in range(height)]
        # Frozen, or LLVM would add a row's offset to the common start in every step.
        seen = rows(b.offset(panels.source, element, panel * panels.source_step), 0)
        seen = [b.emit(PTR, f"freeze {row}") for row in seen]
        with b.loop(0, words, RUN_WORDS) as run:
            lookahead.advance(b, panels.ahead)
            along, weight, steps = (b.variable(b.load(I64, panels.runs, run + word)) for word in range(RUN_WORDS))
            weights = b.variable(b.offset(panels.weights, element, panel * panels.weight_step + weight.value))
            with b.repeat() as until:
                places = [start * panels.column_step if by_dots else start for start in starts]
                factors = [b.load(vector, weights.value, place, mask) for place, mask in zip(places, masks)]
                for row, totals in zip(seen, sums):
                    scale = b.splat(b.load(element.vector(stride), row, along.value), lanes)
                    for total, factor in zip(totals, factors):
                        total.value = b.fma(scale, factor, total.value)
                weights.value = b.offset(weights.value, element, panels.weight_run_step * stride)
                along.value += panels.source_run_step * stride
                steps.value -= stride
                until(b.compare("eq", steps.value, 0))
        targets = rows(b.offset(panels.target, element, panel * columns), 1)
        results = [
            (b.variable(b.fold(total.value, operator.add)) if by_dots else total, target, start, mask)
            for target, totals in zip(targets, sums)
            for total, start, mask in zip(totals, starts, masks)
        ]
        with b.when(panels.accumulates > 0):  # all before any store, since rows may repeat
            for total, target, start, mask in results:
                total.value += b.load(total.value.type, target, start, mask)
        for total, target, start, mask in results:
            b.store(total.value, target, start, mask)

    tiles = tiles_over(b.select(b.compare("eq", pixels, 7), 8, b.maximum(pixels, SHORT)))
    for height, start, stop in [(SHORT, 0, pixels)] if by_dots else tiles:
        with b.loop(start, stop, height) as top, b.loop(0, panels.number) as panel:
            multiply_tile(b.offset(listed, I64, top * 2), height, panel)
