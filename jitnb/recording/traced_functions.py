"""Turns the traced forward and backward of a custom autograd function into a function that a graph can call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.autograd.function import FunctionCtx, once_differentiable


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

        def forward(ctx: FunctionCtx, outer: tuple[object, ...], *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
            values = traced.forward(*outer)
            results, kept = values[: traced.results], list(zip(values[traced.results :], traced.is_saved))
            ctx.save_for_backward(*(value if is_saved else None for value, is_saved in kept))
            ctx.attribute_values = [None if is_saved else _without_history(value) for value, is_saved in kept]
            ctx.has_second_backward = traced.backward_with_grad is not None
            ctx.mark_non_differentiable(*(results[index] for index in traced.non_differentiable))
            return results

        def backward(ctx: FunctionCtx, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
            kept = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.attribute_values)]
            graph, first = traced.backward, len(traced.backward.graph.find_nodes(op="placeholder")) - len(gradients)
            if traced.backward_with_grad and torch.is_grad_enabled():
                graph, kept = traced.backward_with_grad, kept[first:]
            else:
                kept = kept[:first]
            return None, *graph(*kept, *(gradient.contiguous() for gradient in gradients))

        checked = once_differentiable(backward) if traced.is_once_differentiable else backward
        methods = {"forward": staticmethod(forward), "backward": staticmethod(checked)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)

        def apply(*args: object) -> Any:
            return function.apply(*args)

        apply.__name__ = apply.__qualname__ = f"{self.name}_apply"
        return apply


def _without_history(value: object) -> Any:
    """A result that is kept on the context would otherwise keep its own autograd node alive."""
    return value.detach() if isinstance(value, torch.Tensor) and not value.requires_grad else value
