"""The clock by which calls and breaks are timed. It leaves out compiles, which have figures of their own.

A backward or an optimizer's update is compiled deep inside the call that first needs it. With one clock for each
thread, no caller has to know what went on below it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter


@dataclass
class Clock:
    seconds_behind: float = 0.0


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.clock = Clock()


this_thread = _ThisThread()


def running_time() -> float:
    return perf_counter() - this_thread.clock.seconds_behind


@contextmanager
def clock_stopped(clock: Clock | None = None) -> Iterator[None]:
    """Take the block's time off `clock`, or this thread's. Blocks within it are not taken off twice."""
    clock = clock or this_thread.clock
    reading = perf_counter() - clock.seconds_behind
    try:
        yield
    finally:
        clock.seconds_behind = perf_counter() - reading
