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
_FEW = 2_000  # objects. Even the segment between two regions makes more, and those would bring a full collection due
_MOST_UNCOUNTED = 1_000_000  # objects: about twice as many as torch itself has
_FROZEN_BY_PYTHON = 1000  # 3.12 freezes a few hundred objects of its own. A program's `gc.freeze()` takes far more.

_uncounted = 0  # objects that compiles have left behind since the last full collection that we made


@contextmanager
def new_objects_born_old() -> Iterator[None]:
    """For large imports. Their objects go to the oldest generation unwalked, and so bring no full collection due."""
    if _is_managed_by_user():
        with forks_put_off():
            yield
        return
    gc.collect(1)  # or the user's young garbage would grow old with them
    with forks_put_off():
        try:
            gc.disable()
            yield
            _make_all_old()
        finally:
            gc.enable()


@contextmanager
def collections_put_off() -> Iterator[None]:
    """For a compile. Its objects are walked once, at the end, and those that are alive then are made old."""
    young, *older = gc.get_threshold()
    if young in (0, _NEVER) or not gc.isenabled():  # the user's setting, or an outer block's
        yield
        return
    if gc.get_count()[1]:
        gc.collect(1)  # or the user's middle-aged garbage would be made old too
    try:
        gc.set_threshold(_NEVER, *older)
        yield
    finally:
        if gc.get_threshold()[0] == _NEVER:
            _collect_after_compile(young)


def _collect_after_compile(threshold: int) -> None:
    """The collector does not count what is made old. Compiled code is discarded too, so we keep that count."""
    global _uncounted
    try:
        if gc.get_count()[0] < _FEW:  # as when a call is refused, which may happen in every turn of a loop
            return
        _uncounted += max(gc.get_count()[0] - gc.collect(0), 0)
    finally:
        gc.set_threshold(threshold, *gc.get_threshold()[1:])
    if _uncounted > _MOST_UNCOUNTED:
        _uncounted = 0
        gc.collect()
    elif not _is_managed_by_user():
        _make_all_old()


def _is_managed_by_user() -> bool:
    return not gc.isenabled() or gc.get_freeze_count() > _FROZEN_BY_PYTHON


def _make_all_old() -> None:
    gc.freeze()
    gc.unfreeze()
