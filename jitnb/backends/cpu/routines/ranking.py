"""The driver and the leaf of a `Ranking`: quicksort, quickselect and a heap, which move equal keys exactly as
`std::sort`, `std::nth_element` and `std::partial_sort` of GNU's C++ library do.

Those spend their time on comparisons whose outcome the processor cannot foresee. Here a partition first lists the
places to swap, a short range is sorted by counting, and a heap looks at its candidates a vector at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import BOOL, I32, I64, VOID, Integer, Register, Type
from jitnb.backends.cpu.routines.operands import Scratch, call_leaf, element_of
from jitnb.backends.cpu.routines.rows import vectors_of
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import Ranking

# These four decide the order of equal keys, and so must be eager's.
_SHORT_SORT, _SHORT_SELECTION = 16, 3  # a range of so few is sorted stably
_HEAP_SHARE = 64  # a heap picks up to one key in so many
_LEVELS_PER_BIT = 2  # of the length. A range that needs more partitions goes to a heap
_LANES = 16

Item = Sequence[Register]  # a key, and the place in the row that it came from


def emit_ranking(b: StepBuilder, step: Ranking) -> None:
    (rows, length), count, key = map(b.size, step.keys.shape), b.size(step.out.shape[1]), element_of(step.keys)
    room = length + _LANES  # whole vectors are read past the end of a range
    scratch = Scratch(b, I32, [], [room * (key.bits // 32), room, room, room])
    with b.parallel(rows, rows * length >= tuning.THREADED_RANKING) as (begin, end, thread), b.loop(begin, end) as row:
        source, out = b.offset(b.pointer(step.keys), key, row * length), b.offset(b.pointer(step.out), I64, row * count)
        call_leaf(b, _rank, (key, step.method), source, out, length, count, *scratch.private(thread))
        b.count_leaf()


@dataclass(frozen=True)
class _Row:
    """The working memory of one row."""

    b: StepBuilder
    key_type: Type
    keys: Register
    places: Register
    high: Register  # two lists of positions, for a partition
    low: Register

    def key(self, position: Integer) -> Register:
        return self.b.load(self.key_type, self.keys, position)

    def __getitem__(self, position: Integer) -> Item:
        return self.key(position), self.b.load(I32, self.places, position)

    def __setitem__(self, position: Integer, item: Item) -> None:
        self.b.store(item[0], self.keys, position)
        self.b.store(item[1], self.places, position)

    def swap(self, first: Integer, second: Integer) -> None:
        self[first], self[second] = self[second], self[first]

    def after(self, start: Integer) -> _Row:
        b = self.b
        return replace(self, keys=b.offset(self.keys, self.key_type, start), places=b.offset(self.places, I32, start))

    def call(self, emit: Callable[..., Register | None], *arguments: Integer, returns: Type = VOID) -> Register:
        """Call `emit(row, *arguments)` as a function, which the first call defines."""
        b, given = self.b, [self.keys, self.places, self.high, self.low, *arguments]
        if not b.defines(emit.__name__):
            types = [each.type if isinstance(each, Register) else I64 for each in given]
            with b.function(emit.__name__, types, returns) as parameters:
                b.leave(emit(_Row(b, self.key_type, *parameters[:4]), *parameters[4:]))
        return b.call(emit.__name__, returns, *given)


def _rank(b: StepBuilder, key: Type, method: str, *parameters: Register) -> None:
    source, out, length, count, *memory = parameters
    row = _Row(b, key, *memory)
    uses_heap = method != "sort" and count * _HEAP_SHARE <= length
    if method == "select and sort":
        with b.when(~uses_heap & (count <= tuning.MOST_PICKED_BY_PASSES)):
            _pick_unless_tied(b, key, source, out, length, count)
    copied = b.select(uses_heap, count, length)
    with b.loop(0, copied) as position:
        row[position] = b.load(key, source, position), b.convert("trunc", position, I32)
    for is_heap in b.branches(uses_heap):
        if is_heap:
            row.call(_pick_by_heap, count, source, length, 0)
            row.call(_sort_heap, count)
        elif method == "sort":
            row.call(_sort, length, _levels(length))
        else:
            _select(row, length, count - 1)
            if method == "select and sort":
                row.call(_sort, count - 1, _levels(count - 1))
    with b.loop(0, count) as position:
        b.store(_widened(row[position][1]), out, position)


def _pick_unless_tied(b: StepBuilder, key: Type, *parameters: Register) -> None:
    """Find each of a few keys by passes over the row, and return from the leaf. A tie needs eager's method."""
    source, out, length, count = parameters
    wide, largest = key.vector(b.lanes(key)), (1 << key.bits - 1) - 1
    found, least = b.variable(0), b.variable(0, key)
    with b.repeat() as until:
        with b.when(found.value >= count):
            b.leave()
        smallest, copies = b.variable(largest, wide), b.variable(0)
        for first, mask in vectors_of(b, length, wide.lanes):
            keys = b.load(wide, source, first, mask)
            is_left = ((keys > least.value) | b.compare("eq", found.value, 0)) & (mask is None or mask)
            smallest.value = b.minimum(b.select(is_left, keys, largest), smallest.value)
        least.value, place = b.fold(smallest.value, b.minimum), b.variable(0)
        for first, mask in vectors_of(b, length, wide.lanes):
            matches = _bits(b.compare("eq", b.load(wide, source, first, mask), least.value) & (mask is None or mask))
            copies.value += b.intrinsic("ctpop", matches)
            place.value = b.select(matches > 0, first + _lowest(matches), place.value)
        until(copies.value > 1)
        b.store(place.value, out, found.value)
        found.value += 1


def _lowest(bits: Register) -> Register:
    return bits.builder.call("llvm.cttz.i64", I64, bits, bits.builder.constant(0, BOOL))


def _widened(number: Register) -> Register:
    return number.builder.convert("zext", number, I64)


def _levels(length: Register) -> Register:
    b = length.builder
    return (63 - b.call("llvm.ctlz.i64", I64, length | 1, b.constant(0, BOOL))) * _LEVELS_PER_BIT


def _bits(mask: Register) -> Register:
    word = Type(f"i{mask.type.lanes}")
    return mask.builder.convert("zext", mask.builder.pure(word, f"bitcast {mask} to {word}", mask), I64)


# Partitions


def _sort(row: _Row, length: Register, levels: Register) -> None:
    b = row.b
    with b.when(length <= _SHORT_SORT):
        row.call(_sort_short, length)
        b.leave()
    with b.when(levels <= 0, likely=False):
        row.call(_pick_by_heap, length, row.keys, length, 1)
        row.call(_sort_heap, length)
        b.leave()
    cut = row.call(_partition, length, returns=I64)
    row.after(cut).call(_sort, length - cut, levels - 1)
    row.call(_sort, cut, levels - 1)


def _select(row: _Row, length: Register, target: Register) -> None:
    """Put the key that belongs at `target` there, with none that is larger before it."""
    b = row.b
    start, stop, levels = b.variable(0), b.variable(length), b.variable(_levels(length))
    with b.repeat() as until:
        until((stop.value - start.value <= _SHORT_SELECTION) | (levels.value <= 0))
        cut = start.value + row.after(start.value).call(_partition, stop.value - start.value, returns=I64)
        start.value, stop.value = b.select(cut <= target, cut, start.value), b.select(cut <= target, stop.value, cut)
        levels.value -= 1
    rest, size, last = row.after(start.value), stop.value - start.value, target - start.value
    for is_short in b.branches(size <= _SHORT_SELECTION):
        if is_short:
            rest.call(_sort_short, size)
        else:
            rest.call(_pick_by_heap, last + 1, rest.keys, size, 1)
            rest.swap(0, last)


def _partition(row: _Row, length: Register) -> Register:
    """Hoare's, about the median of three keys. No key before the position that it gives is larger than one after."""
    b, middle, last = row.b, length >> 1, length - 1
    x, y, z = map(row.key, (1, middle, last))
    if_rising, if_falling = b.select(x < z, last, 1), b.select(y < z, last, middle)
    row.swap(0, b.select(x < y, b.select(y < z, middle, if_rising), b.select(x < z, 1, if_falling)))
    # Hoare swaps the nth key from the left that is high with the nth from the right that is low, until they cross.
    pivot, highs, lows = row.key(0), b.variable(0), b.variable(1)
    b.store(b.constant(0, I32), row.low)
    with b.loop(1, length) as position:
        key = row.key(position)
        for places, count, belongs in ((row.high, highs, key >= pivot), (row.low, lows, key <= pivot)):
            b.store(b.convert("trunc", position, I32), places, count.value)
            count.value += _widened(belongs)
    b.store(b.convert("trunc", length, I32), row.high, highs.value)
    swaps, left, bound = b.variable(0), b.variable(0), b.variable(length)
    with b.repeat() as until:
        left.value = _widened(b.load(I32, row.high, swaps.value))
        right = _widened(b.load(I32, row.low, lows.value - 1 - swaps.value))
        until(left.value >= right)
        row.swap(left.value, right)
        swaps.value, bound.value = swaps.value + 1, right
    return b.minimum(left.value, bound.value)


def _sort_short(row: _Row, length: Register) -> None:
    """Stably: each item goes after those that are smaller, and those that are equal and came before it."""
    b, wide = row.b, row.key_type.vector(_LANES)
    with b.when(length <= 1):
        b.leave()
    with b.when(length <= 3):  # a load of a vector would wait for the stores of its elements
        for first in (0, length - 2, 0):
            row.swap(first, first + _widened(row.key(first + 1) < row.key(first)))
        b.leave()
    keys, before = b.load(wide, row.keys), replace(row, keys=b.stack(wide, 1), places=b.stack(I32, _LANES))
    before[0] = keys, b.load(I32.vector(_LANES), row.places)
    lanes_below = lambda count: b.binary("shl", 1, count) - 1
    with b.loop(0, length) as position:
        item = before[position]
        earlier = (_bits(keys < item[0]) & lanes_below(length)) | (_bits(keys <= item[0]) & lanes_below(position))
        row[b.intrinsic("ctpop", earlier)] = item


# Heaps, which have their largest key first


def _pick_by_heap(row: _Row, size: Register, keys: Register, length: Register, is_own: Register) -> None:
    """Make the first `size` items a heap of the smallest of `keys`, which are the row's own or else the source's."""
    b, wide = row.b, row.key_type.vector(_LANES)
    with b.loop(0, size >> 1) as step:
        parent = (size >> 1) - 1 - step
        row.call(_sift, parent, size, *row[parent])

    def offer(position: Register) -> None:
        key = b.load(row.key_type, keys, position)
        with b.when(key < row.key(0)):
            place = b.load(I32, row.places, position * is_own)
            row.call(_sift, 0, size, key, b.select(is_own > 0, place, b.convert("trunc", position, I32)))

    tail = length - ((length - size) & (_LANES - 1))
    with b.loop(size, tail, _LANES) as first:
        waiting = b.variable(_bits(b.load(wide, keys, first) < row.key(0)))
        with b.repeat() as until:
            until(b.compare("eq", waiting.value, 0))
            offer(first + _lowest(waiting.value))
            waiting.value &= waiting.value - 1
    with b.loop(tail, length) as position:
        offer(position)


def _sort_heap(row: _Row, size: Register) -> None:
    with row.b.loop(1, size) as step:
        item, row[size - step] = row[size - step], row[0]
        row.call(_sift, 0, size - step, *item)


def _sift(row: _Row, top: Register, size: Register, *item: Register) -> None:
    """Fill the hole at `top`: it sinks to the bottom along the larger children, and the item rises from there."""
    b = row.b
    hole = b.variable(top)
    with b.repeat() as until:
        first = 2 * hole.value + 1
        until(first >= size)
        second = b.minimum(first + 1, size - 1)
        child = second - _widened(row.key(second) < row.key(first))
        row[hole.value], hole.value = row[child], child
    with b.repeat() as until:
        until(hole.value <= top)
        parent = (hole.value - 1) >> 1
        until(row.key(parent) >= item[0])
        row[hole.value], hole.value = row[parent], parent
    row[hole.value] = item
