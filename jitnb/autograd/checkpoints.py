"""A compiled call inside `torch.utils.checkpoint`: its recomputation must save just what its forward pass saved.

The checkpoint pairs the two runs' saved tensors by their order alone. But the second run may take another graph, or
none, since anything can be compiled or forgotten in between. So our own hooks collect what a call saves, and hand
the checkpoint a list that the recomputation can always match:

- If no graph ran, the list is eager's, and the recomputation runs eagerly.
- A graph's tensors are taken from the recomputation if that ran the same graphs, and else are computed from the
  inputs of the first run.
- What Python saves between graphs cannot be had again in that case. It is kept, and a blank goes in its place.

A recomputation stops at the last tensor that it needs, and so does not repeat a side effect that follows. We therefore
hand over as soon as the list is complete, and not only when the call ends.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from jitnb.torch_private import checkpoint_of, top_saved_tensor_hooks

_BLANK = torch.empty(0, device="cpu")


@dataclass
class _Run:
    """What one call saved."""

    has_graphs: bool = False
    stages: list[object] = field(default_factory=list)
    recomputes: list[Callable[[], Sequence[torch.Tensor]]] = field(default_factory=list)  # one for each stage
    blanks: int = 0
    count: int = 0  # of all its tensors


_FIRST_RUNS: weakref.WeakKeyDictionary[object, list[_Run]] = weakref.WeakKeyDictionary()  # by checkpoint
_TO_REPEAT: weakref.WeakKeyDictionary[object, Iterator[_Run]] = weakref.WeakKeyDictionary()  # by recomputation


@dataclass(eq=False)
class _Saved:
    tensor: torch.Tensor | None  # None once it is left to the checkpoint
    packed: object = None
    unpack: Callable[[object], torch.Tensor] | None = None

    def get(self) -> torch.Tensor | None:
        # Unpacking even a blank starts the recomputation, whose side effects eager has too.
        recomputed = self.unpack(self.packed) if self.unpack else None
        return recomputed if self.tensor is None else self.tensor


class CheckpointedCall:
    """One run of a compiled function under a checkpoint's hooks. While it lasts, it is the hook that packs."""

    def __init__(self, checkpoint: Any, is_recomputation: bool) -> None:
        self._pack, self._unpack = top_saved_tensor_hooks(False)
        self._runs = _FIRST_RUNS.setdefault(checkpoint, [])
        self._first, self.is_recomputation, self._is_finished = None, is_recomputation, False
        self._stops_early, self.is_in_graph = checkpoint.early_stop, False
        if is_recomputation:
            self._first = next(_TO_REPEAT.setdefault(self._pack, iter(self._runs)), _Run())
        self.run = _Run()
        self._of_stages: list[_Saved] = []
        self._of_python: list[weakref.ref[_Saved]] = []
        self._awaited = 0  # tensors that the latest stage has yet to save

    @classmethod
    def start(cls) -> CheckpointedCall | None:
        """None unless the hooks in force are a checkpoint's."""
        found = checkpoint_of(top_saved_tensor_hooks(False)[0])
        return found and cls(*found)

    @classmethod
    def in_progress(cls) -> CheckpointedCall | None:
        hooks = top_saved_tensor_hooks(False)
        return hooks[0] if hooks and type(hooks[0]) is cls else None

    @classmethod
    def stops_early(cls) -> bool:
        """Whether we are in a checkpoint whose recomputation ends with the last tensor that is saved."""
        return (call := cls.in_progress()) is not None and call._stops_early

    @property
    def must_be_eager(self) -> bool:
        return self._first is not None and not self._first.has_graphs

    def collecting(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self, _Saved.get)

    def add_stage(self, stage: object, count: int, recompute: Callable[[], Sequence[torch.Tensor]]) -> None:
        """The next `count` tensors to be saved are this stage's."""
        if count:
            self.run.stages.append(stage)
            self.run.recomputes.append(recompute)
        self._awaited, self.run.has_graphs = count, True

    def __call__(self, tensor: torch.Tensor) -> _Saved:
        saved = _Saved(tensor.detach())
        self.run.count += 1
        if self.must_be_eager:
            self._pack(tensor)
        elif self._awaited:
            self._awaited -= 1
            self._of_stages.append(saved)
        else:
            self._of_python.append(weakref.ref(saved))
            if not self.is_in_graph:
                self.finish_if_complete()
        return saved

    def finish_if_complete(self) -> None:
        first, run = self._first, self.run
        if first and first.has_graphs and run.count == first.count > 0 and len(run.stages) == len(first.stages):
            self.finish()

    def finish(self) -> None:
        """Hand the tensors over. In a recomputation, the checkpoint raises once it has all that it needs."""
        if self._is_finished:
            return
        of_stages, self._of_stages, self._is_finished = self._of_stages, [], True
        if self._first is None:
            self._runs.append(self.run)
            for saved in of_stages:
                self._hand_over(saved, is_kept=False)
            for reference in self._of_python:
                self._hand_over(reference() or _Saved(_BLANK), is_kept=self.run.has_graphs)
            self.run.blanks = len(self._of_python) if self.run.has_graphs else 0
            return
        if self.run.stages == self._first.stages:
            tensors = [saved.tensor for saved in of_stages]
        else:
            tensors = [tensor for recompute in self._first.recomputes for tensor in recompute()]
        for tensor in (*tensors, *[_BLANK] * self._first.blanks):
            self._pack(tensor)

    def _hand_over(self, saved: _Saved, is_kept: bool) -> None:
        saved.packed, saved.unpack = self._pack(_BLANK if is_kept else saved.tensor), self._unpack
        if not is_kept:
            saved.tensor = None


def never_stopped(graph: Callable[..., object]) -> Callable[..., object]:
    """For a graph that runs under eager autograd: a recomputation may stop after it, but not in it."""

    def run(*inputs: object) -> object:
        if not (call := CheckpointedCall.in_progress()):
            return graph(*inputs)
        call.is_in_graph = True
        try:
            return graph(*inputs)
        finally:
            call.is_in_graph = False

    return run
