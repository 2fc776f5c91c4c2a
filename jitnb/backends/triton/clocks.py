"""How long a kernel takes: by the wall clock on a CPU, and by CUDA events on a GPU, where a launch returns at once."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

FIRST_TIMED_CALLS = 8
TIMED_EVERY = 32  # a pair of events costs about as much as a launch, so later calls are sampled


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


class EventClock:
    """Only `read` waits for the GPU. Its seconds are the timed calls' mean, times the number of calls."""

    def __init__(self) -> None:
        self.calls = 0
        self._timed = 0
        self._seconds = 0.0
        self._pending: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def run(self, work: Callable[..., Any], *args: Any) -> Any:
        self.calls += 1
        if (self.calls > FIRST_TIMED_CALLS and self.calls % TIMED_EVERY) or torch.cuda.is_current_stream_capturing():
            return work(*args)
        self._collect(wait=False)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        result = work(*args)
        end.record()
        self._pending.append((start, end))
        return result

    def read(self) -> tuple[int, float]:
        self._collect(wait=True)
        return self.calls, self._seconds * self.calls / max(self._timed, 1)

    def _collect(self, wait: bool) -> None:
        pending, self._pending = self._pending, []
        for start, end in pending:
            if wait:
                end.synchronize()
            if wait or end.query():
                self._timed += 1
                self._seconds += start.elapsed_time(end) / 1000
            else:
                self._pending.append((start, end))


Clock = WallClock | EventClock
