"""Says in words how much of a cell's time ran compiled, and which part did not."""

from __future__ import annotations

from jitnb.journal.origin import Origin
from jitnb.journal.timesheet import EagerRun, Timesheet
from jitnb.journal.units import BreakRecord
from jitnb.reporting.places import label_of, place
from jitnb.reporting.wording import duration, shorten

_WORTH_NAMING = 0.005  # a share that shows as 1%


def describe_shares(timesheet: Timesheet) -> str:
    total, uncompiled = sum(timesheet.seconds.values()), timesheet.uncompiled
    if not total:
        return ""
    text = f"{timesheet.compiled_seconds / total:.0%} of this cell's {duration(total)} ran compiled"
    if timesheet.compile_seconds >= _WORTH_NAMING * total:
        text += f", not counting {duration(timesheet.compile_seconds)} of compiling"
    largest = max(uncompiled, key=uncompiled.__getitem__, default=None)
    if largest is None or uncompiled[largest] < _WORTH_NAMING * total:
        return f"{text}."
    part = _describe(largest, timesheet.lines[largest])
    return f"{text}. The largest part that did not, {uncompiled[largest] / total:.0%}, was {part}"


def _describe(part: BreakRecord | EagerRun | Origin, statement: Origin) -> str:
    """`statement` is the cell's own line that was running. It stands in for a line that is in no cell."""
    if isinstance(part, Origin) and not part.line:
        return "the magic's own work: reading the cell, and looking after its statements."
    origin = part.unit.origin if isinstance(part, EagerRun) else part.origin if isinstance(part, BreakRecord) else part
    spot = place(origin if label_of(origin.file).startswith("In[") else statement)
    what = f"{part.unit.name} " if isinstance(part, EagerRun) else ""
    if isinstance(part, BreakRecord) and part.callee:
        what = f"{part.callee} "
    return f"{what}at {spot['where']}: {shorten(spot['code'], 80)}"
