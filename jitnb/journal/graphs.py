"""What is recorded of one graph: its nodes at each stage, what it saves for backward, and its kernels."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from jitnb.journal.comparison import Comparison
from jitnb.journal.kernels import KernelRecord
from jitnb.journal.origin import Origin


@dataclass(frozen=True)
class NodeRecord:
    name: str
    op: str  # "input", "output", or the operator: "aten.mul"
    inputs: tuple[str, ...]
    type: str  # "float32[n, 4]"
    origin: Origin | None = None
    role: str = ""  # of an input or output: "parameter self.a.weight", "gradient of x"
    forward_node: str = ""  # in a backward graph: the forward node that this differentiates or recomputes
    recomputed: bool = False


@dataclass(frozen=True)
class Listing:
    nodes: tuple[NodeRecord, ...]
    text: str


@dataclass(frozen=True)
class SavedTensor:
    name: str  # the user's variable where there is one
    node: str
    type: str
    bytes: int
    origin: Origin | None
    consumers: tuple[str, ...]  # the backward nodes that read it
    is_input: bool = False  # an input or parameter, which costs no memory of its own


@dataclass(eq=False)
class GraphRecord:
    name: str
    ops: int = 0
    origin: Origin | None = None
    backend: str = ""
    phases: dict[str, float] = field(default_factory=dict)  # seconds: "capture", "autograd", "fusion", "codegen"
    listings: dict[str, Listing] = field(default_factory=dict)  # "captured", "inference", "forward", "backward"
    wrapper: str = ""  # source of the function that runs the graphs, if they need one
    saved: list[SavedTensor] = field(default_factory=list)
    eager_saved_bytes: int = 0  # what eager autograd would have kept, inputs and parameters aside
    sizes: str = ""  # "n = 512": the largest that it has run at, which those bytes are for. Empty if none varies
    region: str = ""  # if it is code that layers share, the path of the one that it was compiled for
    kernels: list[KernelRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # things that the user should know and that are no fault
    fallbacks: list[str] = field(default_factory=list)  # why some of this graph ran uncompiled
    comparison: Comparison | None = None  # against eager, where the user asked for it
    is_update: bool = False  # an optimizer's, which runs within the boundary of its `step()`
    is_reused: bool = False  # in a current version: it was compiled before the cell last ran, or the last edit
    forerunner: Callable[[], GraphRecord | None] = lambda: None  # a weak reference to the graph whose guards failed
    _timed: float = 0.0

    @property
    def compile_seconds(self) -> float:
        return sum(self.phases.values())

    def boundary_of(self, phase: str) -> str:
        """The kind of boundary within which the kernels of this phase run. Empty if they run in a segment."""
        return "optimizer" if self.is_update else "backward" if phase == "backward" else ""

    def functions(self) -> set[tuple[str, str]]:
        """The file and name of each of the user's functions that was running when a node was recorded."""
        found = set()
        for node in self.listings["captured"].nodes if "captured" in self.listings else ():
            origin = node.origin
            while origin is not None:
                found.add((origin.file, origin.function))
                origin = origin.caller
        return found

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Charge the block's time to `phase`, less whatever the phases nested in it take."""
        start, timed_before = time.perf_counter(), self._timed
        try:
            yield
        finally:
            own = time.perf_counter() - start - (self._timed - timed_before)
            self.phases[phase] = self.phases.get(phase, 0.0) + own
            self._timed += own
