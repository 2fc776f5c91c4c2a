"""Backward passes other than the ordinary one: with `create_graph=True`, and to some of the inputs at a time."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

import jitnb
from jitnb.autograd import tuning
from tests.autograd.harness import agree, graphs, leaf, outcome


def compiled_whole(scenario, backend="check", **options):
    found = agree(scenario, backend, **options)
    assert not [reason for graph in found for reason in graph.fallbacks]
    return found


def critic():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(12, 4), nn.LayerNorm(4)
    return nn.Sequential(*layers, nn.SiLU(), nn.Dropout(0.2), nn.Linear(4, 1)).double()


def penalise(model, x, between=lambda: None):
    y = model(x)
    between()
    (slope,) = grad(y.sum(), x, create_graph=True)
    between()
    (slope.square().sum() + y.mean()).backward()
    return slope, x.grad, [parameter.grad.clone() for parameter in model.parameters()]


def test_both_passes_of_a_gradient_penalty_run_in_generated_kernels():
    net = lambda: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    compiled_whole(lambda compile: penalise(compile(net()), leaf(5, 3, dtype=torch.float32)), "cpu")
    model, x = jitnb.compile(net(), backend="cpu"), leaf(6, 3, dtype=torch.float32)
    launches = lambda: sum(kernel.clock()[0] for graph in graphs() for kernel in graph.kernels)
    y = model(x)
    counts = [launches()]
    (slope,) = grad(y.sum(), x, create_graph=True)
    counts.append(launches())
    slope.square().sum().backward()
    assert counts[0] < counts[1] < launches()
    graph = graphs()[-1]
    listed = {node.name for node in graph.listings["backward"].nodes}
    computed = {name for kernel in graph.kernels if kernel.phase == "backward" for name in kernel.nodes}
    assert computed <= listed and {name[-5:] for name in computed} >= {"pass1", "pass2"}
    assert jitnb.report(model).to_dict()["kernels"]


def test_each_derivative_belongs_to_the_line_of_its_operator():
    def f(x):
        y = x.sin()
        return y.log().sum()

    jitnb.reset()
    x = leaf(3)
    grad(grad(jitnb.compile(f, backend="check")(x), x, create_graph=True)[0].sum(), x)
    sines = [node for node in graphs()[0].listings["backward"].nodes if node.op == "aten.sin"]
    assert sines[-1].name.endswith("pass2") and {node.origin.line for node in sines} == {f.__code__.co_firstlineno + 1}


def test_a_saliency_map_computes_no_gradient_of_a_weight():
    def scenario(compile):
        model, x = compile(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()), leaf(5, 3)
        return grad(model(x).sum(), x), grad(model(x).sum(), [x, *model.parameters()])

    (graph,) = compiled_whole(scenario)
    products = [node.name for node in graph.listings["backward"].nodes if node.op == "aten.mm"]
    assert (sum("pass" in name for name in products), len(products)) == (2, 6)


@pytest.mark.parametrize(("backend", "dynamic"), [("cpu", False), ("check", True)])
def test_data_is_written_between_the_passes(backend, dynamic):
    def scenario(compile):
        model, found = compile(critic()), []
        for rows in (3, 5)[: 1 + dynamic]:
            x = leaf(rows, 2, 4, 4)

            def overwrite(x=x):
                x.detach().numpy()[:] *= 0.5
                for parameter in model.parameters():
                    parameter.data.mul_(0.8)

            found.append(penalise(model, x, overwrite))
        return found

    assert len(compiled_whole(scenario, backend, dynamic=dynamic)) == 1


@pytest.mark.parametrize("function", [lambda x: (x + 1).sin(), lambda x: x.sin()])
def test_overwriting_is_refused_exactly_where_eager_refuses(function):
    def scenario(compile):
        origin, found = leaf(3), []
        for is_early in (True, False):
            x = origin * 1
            y = compile(function)(x).sum()
            slope = None if is_early else grad(y, origin, create_graph=True)[0]
            x.add_(1)
            found.append(outcome(grad, y if is_early else slope.sum(), origin, create_graph=True))
        return found

    compiled_whole(scenario)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_one_result_is_differentiated_for_one_input_and_then_another(retain_graph):
    def scenario(compile):
        a, b, bias = leaf(3), leaf(3), leaf(3)
        f = compile(lambda a, b, bias: (a.sin().exp() + b.cos().tanh() + bias).sum())
        loss = f(a, b, bias)
        loss.backward(inputs=[a], retain_graph=retain_graph)
        with torch.no_grad():
            a -= a.grad
        later = [outcome(grad, loss, target) for target in (a, b, b, bias, bias)]
        shared = compile(lambda a, b: (a.sin() + b).exp().sum())(a, b)
        return a.grad, later, [outcome(grad, shared, target) for target in (a, b)]

    compiled_whole(scenario, "cpu")


def test_gradients_are_differentiated_one_at_a_time():
    def scenario(compile):
        a, b = leaf(3), leaf(3)
        slopes = grad(compile(lambda a, b: (a.sin() + b.cos()).sum())(a, b), [a, b], create_graph=True)
        return [outcome(grad, slope.sum(), [a, b], allow_unused=True) for slope in (*slopes, *slopes)]

    compiled_whole(scenario)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x[:0] * w[:0]).sum() + w.sin().sum(),
        lambda x, w: (x * 2 + w.sign()).sum(),
        lambda x, w: (x.relu() * w.detach()).sum() + w[:0].exp().sum(),
        lambda x, w: torch.linalg.solve(x.diag() + 3, w).sum() + torch.linalg.det(w.diag()),
        lambda x, w: torch.linalg.svdvals(x.outer(w) + x.diag()).prod(),
    ],
)
def test_which_derivatives_are_none(function):
    def scenario(compile):
        x, w = leaf(3), leaf(3)
        slopes = grad(compile(function)(x, w), [x, w], create_graph=True, allow_unused=True)
        live = [slope for slope in slopes if slope is not None and slope.requires_grad]
        return slopes, len(live), [grad(slope.sum(), [x, w], retain_graph=True, allow_unused=True) for slope in live]

    compiled_whole(scenario)


def test_fourth_derivative_and_a_tangent_with_a_history():
    def scenario(compile):
        x, v = leaf(3), leaf(3)
        y = compile(lambda x: F.mish(x * x.sum()).tanh())(x)
        for _ in range(3):
            (y,) = grad(y, x, v.cos(), create_graph=True)
        return grad(y.sum(), [x, v])

    compiled_whole(scenario)


@pytest.mark.breaks("data_dependent_shape")
def test_a_mask_and_a_number_that_vary():
    def scenario(compile):
        f, found = compile(lambda x, scale: (x[x > 0] * scale).sin().sum()), []
        for count, scale in ((3, 0.5), (4, 1.5), (5, 2.5)):
            x = (torch.arange(8.0) - 7.5 + count).requires_grad_()
            found.append(grad(grad(f(x, scale), x, create_graph=True)[0].square().sum(), x))
        return found

    compiled_whole(scenario, fullgraph=False)


@pytest.mark.parametrize(
    "jacobian",
    [
        lambda y, x, seeds: grad(y, x, seeds, create_graph=True, is_grads_batched=True)[0],
        lambda y, x, seeds: torch.func.vmap(lambda seed: grad(y, x, seed, create_graph=True)[0])(seeds),
    ],
)
@pytest.mark.falls_back("unsupported")
def test_a_batched_jacobian_is_differentiated(jacobian):
    def scenario(compile):
        x = leaf(3)
        found = jacobian(compile(lambda x: F.dropout(x.sin(), 0.1) * x.sum())(x), x, torch.eye(3).double())
        return found, grad(found.square().sum(), x)

    agree(scenario)


@pytest.mark.falls_back("unsupported")
def test_formulas_that_look_at_data():
    def f(x):
        return x.outer(x).trace().sin() + x.scatter_reduce(0, torch.tensor([0, 0, 1]), x, "prod").square().sum()

    def scenario(compile):
        compiled = compile(f)
        return [grad(grad(compiled(x), x, create_graph=True)[0].square().sum(), x) for x in (leaf(3), leaf(3))]

    assert "look at data" in agree(scenario)[0].fallbacks[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transform_in_the_graph(dynamic):
    def scenario(compile):
        x, w = leaf(4, 3), leaf(3)
        f = compile(lambda x, w: torch.func.vmap(torch.func.grad(lambda row: (row * w).tanh().sum()))(x).sin())
        return grad(grad(f(x, w).sum(), w, create_graph=True)[0].square().sum(), [x, w])

    compiled_whole(scenario, dynamic=dynamic)


@pytest.mark.falls_back("unsupported")
def test_a_batched_hessian():
    hessian = torch.autograd.functional.hessian
    agree(lambda compile: hessian(compile(lambda x: (x.sin() * x.sum()).sum()), leaf(3), vectorize=True))


@pytest.mark.falls_back("unsupported")
def test_sizes_that_never_repeat_stop_being_traced(monkeypatch):
    monkeypatch.setattr(tuning, "SIZES_OF_PASS", 1)
    monkeypatch.setattr(tuning, "DEBT_BEFORE_EAGER", 2 * tuning.CALLS_PER_MISS - 1)

    def scenario(compile):
        model = compile(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh()).double())
        return [penalise(model, leaf(rows, 2)) for rows in range(3, 8)], model.state_dict()

    (graph,) = agree(scenario, dynamic=True)
    assert "forward runs uncompiled too" in graph.fallbacks[-1]


def test_nothing_outlives_the_last_pass():
    jitnb.reset()
    f, w = jitnb.compile(lambda x, w: (x * w).sin().exp(), backend="aot_eager"), leaf(3)
    for is_first in (True, False):
        x = leaf(3) * 1
        memory, y = weakref.ref(x.untyped_storage()), f(x, w)
        (slope,) = grad(y.sum(), x, create_graph=True)
        gc.disable()
        try:
            del x, y, slope
            assert is_first or memory() is None
        finally:
            gc.enable()
    assert graphs()


@pytest.mark.parametrize("is_view", [False, True])
def test_the_zero_gradient_of_an_overwritten_view_can_be_differentiated(is_view):
    def function(x, w):
        overwritten = (x if is_view else x.sin()).t().zero_()
        return (overwritten * w).exp()

    def scenario(compile):
        x, w = leaf(3, 3), leaf(3, 3)
        y = compile(function)(x.cos().t(), w)
        (slope,) = torch.autograd.grad((y * y * w).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), [x, w], allow_unused=True)

    agree(scenario)
