"""The contract between the loop IR and a code generator."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx

from jitnb.deferred import sympy
from jitnb.graphs.later import Later
from jitnb.graphs.notes import value_of
from jitnb.journal.graphs import GraphRecord
from jitnb.loops.ir import Buffer, Kernel, Size, Step
from jitnb.loops.program import LibraryCall
from jitnb.loops.routines import Routine
from jitnb.loops.sizes import Hints
from jitnb.torch_private import pytree

# A step over this many points would take hours, and its indices and working memory could overflow 64 bits.
MOST_POINTS = 1 << 48
TOO_LARGE = "a kernel's sizes are too large for it to run, or for the memory that there is"


@dataclass(frozen=True)
class Run:
    """Consecutive generated steps, with no library call between them. On a CPU it is one native call."""

    steps: tuple[Kernel | Routine, ...]
    tensors: tuple[Buffer, ...]  # passed by the host, each as a tensor whose `data_ptr()` is the buffer's element 0
    integers: tuple[sympy.Symbol, ...]  # passed after the tensors, as Python ints
    floats: tuple[sympy.Symbol, ...]  # passed last, as Python floats
    arena: Mapping[Buffer, Size]  # buffers that live only within the run -> their byte offsets, multiples of 64
    arena_bytes: Size  # the target provides this memory, for each calling thread
    counts: tuple[Size, ...] = ()  # of the steps' points; if one reaches `MOST_POINTS`, the launch fails at once
    indivisible: frozenset[Step] = frozenset()  # these write the caller's tensors, so no signal may stop them halfway


@dataclass(frozen=True)
class BuiltStep:
    clock: Callable[[], tuple[int, float]]  # calls and seconds so far; it must not keep the machine code alive
    listings: dict[str, Callable[[], str]]  # as in `KernelRecord`
    code: object = None  # plain data by which the target finds this code on disk, if it keeps it there


@dataclass(eq=False)
class StoredStep(Step):
    """Stands in a run for a step that was built before, maybe by another process. The target loads its code."""

    code: Any  # from its `BuiltStep`
    original: Later[Kernel | Routine]


class MissingCode(Exception):
    """The code of a `StoredStep` is no longer on disk."""


@dataclass(frozen=True)
class BuiltRun:
    launch: Callable[..., object]  # `launch(*tensors, *integers, *floats)`; raises `KernelError`
    steps: tuple[BuiltStep, ...]


class DeviceClock(Protocol):
    """Times a library call on a device whose work is still under way when the call returns."""

    def run(self, function: Callable[..., Any], *args: Any) -> Any: ...

    def read(self) -> tuple[int, float]: ...


class WallClock:
    def __init__(self) -> None:
        self.calls = 0
        self._seconds = 0.0

    def run(self, work: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = work(*args)
        self.calls += 1
        self._seconds += time.perf_counter() - start
        return result

    def read(self) -> tuple[int, float]:
        return self.calls, self._seconds


def devices_of(graph: fx.GraphModule) -> set[torch.device]:
    values = pytree.tree_leaves([value_of(node) for node in graph.graph.nodes])
    return {value.device for value in values if isinstance(value, torch.Tensor)}


class Target(ABC):
    name: str
    scatter_reductions: tuple[str, ...] = ("sum",)  # the keys of `REDUCTIONS` by which its stores can accumulate
    takes_addresses = False  # its launches use only `data_ptr()`, so a complex tensor need not be viewed as a real one

    @abstractmethod
    def handles(self, device: torch.device) -> bool:
        """Whether it generates kernels for tensors there. Operators on other devices are library calls."""

    @abstractmethod
    def implements(self, routine: Routine, hints: Hints) -> bool:
        """Whether it can generate code for this routine. This only looks at the routine, and has no effects."""

    @abstractmethod
    def build(self, runs: Sequence[Run], hints: Hints) -> list[BuiltRun]:
        """Generate code for all the runs of one program."""

    def is_gpu(self, device: torch.device) -> bool:
        """There a failed check is a fatal assertion, which nothing waits for, and float64 is slow."""
        return False

    def function_for(self, call: LibraryCall) -> Callable[..., Any]:
        """The call's function, or a faster one that gives the same."""
        return call.function

    def clock_for(self, call: LibraryCall) -> DeviceClock | None:
        """None if the host's own clock will do."""
        return None

    def finish(self, call: Callable[..., Any], graph: fx.GraphModule, record: GraphRecord) -> Callable[..., Any]:
        """What to run for the whole of `graph`, given the host's function for it."""
        return call
