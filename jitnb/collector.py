"""Keeps Python's garbage collector from walking what loading the compiler and compiling make.

Both make many objects that last. Each full collection that this sets off walks all of torch and frees next to nothing:
together, a fifth of the wait for a first result.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from jitnb.forks import forks_put_off

_NEVER = 1 << 30
_MOST_BAIT = 10_000
_FROZEN_BY_PYTHON = 1000  # 3.12 freezes a few hundred objects of its own. A program's `gc.freeze()` takes far more.


@contextmanager
def new_objects_born_old() -> Iterator[None]:
    """For large imports. Their objects go to the oldest generation unwalked, and so bring no full collection due."""
    if not gc.isenabled() or gc.get_freeze_count() > _FROZEN_BY_PYTHON:  # the user is managing the collector
        with forks_put_off():
            yield
        return
    gc.collect(1)  # or the user's young garbage would grow old with them
    with forks_put_off():
        try:
            gc.disable()
            yield
            gc.freeze()
            gc.unfreeze()
        finally:
            gc.enable()


@contextmanager
def full_collections_put_off() -> Iterator[None]:
    """For a compile. One that comes due is made at the end, or else it would be timed as part of the next call."""
    young, middle, old = gc.get_threshold()
    debt = gc.get_count()[2]
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        young, middle, now = gc.get_threshold()
        if now == _NEVER and old != _NEVER:  # or else it is the user's setting, or an outer block's to restore
            gc.set_threshold(young, middle, old)
    if gc.get_count()[2] > debt:
        # Only the collector knows whether one is due, and it looks when enough new objects are alive.
        [[None] for _ in range(min(2 * young, _MOST_BAIT))]
