"""What the back ends record: one entry for each kernel or library call of a graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from jitnb.journal.origin import Origin


@dataclass(eq=False)
class KernelRecord:
    name: str
    kind: str  # "generated" or "library"
    phase: str  # "inference", "forward" or "backward"
    origins: tuple[Origin, ...]
    nodes: tuple[str, ...]  # names of the nodes of that phase's graph that it computes
    # Calls and seconds so far. Kernels count in native memory, so this is read only when a report is made.
    clock: Callable[[], tuple[int, float]]
    # Text on demand, by language: "loops", "llvm", "assembly", "triton", "ptx" or "python". The first is its source.
    listings: dict[str, Callable[[], str]] = field(default_factory=dict)
    bytes_moved: int = 0  # per call, at the sizes of the first call
    flops: int = 0
    boundary: str = ""  # why fusion stopped here
    can_raise: bool = True  # on some data, as a kernel does that checks its indices
