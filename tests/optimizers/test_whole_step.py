"""`backward()` right after its forward pass, and the calls between it and the optimizer's step."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import swa_utils

import jitnb
from tests.autograd.harness import agree, leaf


@pytest.fixture
def trips(monkeypatch):
    """The calls of the autograd engine."""
    calls, run = [], torch.autograd._engine_run_backward

    def counting(roots, *args, **kwargs):
        if type(roots[0]) is torch.Tensor:  # and not a fake
            calls.append(None)
        return run(roots, *args, **kwargs)

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", counting)
    return calls


def message_of(call, *args):
    with pytest.raises(RuntimeError) as caught:
        call(*args)
    return str(caught.value)


def training(prepare=lambda model: None, after=lambda model: None, clears=True):
    def scenario(compile):
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
        optimizer, kept = optim.Adam(model.parameters(), 0.1), prepare(model)

        @compile
        def step(x, y):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
            if clears:
                optimizer.zero_grad()
            loss.backward()
            result = after(model)
            optimizer.step()
            return loss, logits, result

        results = [step(torch.randn(6, 4), torch.randint(3, (6,))) for _ in range(4)]
        gradients = [(each.grad, each.grad.stride(), each.grad._is_view()) for each in model.parameters()]
        return results, gradients, model.state_dict(), optimizer.state_dict()["state"], kept and kept[0]

    return scenario


@pytest.mark.parametrize("clears", [True, False])
def test_a_step_makes_no_trip_through_the_engine(trips, clears):
    agree(training(clears=clears), "cpu", fullgraph=False)
    assert len(trips) == 4  # eager's


def tensor_hook(model):
    model[0].weight.register_hook(lambda gradient: gradient * 2)


def accumulation_hook(model):
    model[0].bias.register_post_accumulate_grad_hook(lambda param: param.grad.add_(1) is None or None)


def node_hook(model):
    seen, node = [], torch.autograd.graph.get_gradient_edge(model[2].bias).node
    node.register_prehook(lambda gradients: seen.append(gradients[0].clone()))
    return seen, node


def transposed_weight(model):
    model[0].weight.data = model[0].weight.data.t().contiguous().t()


@pytest.mark.parametrize("prepare", [tensor_hook, accumulation_hook, node_hook])
def test_the_engine_delivers_what_it_would_do_more_than_store(prepare):
    agree(training(prepare), "cpu", fullgraph=False)


def test_a_gradient_in_another_layout_is_stored_as_the_engine_would(trips):
    def scenario(compile):
        weights = leaf(2, 3), leaf(3, 2).detach().t().requires_grad_(), leaf(1, 3), leaf(3, 1)
        turned = lambda: sum((w.t() * torch.ones(w.t().shape).cumsum(0)).sum() for w in weights)
        compile(lambda: turned().exp().backward())()
        return [(w.grad, [n for n, size in zip(w.grad.stride(), w.shape) if size > 1]) for w in weights]

    agree(scenario, "cpu", fullgraph=False)
    agree(training(transposed_weight), "cpu", fullgraph=False)
    assert len(trips) == 1 + 4  # eager's


def test_hooks_that_are_set_after_compiling_are_obeyed():
    def scenario(compile):
        w, packed = leaf(3), []
        step = compile(lambda: w.sin().exp().sum().backward())
        step()
        handle = w.register_hook(torch.neg)
        step()
        handle.remove()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(0) or x, lambda x: x):
            step()
        return w.grad, bool(packed)

    agree(scenario, "cpu", fullgraph=False)


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_that_only_an_earlier_loss_keeps_alive_is_called(register):
    def scenario(compile):
        w, calls = leaf(3), []
        step = compile(lambda: (loss := w.sin().sum(), loss.backward())[0])
        losses = [step(), step()]
        getattr(torch.autograd.graph.get_gradient_edge(w).node, register)(lambda *_: calls.append(0))
        losses.append(step())
        return w.grad, calls

    agree(scenario, "cpu", fullgraph=False)


def test_two_leaves_do_not_share_one_gradient_and_an_outside_history_is_followed():
    def scenario(compile):
        a, b, c = leaf(3), leaf(3), leaf(3)
        step = compile(lambda h: (a + b + h).sin().sum().backward())
        step(c)
        a.grad.zero_()
        step(c.exp())
        return a.grad, b.grad, c.grad

    agree(scenario, "cpu", fullgraph=False)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_saved_tensor_that_is_returned_as_a_gradient_is_not_accumulated_into(is_whole):
    class Guided(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w, slope):
            ctx.save_for_backward(slope)
            return (w * slope).sum()

        @staticmethod
        def backward(ctx, gradient):
            return ctx.saved_tensors[0], None

    def scenario(compile):
        w, slope = leaf(3), leaf(3).detach()
        loss = lambda: Guided.apply(w, slope).exp()
        for _ in range(3):
            compile(lambda: loss().backward())() if is_whole else compile(loss)().backward()
        return w.grad, slope

    agree(scenario, "cpu", fullgraph=False)


def backward_inside(compile, loss):
    return compile(lambda w: (loss(w).backward(), w.grad)[1])


def backward_outside(compile, loss):
    compiled = compile(loss)
    return lambda w: (compiled(w).backward(), w.grad)[1]


def gradient_under_no_grad(compile, loss):
    return torch.no_grad()(compile(torch.enable_grad()(lambda w: torch.autograd.grad(loss(w), w)[0])))


@pytest.mark.breaks("unsupported_tensor")
@pytest.mark.parametrize("wanted", [torch.float64, None])
@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
@pytest.mark.parametrize("differentiating", [backward_inside, backward_outside, gradient_under_no_grad])
def test_a_grad_dtype_that_is_set_after_compiling_is_obeyed(differentiating, kind, wanted):
    jitnb.reset()
    w, slope = kind(torch.ones(3)), torch.rand(3, dtype=torch.float64)
    gradient_of = differentiating(jitnb.compile, lambda w: (w * slope).sum())
    assert gradient_of(w).dtype is torch.float32
    w.grad, w.grad_dtype = None, wanted
    torch.testing.assert_close(gradient_of(w), slope, rtol=0, atol=0)


def test_a_second_backward_raises_eagers_error():
    def step(w):
        hidden = w.sin()
        loss = hidden.square().sum()
        loss.backward()
        return loss, hidden

    def outcomes(function):
        loss, hidden = function(w := leaf(3))
        for_inputs = [message_of(torch.autograd.grad, each.sum(), w) for each in (loss, hidden)]
        return message_of(loss.backward), message_of(hidden.sum().backward), for_inputs, type(loss.grad_fn).__name__

    assert outcomes(jitnb.compile(step)) == outcomes(step)


def test_a_history_that_backward_leaves_usable_stays_usable():
    def scenario(compile):
        @compile
        def step(w):
            shifted, other = w + 1, w.cos().sum()
            shifted.sin().sum().backward()
            return shifted, other

        shifted, other = step(w := leaf(3))
        shifted.sum().backward()
        other.backward()
        return w.grad

    agree(scenario, "cpu", fullgraph=False)


def test_a_gradient_that_is_read_after_zero_grad_is_gone():
    def scenario(compile):
        model = nn.Linear(2, 2)

        @compile
        def step(x):
            loss = model(x).square().sum()
            model.zero_grad()
            is_gone = model.bias.grad is None
            loss.backward()
            return is_gone

        return [step(torch.randn(2)) for _ in range(3)], model.bias.grad

    agree(scenario, "cpu", fullgraph=False)


def test_backward_can_be_called_again_after_an_interrupt(monkeypatch):
    def interrupt(runner):
        monkeypatch.setattr("jitnb.autograd.runtime.StageRunner.compiled", compiled)
        if not losses[1:]:
            losses.append(None)
            raise KeyboardInterrupt
        return compiled(runner)

    def step():
        losses.append(w.sin().sum())
        losses[0].backward()

    w, losses, compiled = leaf(3), [], jitnb.autograd.runtime.StageRunner.compiled
    monkeypatch.setattr("jitnb.autograd.runtime.StageRunner.compiled", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jitnb.compile(step)()
    (losses[0] * 2).backward()
    torch.testing.assert_close(w.grad, 2 * w.cos())


@pytest.mark.parametrize(
    ("clip", "kernels"),
    [
        (lambda model: clip_grad_norm_(model.parameters(), 0.1), 2),
        (lambda model: clip_grad_norm_(list(model.parameters()), 100, norm_type=1), 1),
        (lambda model: clip_grad_norm_(model[0].weight, max_norm=0.01, norm_type=float("inf")), 2),
        (lambda model: clip_grad_value_(model.parameters(), 0.01), 1),
        (lambda model: clip_grad_norm_(model.parameters(), 0.1, 3), 0),
    ],
)
def test_clipping_has_kernels_that_serve_every_gradient(clip, kernels):
    graphs = agree(training(after=clip), "cpu", fullgraph=False)
    assert sum(graph.name.startswith("clip_grad") for graph in graphs) == kernels


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float32, 1.2e19), (torch.float32, 1e-30)])
def test_clipping_with_few_digits_and_at_the_ends_of_the_range(dtype, scale):
    def scenario(compile):
        params = [leaf(2, dtype=dtype) for _ in range(3)]
        for param in params:
            param.grad = torch.full_like(param, scale)
        clip = compile(lambda: clip_grad_norm_(params, 0.5))
        return clip(), clip(), [param.grad for param in params]

    agree(scenario, "cpu", fullgraph=False)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_clipping_spreads_what_is_not_finite_as_eager_does(bad):
    def scenario(compile):
        a, b = leaf(3), leaf(2)
        a.grad, b.grad = torch.ones_like(a), torch.tensor([1, bad], dtype=b.dtype)
        compile(lambda: clip_grad_value_(b, 0.5))() if bad != bad else None
        return compile(lambda: clip_grad_norm_([a, b], 1))(), a.grad, b.grad

    agree(scenario, "cpu", fullgraph=False)


def test_clipping_nothing_warns():
    with warnings.catch_warnings(record=True, action="always") as caught:
        jitnb.compile(lambda: clip_grad_norm_(nn.ReLU().parameters(), 1))()
    assert "empty generator" in str(caught[0].message)


@pytest.mark.parametrize(
    "options", [{}, {"avg_fn": swa_utils.get_ema_avg_fn(0.9)}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}]
)
def test_a_moving_average_is_one_kernel(options):
    def scenario(compile):
        model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        averaged = swa_utils.AveragedModel(model, **options)
        update = compile(lambda: averaged.update_parameters(model))
        for _ in range(4):
            model(torch.randn(4, 3))
            nn.init.normal_(model[0].weight)
            update()
        return copy.deepcopy(averaged.state_dict())

    (graph,) = agree(scenario, "cpu", fullgraph=False)
    assert [kernel.clock()[0] for kernel in graph.kernels] == [3 * 4]


def test_foreach_operators_fuse():
    def scenario(compile):
        means, news = ([torch.randn(3, 2), torch.randn(5)] for _ in range(2))

        @compile
        def update(decay):
            torch._foreach_mul_(means, decay)
            torch._foreach_add_(means, torch._foreach_sub(news, [1, 2]), alpha=1 - decay)
            torch._foreach_lerp_(means, news, 0.25)

        return [update(decay) for decay in (0.9, 0.8, 0.7)], means, [each._version > 0 for each in means]

    for graph in agree(scenario, "cpu"):
        assert [kernel.kind for kernel in graph.kernels] == ["generated"] * 2


def test_no_gradient_shares_the_tangent_that_backward_starts_from():
    def scenario(compile):
        a, b = leaf(), leaf(3)
        step = compile(lambda: (b.sin().sum() * 2).exp().add(a).backward())
        for _ in range(3):
            step()
        return a.grad, b.grad

    agree(scenario, "cpu", fullgraph=False)


@pytest.mark.parametrize("reads_first", [False, True])
def test_zero_grad_before_a_graph_that_raises(reads_first):
    def scenario(compile):
        w = leaf(3)
        optimizer = optim.SGD([w])

        @compile
        def step(index):
            old = w.grad if reads_first else w
            optimizer.zero_grad()
            return old[index] * 2

        w.grad = torch.ones_like(w)
        step(torch.tensor([1]))
        w.grad = torch.ones_like(w)
        with pytest.raises(IndexError):
            step(torch.tensor([9]))
        return w.grad

    agree(scenario, "cpu", fullgraph=False)
