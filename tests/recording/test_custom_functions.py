"""`autograd.Function`, `checkpoint`, hooks, and torch's control flow."""

import builtins
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import jitnb
from tests.recording.compiling import assert_as_eager, break_kinds, compile, facts, leaf, with_gradients


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, gain):
        y = (x * weight).tanh()
        ctx.save_for_backward(x, weight, y)
        ctx.gain, ctx.mask, ctx.rows = gain, x > 0, x.shape[0]
        return y

    @staticmethod
    def backward(ctx, grad):
        x, weight, y = ctx.saved_tensors
        grad = grad.clone().view(ctx.rows, -1)
        grad[ctx.mask] = 0.5
        inner = ctx.gain * grad * (1 - y * y)
        return inner * weight, inner * x if ctx.needs_input_grad[1] else None, None


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round(), x.argmax(), x.sum(), 7

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    @once_differentiable
    def backward(ctx, grad, *others):
        return grad * 3


class Reversed(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        return x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Scaled.apply(x, x[0].cos(), 2.0).t() + 1,
        lambda x: Scaled.apply(x, x[0].detach(), 2.0),
        lambda x: Scaled.apply(x.detach(), x.detach(), 2.0) * x,
        lambda x: Rounded.apply(x * 2),
        lambda x: Reversed.apply(x).sin(),
    ],
)
def test_a_pure_function_is_part_of_the_graph(function):
    assert_as_eager(function, leaf(3, 4), fullgraph=True)


def test_sizes_and_numbers_on_the_context_may_vary():
    function = lambda x, gain: Scaled.apply(x, x[0], gain)
    compiled = compile(function, fullgraph=True)
    for rows in (2, 3, 4, 5):
        args = leaf(rows, 4), rows / 2
        torch.testing.assert_close(with_gradients(compiled, *args), with_gradients(function, *args))
    assert len(facts(compiled)["graphs"]) == 2


def test_second_derivative_goes_through_the_custom_backward():
    def second(function):
        x = leaf(2, 2)
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    function = lambda x: Scaled.apply(x, x * 2, 2.0)
    torch.testing.assert_close(second(compile(function, fullgraph=True)), second(function))


def squaring(backward):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Square", (torch.autograd.Function,), methods).apply


def with_a_block_without_grad(ctx, grad):
    (x,) = ctx.saved_tensors
    with torch.no_grad():
        slope = x * 2
    return grad * slope * x


def with_a_branch_on_grad_mode(ctx, grad):
    return grad * ctx.saved_tensors[0] if torch.is_grad_enabled() else grad * 7


def with_another_function(ctx, grad):
    return Reversed.apply(grad * ctx.saved_tensors[0])


def two_derivatives(function):
    x = leaf(3)
    (first,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
    first.square().sum().backward()
    return first, x.grad


@pytest.mark.parametrize(
    ("backward", "breaks"),
    [(with_a_block_without_grad, []), (with_a_branch_on_grad_mode, []), (with_another_function, ["custom_function"])],
)
@pytest.mark.breaks
def test_a_backward_that_depends_on_grad_mode(backward, breaks):
    square = squaring(backward)
    function = lambda x: square(x.exp())
    compiled = assert_as_eager(function, leaf(3), breaks=breaks)
    torch.testing.assert_close(two_derivatives(compiled), two_derivatives(function))


def test_once_differentiable_refuses_a_second_derivative():
    square = squaring(torch.autograd.function.once_differentiable(lambda ctx, grad: grad * ctx.saved_tensors[0] * 2))
    function = lambda x: square(x.exp())
    for each in (function, assert_as_eager(function, leaf(3), fullgraph=True)):
        with pytest.raises(RuntimeError, match="once_differentiable"):
            two_derivatives(each)


@pytest.mark.breaks("custom_function")
def test_a_backward_that_reads_state_stays_live():
    settings = {"gain": 1.0}

    class Gained(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * settings["gain"])

    compiled, x = compile(lambda x: Gained.apply(x + 1).sum()), leaf(2)
    loss = compiled(x)
    settings["gain"] = 5.0
    assert torch.autograd.grad(loss, x)[0].tolist() == [5.0, 5.0]
    assert break_kinds(compiled) == ["custom_function"]
    assert "reads settings" in facts(compiled)["breaks"][0]["reason"]


@pytest.mark.breaks("custom_function")
def test_a_backward_with_an_effect_has_it_on_every_call():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.count = count
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.count.add_(1)
            return grad, None

    count = torch.zeros(())
    assert_as_eager(lambda x: Counted.apply(x + 1, count), leaf(2), breaks=["custom_function"])
    assert count == 4


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoint_is_inlined(is_reentrant):
    block = lambda x, k: F.dropout((x @ x).sin() * k, 0.5)
    assert_as_eager(lambda x: checkpoint(block, x, 3, use_reentrant=is_reentrant).cos(), leaf(4, 4), fullgraph=True)


@pytest.mark.breaks("checkpoint")
def test_checkpoint_repeats_its_side_effects_as_eager_does():
    runs = []

    def block(x):
        runs.append(1)
        return x.sin().sin()

    assert_as_eager(lambda x: checkpoint(block, x * 2, use_reentrant=False), leaf(3), breaks=["checkpoint"])
    assert len(runs) == 8


SCOPED = """
depth, is_active = 0, False

def scoped(x, left):
    global depth, is_active
    before = depth, is_active
    depth, is_active = 5, True
    try:
        return x.sin().sin() * depth
    finally:
        depth, is_active = before[0] + left if left else before[0], before[1]
"""


@pytest.mark.parametrize("left, breaks", [(0, []), (1, ["checkpoint"])])
@pytest.mark.breaks
def test_a_library_may_change_a_setting_in_a_checkpoint_if_it_puts_it_back(left, breaks):
    library = {}
    exec(builtins.compile(SCOPED, str(Path(pytest.__file__).with_name("scoped.py")), "exec"), library)
    f = lambda x: checkpoint(library["scoped"], x * 2, left, use_reentrant=False)
    assert_as_eager(f, leaf(3), breaks=breaks)
    assert (library["depth"], library["is_active"]) == (8 * left, False)


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.falls_back("unsupported")
def test_anomaly_detection_runs_eagerly_and_names_the_operator():
    compiled = assert_as_eager(lambda x: ((x * 0).sqrt() * 0).sin(), leaf(3).detach())
    compiled(leaf(3))
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="SqrtBackward0"):
        compiled(leaf(3)).sum().backward()
    (fallback,) = jitnb.report(compiled).to_dict()["fallbacks"]
    assert "anomaly detection" in fallback["reason"]
    compiled(leaf(3))
    assert len(jitnb.report(compiled).to_dict()["graphs"]) == 2


@pytest.mark.breaks("backward_hook")
def test_hook_on_an_intermediate():
    def function(x):
        hidden = x.sin()
        hidden.register_hook(lambda grad: grad * 5)
        return hidden.cos()

    assert_as_eager(function, leaf(3), breaks=["backward_hook"])


@pytest.fixture
def without_torchs_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", None)


def test_cond_runs_the_branch_that_is_taken(without_torchs_compiler):
    compiled = compile(lambda x: torch.cond(x.sum() > 0, torch.sqrt, lambda y: y * 2, (x,)) + 1, fullgraph=True)
    for x, branch in [(leaf(3).detach().abs(), torch.sqrt), (-leaf(3).detach().abs(), lambda y: y * 2)] * 2:
        x.requires_grad_()
        torch.testing.assert_close(with_gradients(compiled, x), with_gradients(lambda x, f=branch: f(x) + 1, x))


def test_while_loop(without_torchs_compiler):
    def function(x, limit):
        return torch.while_loop(lambda i, x: i < limit, lambda i, x: (i + 1, x * 2), (torch.zeros_like(limit), x))[1]

    compiled = compile(function, fullgraph=True)
    for passes in (3, 0, 30):
        assert torch.equal(compiled(torch.ones(2), torch.tensor(passes)), torch.full((2,), 2.0**passes))
    assert len(facts(compiled)["graphs"]) <= 4


def test_check_guards_its_condition():
    def function(x):
        torch._check(x.shape[0] < 5, lambda: "too long")
        return x * 2

    compiled = assert_as_eager(function, leaf(3), fullgraph=True, dynamic=True)
    with pytest.raises(RuntimeError, match="too long"):
        compiled(leaf(6))


def test_inference_mode_as_decorator_and_block():
    inner = torch.inference_mode()(lambda x: x.sin() * 2)

    def function(x):
        with torch.inference_mode():
            y = x.cos() + 1
        return inner(x), y, x * 2

    compiled = compile(function, fullgraph=True)
    for _ in range(2):
        results = compiled(leaf(3))
        torch.testing.assert_close(results, function(leaf(3)))
        assert [y.is_inference() for y in results] == [True, True, False] and not torch.is_inference_mode_enabled()
    assert len(facts(compiled)["graphs"]) == 3
