"""Keeps our own frames from counting against Python's recursion limit.

A compiled function that calls itself across a break has several frames of ours at each level. So the limit is raised
while they are on the stack, and the depth that eager code would have is counted here.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from jitnb.capture.ownership import is_our_file

LEVELS_IGNORED = 3  # nested compiled calls, such as regions, that are too few to be worth counting
_FRAMES_TO_COMPILE = 500
_LIMIT = threading.RLock()  # the limit is shared by all threads
_lent = 0
if hasattr(os, "register_at_fork"):  # another thread may hold it, and a child has no other threads
    os.register_at_fork(after_in_child=lambda: globals().update(_LIMIT=threading.RLock()))


@dataclass
class Nesting:
    level: int = 0  # of compiled calls that are under way
    depth: int = 0  # how many frames, ours aside, lie under the innermost one that has a loan


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.nesting = Nesting()


this_thread = _ThisThread()


def _lend(frames: int) -> None:
    global _lent
    with _LIMIT:
        # The user may have set a limit meanwhile, below which nothing could run.
        sys.setrecursionlimit(max(sys.getrecursionlimit() + frames, min(sys.getrecursionlimit(), 100)))
        _lent += frames


@contextmanager
def room_to_compile() -> Iterator[None]:
    _lend(_FRAMES_TO_COMPILE)
    try:
        yield
    finally:
        _lend(-_FRAMES_TO_COMPILE)


class Loan:
    """Room for the frames between the caller and its previous call, which has a loan of its own unless `depth` is 0."""

    def __init__(self, nesting: Nesting) -> None:
        self.nesting, self.depth_before = nesting, nesting.depth
        caller = sys._getframe(1)
        frame: FrameType | None = caller.f_back
        # Twice the frames, since calls through C count too: the real limit must never be met in our own code.
        self.frames = 0 if self.depth_before else _FRAMES_TO_COMPILE
        while frame and not (self.depth_before and frame.f_code is caller.f_code):
            self.frames += 2
            nesting.depth += not is_our_file(frame.f_code.co_filename)
            frame = frame.f_back
        self.is_too_deep = nesting.depth > sys.getrecursionlimit() - _lent
        _lend(self.frames)

    def repay(self) -> None:
        self.nesting.depth = self.depth_before
        _lend(-self.frames)
