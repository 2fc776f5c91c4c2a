"""What holds in the process while a forward graph, a backward graph or an optimizer's update is compiled."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from jitnb.collector import collections_put_off
from jitnb.fixed_sizes import sympy_left_unloaded
from jitnb.forks import forks_put_off
from jitnb.interrupts import interrupts_in_our_code_only
from jitnb.torch_private import dtensor_left_unloaded, dynamo_left_unloaded


@contextmanager
def compile_in_progress() -> Iterator[None]:
    caller = sys._getframe(2)  # past `contextmanager`
    # Interrupts are held through the collection at the end too, whose callbacks would swallow one.
    with (
        forks_put_off(),
        interrupts_in_our_code_only(caller),
        collections_put_off(),
        dynamo_left_unloaded(),
        dtensor_left_unloaded(),
        sympy_left_unloaded(),
    ):
        yield
