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

import torch

_PACKAGE, _TORCH = (os.path.dirname(each) + os.sep for each in (__file__, torch.__file__))


@contextmanager
def interrupts_in_our_code_only() -> Iterator[None]:
    """Hold an interrupt that lands in torch or in a callback until our code or the user's calls. A second is not."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    profiler, block = sys.getprofile(), sys._getframe(2)

    def deliver(frame: Any, event: str, arg: Any) -> None:
        file = frame.f_code.co_filename
        # A library's function may be a finaliser, which would swallow the exception.
        is_ours_or_users = file.startswith(_PACKAGE) or not file.startswith((sys.prefix, sys.base_prefix, "<frozen"))
        if event in ("call", "c_call") and is_ours_or_users and _is_safe(frame, block):
            sys.setprofile(profiler)
            handler(signal.SIGINT, frame)

    def hold(number: int, frame: Any) -> None:
        is_due = sys.getprofile() is deliver or _is_safe(frame, block)
        sys.setprofile(profiler if is_due else deliver)
        if is_due:
            handler(number, frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if sys.getprofile() is deliver:
            sys.setprofile(profiler)
            handler(signal.SIGINT, None)


def _is_safe(frame: Any, block: Any) -> bool:
    """Whether an exception would get from `frame` to `block` without passing through torch or a callback."""
    if frame.f_code.co_flags & inspect.CO_GENERATOR:  # it may be the collector that is closing it
        return False
    while frame is not block:
        if (
            frame is None
            or frame.f_code.co_filename.startswith((_TORCH, __file__))
            or frame.f_code.co_name.startswith("__")
        ):
            return False
        frame = frame.f_back
    return True
