"""`torch.autograd.forward_ad` inside compiled code."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import jitnb
from tests.autograd.harness import agree, leaf


def directional(function, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent)))


def in_place(x):
    return x.sin().mul_(x[1]).add_(1)


@pytest.mark.parametrize("backend", ["check", "cpu"])
@pytest.mark.parametrize(
    "function", [lambda x: x.sin().cumsum(1) * x, in_place, lambda x: x, lambda x: nn.functional.dropout(x.exp())]
)
def test_a_dual_level_is_part_of_the_graph(function, backend):
    def scenario(compile):
        x, tangent = leaf(3, 4), leaf(4, 3)
        primal, slope = compile(lambda x, v: directional(function, x.cos(), v.t()))(x, tangent)
        return primal, slope, torch.autograd.grad((primal * slope).sum(), (x, tangent))

    assert len(agree(scenario, backend)) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_models_tangent_and_a_missing_one(dynamic):
    def scenario(compile):
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.LayerNorm(5))

        @compile
        def function(x, tangent):
            with forward_ad.dual_level():
                dual = forward_ad.make_dual(x, tangent)
                out = model(dual)
                found = forward_ad.unpack_dual(out).tangent, forward_ad.unpack_dual(x * 2).tangent
            return dual, out, found, forward_ad.unpack_dual(out).tangent

        return [function(torch.randn(size, 4), torch.randn(size, 4)) for size in (2, 3)]

    agree(scenario, "cpu", dynamic=dynamic)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (1 - x) * 2 + 1,
        lambda x: (x / 3 - 1.5) ** 2 + 2 / x,
        lambda x: x.clone().mul_(2).div_(4).sub_(1),
        lambda x: x * torch.ones(()) + x.sum() * 0.5,
        lambda x: torch.where(x > 0, x, 0.0).clamp(max=2),
    ],
)
def test_a_number_has_no_tangent_even_beside_infinity(function):
    x = torch.tensor([1.0, -2.0, torch.inf])
    agree(lambda compile: compile(lambda x, v: tuple(directional(function, x, v)))(x, torch.rand(3)), "cpu")


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    jvp = staticmethod(lambda ctx, tangent: tangent * 2)


@pytest.mark.breaks
@pytest.mark.falls_back
@pytest.mark.parametrize("function", [Doubling.apply, lambda x: x * 2 if x.sum() > 0 else x])
def test_a_block_that_cannot_be_one_graph_runs_in_python(function):
    whole = lambda x: directional(function, x.sin(), x)
    x = torch.rand(3)
    torch.testing.assert_close(jitnb.compile(whole)(x), whole(x))


@pytest.mark.no_kernels
def test_an_error_inside_the_level_leaves_it_closed():
    function = jitnb.compile(lambda x, index: directional(lambda x: x[index], x, x), backend="eager")
    function(torch.ones(3), torch.tensor([1]))
    with pytest.raises(IndexError):
        function(torch.ones(3), torch.tensor([7]))
    with forward_ad.dual_level():
        pass
