"""Weights that an inner loop has updated, as in meta-learning, and that the caller can see after `backward()`."""

import pytest
import torch
from torch.autograd.function import BackwardCFunction

import jitnb
from tests.comparing import assert_same


def step(w, x):
    (gradient,) = torch.autograd.grad((w * x).sin().sum(), w, create_graph=True)
    updated = w - 0.1 * gradient  # one way back from it to `w` has nothing to free, and the other has
    (updated * x).cos().sum().backward()
    return updated


def test_a_history_with_one_freed_way_to_each_leaf_needs_no_stage_of_its_own():
    gradients = []
    for function in (step, jitnb.compile(step)):
        updated = function(w := torch.linspace(0, 1, 4, requires_grad=True), torch.arange(4.0))
        with pytest.raises(RuntimeError, match="a second time"):
            updated.sum().backward()
        gradients.append((updated, w.grad))
    assert_same(*gradients)
    assert isinstance(updated.grad_fn, BackwardCFunction) and not hasattr(updated.grad_fn, "stage")
