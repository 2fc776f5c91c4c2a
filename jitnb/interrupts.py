"""Ctrl-C during a compile. torch calls Python from C++ that aborts on any exception, so it must not be raised there."""

from __future__ import annotations

import inspect
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

_PACKAGE, _TORCH = (os.path.dirname(each) + os.sep for each in (__file__, torch.__file__))


@contextmanager
def interrupts_in_our_code_only(block: FrameType | None = None) -> Iterator[None]:
    """Hold an interrupt that lands in torch or in a callback until our code or the user's calls. A second is not."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    profiler, block = sys.getprofile(), block or sys._getframe(2)
    is_wanted = False

    def deliver(frame: Any, event: str, arg: Any) -> None:
        if event in ("call", "c_call") and _is_safe(frame, block):
            sys.setprofile(profiler)
            interrupt(frame)

    def hold(number: int, frame: Any) -> None:
        nonlocal is_wanted
        is_due, is_wanted = is_wanted or _is_safe(frame, block), True
        sys.setprofile(profiler if is_due else deliver)
        if is_due:
            interrupt(frame)

    def interrupt(frame: Any) -> None:
        nonlocal is_wanted
        handler(signal.SIGINT, frame)
        is_wanted = False  # this handler raises nothing

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    except BaseException as error:
        is_wanted &= isinstance(error, Exception)
        raise
    finally:
        signal.signal(signal.SIGINT, handler)
        if sys.getprofile() is deliver:
            sys.setprofile(profiler)
        if is_wanted:  # it is still held, or a finaliser or a bare `except` has swallowed it
            handler(signal.SIGINT, None)


def _is_safe(frame: Any, block: Any) -> bool:
    """Whether an exception would get from `frame` to `block` without passing through torch or a callback."""
    file = frame.f_code.co_filename
    is_librarys = not file.startswith(_PACKAGE) and file.startswith((sys.prefix, sys.base_prefix, "<frozen"))
    if is_librarys or frame.f_code.co_flags & inspect.CO_GENERATOR:  # it may be the collector that is running it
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
