"""`torch.autograd.grad(..., create_graph=True)` inside compiled code, and right after it."""

import itertools

import pytest
import torch
from torch import nn
from torch.autograd import functional

import jitnb
from tests.autograd.harness import agree, leaf


def network(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(2, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, 1)).double()


def derivative(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def burgers(net, x, t):
    u = net(torch.cat([x, t], 1))
    slope = derivative(u, x)
    return (derivative(u, t) + u * slope - 0.01 * derivative(slope, x)).square().mean()


@pytest.mark.parametrize(("activation", "dynamic"), [(nn.Tanh, False), (nn.SiLU, False), (nn.GELU, True)])
def test_a_residual_is_one_graph(activation, dynamic):
    def scenario(compile):
        net, loss, found = network(activation), compile(burgers), []
        for points in (5, 9):
            x, t = leaf(points, 1), leaf(points, 1)
            found.append(torch.autograd.grad(loss(net, x, t), [x, t, *net.parameters()]))
        return found

    assert len(agree(scenario, "cpu", dynamic=dynamic)) == (1 if dynamic else 2)


def test_the_residual_can_be_differentiated_twice_more():
    def scenario(compile):
        net, x, t = network(), leaf(5, 1), leaf(5, 1)
        derivative(compile(burgers)(net, x, t), x).square().sum().backward()
        return [t.grad, *(parameter.grad for parameter in net.parameters())]

    agree(scenario)


def test_a_target_on_which_the_result_does_not_depend():
    def scenario(compile):
        x, w = leaf(3), leaf(3)
        result = compile(lambda x, w: derivative(x * w**3, x).sum())(x, w)
        return torch.autograd.grad(derivative(result, w).sum(), w)

    agree(scenario)


def test_a_step_of_meta_learning_with_an_unused_parameter():
    def adapted_loss(w, unused, x):
        slope, nothing = torch.autograd.grad((x @ w).sin().sum(), [w, unused], create_graph=True, allow_unused=True)
        return (x @ (w - 0.1 * slope)).cos().sum(), nothing

    def scenario(compile):
        w = leaf(3)
        loss, nothing = compile(adapted_loss)(w, leaf(2), leaf(4, 3).detach())
        return torch.autograd.grad(loss, w), nothing

    agree(scenario)


def test_an_input_whose_history_leads_to_the_target():
    def scenario(compile):
        x, slope = leaf(3), compile(lambda x, y: derivative(x * y, x) * 2)
        return [slope(x, y) for y in (leaf(3), x.sin(), leaf(3))]

    agree(scenario, fullgraph=False)


def test_a_hook_on_the_target():
    def scenario(compile):
        x, slope = leaf(3), compile(lambda x: derivative(x.sin(), x) * 2)
        before = slope(x)
        x.register_hook(lambda gradient: gradient * 10)
        return before, slope(x)

    agree(scenario, fullgraph=False)


@pytest.mark.parametrize("backend", ["check", "cpu"])
def test_results_that_share_the_history(backend):
    def field(net, x):
        scaled = x * x + 1
        u = net(scaled)
        slope = derivative(u, scaled)
        return scaled, u, slope, (derivative(slope, x) - u).square().mean()

    def scenario(compile):
        net, x, found = network(), leaf(5, 2), []
        scaled, u, slope, loss = compile(field)(net, x)
        targets = [x, scaled, u, *net.parameters()]
        for result in (loss, slope.sum(), u.sum() + loss):
            found.append(
                torch.autograd.grad(result, targets, retain_graph=True, allow_unused=True, materialize_grads=True)
            )
        for result, target in itertools.product((loss, slope), (x, scaled)):
            second = derivative(derivative(result, target).sin(), target)
            found.append(torch.autograd.grad(second.sum(), targets, retain_graph=True, materialize_grads=True))
        return found

    agree(scenario, backend)


def test_a_shared_result_that_its_operator_saves():
    def both(net, x):
        u = net(x).tanh()
        return u, derivative(u, x)

    def scenario(compile):
        x = leaf(5, 2)
        u, slope = compile(both)(network(), x)
        curvature = derivative(slope, x)
        return curvature, torch.autograd.grad(curvature.square().sum(), [x, u])

    agree(scenario)


@pytest.mark.parametrize("makes_leaf", [False, True])
def test_a_second_call_on_a_freed_history_raises_eagers_error(makes_leaf):
    def function(w):
        w = w.detach().requires_grad_() if makes_leaf else w
        y = w.sin().sum()
        return torch.autograd.grad(y, w), torch.autograd.grad(y, w, allow_unused=True)

    with pytest.raises(RuntimeError, match="a second time"):
        jitnb.compile(function, backend="check")(leaf(3))


@pytest.mark.falls_back("unsupported")
@pytest.mark.no_kernels
def test_a_result_whose_history_has_been_lost_is_returned_beside_a_gradient():
    def function(w):
        v, doubled = w.detach().requires_grad_(), w * 2
        piece = doubled.split(2)[0]
        doubled.mul_(3)
        return piece, torch.autograd.grad(v.sin().sum(), v)[0]

    w = leaf(4)
    for got, want in zip(jitnb.compile(function, backend="aot_eager")(w), function(w), strict=True):
        assert torch.equal(got.detach(), want.detach())
    assert "no valid history" in jitnb.report().to_dict()["fallbacks"][0]["reason"]


def layered(w):
    return lambda x: torch.softmax(torch.tanh(x @ w).cumsum(-1), -1)[..., 1:] * x.norm()


@pytest.mark.parametrize(
    "derivative",
    [
        lambda f, x: functional.jacobian(f, x, vectorize=True),
        lambda f, x: functional.jacobian(f, x, vectorize=True, create_graph=True),
        lambda f, x: functional.hessian(lambda y: f(y).square().sum(), x, vectorize=True),
    ],
)
def test_batched_gradients_stay_in_the_graph(derivative):
    def scenario(compile):
        w = leaf(3, 3)
        function = compile(lambda x: derivative(layered(w), x))
        results = [function(torch.randn(rows, 3, dtype=torch.float64)) for rows in (2, 4)]
        return results, results[0].requires_grad and torch.autograd.grad(results[0].square().sum(), w)

    agree(scenario, "cpu", dynamic=False)


def test_what_a_library_computes_before_a_boundary_is_compiled():
    def scenario(compile):
        w = leaf(3, 3)
        return compile(lambda x: functional.vjp(lambda y: (y @ w).sin().sum(), x))(leaf(3))

    # With a budget, `autograd.grad` is a boundary, which the report does not count as running eagerly.
    assert sum(graph.ops for graph in agree(scenario, "cpu", fullgraph=False, memory_budget=0.5)) >= 3
