"""A compiled graph takes its place in torch's autograd graph as eager's operators would."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import jitnb
from tests.autograd.harness import agree, graphs, leaf, outcome


def test_unused_output_leaves_gradients_none_and_free_of_nan():
    def scenario(compile):
        x, main, side = torch.tensor([0.0, 4.0], requires_grad=True), leaf(2), leaf(2)
        used, _ = compile(lambda x, main, side: (x * main, x.sqrt() * side))(x, main, side)
        used.sum().backward()
        return x.grad, main.grad, side.grad

    agree(scenario)


def test_heads_are_differentiated_one_at_a_time():
    def heads(x, v):
        trunk = x + 1
        return trunk.sin().sum(), (trunk * v).exp().sum()

    def scenario(compile):
        x, v = leaf(3), leaf(3)
        first, second = compile(heads)(x, v.cos())
        first.backward()
        early = x.grad.clone(), v.grad
        second.backward()
        return early, x.grad, v.grad

    agree(scenario)


def test_hook_and_retained_gradient_of_a_returned_intermediate():
    def f(x):
        hidden = x.tanh()
        row = hidden[0]
        return hidden, row, (hidden * 4).sum() + row.exp().sum()

    def scenario(compile):
        x = leaf(2, 3)
        hidden, row, total = compile(f)(x)
        row.retain_grad()
        hidden.register_hook(lambda gradient: gradient.clamp(max=4.5))
        total.backward()
        return row.grad, x.grad

    agree(scenario)


def test_missing_gradient_of_one_result_of_an_operator():
    def scenario(compile):
        x, y = torch.ones(3, dtype=torch.float64, requires_grad=True), leaf(4)
        _, mean = compile(lambda x: torch.std_mean(x))(x)
        low, _ = compile(lambda y: [half.exp() for half in (y * y).chunk(2)])(y)
        (mean + low.sum()).backward()
        return x.grad, y.grad

    agree(scenario)


def test_graph_is_retained_on_request_and_freed_otherwise():
    def scenario(compile):
        x = leaf(2, 2)
        y = compile(lambda x: (x.exp() @ x).sigmoid().sum())(x)
        return [outcome(torch.autograd.grad, y, x, retain_graph=keep) for keep in (True, False, False)]

    agree(scenario)


@pytest.mark.parametrize("fn", [lambda x: x.sin(), lambda x: (x + 1).sin(), lambda x: x.exp()])
@pytest.mark.parametrize("victim", [0, 1])
def test_overwriting_is_refused_exactly_where_eager_refuses(fn, victim):
    def scenario(compile):
        origin = leaf(3)
        x = origin * 2
        y = compile(fn)(x)
        (x, y)[victim].mul_(2)
        return outcome(torch.autograd.grad, y.sum(), origin)

    agree(scenario)


def test_gradients_of_two_leaves_share_no_memory():
    def scenario(compile):
        a, b = leaf(4), leaf(2, 2)
        f = compile(lambda a, b: (a.view(2, 2) + b).sin().sum())
        for _ in range(2):
            f(a, b).backward()
        return a.grad, b.grad

    agree(scenario)


def test_data_swapped_after_the_forward_acts_as_in_eager():
    def scenario(compile):
        x, layer, gain = leaf(2, 3), nn.Linear(3, 3).double(), nn.Parameter(leaf(3))
        y = compile(lambda x: (layer(x) * gain).sum())(x)
        layer.weight.data, gain.data = layer.weight.data * 2, gain.data * 3
        return torch.autograd.grad(y, x)

    agree(scenario, "cpu")


@pytest.mark.falls_back("unsupported")
def test_failure_to_compile_the_backward_is_reported_once(monkeypatch):
    def broken(*args):
        raise KeyError("no rule")

    jitnb.reset()
    x, f = leaf(2), jitnb.compile(lambda x: x.sin().sum(), backend="cpu")
    f(x)
    monkeypatch.setenv("JITNB_STRICT", "0")
    monkeypatch.setattr("jitnb.backends.host.lower", broken)
    with pytest.warns(UserWarning, match="could not compile the backward") as caught:
        for _ in range(2):
            f(x).backward()
    torch.testing.assert_close(x.grad, 2 * x.cos())
    assert len(caught) == 1 and "no rule" in jitnb.report(f).to_dict()["fallbacks"][0]["reason"]


@pytest.mark.breaks("unsupported_tensor")
@pytest.mark.falls_back("unsupported")
def test_wrapper_subclass_as_input_and_as_gradient():
    f = lambda x: (x.sin() * 2).cumsum(0)
    compiled, x, pair = jitnb.compile(f, backend="cpu"), leaf(3), TwoTensor(leaf(3).detach(), leaf(3).detach())
    for observe in (lambda fn: fn(pair), lambda fn: torch.autograd.grad(fn(x), x, pair)[0]):
        got, want = observe(compiled), observe(f)
        torch.testing.assert_close((got.a, got.b), (want.a, want.b))
    assert any("subclass" in entry["reason"] for entry in jitnb.report(compiled).to_dict()["fallbacks"])


@pytest.mark.no_kernels
def test_complex_numbers():
    def scenario(compile):
        x = leaf(3, dtype=torch.float32)
        y = compile(lambda x: (x * (1 - 2j)).exp())(x)
        return y, torch.autograd.grad(y.conj().imag.sum(), x)

    agree(scenario, "cpu")


def test_result_prints_as_in_eager():
    f = lambda x: (x * 2).sum()
    x = leaf(2)
    assert repr(jitnb.compile(f, backend="check")(x)) == repr(f(x))


def test_gradient_penalty_through_dropout_and_batch_norm():
    def scenario(compile):
        critic = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.SiLU(), nn.Linear(6, 1)).double()
        x = leaf(5, 4)
        (slope,) = torch.autograd.grad(compile(critic)(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, [p.grad for p in critic.parameters()], critic.state_dict(), torch.rand(2)

    (graph,) = agree(scenario)
    assert not graph.fallbacks


def test_second_derivative_with_respect_to_a_returned_intermediate():
    def f(t, w):
        x = t * 2
        return x, (x * w).tanh().sum()

    def scenario(compile):
        x, u = compile(f)(leaf(3), leaf(3))
        (slope,) = torch.autograd.grad(u, x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    agree(scenario)


def test_autocast_casts_once_and_not_in_the_backward():
    def f(x, w):
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return F.linear(x, w).relu(), exact

    def scenario(compile):
        x, w = leaf(4, 4, dtype=torch.float32), leaf(4, 4, dtype=torch.float32)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            low, exact = compile(f)(x, w)
        (low.sum() + exact.sum()).backward()
        return low, exact, x.grad, w.grad

    agree(scenario)


def test_inner_grad_modes_hold_whatever_the_callers_is():
    def f(x):
        with torch.no_grad():
            frozen = x * x
        with torch.enable_grad():
            return frozen, x * frozen

    def scenario(compile):
        x, compiled = leaf(2), compile(f)
        with torch.no_grad():
            frozen, live = compiled(x)
            mode = torch.is_grad_enabled()
        return frozen.requires_grad, mode, torch.autograd.grad(live.sum(), x), compiled(x)

    agree(scenario)


def test_inference_mode():
    def scenario(compile):
        layer = nn.Linear(3, 3)
        with torch.inference_mode():
            x = torch.randn(2, 3)
            y, same = compile(lambda x: (layer(x).relu_(), x.mul_(2)[0]))(x)
        return y, y.is_inference(), x, same

    agree(scenario)


def test_custom_function_keeps_its_backward_even_as_a_view():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -3 * gradient

    def scenario(compile):
        x = leaf(3)
        y, z = compile(lambda x: (Reverse.apply(x), Reverse.apply(x.sin()).exp()))(x)
        return y.data_ptr() == x.data_ptr(), torch.autograd.grad((y * z).sum(), x)

    agree(scenario, fullgraph=False)


def test_saved_tensor_hooks_may_change_the_layout():
    def scenario(compile):
        x = leaf(3, 4)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
            y = compile(lambda x: x.sin().sum())(x.t())
        return torch.autograd.grad(y, x)

    agree(scenario)


def test_compiled_function_inside_a_checkpoint():
    def scenario(compile):
        x, block = leaf(4, 4), compile(lambda x: F.dropout((x @ x).tanh(), 0.5))
        return torch.autograd.grad(checkpoint(block, x, use_reentrant=False).sum(), x)

    agree(scenario)


def test_zeros_that_have_no_memory_go_to_the_compiled_backward():
    x = torch.linspace(-1, 1, 4, requires_grad=True)
    compiled = jitnb.compile(lambda x: (x * 2).tanh(), backend="aot_eager")
    (gradient,) = torch.autograd.grad(compiled(x).sgn().sum(), x)
    assert torch.equal(gradient, torch.zeros(4))
    assert not jitnb.report(compiled).to_dict()["fallbacks"]


@pytest.mark.falls_back("unsupported")
def test_batched_gradients():
    def scenario(compile):
        return torch.autograd.functional.jacobian(compile(lambda x: x.sin() * x.sum()), leaf(3), vectorize=True)

    agree(scenario)


@pytest.mark.falls_back("unsupported")
def test_function_transforms():
    f = lambda x: (x.sin() * x).sum()
    compiled, x = jitnb.compile(f, backend="check"), torch.randn(2, 3)
    compiled(x[0])
    assert graphs()
    for transform in (torch.func.vmap, torch.func.grad, torch.func.hessian):
        torch.testing.assert_close(transform(compiled)(x), transform(f)(x))


def test_one_graph_serves_all_sizes_and_numbers():
    def f(x, w, scale):
        h = F.dropout((x @ w).t() * scale, 0.25)
        return h.reshape(-1)[1:], (h / x.shape[0]).softmax(0).sum(1)

    def scenario(compile):
        compiled, w, seen = compile(f), leaf(4, 5), []
        for rows, scale in ((3, 0.5), (7, 1.5), (9, -2.0)):
            x = leaf(rows, 4)
            flat, sums = compiled(x, w, scale)
            seen.append((flat, torch.autograd.grad(flat.sum() + sums.square().sum(), (x, w))))
        return seen

    assert len(agree(scenario, dynamic=True)) == 1


@pytest.mark.falls_back("unsupported")
def test_backward_that_cannot_be_traced_runs_eagerly_and_says_so():
    jitnb.reset()
    f = lambda x: torch.special.zeta(x, 2.0) * 2
    x = leaf(2).detach().abs().add(2).requires_grad_()
    compiled = jitnb.compile(f, backend="check")
    torch.testing.assert_close(compiled(x), f(x))
    assert "backward cannot be traced" in jitnb.report(compiled).to_dict()["fallbacks"][0]["reason"]


@pytest.mark.parametrize("kind", [NameError, RuntimeError])
@pytest.mark.parametrize("place", ["aliases.PureGraph._link_to_forward", "stages.GradientEdge"])
def test_a_bug_in_the_backward_tracer_is_not_taken_for_a_limit(monkeypatch, place, kind):
    ours = {"__name__": "jitnb.autograd.planted", "kind": kind}
    exec("def planted(*args): raise kind('planted')", ours)
    monkeypatch.setattr(f"jitnb.autograd.{place}", ours["planted"])
    jitnb.reset()
    with pytest.raises(kind, match="planted"):
        jitnb.compile(lambda x: x.sin().sum(), backend="check")(leaf(2))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.falls_back("unsupported")
def test_a_symbolic_size_that_leaves_a_derivative_no_degrees_of_freedom():
    spread = lambda x: x.std(1, correction=3).sum()
    compiled = jitnb.compile(spread, dynamic=True)
    for x in (leaf(2, 6), leaf(2, 3), leaf(2, 2), leaf(2, 7)):
        got, want = (torch.autograd.grad(function(x), x) for function in (compiled, spread))
        torch.testing.assert_close(got, want, equal_nan=True)
