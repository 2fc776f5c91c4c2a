"""What capture records of one compiled function: its graphs, breaks, guards and recompiles."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from jitnb.journal.editions import Edition, begin_edition
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.origin import Origin

RECORDS_KEPT = 256  # of each sort in one unit; the oldest are dropped
INLINED = "inlined, since"  # how the reason starts for a call of a region that was given up


@dataclass(eq=False)
class BreakRecord:
    kind: str  # the stable name
    origin: Origin
    reason: str
    hint: str
    is_boundary: bool = False  # `backward`, `step` and the like: native by design, and no fault
    count: int = 0  # times that it ran
    seconds: float = 0.0  # spent in the native operation
    last_call: int = 0  # of the function, in which it ran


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


@dataclass(frozen=True)
class Change:
    name: str
    old: str
    new: str


@dataclass(eq=False)
class RecompileRecord:
    cause: str  # "input", "mode" or "edit"
    call: int  # which call of the function, from 1
    changes: list[Change]
    outcome: str = ""  # "k is now an input, so other values reuse this."
    origin: Origin | None = None  # the line that read what changed
    caller: Origin | None = None  # the line that made the call
    seconds: float = 0.0


@dataclass(eq=False)
class FallbackRecord:
    kind: str  # "bug", "limit", "budget" or "unsupported"
    reason: str
    origin: Origin | None = None
    culprit: str = ""  # the value to blame for a spent budget


@dataclass(frozen=True)
class RegionRecord:
    name: str
    reused: bool
    reason: str
    origin: Origin | None = None


@dataclass(eq=False)
class Unit:
    """One function or module given to `jitnb.compile`."""

    name: str
    origin: Origin
    calls: int = 0
    seconds: float = 0.0  # in calls, compile time aside
    graphs: list[GraphRecord] = field(default_factory=list)
    variants: list[VariantRecord] = field(default_factory=list)
    breaks: list[BreakRecord] = field(default_factory=list)
    recompiles: list[RecompileRecord] = field(default_factory=list)
    fallbacks: list[FallbackRecord] = field(default_factory=list)
    regions: list[RegionRecord] = field(default_factory=list)
    graphs_compiled: int = 0  # those that have been dropped included
    is_inlined: bool = False  # its code is in a graph of another unit
    edition: Edition | None = None

    def add_variant(self, variant: VariantRecord) -> None:
        _keep(self.variants, variant)
        if variant.graph:
            self.graphs_compiled += 1
            _keep(self.graphs, variant.graph)

    def add_break(self, record: BreakRecord) -> None:
        _keep(self.breaks, record)

    def add_recompile(self, record: RecompileRecord) -> None:
        if record.cause == "edit":
            begin_edition(self, calls_under_way=1)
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
