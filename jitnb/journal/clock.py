"""The clock by which calls and breaks are timed. It stands still during a compile, which has figures of its own.

A backward or an optimizer's update is compiled deep inside the call that first needs it, on a GPU even in another
thread. So there is one clock for the process, and no caller has to know what went on below it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

_lock = threading.RLock()
_compiles_under_way = 0
# The reading at which the clock stands, if it does, and how far it is behind. One tuple, so a reader needs no lock.
_setting: tuple[float | None, float] = None, 0.0


def running_time() -> float:
    stands_at, behind = _setting
    return perf_counter() - behind if stands_at is None else stands_at


@contextmanager
def clock_stopped() -> Iterator[None]:
    _count_compile(+1)
    try:
        yield
    finally:
        _count_compile(-1)


def _count_compile(change: int) -> None:
    global _compiles_under_way, _setting
    with _lock:
        reading = running_time()
        _compiles_under_way += change
        _setting = reading if _compiles_under_way else None, perf_counter() - reading
