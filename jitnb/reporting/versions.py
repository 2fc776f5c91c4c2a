"""Sets the figures of a unit's current version beside its earlier ones, and says what the last edit gained."""

from __future__ import annotations

from jitnb.journal.units import Unit
from jitnb.reporting.schema import Row
from jitnb.reporting.wording import count, duration


def figures(version: Unit) -> Row:
    """The columns that `functions` and `versions` share."""
    calls, seconds = version.calls, version.seconds
    if calls > 1 and version.slowest:  # one cold call can outweigh a hundred others
        calls, seconds = calls - 1, max(seconds - version.slowest, 0.0)
    return {
        "version": version.version,
        "is_earlier": version.is_earlier,
        "calls": version.calls,
        "seconds": version.seconds,
        "seconds_per_call": seconds / max(calls, 1),
        "compile_seconds": version.compile_seconds,
        "graphs": len(version.graphs),
        "breaks": sum(not record.is_boundary for record in version.breaks),
        "recompiles": len(version.recompiles),
        "fallbacks": len(version.fallbacks) + sum(len(graph.fallbacks) for graph in version.graphs),
    }


def gain(unit: Unit) -> str:
    """This version beside the last, in one line."""
    if not (unit.calls and unit.history.earlier):
        return ""
    now, then = figures(unit), figures(unit.history.earlier[-1])

    def time(row: Row) -> str:
        return duration(row["seconds_per_call"]) + (" a call" if row["calls"] > 1 else " for its one call")

    parts = [f"{time(now)}, was {time(then).removesuffix(' a call')}"]
    for noun in ("graph", "break", "fallback"):
        if noun != "fallback" or now["fallbacks"] or then["fallbacks"]:
            parts.append(f"{count(now[noun + 's'], noun)}, was {then[noun + 's']}")
    return f"version {now['version']} against {then['version']}: {'; '.join(parts)}."
