"""What each thread is doing at this moment, and where the time of a running cell goes.

Compiled and uncompiled code call each other to any depth. Each says what it is when it starts, and puts the earlier
activity back when it ends. So every moment is charged exactly once, and the parts add up to the cell's time.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jitnb.journal.clock import clock_stopped, running_time
from jitnb.journal.origin import Origin
from jitnb.journal.units import BreakRecord, Unit

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer


class EagerRun(NamedTuple):
    """A call, or the rest of one, for which a compiled function has no code."""

    unit: Unit


# What time is charged to. Compiled: a unit, or None for a backward pass. The others are not: a break, an eager run,
# or a top-level statement at its line.
Part = Unit | None | BreakRecord | EagerRun | Origin


class Watcher(Protocol):
    """Takes over the modules and optimizers that uncompiled code calls. See `capture/watching.py`."""

    def entry_of(self, module: Module) -> Callable[..., object] | None: ...

    def resting_unit(self, module: Module) -> Unit | None: ...

    def gains(self) -> bool: ...

    def compiled(self, value: object) -> object: ...

    def step(self, optimizer: Optimizer, closure: Callable[..., object] | None) -> tuple[object, object] | None: ...


@dataclass(slots=True)
class Activity:
    part: Part = None
    watcher: Watcher | None = None
    callee: object = None  # what is being called uncompiled on purpose, and so is not to be taken over
    has_diverted: bool = False  # whether the watcher has taken over a call


@dataclass
class Timesheet:
    on_reaching: Callable[[Unit], None]  # told of each unit that a watcher finds
    line: Origin  # the cell's statement that is running
    seconds: dict[Part, float] = field(default_factory=dict)
    lines: dict[Part, Origin] = field(default_factory=dict)  # the statement under which each part first ran
    compile_seconds: float = 0.0

    def charge(self, part: Part, seconds: float) -> None:
        if (before := self.seconds.get(part)) is None:
            before, self.lines[part] = 0.0, self.line
        self.seconds[part] = before + seconds

    @property
    def units(self) -> list[Unit]:
        return [part for part in self.seconds if isinstance(part, Unit)]

    @property
    def uncompiled(self) -> dict[BreakRecord | EagerRun | Origin, float]:
        return {part: time for part, time in self.seconds.items() if not isinstance(part, Unit | None)}

    @property
    def compiled_seconds(self) -> float:
        return sum(time for part, time in self.seconds.items() if isinstance(part, Unit | None))


class _Thread(threading.local):
    activity = Activity()
    timesheet: Timesheet | None = None
    since = 0.0


this_thread = _Thread()
# Not empty while any thread is watched or timed. Until then, compiled code need not say what it is doing.
FOLLOWED: list[None] = []
if hasattr(os, "register_at_fork"):  # a worker is no part of its parent's cell
    os.register_at_fork(after_in_child=lambda: vars(this_thread).clear())


def switch(activity: Activity) -> Activity:
    """Start on another activity, and return the one to go back to."""
    thread = this_thread
    before, thread.activity = thread.activity, activity
    if timesheet := thread.timesheet:
        now = running_time()
        timesheet.charge(before.part, now - thread.since)
        thread.since = now
    return before


def charge_to_break(record: BreakRecord, start: float) -> None:
    """Compiled code has spent the time since `start` on what a break has handed over, as when it calls NumPy."""
    seconds = running_time() - start
    record.seconds += seconds
    if FOLLOWED and (timesheet := this_thread.timesheet):
        timesheet.charge(record, seconds)
        this_thread.since += seconds


@contextmanager
def doing(activity: Activity) -> Iterator[None]:
    before = switch(activity)
    try:
        yield
    finally:
        switch(before)


@contextmanager
def unwatched() -> Iterator[None]:
    """For code that must run the user's modules just as they are."""
    with doing(Activity(this_thread.activity.part)):
        yield


@contextmanager
def off_the_record() -> Iterator[None]:
    """For calls that the user did not make. Their time is neither the cell's nor a compile's."""
    timesheet, this_thread.timesheet, start = this_thread.timesheet, None, perf_counter()
    try:
        with clock_stopped():
            yield
    finally:
        this_thread.timesheet = timesheet
        if timesheet:
            timesheet.compile_seconds -= perf_counter() - start


@contextmanager
def keeping(timesheet: Timesheet, activity: Activity) -> Iterator[None]:
    """Fill in `timesheet` while the block runs. A cell that it runs in turn is charged to its own."""
    thread = this_thread
    before, outer = switch(activity), thread.timesheet
    thread.timesheet, thread.since = timesheet, running_time()
    behind = perf_counter() - thread.since
    try:
        yield
    finally:
        switch(before)
        thread.timesheet = outer
        timesheet.compile_seconds += perf_counter() - thread.since - behind
