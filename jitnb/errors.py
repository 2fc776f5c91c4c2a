"""How a later stage tells an earlier one that eager PyTorch must take over, or that a failure is not the compiler's."""

import itertools
import traceback
from collections.abc import Callable
from typing import Any

_MARK = "_jitnb_is_users"


class Unsupported(Exception):
    """A known limit, and no bug: the graph runs as it was captured, and the report gives this message."""


class KernelError(RuntimeError):
    """A kernel's check failed. The caller runs the same operations eagerly, which raises eager's own exception."""


class FailedAfterWrite(RuntimeError):
    """A graph ran out of memory after it had written to an input, so running it again would repeat the write.

    The caller raises `__cause__` instead, or this error itself if it has no cause.
    """


def as_users_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a part of the compiler that the user supplies. What it raises reaches the user, and is no bug of ours."""

    def call(*args: object, **kwargs: object) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            vars(error)[_MARK] = True
            raise

    return call


def is_users(error: BaseException) -> bool:
    return _MARK in vars(error)


def is_from_signal_handler(error: BaseException) -> bool:
    """Such as a timeout's. A handler is known by its second argument, which is the frame that it interrupted."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(
        value is caller or (type(value) is tuple and len(value) >= 2 and value[-1] is caller)
        for caller, frame in itertools.pairwise(frames)
        for value in frame.f_locals.values()
    )
