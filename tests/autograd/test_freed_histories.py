"""Results that the caller can see after `backward()`, and whose histories it has freed only in part."""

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


def with_biases(x, w, b, c):
    logits = (x @ w + b) + c + b
    logits.sin().sum().backward()
    return logits


def test_a_bias_can_still_be_reached_from_a_result_that_is_otherwise_freed():
    outcomes = []
    for function in (with_biases, jitnb.compile(with_biases)):
        torch.manual_seed(0)
        x, w, b = torch.randn(3, 2), torch.randn(2, 4, requires_grad=True), torch.randn(4, requires_grad=True)
        logits = function(x, w, b, c := torch.ones((), dtype=torch.float64, requires_grad=True))
        reached = torch.autograd.grad(logits, (b, c), torch.randn(3, 4), retain_graph=True)
        with pytest.raises(RuntimeError, match="a second time"):
            logits.sum().backward()  # it adds to the biases' gradients before it fails
        outcomes.append((logits, reached, w.grad, b.grad, c.grad, type(logits.grad_fn).__name__))
    assert_same(*outcomes)
    assert isinstance(logits.grad_fn, BackwardCFunction) and not hasattr(logits.grad_fn, "stage")
