"""A call of a `torch.func` transform as one node of the captured graph.

jitnb has no batching or derivative rules of its own. For `vmap(f)(x)`, where `x` has the shape (8, 3):

1. torch's `vmap` is called on the fakes with a spy in place of `f`, which sees that `f` gets a tensor of shape (3,).
2. `f` is traced on a plain fake of that shape, and its nodes are cut out as a graph of their own.
3. The node is a function that calls torch's `vmap` on that graph. Tracing it to ATen gives the batched operators.

So the checks of arguments, the `randomness=` modes and every rule are eager's, and transforms nest as graphs do.
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from jitnb.graphs.notes import RUN_INNER_GRAPH
from jitnb.torch_private import (
    Arguments,
    Keywords,
    PreserveDispatchKeys,
    pytree,
    without_saved_tensor_hooks,
)

Apply = Callable[..., object]  # (the function to transform, *args, **kwargs) -> the result


@dataclass(frozen=True)
class Nest:
    """Containers with their tensors taken out. Any other leaf stays."""

    structure: pytree.TreeSpec
    leaves: tuple[object, ...]  # with the class `Tensor` in place of each tensor

    @staticmethod
    def of(tree: object) -> Nest:
        leaves, structure = pytree.tree_flatten(tree)
        return Nest(structure, tuple(Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves))

    def around(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is Tensor else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


class Spied(BaseException):
    """What a transform passes to its function. Raising it leaves the transform before any more is done."""

    def __init__(self, args: Arguments, kwargs: Keywords, given: Sequence[Tensor]) -> None:
        self.call = args, kwargs
        self.is_grad_enabled = torch.is_grad_enabled()
        tensors = tensors_in(self.call)
        # For each tensor that the transform has wrapped, by its position: its sizes, strides, dtype and device.
        self.layouts = {
            position: (x.shape, x.stride(), x.dtype, x.device)
            for position, x in enumerate(tensors)
            if not any(x is each for each in given)
        }


def spy_on(apply: Apply, args: Arguments, kwargs: Keywords) -> Spied | None:
    """None if the transform does not call its function."""

    def spy(*passed: object, **named: object) -> None:
        raise Spied(passed, named, tensors_in((args, kwargs)))

    try:
        apply(spy, *args, **kwargs)
    except Spied as spied:
        return spied.with_traceback(None)
    return None


@dataclass(frozen=True)
class Body:
    """The function that is transformed, as a graph."""

    graph: fx.GraphModule  # the values that it closes over, then the wrapped tensors -> the tensors of its result
    wrapped: tuple[int, ...]  # positions among the tensors that it is passed
    result: Nest

    def __call__(self, closure: Sequence[object], /, *args: object, **kwargs: object) -> object:
        tensors = tensors_in((args, kwargs))
        inputs = *closure, *(tensors[position] for position in self.wrapped)
        run = RUN_INNER_GRAPH.get()
        return self.result.around(run(self.graph.graph, inputs) if run else self.graph.forward(*inputs))


class FlatCall:
    """Makes `function(closure, *args, **kwargs)` a function from tensors to tensors, as a graph's node must be.

    The function that `vjp` returns travels through the graph on an empty tensor, its *token*.
    """

    result: Nest  # as of the latest call

    def __init__(self, name: str, function: Callable[..., object], arguments: Nest) -> None:
        def call(closure: Sequence[object], *tensors: Tensor) -> tuple[Tensor, ...]:
            args, kwargs = arguments.around(tensors)
            with _isolated():
                result = pytree.tree_map_only(callable, _token_for, function(closure, *args, **kwargs))
            self.result = Nest.of(result)
            return tuple(tensors_in(result))

        call.__name__ = call.__qualname__ = name
        self.call = call


@contextmanager
def _isolated() -> Iterator[None]:
    """`grad` refuses saved-tensor hooks. The user has none, or this was not recorded, but later traces set some."""
    with without_saved_tensor_hooks(), PreserveDispatchKeys():
        try:
            yield
        except Exception as error:
            # A failed frame of torch's may hold a guard that, dropped later, brings back the transform's dispatch keys.
            traceback.clear_frames(error.__traceback__)
            raise


def _token_for(pull_back: Callable[..., object]) -> Tensor:
    token = torch.empty(0)
    token.pull_back = pull_back
    return token


def is_token(tensor: Tensor) -> bool:
    return hasattr(tensor, "pull_back")


def pull_back(closure: Sequence[Tensor], /, *args: object, **kwargs: object) -> object:
    (token,) = closure
    return token.pull_back(*args, **kwargs)


@functools.cache
def load_rules(name: str) -> None:
    """A transform imports much on its first call, which should not happen while tensors are fakes."""
    x = torch.zeros(1, device="cpu")
    if name in ("jvp", "jacfwd"):
        torch.func.jvp(torch.sin, (x,), (x,))
    elif name != "vmap":
        torch.func.grad(torch.sum)(x)
