"""Generates vector loads, stores and comparisons, for an index that has a different value in each lane.

The cheapest instructions depend on how the lanes differ. With `i` along the lanes, `x[i]` is one load, `x[2*i]` is two
loads and shuffles, and `x[ids[i]]` is a load for each lane.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jitnb.backends.cpu.builder import BOOL, I32, I64, Integer, IrBuilder, Register, Type


def longest_shuffled_step(lanes: int) -> int:
    """Elements no further apart are loaded as whole vectors and shuffled, not gathered or transposed in tiles."""
    return max(4, min(lanes - 1, 12))


class Spread(NamedTuple):
    """An index in each lane: `sum(parts) + offsets[lane]`. What is known at compile time is kept in `offsets`."""

    parts: tuple[Register, ...] = ()  # scalars, or vectors if nothing is known of how the lanes differ
    offsets: tuple[int, ...] = (0,)  # a single one serves every lane
    multiple: int = 0  # a number that divides `sum(parts)`

    @staticmethod
    def of(value: Integer, multiple: int = 1) -> Spread:
        return Spread((value,), (0,), multiple) if isinstance(value, Register) else Spread((), (value,))

    @property
    def is_regular(self) -> bool:
        return all(part.type.lanes == 1 for part in self.parts)

    @property
    def is_uniform(self) -> bool:
        return self.is_regular and len(self.offsets) == 1

    def plus(self, other: Spread) -> Spread:
        lanes = max(len(self.offsets), len(other.offsets))
        mine, theirs = (offsets * (lanes // len(offsets)) for offsets in (self.offsets, other.offsets))
        return _spread(
            self.parts + other.parts, list(map(sum, zip(mine, theirs))), math.gcd(self.multiple, other.multiple)
        )

    def times(self, b: IrBuilder, factor: Integer) -> Spread:
        parts = tuple(part * factor for part in self.parts)
        if isinstance(factor, int):
            return _spread(parts, [offset * factor for offset in self.offsets], self.multiple * factor)
        if any(self.offsets):
            return Spread((*parts, self._offsets(b) * factor), (0,), 1)
        return Spread(parts, (0,), self.multiple)

    def divided(self, b: IrBuilder, divisor: Integer) -> tuple[Spread, Spread]:
        """The quotient and the remainder."""
        if isinstance(divisor, int) and self.is_regular and self.multiple % divisor == 0:
            parts = (b.binary("sdiv", _total(self.parts), divisor),) if self.parts else ()
            quotient = _spread(parts, [offset // divisor for offset in self.offsets], self.multiple // divisor)
            return quotient, _spread((), [offset % divisor for offset in self.offsets], 0)
        value = self.value(b)
        whole = floor_divide(b, value, divisor) if value.type.lanes == 1 else _divide_lanes(b, value, divisor)
        return Spread.of(whole), Spread.of(value - whole * divisor)

    def value(self, b: IrBuilder) -> Register:
        if not self.parts:
            return self._offsets(b)
        return _total(self.parts) + self._offsets(b) if any(self.offsets) else _total(self.parts)

    def narrowed(self, b: IrBuilder) -> Register:
        """Its low 32 bits, with no vector of 64-bit lanes on the way."""
        if not self.parts or max(map(abs, self.offsets)) >= 1 << 31:
            return b.convert("trunc", self.value(b), I32)
        return b.convert("trunc", _total(self.parts), I32) + b.constant(self.offsets, I32.vector(len(self.offsets)))

    def _offsets(self, b: IrBuilder) -> Register:
        return b.constant(self.offsets, I64.vector(len(self.offsets)))


def _spread(parts: tuple[Register, ...], offsets: list[int], multiple: int) -> Spread:
    return Spread(parts, (offsets[0],) if len(set(offsets)) == 1 else tuple(offsets), abs(multiple))


def _total(parts: tuple[Register, ...] | list[Register]) -> Register:
    """The sum, with the parts from outer loops added first so that those additions are hoisted."""
    first, *others = sorted(parts, key=lambda part: part.depth)
    return sum(others, first)


def floor_divide(b: IrBuilder, value: Register, divisor: Integer) -> Register:
    """Rounds down even below 0, where a padded index starts before it becomes valid."""
    sign = value >> 63
    divisor = b.typed(b.maximum(divisor, 1), I64)  # a symbolic size may be 0, and then the result is not used
    return b.pure(I64, f"udiv {(size := value ^ sign)}, {divisor.name}", size, divisor) ^ sign


def _divide_lanes(b: IrBuilder, value: Register, divisor: Integer) -> Register:
    """Processors cannot divide vectors of integers, but a float64 holds any index exactly."""
    if isinstance(divisor, int) and divisor.bit_count() == 1:
        return value >> (divisor.bit_length() - 1)
    double = Type("double")
    reciprocal = 1.0 / b.convert("sitofp", b.typed(b.maximum(divisor, 1), I64), double)
    return b.convert("fptosi", (b.convert("sitofp", value, double) + 0.5) * reciprocal, I64)


def compare_with_zero(b: IrBuilder, predicate: str, spread: Spread) -> Register:
    """A regular spread is compared in 32-bit lanes, or at compile time."""
    if not spread.parts:
        test = {"eq": int.__eq__, "ne": int.__ne__, "lt": int.__lt__, "le": int.__le__}[predicate]
        results = [test(offset, 0) for offset in spread.offsets]
        return (
            b.constant(results[0], BOOL) if len(set(results)) == 1 else b.constant(results, BOOL.vector(len(results)))
        )
    relative = [offset - spread.offsets[0] for offset in spread.offsets]
    reach = max(map(abs, relative)) + 1
    if not spread.is_regular or not 1 < reach < 1 << 30:
        return b.compare(predicate, spread.value(b), 0)
    if predicate in ("lt", "le"):  # the edge of a padded row: the lanes before some point, or those after it
        lanes, first = len(relative), _total(spread.parts) + (spread.offsets[0] - (predicate == "le"))
        if relative == list(range(lanes)):
            return b.first_lanes(-first, lanes)
        if relative == list(range(0, -lanes, -1)):
            return ~b.first_lanes(first + 1, lanes)
    bound = b.maximum(b.minimum(-spread.offsets[0] - _total(spread.parts), reach), -reach)
    return b.compare(predicate, b.constant(relative, I32.vector(len(relative))), b.convert("trunc", bound, I32))


def both(first: Register | None, second: Register | None) -> Register | None:
    """The `and` of two masks, where None is true."""
    if first is None or first.name == "true":
        return None if second is None or second.name == "true" else second
    if second is None or second.name == "true":
        return first
    return first & second


def load(b: IrBuilder, element: Type, pointer: Register, spread: Spread, mask: Register | None, pure: bool) -> Register:
    if spread.is_uniform:
        first = b.load(
            element, _start(b, element, pointer, spread), mask=mask if mask is None else b.any(mask), pure=pure
        )
        return first if mask is None or mask.type.lanes == 1 else b.select(mask, first, 0)
    if not _is_close(spread):
        pointer, indices = _scattered(b, element, pointer, spread)
        return b.load(element.vector(indices.type.lanes), pointer, indices, mask, pure)
    lanes, start = len(spread.offsets), _start(b, element, pointer, spread)
    places = [offset - min(spread.offsets) for offset in spread.offsets]
    if places == list(range(lanes)):
        return b.load(element.vector(lanes), start, mask=mask, pure=pure)
    result = b.constant(0, element.vector(lanes))
    for first_place in range(0, max(places) + 1, lanes):
        if mask is None and max(places) >= lanes - 1:  # all that lies between two elements of a buffer is in the buffer
            first_place, wanted = min(first_place, max(places) + 1 - lanes), None
        else:
            wanted = _mask_by_place(b, mask, places, first_place)
        window = b.load(result.type, start, first_place, wanted, pure)
        picks = [
            lanes + place - first_place if 0 <= place - first_place < lanes else lane
            for lane, place in enumerate(places)
        ]
        result = b.shuffle(result, window, picks)
    return result if mask is None or len(set(places)) == lanes else b.select(mask, result, 0)


def load_likely_consecutive(
    b: IrBuilder, element: Type, pointer: Register, spread: Spread, mask: Register | None
) -> Register:
    """For a computed index such as that of reflection padding, which steps by 1 except near the edges."""
    indices = spread.value(b)
    first, lanes = b.extract(indices, 0), indices.type.lanes
    strays = b.compare("ne", indices - b.constant(range(lanes), indices.type), first)
    result = b.variable(0, element.vector(lanes))
    for is_scattered in b.branches(b.any(strays if mask is None else strays & mask)):
        result.value = b.load(element.vector(lanes), pointer, indices if is_scattered else first, mask)
    return result.value


class VectorWrite(NamedTuple):
    value: Register
    pointer: Register
    spread: Spread
    mask: Register | None


def store_all(b: IrBuilder, writes: list[VectorWrite]) -> None:
    """Writes that interleave to fill a stretch of memory, as the columns of short rows do, go as whole vectors."""
    groups: dict[object, list[VectorWrite]] = {}
    for number, write in enumerate(writes):
        _, pointer, spread, mask = write
        may_join = mask is None and _is_close(spread) and not spread.is_uniform
        key = (pointer.name, *(part.name for part in spread.parts)) if may_join else number
        groups.setdefault(key, []).append(write)
    for group in groups.values():
        offsets = sorted(offset for write in group for offset in write.spread.offsets)
        if len(group) > 1 and offsets == list(range(offsets[0], offsets[0] + len(offsets))):
            _store_interleaved(b, group, offsets[0])
        else:
            for write in group:
                store(b, *write)


def _store_interleaved(b: IrBuilder, writes: list[VectorWrite], lowest: int) -> None:
    first, lanes = writes[0], len(writes[0].spread.offsets)
    start = _start(b, first.value.type.scalar, first.pointer, first.spread._replace(offsets=(lowest,)))
    for first_place in range(0, lanes * len(writes), lanes):
        window = b.splat(first.value, lanes)
        for value, _, spread, _ in writes:
            sources = {offset - lowest - first_place: lanes + lane for lane, offset in enumerate(spread.offsets)}
            window = b.shuffle(window, b.splat(value, lanes), [sources.get(lane, lane) for lane in range(lanes)])
        b.store(window, start, first_place)


def store(b: IrBuilder, value: Register, pointer: Register, spread: Spread, mask: Register | None) -> None:
    element = value.type.scalar
    lanes = max(len(spread.offsets), *(x.type.lanes for x in (value, mask, *spread.parts) if x is not None))
    value = b.splat(value, lanes)
    if lanes == 1 or spread.offsets == tuple(range(spread.offsets[0], spread.offsets[0] + lanes)) and spread.is_regular:
        b.store_by_halves(value, _start(b, element, pointer, spread), mask)
    elif _is_close(spread) and len(set(spread.offsets)) == lanes:
        places = [offset - min(spread.offsets) for offset in spread.offsets]
        for first_place in range(0, max(places) + 1, lanes):
            picks = [places.index(place) if place in places else 0 for place in range(first_place, first_place + lanes)]
            wanted = _mask_by_place(b, mask, places, first_place)
            b.store(b.shuffle(value, value, picks), _start(b, element, pointer, spread), first_place, wanted)
    else:
        pointer, indices = _scattered(b, element, pointer, spread)
        b.store(value, pointer, b.splat(indices, lanes), mask)


def _is_close(spread: Spread) -> bool:
    lanes = len(spread.offsets)
    return spread.is_regular and max(spread.offsets) - min(spread.offsets) < longest_shuffled_step(lanes) * lanes


def _start(b: IrBuilder, element: Type, pointer: Register, spread: Spread) -> Register:
    """The lowest address of a regular spread."""
    for part in sorted(spread.parts, key=lambda part: part.depth):
        pointer = b.offset(pointer, element, part)
    return b.offset(pointer, element, min(spread.offsets))


def _scattered(b: IrBuilder, element: Type, pointer: Register, spread: Spread) -> tuple[Register, Register]:
    """One address, and each lane's distance from it."""
    common = Spread(tuple(part for part in spread.parts if part.type.lanes == 1), (spread.offsets[0],))
    rest = Spread(
        tuple(part for part in spread.parts if part.type.lanes > 1),
        tuple(offset - spread.offsets[0] for offset in spread.offsets),
    )
    indices = rest.value(b)
    if not rest.parts and max(map(abs, rest.offsets)) < 1 << 28:
        indices = b.constant(rest.offsets, I32.vector(len(rest.offsets)))
    return _start(b, element, pointer, common), indices


def _mask_by_place(b: IrBuilder, mask: Register | None, places: list[int], first_place: int) -> Register:
    """Which of a vector's worth of elements from `first_place` on are wanted by a lane that is not masked."""
    lanes = len(places)
    users = [
        [lane for lane in range(lanes) if places[lane] == place] for place in range(first_place, first_place + lanes)
    ]
    if mask is None or mask.type.lanes == 1:
        used = b.constant([bool(found) for found in users], BOOL.vector(lanes))
        return used if mask is None else used & mask
    wanted = nothing = b.constant(0, mask.type)
    for rank in range(max(map(len, users))):
        wanted = wanted | b.shuffle(mask, nothing, [found[rank] if rank < len(found) else lanes for found in users])
    return wanted
