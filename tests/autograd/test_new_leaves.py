"""`requires_grad_()` and a plain `torch.autograd.grad` inside compiled code."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.autograd.harness import agree, leaf, outcome


def data(*shape):
    return torch.randn(shape, dtype=torch.float64)


def energy(w):
    return (w.sin() * w.roll(1)).sum()


def force(w):
    w = w.detach().requires_grad_()
    return -torch.autograd.grad(energy(w), w)[0]


def test_a_trajectory_is_one_graph():
    def leapfrog(q, r):
        for _ in range(3):
            q = q + 0.1 * r
            r = r + 0.1 * force(q)
        return q, r

    (graph,) = agree(lambda compile: compile(leapfrog)(data(5), data(5)), "cpu")
    assert "inference" in graph.listings


def by_assignment(x):
    w = x.clone()
    w.requires_grad = True
    return torch.autograd.grad(energy(w), w)


def by_a_factory(x):
    w = torch.ones(5, dtype=x.dtype, requires_grad=True)
    return torch.autograd.grad(energy(w * x), w)


def updated_in_place(x):
    w = x.detach().requires_grad_()
    for _ in range(2):
        (slope,) = torch.autograd.grad(energy(w), w)
        with torch.no_grad():
            w -= slope
    return w.detach(), x


def retained(x):
    w = x.view(5, 1).requires_grad_()
    y = w.exp()
    return [torch.autograd.grad(y[i], w, retain_graph=i < 2)[0] for i in range(3)]


def without_grad(x):
    with torch.no_grad(), torch.enable_grad():
        return force(x)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [by_assignment, by_a_factory, updated_in_place, retained, without_grad])
def test_ways_to_write_it(function, dynamic):
    assert len(agree(lambda compile: compile(function)(data(5)), dynamic=dynamic)) == 1


def test_an_attack_leaves_the_parameters_gradients_alone():
    def scenario(compile):
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()

        def adversarial_loss(x):
            for _ in range(2):
                x = x.detach().requires_grad_()
                x = x + 0.1 * torch.autograd.grad(model(x).sum(), x)[0].sign()
            return model(x.detach()).sum()

        compile(adversarial_loss)(data(2, 3)).backward()
        return [each.grad for each in model.parameters()]

    assert len(agree(scenario)) == 1


def test_training_on_forces():
    def loss(w, positions):
        positions = positions.detach().requires_grad_()
        total = energy(positions * w)
        return total, torch.autograd.grad(total, positions, create_graph=True)[0].square().sum()

    def scenario(compile):
        w = leaf(5)
        both = sum(compile(loss)(w, data(5)))
        first = torch.autograd.grad(both, w, retain_graph=True)
        return first, torch.autograd.grad(torch.autograd.grad(both, w, create_graph=True)[0].sum(), w)

    assert len(agree(scenario)) == 1


def test_a_loss_whose_history_is_freed_prints_and_raises_as_in_eager():
    def step(w):
        loss = energy(w)
        return loss, torch.autograd.grad(loss, w)

    printed = []

    def scenario(compile):
        loss, slope = compile(step)(leaf(5))
        printed.append(repr(loss))
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return loss, slope

    (graph,) = agree(scenario)
    assert printed[0] == printed[1] and "inference" in graph.listings and "cos" in graph.listings["inference"].text


def test_a_history_that_is_freed_in_part():
    def step(w, other):
        loss = energy(w)
        return loss + other.sum(), torch.autograd.grad(loss, w)

    def scenario(compile):
        w, other = leaf(5), leaf(2)
        total, slope = compile(step)(w, other)
        return slope, torch.autograd.grad(total, other, retain_graph=True), outcome(total.backward)

    agree(scenario)


def test_a_second_pass_through_a_freed_history_raises():
    def twice(w):
        loss = energy(w)
        return torch.autograd.grad(loss, w), torch.autograd.grad(loss, w)

    agree(lambda compile: outcome(compile(twice), leaf(5)))


@pytest.mark.parametrize("shown", [lambda w: w, lambda w: w[1:]])
def test_a_leaf_that_the_caller_sees_is_a_real_one(shown):
    def start(x):
        w = (x * 2).requires_grad_()
        return shown(w), energy(w)

    def scenario(compile):
        seen, loss = compile(start)(data(5))
        w = seen if seen.is_leaf else seen._base
        (slope,) = torch.autograd.grad(loss, w, create_graph=True)
        slope.sum().backward()
        return slope, w.grad

    assert len(agree(scenario)) == 2


def test_an_argument_really_starts_to_require_grad():
    def scenario(compile):
        x = data(5)
        return compile(lambda x: torch.autograd.grad(energy(x.requires_grad_()), x))(x), x.requires_grad

    agree(scenario)


def test_a_checkpoint_keeps_its_backward_graph():
    slope = lambda w: torch.autograd.grad(checkpoint(energy, w, use_reentrant=False), w)
    (graph,) = agree(lambda compile: compile(slope)(leaf(5)))
    assert "backward" in graph.listings
