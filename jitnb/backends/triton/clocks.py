"""How long a kernel takes: by the wall clock on a CPU, and by CUDA events on a GPU, where a launch returns at once."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

FIRST_TIMED_CALLS = 8
TIMED_EVERY = 32  # a pair of events costs about as much as a launch, so later calls are sampled


class CaptureLog(threading.local):
    """What was launched while this thread captured a CUDA graph, and so happens again, unseen, on each replay."""

    def __init__(self) -> None:
        self.is_open = False
        self.clocks: list[EventClock] = []


class EventClock:
    """Only `read` waits for the GPU. Its seconds are the timed calls' mean, times the number of calls."""

    def __init__(self, log: CaptureLog) -> None:
        self.calls = 0
        self._log = log
        self._timed = 0
        self._first_seconds = 0.0  # kept apart: a library's first call also sets the library up
        self._seconds = 0.0
        self._pending: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def run(self, work: Callable[..., Any], *args: Any) -> Any:
        if self._log.is_open:
            self._log.clocks.append(self)
            return work(*args)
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
        if self._timed < 2:
            return self.calls, self._first_seconds * self.calls
        return self.calls, self._seconds / (self._timed - 1) * self.calls

    def _collect(self, wait: bool) -> None:
        pending, self._pending = self._pending, []
        for start, end in pending:
            if wait:
                end.synchronize()
            elif self._pending or not end.query():
                self._pending.append((start, end))
                continue
            seconds = start.elapsed_time(end) / 1000
            if self._timed:
                self._seconds += seconds
            else:
                self._first_seconds = seconds
            self._timed += 1
