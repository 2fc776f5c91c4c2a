"""Marks a stretch of the graph, so that its effects can be checked or it can be cut out as a graph of its own.

Such a stretch is a checkpoint, or one half of a custom autograd function (`jitnb.region` is unrelated). It is recorded
like any other code and cut out afterwards, so its nodes show all that it reads from closures and modules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from jitnb.graphs.notes import value_of
from jitnb.recording.effects import Effects
from jitnb.recording.graph import GraphBuilder
from jitnb.torch_private import FakeTensor, FakeTensorMode, storage_id


class Region:
    def __init__(self, graph: GraphBuilder, effects: list[Effects], mode: FakeTensorMode) -> None:
        self._mode = mode
        self._graph, self._mark = graph, graph.mark()
        self._effects, self._first = effects, len(effects)
        self._parameters: list[Any] = []

    def add_parameter(self, like: FakeTensor, name: str, requires_grad: bool) -> Any:
        """A contiguous fake with the shape of `like`, which the region will be passed."""
        with like.fake_mode:
            fake = torch.empty(like.shape, dtype=like.dtype, device=like.device, requires_grad=requires_grad)
        self._graph.add_parameter(fake, name)
        self._parameters.append(fake)
        return fake

    def add_strided_parameter(
        self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        with self._mode:
            fake = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
        self._graph.add_parameter(fake, "argument")
        self._parameters.append(fake)
        return fake

    @property
    def draws_random(self) -> bool:
        return any(effects.draws_random for effects in self._effects[self._first :])

    @property
    def writes_outside(self) -> bool:
        """Whether it writes to a tensor that it did not make."""
        written = {storage for effects in self._effects[self._first :] for storage in effects.written_storages}
        values = [value_of(node) for node in self._graph.since(self._mark)[1]] + self._parameters
        return any(isinstance(value, torch.Tensor) and storage_id(value) in written for value in values)

    def cut(self, outputs: Sequence[FakeTensor | None]) -> tuple[fx.GraphModule, list[Any]]:
        """Its graph, and the outer fakes and symbols that the graph takes ahead of the parameters."""
        return self._graph.cut(self._mark, outputs)
