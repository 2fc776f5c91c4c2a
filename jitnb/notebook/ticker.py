"""Calls its subscribers now and then while a cell runs, and once after it.

Compiled code only counts its calls. Whatever shows those counts polls from here, so a hot loop does nothing for it.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable

from IPython.core.interactiveshell import InteractiveShell

_SHORTEST_PAUSE = 1.0
_PAUSE_PER_SECOND_OF_WORK = 100  # subscribers hold the interpreter's lock, so they get one part in a hundred


class Ticker:
    def __init__(self, shell: InteractiveShell) -> None:
        self._subscribers: list[Callable[[], None]] = []
        self._lock = threading.RLock()  # held during a tick, so that none overlaps the end of its cell
        self._cell: contextvars.Context | None = None  # it tells the kernel which cell a message belongs to
        self._due = 0.0
        self._thread: threading.Thread | None = None
        shell.events.register("pre_execute", self._start)
        shell.events.register("post_execute", self._finish)

    def subscribe(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Returns the function that unsubscribes."""
        self._subscribers.append(callback)
        self._start()

        def unsubscribe() -> None:
            if callback in self._subscribers:
                self._subscribers.remove(callback)

        return unsubscribe

    def _start(self) -> None:
        with self._lock:
            if self._subscribers and self._cell is None:
                self._cell, self._due = contextvars.copy_context(), time.monotonic() + _SHORTEST_PAUSE
                if not (self._thread and self._thread.is_alive()):
                    self._thread = threading.Thread(target=self._poll, name="jitnb", daemon=True)
                    self._thread.start()

    def _poll(self) -> None:
        """Ends when it wakes between two cells. Starting a thread for each would take longer than many cells do."""
        while True:
            time.sleep(max(self._due - time.monotonic(), 0))
            with self._lock:
                if self._cell is None:
                    self._thread = None
                    return
                if time.monotonic() >= self._due:
                    self._cell.run(self._tick)

    def _tick(self) -> None:
        start = time.thread_time()
        for callback in list(self._subscribers):
            # The journal may change size while this thread reads it. The next tick reads it again.
            with contextlib.suppress(RuntimeError):
                callback()
        self._due = time.monotonic() + max(_SHORTEST_PAUSE, (time.thread_time() - start) * _PAUSE_PER_SECOND_OF_WORK)

    def _finish(self) -> None:
        with self._lock:
            self._cell = None
        for callback in list(self._subscribers):
            callback()


def ticker_of(shell: InteractiveShell) -> Ticker:
    """The shell's one ticker."""
    if "jitnb_ticker" not in shell.meta:  # `meta` is where IPython lets extensions keep their state
        shell.meta["jitnb_ticker"] = Ticker(shell)
    return shell.meta["jitnb_ticker"]
