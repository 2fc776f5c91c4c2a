"""What holds in the process while a forward graph, a backward graph or an optimizer's update is compiled."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from jitnb.collector import full_collections_put_off
from jitnb.forks import forks_put_off
from jitnb.interrupts import interrupts_in_our_code_only


@contextmanager
def compile_in_progress() -> Iterator[None]:
    caller = sys._getframe(2)  # past `contextmanager`
    # Interrupts are held through the collection at the end too, whose callbacks would swallow one.
    with forks_put_off(), interrupts_in_our_code_only(caller), full_collections_put_off():
        yield
