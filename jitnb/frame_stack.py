"""Keeps CPython from asking the operating system for memory at each call of a compile.

CPython keeps frames in chunks of 16 KB. It maps a new chunk when a call does not fit, and unmaps it when that call
returns. So a loop that happens to stand at the end of a chunk pays 15 µs for each call that it makes. A compile runs
deep enough to cross several such ends, and lost a quarter of its time at them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


def call_with_room(function: Callable[[*Args], Result], *args: *Args) -> Result:
    """Call it with room for about a thousand frames in one chunk."""
    return function(*args)


# A chunk's size is doubled until the frame fits. This frame just misses 256 KB, and so leaves half of 512 KB free.
call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=1 << 15)
