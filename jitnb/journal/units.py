"""What capture records of one compiled function: its graphs, breaks, guards and recompiles."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from jitnb.journal.comparison import Trial
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.origin import Origin

RECORDS_KEPT = 256  # of each sort in one unit; the oldest are dropped
INLINED = "inlined, since"  # how the reason starts for a call of a region that was given up

Count = tuple[int, float]  # how often something has run, and its seconds


@dataclass(eq=False)
class BreakRecord:
    kind: str  # the stable name
    origin: Origin
    reason: str
    hint: str
    is_boundary: bool = False  # `backward`, `step` and the like: native by design, and no fault
    count: int = 0  # times that it ran
    seconds: float = 0.0  # from the native operation up to the next graph
    last_call: int = 0  # of the function, in which it ran
    callee: str = ""  # the native operation's name
    inside: Origin | None = None  # the library's line, if the operation is on none of the user's


@dataclass(frozen=True)
class GuardRecord:
    name: str  # as the user would write it
    text: str  # a sentence: "x is float32, shape (n, 4), n >= 2"
    origin: Origin | None = None
    is_routine: bool = False  # of no interest unless it fails: "torch.relu is unchanged"


@dataclass(eq=False)
class VariantRecord:
    """One guarded segment."""

    origin: Origin  # where it starts
    guards: list[GuardRecord] = field(default_factory=list)
    graph: GraphRecord | None = None
    source: str = ""  # the generated Python
    hits: int = 0
    last_call: int = 0  # of the function, in which it ran up to a break
    family: object = field(default_factory=object)  # shared by the variants of one piece of code, for other inputs
    home: Origin | None = None  # the unit's origin when it was added, which stands in for a line that is not known
    has_effects: bool = False  # it changes something other than the notebook's variables
    modules: dict[str, str] = field(default_factory=dict)  # the class of each module of its model, by path


@dataclass(frozen=True)
class Change:
    name: str
    old: str
    new: str


@dataclass(eq=False)
class RecompileRecord:
    cause: str  # "input", "mode" or "edit"
    call: int  # which call of the function's version, from 1
    changes: list[Change]
    outcome: str = ""  # "k is now an input, so other values reuse this."
    origin: Origin | None = None  # the line that read what changed
    caller: Origin | None = None  # the line that made the call
    seconds: float = 0.0
    rests_on: tuple[VariantRecord, ...] = ()  # the variant that was made, and the nearest one that missed


@dataclass(eq=False)
class FallbackRecord:
    kind: str  # "bug", "limit", "budget" or "unsupported"
    reason: str
    origin: Origin | None = None
    culprit: str = ""  # the value to blame for a spent budget
    rests_on: tuple[VariantRecord | BreakRecord, ...] = ()  # what repeats it whenever it runs


@dataclass(frozen=True)
class RegionRecord:
    name: str
    reused: bool
    reason: str
    origin: Origin | None = None
    variant: VariantRecord | None = None  # that makes the call
    module: str = ""  # the path of the module that is called


class History:
    """What `versions.py` keeps of a unit's past. As it is no dataclass, it does not follow code that moves."""

    def __init__(self, earlier: list[Unit] | None = None) -> None:
        self.start: dict[object, Count] = {}  # each record's counters when the cell last ran or the code was edited
        self.last_run: Unit | None = None  # what was current until then, unless it has turned out to be other code
        self.earlier = earlier or []  # the last run of each earlier version, oldest first
        self.inlined_in: weakref.WeakSet[VariantRecord] = weakref.WeakSet()  # of other units, with this one's code

    def is_used(self, record: VariantRecord | BreakRecord) -> bool:
        count = record.hits if isinstance(record, VariantRecord) else record.count
        return record not in self.start or count != self.start[record][0]

    def holds(self, record: RecompileRecord | FallbackRecord) -> bool:
        """Whether it has happened since the start, or would have if its code had not been compiled before."""
        return record not in self.start or (bool(record.rests_on) and all(map(self.is_used, record.rests_on)))


@dataclass(eq=False)
class Unit:
    """One function or module given to `jitnb.compile`. Its records are of all versions: see `versions.current`."""

    name: str
    origin: Origin
    calls: int = 0
    seconds: float = 0.0  # in calls, compile time aside
    slowest: float = 0.0  # the seconds of the current version's slowest call, which is usually its first
    graphless_seconds: float = 0.0  # of tracing that gave no graph, since the unit's cell last ran
    graphs: list[GraphRecord] = field(default_factory=list)
    variants: list[VariantRecord] = field(default_factory=list)
    breaks: list[BreakRecord] = field(default_factory=list)
    recompiles: list[RecompileRecord] = field(default_factory=list)
    fallbacks: list[FallbackRecord] = field(default_factory=list)
    regions: list[RegionRecord] = field(default_factory=list)
    graphs_compiled: int = 0  # those that have been dropped included
    eager_runs: int = 0  # calls, or rests of calls, that no variant ran
    reached: dict[Unit, None] = field(default_factory=dict)  # of the modules and functions that its native calls run
    is_inlined: bool = False  # in a current version: its code has run in a graph of another unit

    version: int = 1
    history: History = field(default_factory=History)
    is_earlier: bool = False  # a copy of a version that an edit has replaced
    is_retired: bool = False  # its cell has run again without it, so it is reported only if it is still called

    # `--bench` has calls handed to it, as (compiled function, original, args, kwargs), until its trial is complete.
    bench: Callable[..., Any] | None = None
    detour: Callable[..., Any] | None = None
    trial: Trial = field(default_factory=Trial)

    @property
    def call_number(self) -> int:
        """The calls since the unit's cell last ran or its code was edited."""
        return self.calls - self.history.start.get(self, (0, 0.0))[0]

    @property
    def compile_seconds(self) -> float:
        return self.graphless_seconds + sum(graph.compile_seconds for graph in self.graphs)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """For a compile. What the new graph's phases do not cover, such as writing guards, is capture's too."""
        start, count = perf_counter(), self.graphs_compiled
        try:
            yield
        finally:
            seconds = perf_counter() - start
            if new := self.graphs[count - self.graphs_compiled :] if self.graphs_compiled > count else []:
                rest = seconds - sum(graph.compile_seconds for graph in new)
                new[-1].phases["capture"] = new[-1].phases.get("capture", 0.0) + max(rest, 0.0)
            else:
                self.graphless_seconds += seconds

    def with_reached(self) -> list[Unit]:
        found = [self]
        for unit in found:
            found += [each for each in unit.reached if each not in found]
        return found

    def clear(self) -> None:
        vars(self).update(vars(Unit(self.name, self.origin, bench=self.bench, detour=self.bench)))

    def add_variant(self, variant: VariantRecord) -> None:
        variant.home = self.origin
        _keep(self.variants, variant)
        if variant.graph:
            self.graphs_compiled += 1
            _keep(self.graphs, variant.graph)

    def add_break(self, record: BreakRecord) -> None:
        _keep(self.breaks, record)

    def add_recompile(self, record: RecompileRecord) -> None:
        _keep(self.recompiles, record)

    def add_region(self, record: RegionRecord) -> None:
        self.regions.append(record)
        del self.regions[:-RECORDS_KEPT]

    def add_fallback(self, record: FallbackRecord) -> None:
        _keep(self.fallbacks, record)


def _keep(records: list[Any], record: Any) -> None:
    if record not in records:
        records.append(record)
        del records[:-RECORDS_KEPT]
