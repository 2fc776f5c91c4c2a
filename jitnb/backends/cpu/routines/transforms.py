"""The leaves of Winograd's method, which finds 4 outputs of a 3-tap filter with 6 products, where the sums take 12.

Multiplying a polynomial of 3 coefficients by one of 4 takes only 6 products: evaluate both at 6 points, multiply, and
interpolate. A filter is that map transposed. Applied down and then across, it makes a 4x4 tile of the result from a 6x6
tile of the image with 36 products for each pair of channels, not 144. The lanes of a vector are channels.

Each of the 36 places of a transformed tile has its own *plane*: a matrix with a row for each tile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from jitnb.backends.cpu.builder import PTR, Register, Type
from jitnb.backends.cpu.routines.operands import count_on, unravel
from jitnb.backends.cpu.step import StepBuilder

TILE, SIDE, PLANES = 4, 6, 36

# The points are 0, A, -A, B, -B and infinity. These lose several times less to rounding than the usual 1 and 2.
_A, _B = 0.625, 1.5
_A2, _B2 = _A * _A, _B * _B
# At each point, the reciprocal of the product of its distances from the other finite ones.
_NORMALISERS = [1 / (_A2 * _B2), *[0.5 / (_A2 * (_A2 - _B2))] * 2, *[0.5 / (_B2 * (_B2 - _A2))] * 2, 1.0]

Line = Sequence[Register]


def _evaluate(b: StepBuilder, coefficients: Line) -> Line:
    """A polynomial of 3 or 4 coefficients at the points."""
    values = [coefficients[0]]
    for point in (_A, _B):
        even = b.fma(coefficients[2], point * point, coefficients[0])
        odd = b.fma(coefficients[3], point * point, coefficients[1]) if len(coefficients) == 4 else coefficients[1]
        values += [b.fma(odd, point, even), b.fma(odd, -point, even)]
    return [*values, coefficients[-1]]


def _sum_powers(b: StepBuilder, count: int, values: Line) -> Line:
    """The transpose of `_evaluate`: for each power, the sum of each value times its point to that power."""
    pairs = [(values[1] + values[2], values[3] + values[4]), (values[1] - values[2], values[3] - values[4])]
    sums = [values[0] + pairs[0][0] + pairs[0][1]]
    for power in range(1, count):
        near, far = pairs[power % 2]
        first = b.fma(near, _A**power, values[5]) if power == count - 1 else near * _A**power
        sums.append(b.fma(far, _B**power, first))
    return sums


def _spread_pixels(b: StepBuilder, pixels: Line) -> Line:
    """The transpose of interpolation, less the normalisers: each point takes the polynomial that is 0 at the others."""
    first, last = (b.fma(pixels[i], _A2 * _B2, b.fma(pixels[i + 2], -_A2 - _B2, pixels[i + 4])) for i in (0, 1))
    values = [first]
    for point, other_squared in ((_A, _B2), (_B, _A2)):
        even, odd = (b.fma(pixels[i], -other_squared, pixels[i + 2]) for i in (2, 1))
        values += [b.fma(odd, point, even), b.fma(odd, -point, even)]
    return [*values, last]


def _normalise(values: Line) -> Line:
    return [value * normaliser for value, normaliser in zip(values, _NORMALISERS)]


def _both_ways(
    transform: Callable[[Line], Line],
    side: int,
    read: Callable[[int, int], Register],
    write: Callable[[int, int, Register], None],
) -> None:
    """Transform each row of a square, and then each column. Reads go row by row, and writes column by column."""
    rows = [transform([read(y, x) for x in range(side)]) for y in range(side)]
    for x, column in enumerate(zip(*rows)):
        for y, value in enumerate(transform(column)):
            write(y, x, value)


class _Planes:
    """One vector in each of the planes, visited in order, since a pointer for each would not fit in registers."""

    def __init__(self, b: StepBuilder, vector: Type, start: Register, stride: Register) -> None:
        self._builder, self._vector, self._next, self._stride = b, vector, start, stride

    def read(self, y: int, x: int) -> Register:
        return self._builder.load(self._vector, self._step())

    def write(self, y: int, x: int, value: Register) -> None:
        self._builder.store(value, self._step())

    def _step(self) -> Register:
        current, self._next = self._next, self._builder.offset(self._next, self._vector, self._stride)
        return current


def weights(b: StepBuilder, element: Type, is_inverse: bool, *parameters: Register) -> None:
    """From 9 planes of taps to the 36, or, for a gradient, back."""
    source, source_stride, target, target_stride, length = parameters
    vector = element.vector(b.lanes(element))

    def transform(line: Line) -> Line:
        return _sum_powers(b, 3, _normalise(line)) if is_inverse else _normalise(_evaluate(b, line))

    with b.loop(0, length, vector.lanes) as index:
        sources = _Planes(b, vector, b.offset(source, element, index), source_stride)
        targets = _Planes(b, vector, b.offset(target, element, index), target_stride)
        _both_ways(transform, SIDE if is_inverse else 3, sources.read, targets.write)


def tiles(b: StepBuilder, element: Type, role: str, is_masked: bool, *parameters: Register) -> None:
    """Between consecutive tiles and their planes. `role` says which way, and what the tiles are.

    "image": 6x6 tiles, which overlap, to planes. "gradient": 4x4 tiles to planes. "result": planes to 4x4 tiles.
    `spoilt` is set to whether a result has an infinity or a NaN.
    """
    planes, plane_stride, row_stride, pixels, height, width, channels, *rest = parameters
    top_margin, left_margin, down, across, first, count, outside, spoilt = rest
    lanes = b.lanes(element)
    vector, side = element.vector(lanes), SIDE if role == "image" else TILE
    addresses, total = b.stack(PTR, side * side), b.variable(0, vector)

    def transform_channels(row: _Planes, channel: Register) -> None:
        mask = b.first_lanes(channels - channel, lanes) if is_masked else None

        def read_pixel(y: int, x: int) -> Register:
            return b.load(vector, b.load(PTR, addresses, y * side + x), channel, mask)

        def write_pixel(x: int, y: int, value: Register) -> None:  # the planes lie column by column
            b.store(value, b.load(PTR, addresses, y * side + x), channel, mask)
            written.append(value)

        if role != "result":
            _both_ways(partial(_spread_pixels if role == "image" else _evaluate, b), side, read_pixel, row.write)
            return
        written: list[Register] = []
        _both_ways(partial(_sum_powers, b, TILE), SIDE, row.read, write_pixel)
        # Each of the 36 products has a share in one of the corners.
        corners = (written[0] + written[TILE - 1]) + (written[-TILE] + written[-1])
        total.value += corners if mask is None else b.select(mask, corners, 0)

    index, tile_y, tile_x = (b.variable(digit) for digit in unravel(first, down, across))
    with b.loop(0, count) as tile:
        top, left = tile_y.value * TILE - top_margin, tile_x.value * TILE - left_margin
        with b.loop(0, side) as y:
            limit = b.select(b.compare("ult", top + y, height), width, 0)
            pixel = b.offset(pixels, element, ((index.value * height + top + y) * width + left) * channels)
            for x in range(side):  # `outside` stands for every pixel beyond the edge
                b.store(b.select(b.compare("ult", left + x, limit), pixel, outside), addresses, y * side + x)
                pixel = b.offset(pixel, element, channels)
        with b.loop(0, channels, lanes) as channel:
            row = _Planes(b, vector, b.offset(planes, element, tile * row_stride + channel), plane_stride)
            transform_channels(row, channel)
        count_on([index, tile_y, tile_x], [down, across])
    b.store(b.select(b.any(b.compare("ne", total.value * 0, 0)), 1, 0), spoilt)
