"""The marks by which a program tells capture what to leave alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def graph_break() -> None:
    """End the current graph here. Outside compiled code it does nothing."""


def disable(function: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Make compiled code call `function`, and all that it calls, as ordinary Python. Also a decorator."""
    if function is None:
        return disable
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"jitnb.disable takes a function, a method or a module, not {function!r}")

    @functools.wraps(function, updated=())
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return disabled


DISABLED_CODE = disable(graph_break).__code__
