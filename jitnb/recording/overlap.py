"""Decides whether a write lands on its own operand, and guards the answer where sizes are symbolic.

Eager rejects `y[1:] += y[:-1]` and `y[order] = y`. For `y -= y[:, :1]` and `torch.mm(y, w, out=y)` its order of work
decides the result. All of these are left to eager.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from jitnb.recording.symbols import Size, example, specialize
from jitnb.strides import span

_ORIGIN = np.empty(1, np.uint8)


@dataclass(frozen=True)
class _Bytes:
    """Where a tensor lies in its storage. The bytes of one element are the last axis."""

    start: Size
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> _Bytes:
        width = tensor.element_size()
        axes = [(size, stride * width) for size, stride in zip(tensor.shape, tensor.stride()) if size != 1]
        return _Bytes(tensor.storage_offset() * width, *zip(*axes, (width, 1)))

    def map(self, function: Callable[[Size], Size]) -> _Bytes:
        return _Bytes(function(self.start), tuple(map(function, self.sizes)), tuple(map(function, self.strides)))

    def addresses(self) -> np.ndarray:
        """An array that lies like this from one fixed address. It must never be read."""
        first = as_strided(_ORIGIN, (int(self.start) + 1,), (1,))[self.start :]
        return as_strided(first, self.sizes, self.strides)

    def width_within(self, period: Size) -> Size:
        """How many bytes it spans if each address is taken modulo `period`."""
        kept = [(n, step) for n, step in zip(self.sizes, self.strides) if example(step % period) or step % period != 0]
        return span(*zip(*kept)) if kept else 1


def overlap(written: torch.Tensor, operand: torch.Tensor, may_coincide: bool) -> bool:
    """For two fakes of one storage. An answer of False holds for all sizes that pass the guards.

    `may_coincide` says that it does no harm if they are the very same elements, as in `y *= y`.
    """
    first, second = sorted((_Bytes.of(written), _Bytes.of(operand)), key=lambda each: example(each.start))
    now = first.map(example), second.map(example)
    if may_coincide and now[0] == now[1]:
        return first != second
    if np.shares_memory(now[0].addresses(), now[1].addresses()):
        return True
    # Each proof is tried on this call's numbers first, since trying it on symbols guards what it assumes.
    if _ends_before(*now):
        return not _ends_before(first, second)
    for period in first.strides[:-1]:
        if example(period) and _take_turns(*now, example(period)):
            return not _take_turns(first, second, period)
    first.map(specialize), second.map(specialize)
    return False


def _ends_before(first: _Bytes, second: _Bytes) -> bool:
    return bool(first.start + span(first.sizes, first.strides) <= second.start)


def _take_turns(first: _Bytes, second: _Bytes, period: Size) -> bool:
    """Whether each keeps to its own part of every `period` bytes, as the left and right halves of a matrix do."""
    distance = second.start - first.start
    return bool(first.width_within(period) <= distance and distance + second.width_within(period) <= period)
