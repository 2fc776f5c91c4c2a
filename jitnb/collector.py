"""Keeps Python's full garbage collections out of a compile.

Loading the compiler and tracing make many objects that last. Each full collection that this sets off walks all of
torch and frees next to nothing: together, a fifth of the wait for a first result. Young objects are collected as usual.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30
_MOST_BAIT = 10_000


@contextmanager
def full_collections_put_off(*, catch_up: bool = False) -> Iterator[None]:
    """With `catch_up`, one that has come due is made at the end. Or else it would be timed as part of the next call."""
    young, middle, old = gc.get_threshold()
    debt = gc.get_count()[2]
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        young, middle, now = gc.get_threshold()
        if now == _NEVER and old != _NEVER:  # or else it is the user's setting, or an outer block's to restore
            gc.set_threshold(young, middle, old)
    if catch_up and gc.get_count()[2] > debt:
        # Only the collector knows whether one is due, and it looks when enough new objects are alive.
        [[None] for _ in range(min(2 * young, _MOST_BAIT))]
