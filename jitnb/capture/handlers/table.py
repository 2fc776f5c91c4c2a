"""The table from a callable to the handler that traces its calls.

A handler takes the tracer and the call's arguments. It returns a value, a frame to be run, or `DECLINE`; or it raises
`Break`, or `Raised` for an exception of the traced program.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import TypeVar

from jitnb.capture.bytecode.instructions import Sentinel
from jitnb.capture.tracing.values import Traced

Handler = TypeVar("Handler", bound=Callable[..., object])
Callee = Callable[..., object]  # a real function, method or class, which may be called during the trace
BuiltinMethod = types.MethodDescriptorType | types.WrapperDescriptorType
Args = tuple[Traced, ...]
Keywords = dict[str, Traced]

DECLINE = Sentinel("DECLINE")  # treat the call as if it had no handler

HANDLERS: dict[object, Callable[..., object]] = {}


def handles(*callables: object) -> Callable[[Handler], Handler]:
    """Register a handler. A Python function that may not be imported yet is named by its "module.qualname"."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(callables, handler))
        return handler

    return register


def handles_each(*callables: object) -> Callable[[Handler], Handler]:
    """Register a handler that serves several callables, and takes the one that was called after the tracer."""

    def register(handler: Handler) -> Handler:
        for each in callables:
            HANDLERS[each] = lambda t, /, *args, _callee=each, **kwargs: handler(t, _callee, *args, **kwargs)
        return handler

    return register


def stands_in(original: object) -> Callable[[Handler], Handler]:
    """Register a Python function or class that does the same as `original`, and is interpreted in its place."""

    def register(stand_in: Handler) -> Handler:
        HANDLERS[original] = lambda t, /, *args, **kwargs: t.call(stand_in, *args, **kwargs)
        return stand_in

    return register
