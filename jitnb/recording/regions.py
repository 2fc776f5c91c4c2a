"""Stretches of the graph that are treated as a whole, such as the two halves of a custom autograd function.

A region is recorded in line like any other code, and cut out afterwards. So whatever it reads from around it, from
closures and modules too, is found by looking at its nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.autograd.function import once_differentiable

from jitnb.recording.effects import Effects
from jitnb.recording.graph import GraphBuilder
from jitnb.recording.inputs import storage_id


class Region:
    def __init__(self, graph: GraphBuilder, effects: list[Effects]) -> None:
        self._graph, self._mark = graph, graph.mark()
        self._effects, self._first = effects, len(effects)
        self._parameters: list[Any] = []

    def add_parameter(self, like: Any, name: str, requires_grad: bool) -> Any:
        """A contiguous fake with the shape of `like`, which the region will be passed."""
        with like.fake_mode:
            fake = torch.empty(like.shape, dtype=like.dtype, device=like.device, requires_grad=requires_grad)
        self._graph.add_parameter(fake, name)
        self._parameters.append(fake)
        return fake

    @property
    def draws_random(self) -> bool:
        return any(effects.draws_random for effects in self._effects[self._first :])

    @property
    def writes_outside(self) -> bool:
        """Whether it writes to a tensor that it did not make."""
        written = {storage for effects in self._effects[self._first :] for storage in effects.written_storages}
        values = [node.meta["val"] for node in self._graph.since(self._mark)[1]] + self._parameters
        return any(isinstance(value, torch.Tensor) and storage_id(value) in written for value in values)

    def cut(self, outputs: Sequence[Any]) -> tuple[fx.GraphModule, list[Any]]:
        """Its graph, and the outer fakes and symbols that the graph takes ahead of the parameters."""
        return self._graph.cut(self._mark, outputs)


@dataclass(frozen=True)
class TracedFunction:
    """A custom autograd function, as graphs."""

    name: str
    forward: fx.GraphModule  # outer values -> the results, then the values that `backward` reads
    backward: fx.GraphModule  # those values, then a gradient for each result -> a gradient or None for each argument
    backward_with_grad: fx.GraphModule | None  # for `create_graph=True`, if it differs; it reads the last of the values
    is_once_differentiable: bool
    results: int
    is_saved: tuple[bool, ...]  # for each value that `backward` reads: autograd checks that it is not overwritten
    non_differentiable: tuple[int, ...]

    def as_callable(self) -> Callable[..., Any]:
        """`(outer values, *tensor arguments) -> results`"""
        traced = self

        def forward(ctx: Any, outer: tuple[Any, ...], *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
            values = traced.forward(*outer)
            results, kept = values[: traced.results], list(zip(values[traced.results :], traced.is_saved))
            ctx.save_for_backward(*(value if is_saved else None for value, is_saved in kept))
            ctx.others = [None if is_saved else _without_history(value) for value, is_saved in kept]
            ctx.mark_non_differentiable(*(results[index] for index in traced.non_differentiable))
            return results

        def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
            kept = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others)]
            graph, first = traced.backward, len(traced.backward.graph.find_nodes(op="placeholder")) - len(gradients)
            if traced.backward_with_grad and torch.is_grad_enabled():
                graph, kept = traced.backward_with_grad, kept[first:]
            else:
                kept = kept[:first]
            return None, *graph(*kept, *(gradient.contiguous() for gradient in gradients))

        checked = once_differentiable(backward) if traced.is_once_differentiable else backward
        methods = {"forward": staticmethod(forward), "backward": staticmethod(checked)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)

        def apply(*args: Any) -> Any:
            return function.apply(*args)

        apply.__name__ = apply.__qualname__ = f"{self.name}_apply"
        return apply


def _without_history(value: Any) -> Any:
    """A result that is kept on the context would otherwise keep its own autograd node alive."""
    return value.detach() if isinstance(value, torch.Tensor) and not value.requires_grad else value
