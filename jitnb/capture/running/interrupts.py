"""Ctrl-C during a compile. torch calls Python from C++ that aborts on any exception, so it must not be raised there."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jitnb.capture.ownership import is_our_file


@contextmanager
def interrupts_in_our_code_only() -> Iterator[None]:
    """Hold an interrupt until jitnb's own code is next called. A second one is not held."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    profiler = sys.getprofile()

    def deliver(frame: Any, event: str, arg: Any) -> None:
        if event == "call" and is_our_file(frame.f_code.co_filename) and frame.f_code.co_filename != __file__:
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
