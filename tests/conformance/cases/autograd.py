"""Gradients and the shape of the autograd graph."""

import pytest
import torch

from tests.conformance.observing import outcome


def _leaf(*values):
    return torch.tensor(values, requires_grad=True)


def case_function_given_one_tensor_twice(compile):
    """A custom backward is used, and both of its results accumulate into a repeated input."""

    class Blend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, left, right):
            return (left + right) / 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 10, grad * -3

    def f(x):
        hidden = x * x
        return Blend.apply(hidden, hidden)

    x = _leaf(1.0, -2.0)
    y = compile(f)(x)
    y.sum().backward()
    return y, x.grad


def case_function_accumulates_in_forward(compile):
    """In-place work on a custom forward's own result does not misroute its gradient."""

    class Series(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            total = x * x
            total += x
            total *= 2
            return total

        @staticmethod
        def backward(ctx, grad):
            return grad * (4 * ctx.saved_tensors[0] + 2)

    def f(x):
        return Series.apply(x) * 0.5

    x = _leaf(1.0, 3.0)
    y = compile(f)(x)
    y.backward(torch.tensor([1.0, -2.0]))
    return y, x.grad


def case_non_differentiable_outputs(compile):
    """Marked, integer and boolean outputs need no gradient and do not block the others."""

    class Centre(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            middle = x.mean()
            ctx.mark_non_differentiable(middle)
            return x - middle, middle

        @staticmethod
        def backward(ctx, grad, ignored):
            return grad

    def f(x):
        centred, middle = Centre.apply(x)
        return centred * middle, middle, x.argmax(), x > 2

    x = _leaf(1.0, 6.0, 2.0, 3.0)
    outs = compile(f)(x)
    outs[0].sum().backward()
    return outs, [out.requires_grad for out in outs], x.grad


def case_retain_graph_after_plain_backward(compile):
    """A retained graph gives the same gradient again, and a freed one refuses."""

    def f(x):
        return (x.exp().view(2, 2) @ x.tanh().view(2, 2)).sigmoid().sum()

    g = compile(f)
    x = _leaf(0.1, -0.4, 0.3, 0.2)
    grads = [torch.autograd.grad(g(x), x)]
    y = g(x)
    for keep in (True, True, False):
        grads.append(torch.autograd.grad(y, x, retain_graph=keep))
    return grads, outcome(torch.autograd.grad, y, x)


def case_gradient_penalty(compile):
    """A gradient taken with create_graph can itself be differentiated."""

    def f(x, w):
        return torch.tanh(x * w).sum()

    x, w = _leaf(0.5, -1.0), _leaf(0.75, 0.25)
    (slope,) = torch.autograd.grad(compile(f)(x, w), x, create_graph=True)
    (slope.square().sum() + w.sum()).backward()
    return slope, slope.requires_grad, x.grad, w.grad


def case_value_and_detached_twin(compile):
    """Returning a value next to its detached twin leaves the original differentiable."""

    def f(x):
        energy = (x * x).sum()
        return energy.detach(), energy

    x = _leaf(2.0, -3.0)
    shown, energy = compile(f)(x)
    flags = shown.requires_grad, energy.requires_grad, shown is energy
    energy.backward()
    return flags, shown, x.grad


def case_grad_mode_regions(compile):
    """Inner no_grad and enable_grad regions hold whatever the caller's grad mode is."""

    def f(x):
        with torch.no_grad():
            frozen = x * x
        with torch.enable_grad():
            live = x * x
            mixed = live * frozen
        return frozen, live, mixed, x * x

    g = compile(f)
    result = []
    for enabled in (False, True):
        x = _leaf(1.0, 2.0)
        with torch.set_grad_enabled(enabled):
            outs = g(x)
            mode_after = torch.is_grad_enabled()
        outs[2].sum().backward()
        result.append(([out.requires_grad for out in outs], mode_after, x.grad))
    return result


@pytest.mark.breaks("backward_hook")
def case_hook_on_intermediate(compile):
    """A hook on an intermediate fires once per backward, on the summed gradient."""
    seen = []

    def clip(grad):
        seen.append(grad.clone())
        return grad.clamp(max=6)

    def f(x):
        hidden = x + 1
        early = hidden * 3
        hidden.register_hook(clip)
        return (early + hidden * hidden).sum()

    g = compile(f)
    x = _leaf(0.0, 4.0)
    for _ in range(2):
        g(x).backward()
    return x.grad, seen


def case_unused_parameters_keep_no_grad(compile):
    """Parameters that feed nothing, or only an unused output, keep a grad of None."""

    def f(x, main, side, spare):
        return x * main, x * side

    params = [_leaf(1.0, 2.0) for _ in range(3)]
    used, _ = compile(f)(torch.tensor([3.0, 4.0]), *params)
    used.sum().backward()
    return [p.grad for p in params]


def case_unused_output_cannot_poison_grad(compile):
    """An unused output with an infinite derivative adds no NaN to the gradient."""

    def f(x):
        return x * 2, x.sqrt()

    x = _leaf(0.0, 4.0)
    used, _ = compile(f)(x)
    used.sum().backward()
    return x.grad


def case_saved_input_overwritten(compile):
    """Backward refuses when an input it needs was overwritten after the forward."""

    def f(features, weight):
        return torch.mm(features[:, 1:], weight).sum()

    g = compile(f)
    result = []
    for overwrite in (False, True):
        features = torch.arange(8.0).view(2, 4)
        weight = torch.ones(3, 2, requires_grad=True)
        loss = g(features, weight)
        if overwrite:
            features.neg_()
        result.append((outcome(loss.backward), weight.grad))
    return result


def case_max_gradient_finds_its_source(compile):
    """The gradient of a max over computed values reaches the winners, split evenly on ties."""

    def f(x):
        return torch.atan2(x, torch.full_like(x, 1.5)).amax(1), x.amax(1)

    x = (torch.arange(57.0).view(3, 19) * 5 % 19 / 8).requires_grad_()
    tied = torch.tensor([[2.0, 7.0, 7.0, 1.0]], requires_grad=True)
    g = compile(f)
    g(x)[0].sum().backward()
    g(tied)[1].sum().backward()
    return x.grad, tied.grad
