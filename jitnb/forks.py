"""Makes `os.fork` wait while another thread compiles.

A child has only the thread that forked. Whatever another thread had under way stays half done there for ever: a lock
(ours, LLVM's, or that of a module being imported), or a change to the warning filters or the garbage collector.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

LONGEST_WAIT = 60.0  # seconds. The compile may be in a back end of the user's that waits for this very fork.

_changed = threading.Condition()  # held throughout a fork, so that no block starts
_blocks: dict[object, int] = {}  # those under way, each with its thread


@contextmanager
def forks_put_off() -> Iterator[None]:
    """Other threads do not fork until the block has ended."""
    block = object()
    try:
        with _changed:
            _blocks[block] = threading.get_ident()
        yield
    finally:
        _blocks.pop(block, None)
        with _changed:
            _changed.notify_all()


class Lock:
    """A reentrant lock that no child process inherits from another thread."""

    def __init__(self) -> None:
        self._process, self._lock = os.getpid(), threading.RLock()

    @contextmanager
    def held(self) -> Iterator[None]:
        if self._process != os.getpid():
            self._process, self._lock = os.getpid(), threading.RLock()
        with forks_put_off(), self._lock:
            yield


def _wait_for_other_threads() -> None:
    _changed.acquire()
    if threading.get_ident() not in list(_blocks.values()):  # or else the others may be waiting for this one
        _changed.wait_for(lambda: not _blocks, LONGEST_WAIT)


def _start_afresh() -> None:
    global _changed
    _changed = threading.Condition()
    _blocks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_other_threads, after_in_parent=lambda: _changed.release(), after_in_child=_start_afresh
    )
