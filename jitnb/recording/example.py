"""Computes, on request, the real values that an export's fake tensors have in the example call.

Nothing is run until a value is asked for, so an export that reads no data computes nothing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from jitnb.recording.symbols import example
from jitnb.torch_private import (
    Arguments,
    DisableAutocast,
    FakeTensor,
    Keywords,
    OpOverload,
    no_dispatch,
    pytree,
    schema_of,
)


class Example:
    def __init__(self) -> None:
        self.inputs: dict[int, torch.Tensor] = {}  # the example's tensors, by the id of their fakes
        self._pending: deque[tuple[Any, ...]] = deque()
        self._reals: dict[int, tuple[Any, Any]] = {}  # by the id of a fake, which is kept alive beside it

    def note(self, op: OpOverload, args: Arguments, kwargs: Keywords, result: object) -> None:
        if schema_of(op).is_mutable or isinstance(result, torch.Tensor | tuple | list):
            self._pending.append((op, args, kwargs, result))

    def result_of(self, op: Callable[..., object], args: Arguments, kwargs: Keywords) -> Any:
        """What `op` gives for the values that these fakes have after the operators noted so far."""
        with no_dispatch(), torch.no_grad(), DisableAutocast(), torch.random.fork_rng():
            while self._pending:
                *call, result = self._pending.popleft()
                for fake, real in zip(pytree.tree_leaves(result), pytree.tree_leaves(self._run(*call))):
                    if id(fake) not in self.inputs:
                        self._reals[id(fake)] = fake, real
            return self._run(op, args, kwargs)

    def _run(self, op: Callable[..., object], args: Arguments, kwargs: Keywords) -> Any:
        args, kwargs = pytree.tree_map(self._real, (args, kwargs))
        return op(*args, **kwargs)

    def _real(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return example(value)
        if id(value) not in self._reals:  # a copy, since the call may write to it
            self._reals[id(value)] = value, (self.inputs[id(value)] if type(value) is FakeTensor else value).clone()
        return self._reals[id(value)][1]
