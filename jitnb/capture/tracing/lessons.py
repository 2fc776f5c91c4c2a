"""What earlier traces and calls of one compiled function have found out, and later traces obey."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from jitnb.capture.breaks import Break
from jitnb.recording.guards import Place


@dataclass(frozen=True)
class Lessons:
    """It is never changed. A tracer that learns something makes another, which its `CapturedProgram` takes over."""

    # By code and position: the loops of which each pass is a segment, and why.
    cut_loops: Mapping[tuple[bytes, int], Break | None] = field(default_factory=dict)
    native_code: Mapping[bytes, Break] = field(default_factory=dict)  # functions that are left to Python
    native_places: Mapping[Place, Break] = field(default_factory=dict)  # operations whose guards kept failing
    inlined_regions: frozenset[Hashable] = frozenset()  # the places and laps of calls that found no room
    data_breaks: frozenset[object] = frozenset()  # the places whose look at data Python needs the result of
    failed_checks: frozenset[str] = frozenset()  # the messages of the graph's assertions that keep failing
