"""`torch.autograd.grad` and `requires_grad_()` as operators of the graph, for samplers, attacks and physics losses.

The fakes have autograd histories, so these calls run on them as on real tensors. But a history stops at the graph's
inputs, and the caller sees only the graph's results. So such a call is recorded only if nothing outside the graph can
have a say in its result, or can tell that it ran there:

    w = w.detach().requires_grad_()         # a new leaf, which must not outlive the graph
    force = -autograd.grad(energy(w), w)[0] # frees the history of `energy(w)`, which nobody then looks at
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from jitnb.graphs.histories import split_sum
from jitnb.recording.inputs import Inputs
from jitnb.recording.refusal import Refusal
from jitnb.torch_private import (
    Arguments,
    Keywords,
    autograd_history,
    has_saved,
    is_freed,
    last_node,
    pytree,
    storage_id,
)

_SIGNATURE = inspect.signature(torch.autograd.grad)
_INPUT_HISTORY = "torch::autograd::Error"  # the node that stands for all that lies behind an input


def check_gradient_call(inputs: Inputs, args: Arguments, kwargs: Keywords, needs_create_graph: bool) -> None:
    """Raise `Refusal`, or note what must be guarded."""
    refusal = Refusal("tensor_identity", "grad")
    try:
        given = _SIGNATURE.bind(*args, **kwargs).arguments
    except TypeError:
        raise refusal from None
    creates_graph = given.get("create_graph") is True
    if given.get("retain_graph") is False if creates_graph else needs_create_graph:
        raise refusal
    history = autograd_history(map(last_node, pytree.tree_leaves(given["outputs"])))
    if any(isinstance(node, BackwardCFunction) for node in history):
        raise refusal
    # A result computed in the graph is in no input's history. An input may be, unless the others are leaves.
    if targets := [inputs.by_fake[id(x)] for x in pytree.tree_leaves(given["inputs"]) if id(x) in inputs.by_fake]:
        differentiable = [source for source in inputs.tensors if source.requires_grad]
        if any(node.name() == _INPUT_HISTORY for node in history):
            raise refusal
        if any(not source.is_leaf or source.has_hooks for source in targets):
            raise refusal
        for source in differentiable:
            source.is_leaf_read = True
            source.must_have_no_hooks |= source in targets


def shows_leaf(results: Sequence[torch.Tensor], leaf: torch.Tensor) -> bool:
    """Whether the caller gets a leaf that the graph made, or a view of it, and so could ask for its gradient."""
    return any(
        result is leaf or (result.requires_grad and storage_id(result) == storage_id(leaf)) for result in results
    )


def spent_by_backward(loss: torch.Tensor, results: Sequence[torch.Tensor], inputs: Inputs) -> list[torch.Tensor] | None:
    """The other differentiable results, if `loss.backward()` leaves each history good for nothing but an error."""
    history = autograd_history([last_node(loss)])
    will_be_freed = functools.cache(lambda node: node in history and has_saved(node))
    differentiable = [each for each in results if each.requires_grad]
    are_spent = all(_has_freed(each, will_be_freed) for each in differentiable)
    if not (loss.requires_grad and are_spent) or shows_freed_history(results, inputs, will_be_freed):
        return None
    return [each for each in differentiable if each is not loss]


def _has_freed(tensor: torch.Tensor, is_freed: Callable[[Node], bool]) -> bool:
    return any(map(is_freed, autograd_history([last_node(tensor)])))


def shows_freed_history(
    results: Sequence[torch.Tensor], inputs: Inputs, is_freed: Callable[[Node], bool] = is_freed
) -> bool:
    """Whether the caller could learn more from a freed history than that differentiating it raises an error.

    A result may have such a history if some way back from it to each tensor that the caller has meets a freed node.
    One is enough, since a tensor gets its gradient only when all the ways to it have been run. A leaf that was
    only added to the result, as a bias is, needs none.
    """
    sources = [source.fake for source in inputs.tensors]
    has_freed = functools.partial(_has_freed, is_freed=is_freed)
    if any(map(has_freed, sources)):
        return True
    for result in filter(has_freed, results):
        others = [each for each in (*results, *sources) if each is not result]
        if any(each.requires_grad and storage_id(each) == storage_id(result) for each in others):
            return True
        visible = set(map(last_node, others))
        freed = filter(is_freed, history := autograd_history([result.grad_fn]))
        cut_off = autograd_history(following for node in freed for following, _ in node.next_functions)
        behind_other_terms = autograd_history(split_sum(result)[1])
        for node in history - cut_off - {result.grad_fn}:
            if id(getattr(node, "variable", None)) in inputs.by_fake:
                if node in behind_other_terms:
                    return True
            elif node in visible or node.name() == _INPUT_HISTORY:
                return True
    return False
