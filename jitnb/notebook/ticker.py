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
        self._cell_ended = threading.Event()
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
        if self._subscribers and self._thread is None:
            self._cell_ended = threading.Event()
            # The context tells the kernel which cell a message belongs to.
            self._thread = threading.Thread(
                target=contextvars.copy_context().run, args=(self._poll, self._cell_ended), name="jitnb", daemon=True
            )
            self._thread.start()

    def _poll(self, cell_ended: threading.Event) -> None:
        pause = _SHORTEST_PAUSE
        while not cell_ended.wait(pause):
            start = time.thread_time()
            for callback in list(self._subscribers):
                # The journal may change size while this thread reads it. The next tick reads it again.
                with contextlib.suppress(RuntimeError):
                    callback()
            pause = max(_SHORTEST_PAUSE, (time.thread_time() - start) * _PAUSE_PER_SECOND_OF_WORK)

    def _finish(self) -> None:
        thread, self._thread = self._thread, None
        self._cell_ended.set()
        if thread is not None:
            thread.join()
        for callback in list(self._subscribers):
            callback()


def ticker_of(shell: InteractiveShell) -> Ticker:
    """The shell's one ticker."""
    if "jitnb_ticker" not in shell.meta:  # `meta` is where IPython lets extensions keep their state
        shell.meta["jitnb_ticker"] = Ticker(shell)
    return shell.meta["jitnb_ticker"]
