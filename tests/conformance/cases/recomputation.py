"""A forward pass that runs again, or whose tensors change before its backward: checkpoints, second derivatives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.conformance.observing import outcome


def _leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def _gradients(module):
    return [parameter.grad for parameter in module.parameters()]


# --- a checkpoint around compiled code


@pytest.mark.falls_back("unsupported")
def case_checkpoint_around_a_recompile_for_a_number(compile):
    w, x = torch.randn(6, 6), _leaf(6, 6)
    f = compile(lambda x, base: base ** (x @ w))
    sum(checkpoint(f, x, base, use_reentrant=False).sum() for base in (2.0, 3.0)).backward()
    return x.grad


@pytest.mark.falls_back("unsupported")
def case_checkpoint_around_a_recompile_for_a_length(compile):
    rnn = nn.GRU(3, 3)
    f = compile(lambda x: rnn(x)[0])
    sum(checkpoint(f, torch.randn(n, 2, 3), use_reentrant=False).sum() for n in (2, 3)).backward()
    return _gradients(rnn)


def case_checkpoint_with_a_gradient_penalty_on_every_step(compile):
    model, x = compile(nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Tanh(), nn.Linear(4, 1))), _leaf(3, 4)
    for _ in range(5):
        (slope,) = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x, create_graph=True)
        slope.square().sum().backward()
    return _gradients(model)


# --- a reentrant checkpoint inside compiled code


@pytest.mark.breaks("checkpoint")
def case_reentrant_checkpoint_gives_a_history_to_its_top_level_results_only(compile):
    def f(x):
        y, extras = checkpoint(lambda x: (x.sin(), {"aux": x * 3}), x * 2, use_reentrant=True)
        constant, same = checkpoint(lambda y: (torch.ones(2), y), y, use_reentrant=True)
        mode = checkpoint(lambda y: y * torch.is_grad_enabled(), y, use_reentrant=True)
        return extras["aux"].requires_grad, constant.requires_grad, same is y, mode

    return compile(f)(_leaf(2))


# --- second derivatives


@pytest.mark.breaks
def case_math_attention_is_differentiated_twice_after_its_block(compile):
    def f(q):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q).square().sum()

    q = _leaf(1, 2, 4, 8)
    (slope,) = torch.autograd.grad(compile(f)(q), q, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), q), torch.backends.cuda.flash_sdp_enabled()


def case_second_derivative_keeps_the_default_dtype_of_its_forward(compile):
    x = _leaf(3)
    torch.set_default_dtype(torch.float64)
    try:
        y = compile(lambda x: (x * torch.rand(3)).sin().sum())(x)
    finally:
        torch.set_default_dtype(torch.float32)
    return torch.autograd.grad(y, x, create_graph=True)


def case_second_derivative_reaches_a_result_that_its_operator_saves(compile):
    x, w = _leaf(2, 3), _leaf(3, 3)
    y = compile(lambda x, w: (x @ w).tanh())(x, w)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.square().sum(), y, create_graph=True)
    y.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return curvature, torch.autograd.grad(slope.sum() + curvature.square().sum(), [x, w, y])


def case_second_derivative_through_inputs_that_overlap(compile):
    def f(x, whole, part):
        whole.add_(1)
        return (x * part).sin().sum()

    x, whole = _leaf(2), torch.randn(4)
    return torch.autograd.grad(compile(f)(x, whole, whole[1:3]), x, create_graph=True)


# --- attributes of ctx


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


def case_input_on_ctx_may_change(compile):
    x, strength = _leaf(2), torch.tensor(1.0)
    y = compile(lambda x: _Reverse.apply(x * 2, strength).sum())(x)
    strength.fill_(5.0)
    return torch.autograd.grad(y, x)


def case_result_on_ctx_may_change(compile):
    def f(x, base):
        strength = base + 1
        return _Reverse.apply(x * 2, strength).sum(), strength

    x = _leaf(2)
    y, strength = compile(f)(x, torch.ones(2))
    strength.mul_(3)
    return torch.autograd.grad(y, x)


def case_input_on_ctx_that_is_also_saved_may_not_change(compile):
    x, strength = _leaf(2), torch.ones(2)
    y = compile(lambda x: _Reverse.apply(x * strength, strength).sum())(x)
    strength.fill_(5.0)
    return outcome(torch.autograd.grad, y, x)


# --- writes that change no version


def case_weights_are_clipped_through_data_before_the_backward(compile):
    critic = nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 4))
    loss = compile(critic)(torch.randn(8, 3, 8, 8)).square().mean()
    for parameter in critic.parameters():
        parameter.data.clamp_(-0.01, 0.01)
    loss.backward()
    return _gradients(critic)


def case_recurrent_weights_are_clipped_through_data_at_every_length(compile):
    rnn = nn.GRU(3, 3)
    f = compile(lambda x: rnn(x)[0].square().sum())
    for length in (2, 3):
        loss = f(torch.randn(length, 2, 3))
        for parameter in rnn.parameters():
            parameter.data.mul_(0.5)
        loss.backward()
    return _gradients(rnn)


def case_a_checkpoint_is_recomputed_from_data_that_has_been_replaced(compile):
    layer, x = nn.Linear(4, 4), _leaf(3, 4)
    loss = compile(lambda x: checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False).sum())(x)
    layer.weight.data = layer.weight.data * 2
    return torch.autograd.grad(loss, x)


def case_a_batch_is_refilled_through_numpy_before_the_backward(compile):
    model, x = nn.Sequential(nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)), torch.randn(16, 8)
    loss = compile(model)(x).square().mean()
    x.numpy()[:] = torch.randn(16, 8).numpy()
    loss.backward()
    return _gradients(model)


def case_a_parameter_that_eager_does_not_save_is_updated_before_the_backward(compile):
    x, w, bias = torch.randn(16, 4), _leaf(4, 4), nn.Parameter(torch.randn(4))
    loss = compile(lambda x: ((x @ w).tanh() + bias).sin().sum())(x)
    with torch.no_grad():
        bias.add_(1)
    return torch.autograd.grad(loss, [w, bias])


def case_a_saved_result_is_changed_through_data(compile):
    def f(x):
        y = x.sin().exp()
        return y, (y * 2).cos().sum()

    x = _leaf(5)
    y, loss = compile(f)(x)
    y.data.mul_(3)
    return torch.autograd.grad(loss, x)


def case_a_saved_buffer_is_updated_again_by_a_second_call(compile):
    average = torch.ones(4)

    def f(x):
        average.data.mul_(0.5).add_(x.detach())
        return (x * average).sin().sum()

    x, f = _leaf(4), compile(f)
    return torch.autograd.grad(f(x) + f(x * 2), x)


@pytest.mark.falls_back("unsupported")
@pytest.mark.no_kernels
def case_a_leaf_that_is_a_view_is_written_after_a_view_of_it_is_taken(compile):
    def f(x):
        row = x[0]
        x.detach().add_(1)
        return row.sum() + x.sum()

    x = torch.randn(2, 2, 3)[1].requires_grad_()
    return torch.autograd.grad(compile(f)(x), x)
