"""The marks by which a program tells capture what to leave alone, and what to compile once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from types import FunctionType, MethodType
from typing import Any

from jitnb.journal.timesheet import unwatched


def graph_break() -> None:
    """End the current graph here. Outside compiled code it does nothing."""


def disable(function: Callable[..., object] | None = None) -> Callable[..., Any]:
    """Make compiled code call `function`, and all that it calls, as ordinary Python. Also a decorator."""
    if function is None:
        return disable
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"jitnb.disable takes a function, a method or a module, not {function!r}")
    if not hasattr(type(function), "named_parameters"):
        return _disabled(function)
    from jitnb.capture.twins import twin_of  # not at the top, so that the decoder's package needs no other library

    return twin_of(function, _disabled)


def _disabled(function: Callable[..., object]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def disabled(*args: object, **kwargs: object) -> Any:
        with unwatched():
            return function(*args, **kwargs)

    return disabled


DISABLED_CODE = disable(graph_break).__code__


@dataclass(frozen=True)
class RegionSettings:
    max_reuse_entries: int = 8
    reuse_hash_fn: Callable[..., int] | None = None
    verify_reuse_hash: bool = False
    options: tuple[tuple[str, Any], ...] = ()


def region(
    function: Callable[..., object] | None = None,
    *,
    max_reuse_entries: int = 8,
    reuse_hash_fn: Callable[..., int] | None = None,
    verify_reuse_hash: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    """Compile a function, or a module's `forward`, once for all its calls from compiled code. Also a decorator.

    Outside compiled code the result is an ordinary function.

    Args:
        max_reuse_entries: how many versions of the body to compile. Calls that fit none are inlined.
        reuse_hash_fn: takes the call's arguments and gives an int. Calls with different ones share no version.
        verify_reuse_hash: raise if two calls with one int need different code. By default each gets its own.
        options: those of `jitnb.compile`, such as `backend` or `partitioner`, for this region alone.
    """
    from jitnb.options import Options  # not at the top, so that the decoder's package needs no other library

    if unknown := options.keys() - ({each.name for each in fields(Options)} - {"observer"}):
        raise TypeError(f"jitnb.region has no option {min(unknown)!r}")
    Options(**options)  # which refuses a bad value
    if type(max_reuse_entries) is not int or max_reuse_entries < 1:
        raise ValueError(f"max_reuse_entries must be a positive int, not {max_reuse_entries!r}")
    if not (reuse_hash_fn is None or callable(reuse_hash_fn)):
        raise TypeError(f"reuse_hash_fn must be a function, not {reuse_hash_fn!r}")
    if verify_reuse_hash and not reuse_hash_fn:
        raise ValueError("verify_reuse_hash needs a reuse_hash_fn")
    settings = RegionSettings(max_reuse_entries, reuse_hash_fn, verify_reuse_hash, tuple(options.items()))
    return functools.partial(_marked, settings) if function is None else _marked(settings, function)


def _marked(settings: RegionSettings, function: Callable[..., object]) -> Callable[..., Any]:
    if not isinstance(function, (FunctionType, MethodType)):
        raise TypeError(f"jitnb.region takes a function or a module's `forward`, not {function!r}")

    @functools.wraps(function)
    def marked(*args: object, **kwargs: object) -> Any:
        return function(*args, **kwargs)

    marked.__jitnb_region__ = settings  # type: ignore[attr-defined]
    return marked
