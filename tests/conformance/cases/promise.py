"""Places where a compiler's usual shortcuts would show."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def case_two_heads_backward_one_at_a_time(compile):
    """Outputs with no history in common are differentiated separately, upstream graphs included."""

    def f(a, b):
        return a.sin().sum(), b.exp().mean()

    u, v = torch.randn(5, requires_grad=True), torch.randn(7, requires_grad=True)
    first, second = compile(f)(u * u, v.cos())
    first.backward()
    untouched = v.grad is None
    second.backward()
    return u.grad, v.grad, untouched


def case_returned_intermediate_keeps_its_place(compile):
    """A returned intermediate sees the gradient that flows through it to another output."""

    def f(x):
        hidden = x.tanh()
        return hidden, (hidden * 4).sum()

    x = torch.randn(6, requires_grad=True)
    hidden, total = compile(f)(x)
    hidden.retain_grad()
    (total + hidden.sum()).backward()
    return hidden.grad, x.grad


def case_input_that_eager_does_not_save_may_be_overwritten(compile):
    """Recomputation does not make the backward depend on an input that the caller goes on to change."""

    def f(x):
        return (x + 1).sin()

    leaf = torch.randn(9, requires_grad=True)
    x = leaf * 2
    x += compile(f)(x)
    x.sum().backward()
    return leaf.grad


def case_write_then_failure_happens_once(compile):
    """A write that comes before a failing operation lands exactly once."""

    def f(x, rows):
        x.add_(1)
        return x[rows] * 2

    g, x, seen = compile(f), torch.zeros(4), []
    for rows in ([0, 1], [0, 9], [2, 3]):
        try:
            seen.append(g(x, torch.tensor(rows)))
        except IndexError:
            seen.append("refused")
    return seen, x


def case_seeded_dropout_draws_eagers_mask(compile):
    """The mask is eager's for any memory layout, and checkpointing repeats it."""

    def block(x):
        return F.dropout(x.cos(), 0.4, training=True)

    def f(x):
        return block(x.t()), checkpoint(block, x, use_reentrant=False)

    x = torch.randn(7, 11, requires_grad=True)
    outs = compile(f)(x)
    (outs[0].sum() + outs[1].square().sum()).backward()
    return outs, x.grad, torch.rand(3)


@pytest.mark.breaks("custom_function")
def case_custom_backward_stays_live(compile):
    """A custom backward reads current state and has its side effects on every call."""
    settings, calls = {"gain": 1.0}, []

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            calls.append(settings["gain"])
            return -settings["gain"] * grad

    g, grads = compile(lambda x: Reverse.apply(x.sin()).square().sum()), []
    x = torch.randn(5, requires_grad=True)
    for gain in (1.0, 0.5, 3.0):
        loss = g(x)
        settings["gain"] = gain
        grads.append(torch.autograd.grad(loss, x))
    return grads, calls


@pytest.mark.breaks("unsupported_operator", "unsupported_tensor")
def case_padded_encoder_inference(compile):
    """A layer that takes another path when it is not being compiled still gives that path's values."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        return compile(lambda x: encoder(x, src_key_padding_mask=padding).mean(1) * 2)(torch.randn(2, 5, 8))
