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

from jitnb.torch_private import OpOverload, schema_of

_PACKAGE, _TORCH = (os.path.dirname(each) + os.sep for each in (__file__, torch.__file__))
_IMPORTER = "<frozen importlib"  # a package whose import is cut short may never import again
_CALLED_PLAINLY = ("__init__", "__post_init__", "__call__")  # other special methods may be finalisers or callbacks


@contextmanager
def interrupts_in_our_code_only(block: FrameType) -> Iterator[None]:
    """Hold an interrupt that lands in torch, an import or a callback until it is safe to raise. A second is not held.

    `block` is the frame of the `with` statement.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    profiler = sys.getprofile()
    is_wanted = False

    def deliver(frame: Any, event: str, arg: Any) -> None:
        if (event == "call" and _starts_an_operator(frame)) or (event in ("call", "c_call") and _is_safe(frame, block)):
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


def _starts_an_operator(frame: Any) -> bool:
    """Whether one of our dispatch modes is being handed an operator that makes a tensor.

    Any such operator may raise, so torch is ready for an exception there. Tracing a backward pass can spend many
    seconds below torch's engine, and has no other safe place.
    """
    code = frame.f_code
    if code.co_name not in ("__torch_dispatch__", "dispatch") or not code.co_filename.startswith(_PACKAGE):
        return False
    op = frame.f_locals.get(code.co_varnames[1])
    is_operator = type(op) is OpOverload and op.namespace == "aten" and op is not torch.ops.aten.detach.default
    return is_operator and any(type(each.type) is torch.TensorType for each in schema_of(op).returns)


def _is_safe(frame: Any, block: Any) -> bool:
    """Whether an exception would get from `frame` to `block` without passing through torch, an import or a callback."""
    file = frame.f_code.co_filename
    is_librarys = not file.startswith(_PACKAGE) and file.startswith((sys.prefix, sys.base_prefix, "<frozen"))
    if is_librarys or frame.f_code.co_flags & inspect.CO_GENERATOR:  # it may be the collector that is running it
        return False
    while frame is not block:
        if (
            frame is None
            or frame.f_code.co_filename.startswith((_TORCH, _IMPORTER, __file__))
            or (frame.f_code.co_name.startswith("__") and frame.f_code.co_name not in _CALLED_PLAINLY)
        ):
            return False
        frame = frame.f_back
    return True
