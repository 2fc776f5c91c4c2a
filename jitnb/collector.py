"""Keeps Python's full garbage collections out of a compile.

Loading the compiler and tracing make many objects that last. Each full collection that this sets off walks all of
torch and frees next to nothing: together, a fifth of the wait for a first result. Young objects are collected as usual.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30


@contextmanager
def full_collections_put_off() -> Iterator[None]:
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        young, middle, now = gc.get_threshold()
        if now == _NEVER and old != _NEVER:  # or else it is the user's setting, or an outer block's to restore
            gc.set_threshold(young, middle, old)
