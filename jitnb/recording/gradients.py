"""`torch.autograd.grad(..., create_graph=True)` as an operator of the graph, as physics-informed networks need it.

The fakes have autograd histories, so the call runs on them as on real tensors. But a history stops at the graph's
inputs, so the call is recorded only if nothing beyond them can have a say in its result.
"""

from __future__ import annotations

import inspect

import torch
from torch.autograd.function import BackwardCFunction

from jitnb.recording.inputs import Inputs
from jitnb.recording.refusal import Refusal
from jitnb.torch_private import Arguments, Keywords, autograd_history, pytree

_SIGNATURE = inspect.signature(torch.autograd.grad)


def check_gradient_call(inputs: Inputs, args: Arguments, kwargs: Keywords) -> None:
    """Raise `Refusal`, or note what must be guarded."""
    refusal = Refusal("tensor_identity", "grad")
    try:
        given = _SIGNATURE.bind(*args, **kwargs).arguments
    except TypeError:
        raise refusal from None
    # Without `create_graph` the call frees the history, which later code could notice.
    if given.get("create_graph") is not True or given.get("retain_graph") is False or given.get("is_grads_batched"):
        raise refusal
    history = autograd_history(getattr(tensor, "grad_fn", None) for tensor in pytree.tree_leaves(given["outputs"]))
    if any(isinstance(node, BackwardCFunction) for node in history):
        raise refusal
    # A result computed in the graph is in no input's history. An input may be, unless the others are leaves.
    if targets := [inputs.by_fake[id(x)] for x in pytree.tree_leaves(given["inputs"]) if id(x) in inputs.by_fake]:
        differentiable = [source for source in inputs.tensors if source.requires_grad]
        if any(node.name() == "torch::autograd::Error" for node in history):
            raise refusal
        if any(not source.is_leaf or source.has_hooks for source in targets):
            raise refusal
        for source in differentiable:
            source.is_leaf_read = True
            source.must_have_no_hooks |= source in targets
