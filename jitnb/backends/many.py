"""Turns a graph that updates one row of flat tensors in place into one launch for many rows, as an optimizer needs.

The graph's driver does nothing but pass its inputs and their length to a launcher. Calling it once on stand-ins shows
in what order.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType

import torch

from jitnb.backends.cpu import runtime
from jitnb.graphs.contracts import RowOrder, RunForMany


class _Input:
    def __init__(self, position: int) -> None:
        self.position = position

    def size(self, dim: int) -> None:
        return None


def run_for_many(driver: Callable[..., object], inputs: list[object]) -> RunForMany | None:
    """`inputs` are the graph's fakes. None if the driver does more, or the back end has no such launch."""
    if type(driver) is not FunctionType:
        return None
    calls: list[tuple[object, tuple[object, ...]]] = []
    noting = lambda function: lambda *args: calls.append((function, args))
    scope = {name: noting(each) if callable(each) else each for name, each in driver.__globals__.items()}
    try:
        FunctionType(driver.__code__, scope)(*map(_Input, range(len(inputs))))
        ((launch, arguments),) = calls
    except (AttributeError, TypeError, ValueError):
        return None
    width = sum(isinstance(each, torch.Tensor) for each in inputs)
    positions = [each.position for each in arguments if isinstance(each, _Input)]
    if len(positions) != len(arguments) - 1:
        return None
    tensors, numbers = (
        [each for each in positions if each < width],
        [each - width for each in positions if each >= width],
    )
    order = RowOrder(width, len(inputs) - width, tensors, numbers)
    if on_cpu := runtime.launch_for_rows(launch, order):
        return on_cpu
    from jitnb.backends.triton import rows  # only now, since it is slow to import

    return rows.launch_for_rows(launch, order)
