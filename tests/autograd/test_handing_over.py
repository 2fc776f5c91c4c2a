"""A compiled backward frees and overwrites what was saved for it. Nobody else may be able to tell."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import jitnb
from tests.autograd.harness import agree, leaf, outcome


def loss(logits, labels):
    return F.cross_entropy(logits / 0.7, labels)


def arguments():
    return leaf(6, 40), torch.randint(40, (6,))


@pytest.mark.parametrize("retain", [False, True])
def test_the_gradient_takes_the_saved_memory_unless_the_graph_is_retained(retain):
    logits, labels = arguments()
    result = jitnb.compile(loss, backend="cpu")(logits, labels)
    addresses = [tensor.data_ptr() for tensor in result.grad_fn.saved_tensors]
    (gradient,) = torch.autograd.grad(result, logits, retain_graph=retain)
    assert (gradient.data_ptr() in addresses) != retain
    torch.testing.assert_close(gradient, torch.autograd.grad(loss(logits, labels), logits)[0])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_several_backward_passes(backend):
    def scenario(compile):
        logits, labels = arguments()
        result = compile(loss)(logits, labels)
        found = [torch.autograd.grad(result, logits, retain_graph=retain) for retain in (True, True, False)]
        return found, outcome(result.backward)

    agree(scenario, backend)


def test_what_a_hook_keeps_is_left_alone():
    kept = []
    logits, labels = arguments()
    with saved_tensors_hooks(lambda tensor: kept.append((tensor, tensor.clone())) or tensor, lambda tensor: tensor):
        result = jitnb.compile(loss, backend="cpu")(logits, labels)
    result.backward()
    assert kept and all(torch.equal(now, before) for now, before in kept)


def test_inside_a_checkpoint():
    def scenario(compile):
        logits, labels = arguments()
        return torch.autograd.grad(checkpoint(compile(loss), logits, labels, use_reentrant=False), logits)

    agree(scenario, "cpu")


def test_a_tensor_that_two_backward_passes_read():
    def two_losses(x, y):
        shared = torch.randn_like(x) @ x.detach().T @ x.detach()
        return (shared * x).sum(), (shared * y).sum()

    def scenario(compile):
        x, y = leaf(9, 40), leaf(9, 40)
        for result in compile(two_losses)(x, y):
            (3 * result).backward()
        return x.grad, y.grad

    agree(scenario, "cpu")


def test_a_backward_that_is_cut_into_several_runs():
    def scenario(compile):
        layers = [layer for _ in range(4) for layer in (torch.nn.Linear(200, 200), torch.nn.Tanh())]
        model = torch.nn.Sequential(*layers).double()
        compile(lambda x: model(x).square().mean())(torch.randn(200, 200, dtype=torch.float64)).backward()
        return [parameter.grad for parameter in model.parameters()]

    agree(scenario, "cpu")
