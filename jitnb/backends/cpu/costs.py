"""Estimates how many instructions a value or a memory access takes, given the axis that vectors run along."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.lanes import longest_shuffled_step
from jitnb.loops.ir import Apply, Axis, Index, Load, Lookup, Position, Quotient, Reduce, Remainder, Size, Store, Value
from jitnb.loops.sizes import Hints, estimate

Division = tuple[Index, Size]


def operation_cost(value: Value) -> int:
    if isinstance(value, Apply):
        return tuning.INSTRUCTIONS.get(value.op, 1)
    return tuning.PLAIN_ACCESS if isinstance(value, Load) else int(isinstance(value, Reduce | Position))


def access_cost(access: Load | Store, axis: Axis | None, lanes: int, hints: Hints) -> float:
    """The cost of loading or storing one vector along `axis`."""
    step = slope(access.index, axis, hints) if axis else 0
    is_store = isinstance(access, Store)
    if step in (0, 1):
        return tuning.PLAIN_ACCESS
    if isinstance(step, int) and abs(step) <= longest_shuffled_step(lanes):
        return abs(step) * (tuning.SHUFFLED_STORE if is_store else tuning.SHUFFLED_LOAD)
    if step is None and axis and _repeats_within(access.index, axis, lanes):
        return tuning.REPEATING_ACCESS
    return lanes * (
        tuning.SCATTERED_LANE if is_store else tuning.GATHERED_LANE if step is None else tuning.STRIDED_LANE
    )


def slope(index: Index, axis: Axis, hints: Hints) -> Size | None:
    """How far an index moves for a step along `axis`, within a stretch where no long remainder wraps; or None."""
    total: Size = 0
    for atom, coefficient in index.terms:
        if isinstance(atom, Axis):
            total += coefficient if atom is axis else 0
        elif isinstance(atom, Lookup):
            if axis in atom.value.axes:
                return None
        elif axis in atom.index.axes:
            inner = slope(atom.index, axis, hints)
            if inner != 0 and not is_slow((atom.index, atom.divisor), axis, hints):
                return None
            total += coefficient * inner if isinstance(atom, Remainder) else 0  # type: ignore[operator]
    return total


def is_slow(division: Division, axis: Axis, hints: Hints) -> bool:
    """Whether its quotient changes along `axis`, but only now and then."""
    step = slope(division[0], axis, hints)
    return isinstance(step, int) and 0 < abs(step) * tuning.SHORTEST_STRETCH <= estimate(division[1], hints)


def _divisions_in(index: Index) -> Iterator[Division]:
    """Inner ones first."""
    for atom, _ in index.terms:
        if isinstance(atom, Quotient | Remainder):
            yield from _divisions_in(atom.index)
            yield atom.index, atom.divisor


def divisions_of(values: Iterable[Value], stores: Iterable[Store]) -> list[Division]:
    indices = [value.index for value in values if isinstance(value, Load | Position)] + [s.index for s in stores]
    return list(dict.fromkeys(division for index in indices for division in _divisions_in(index)))


def _repeats_within(index: Index, axis: Axis, lanes: int) -> bool:
    """Whether its divisors all divide a vector, so that every vector has the same pattern, as in upsampling."""
    if any(isinstance(atom, Lookup) and axis in atom.value.axes for atom, _ in index.terms):
        return False
    divisors = [divisor for dividend, divisor in _divisions_in(index) if axis in dividend.axes]
    return all(isinstance(divisor, int) and lanes % divisor == 0 for divisor in divisors)
