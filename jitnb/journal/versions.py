"""Picks the records of a unit's current version. The unit itself holds those of every version of its code.

Compiled code only ever counts upwards, and code that an edit has put aside comes back when the edit is undone. So
nothing is deleted when a cell runs again. The counters are read, and a record is current if it has been used since.
Every rendering starts from `current`, which is why they agree.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from jitnb.journal.comparison import Trial
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.units import BreakRecord, Count, History, Unit, VariantRecord

_VERSIONS_KEPT = 8  # earlier ones, for the report
_STALE_KEPT = 64  # records of each sort that an undone edit may bring back
_SORTS = ("variants", "breaks", "recompiles", "fallbacks")


def current(unit: Unit) -> Unit:
    """A copy that holds what has been used since the unit's cell last ran or its code was edited, counted from then."""
    history, counts = unit.history, counters(unit)

    def since(record: object) -> Count:
        (count, seconds), (count_then, seconds_then) = counts[record], history.start.get(record, (0, 0.0))
        return count - count_then, max(seconds - seconds_then, 0.0)

    def copy(graph: GraphRecord) -> GraphRecord:
        kernels = [replace(each, clock=_Stopped(since(each))) for each in graph.kernels if each in counts]
        return replace(graph, kernels=kernels, listings=dict(graph.listings), is_reused=graph in history.start)

    # Another thread may be compiling, so a record can be newer than the counts.
    used = {each for each in counts if isinstance(each, VariantRecord | BreakRecord) and history.is_used(each)}
    variants = [each for each in unit.variants if each in used]
    graphs = {each.graph: copy(each.graph) for each in variants if each.graph}
    # Each variant that meets the same fallback may have recorded it.
    fallbacks = {
        (each.reason, each.origin and (each.origin.file, each.origin.line)): each
        for each in unit.fallbacks
        if history.holds(each)
    }
    calls, seconds = since(unit)
    return replace(
        unit,
        calls=calls,
        seconds=seconds,
        graphs=list(graphs.values()),
        variants=[replace(each, hits=since(each)[0], graph=each.graph and graphs[each.graph]) for each in variants],
        breaks=[replace(each, count=since(each)[0], seconds=since(each)[1]) for each in unit.breaks if each in used],
        recompiles=[replace(each) for each in unit.recompiles if history.holds(each)],
        fallbacks=list(map(replace, fallbacks.values())),
        regions=[each for each in unit.regions if each.variant is None or each.variant in used],
        is_inlined=unit.is_inlined or any(map(history.is_used, history.inlined_in)),
        history=History(earlier=list(history.earlier)),
    )


class _Stopped:
    def __init__(self, count: Count) -> None:
        self.count = count

    def __call__(self) -> Count:
        return self.count


def counters(unit: Unit) -> dict[object, Count]:
    counts: dict[object, Count] = {unit: (unit.calls, unit.seconds)}
    counts.update((each, (each.hits, 0.0)) for each in unit.variants)
    counts.update((each, (each.count, each.seconds)) for each in unit.breaks)
    counts.update((kernel, kernel.clock()) for graph in unit.graphs for kernel in graph.kernels)
    return counts


def restart(unit: Unit) -> None:
    """The unit's cell is run again. That is a new version only if an edit turns up."""
    history, run = unit.history, current(unit)
    if run.calls:
        history.last_run = replace(run, history=History(), is_earlier=True)
    _drop_the_stalest(unit)
    history.start = counters(unit) | dict.fromkeys([*unit.graphs, *unit.recompiles, *unit.fallbacks], (0, 0.0))
    history.start.update((each, (each.hits, 0.0)) for each in history.inlined_in)
    unit.slowest, unit.trial, unit.detour = 0.0, Trial(), unit.bench
    unit.graphless_seconds = 0.0
    for graph in unit.graphs:
        graph.comparison = None


def note_edit(unit: Unit, replaced: Iterable[VariantRecord]) -> bool:
    """A call has met other code than the `replaced` variants were made for. Says whether the counts start afresh.

    They do not if those variants have not run since the last restart: the edit was made before it, and is met late.
    """
    history = unit.history
    is_news = unit.call_number > 1 and any(
        each.hits - history.start.get(each, (0, 0.0))[0] > (each.last_call == unit.calls) for each in replaced
    )
    if is_news:
        with _before_this_call(unit):
            restart(unit)
    if history.last_run:
        _keep_earlier(unit, [*history.earlier, history.last_run])
    return is_news


@contextmanager
def _before_this_call(unit: Unit) -> Iterator[None]:
    """Takes the call that is under way off the counters for a moment, as it belongs to the new version."""
    variants = [each for each in unit.variants if each.last_call == unit.calls]
    breaks = {each: each.seconds / each.count for each in unit.breaks if each.last_call == unit.calls and each.count}

    def shift(by: int) -> None:
        unit.calls += by
        for variant in variants:
            variant.hits += by
        for record, seconds in breaks.items():
            record.count += by
            record.seconds += by * seconds

    shift(-1)
    try:
        yield
    finally:
        shift(+1)
    start = unit.history.start
    for graph in (each.graph for each in variants if each.graph):
        for kernel in graph.kernels:
            calls, seconds = start[kernel]
            if calls and not graph.boundary_of(kernel.phase):
                start[kernel] = calls - 1, seconds - seconds / calls


def succeed(heir: Unit, replaced: Sequence[Unit]) -> None:
    """An edit has put another unit in the place of these, as when it renames a variable or joins two runs of code."""
    if runs := [each.history.last_run for each in replaced if each.history.last_run]:
        joined = {sort: [record for run in runs for record in getattr(run, sort)] for sort in ("graphs", *_SORTS)}
        last = replace(
            max(runs, key=lambda run: run.calls),
            seconds=sum(run.seconds for run in runs),
            slowest=sum(run.slowest for run in runs),
            version=max(run.version for run in runs),
            **joined,  # type: ignore[arg-type]
        )
        _keep_earlier(heir, [*replaced[0].history.earlier, last])


def _keep_earlier(unit: Unit, versions: list[Unit]) -> None:
    unit.history.earlier, unit.history.last_run = versions[-_VERSIONS_KEPT:], None
    unit.version = versions[-1].version + 1


@contextmanager
def uncounted(unit: Unit) -> Iterator[None]:
    """For calls that the user did not make."""
    before, slowest = counters(unit), unit.slowest
    try:
        yield
    finally:
        unit.slowest, start = slowest, unit.history.start
        for record, now in counters(unit).items():
            if now != (then := before.get(record, (0, 0.0))):
                count, seconds = start.get(record, (0, 0.0))
                start[record] = count + now[0] - then[0], seconds + now[1] - then[1]


def _drop_the_stalest(unit: Unit) -> None:
    history = unit.history
    for sort in _SORTS:
        records = getattr(unit, sort)
        is_current = history.is_used if sort in ("variants", "breaks") else history.holds
        dropped = set([each for each in records if not is_current(each)][:-_STALE_KEPT])
        records[:] = [each for each in records if each not in dropped]
    unit.graphs[:] = [each.graph for each in unit.variants if each.graph]
