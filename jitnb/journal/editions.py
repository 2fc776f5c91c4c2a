"""A unit, whose records span every version of its code, in; the part of it that describes today's version, out.

Undoing an edit revives old code, so a record is judged by use: it is current if it has run since the last edit.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jitnb.journal.units import Unit

_STALE_KEPT = 64  # variants, breaks and recompiles of earlier versions


@dataclass(frozen=True)
class Edition:
    """A unit's counts at the moment when its code was last edited or defined again."""

    calls: int
    seconds: float
    uses: dict[Any, int]  # of each variant, break and recompile that had been used by then


def begin_edition(unit: Unit, calls_under_way: int = 0) -> None:
    today = current(unit)
    old_graphs = {variant.graph for variant in unit.variants}
    for sort in ("variants", "breaks", "recompiles"):
        records, live = getattr(unit, sort), set(getattr(today, sort))
        dropped = set([record for record in records if record not in live][:-_STALE_KEPT])
        records[:] = [record for record in records if record not in dropped]
    dropped_graphs = old_graphs - {variant.graph for variant in unit.variants}
    unit.graphs[:] = [graph for graph in unit.graphs if graph not in dropped_graphs]

    uses: dict[Any, int] = dict.fromkeys(unit.recompiles, 1)
    counts = [(each, each.hits) for each in unit.variants] + [(each, each.count) for each in unit.breaks]
    earlier_calls = unit.calls - calls_under_way
    for record, count in counts:
        # An edit may be met halfway through a call. What has run in that call is of the new version too.
        if earlier := count - (record.last_call > earlier_calls):
            uses[record] = earlier
    unit.edition = Edition(earlier_calls, unit.seconds, uses)


def current(unit: Unit) -> Unit:
    """Fallbacks are all kept: each is recorded only once, so none can be known to be over."""
    edition = unit.edition
    if edition is None:
        return unit
    variants = [variant for variant in unit.variants if variant.hits != edition.uses.get(variant)]
    stale_graphs = {variant.graph for variant in unit.variants} - {variant.graph for variant in variants}
    today = replace(
        unit,
        variants=variants,
        graphs=[graph for graph in unit.graphs if graph not in stale_graphs],
        breaks=[record for record in unit.breaks if record.count != edition.uses.get(record)],
        recompiles=[record for record in unit.recompiles if record not in edition.uses],
    )
    # The clocks of reused kernels cannot be split, so calls are counted afresh only where all code is new.
    if not any(variant in edition.uses for variant in variants):
        today.calls, today.seconds = unit.calls - edition.calls, unit.seconds - edition.seconds
    else:
        today.seconds -= sum(record.seconds for record in set(unit.breaks) - set(today.breaks))
        for graph in filter(None, stale_graphs):
            today.seconds -= sum(kernel.clock()[1] for kernel in graph.kernels if not graph.boundary_of(kernel.phase))
    return today
