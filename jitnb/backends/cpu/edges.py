"""Finds the *edges* of a row: where a test of the position changes, as at a margin or between the pieces of a `cat`.

Between two edges each test has one answer, so a loop over that stretch needs no masks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jitnb.loops import indexing, values
from jitnb.loops.ir import Apply, Axis, Value


class Stretch(NamedTuple):
    start: int
    stop: int
    answers: Mapping[Value, bool]


def stretches_along(axis: Axis, everything: Iterable[Value]) -> tuple[Stretch, ...]:
    """Nothing if the axis has no edge, or if its length is not known."""
    if not isinstance(axis.extent, int):
        return ()
    tests = {value: line for value in everything if (line := _line_of(value, axis))}
    # `step * i + offset >= 0` starts or ceases to hold at these.
    edges = {-(offset // step) if step > 0 else offset // -step + 1 for step, offset in tests.values()}
    inside = sorted(edge for edge in edges if 0 < edge < axis.extent)
    return tuple(
        Stretch(start, stop, {test: step * start + offset >= 0 for test, (step, offset) in tests.items()})
        for start, stop in itertools.pairwise([0, *inside, axis.extent] if inside else [])
    )


def _line_of(value: Value, axis: Axis) -> tuple[int, int] | None:
    """The `step` and `offset` with which the value is `step * axis + offset >= 0`."""
    if not isinstance(value, Apply) or value.op not in ("lt", "le") or value.axes != {axis}:
        return None
    left, right = map(values.as_index, value.args)
    if left is None or right is None:
        return None
    gap = indexing.combine([(right, 1), (left, -1)], -(value.op == "lt"))
    match gap.terms, gap.offset:
        case ((Axis(), int(step)),), int(offset):
            return step, offset
    return None
