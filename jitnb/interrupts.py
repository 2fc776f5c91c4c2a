"""Ctrl-C during a compile. torch calls Python from C++ that aborts on any exception, so it must not be raised there."""

from __future__ import annotations

import inspect
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep


@contextmanager
def interrupts_in_our_code_only() -> Iterator[None]:
    """Hold an interrupt until jitnb's own code next calls itself. A second one is not held."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    profiler, block = sys.getprofile(), sys._getframe(2)

    def deliver(frame: Any, event: str, arg: Any) -> None:
        if event == "call" and _is_plain_call(frame, block):
            sys.setprofile(profiler)
            handler(signal.SIGINT, frame)

    def hold(number: int, frame: Any) -> None:
        is_second = sys.getprofile() is deliver
        sys.setprofile(profiler if is_second else deliver)
        if is_second:
            handler(number, frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if sys.getprofile() is deliver:
            sys.setprofile(profiler)
            handler(signal.SIGINT, None)


def _is_plain_call(frame: Any, block: Any) -> bool:
    """Whether an exception would get from `frame` to `block` through our frames alone, none of them a callback."""
    if frame.f_code.co_flags & inspect.CO_GENERATOR:  # it may be the collector that is closing it
        return False
    while frame is not block:
        file = frame.f_code.co_filename if frame else ""
        if not file.startswith(_PACKAGE) or file == __file__ or frame.f_code.co_name.startswith("__"):
            return False
        frame = frame.f_back
    return True
