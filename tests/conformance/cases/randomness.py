"""Properties of random operators. No case returns a drawn value."""

import pytest
import torch
import torch.nn.functional as F


@pytest.mark.no_kernels
def case_every_draw_is_fresh(compile):
    """Identical-looking draws differ within a call and between calls."""

    def f(x):
        return torch.rand_like(x), torch.rand_like(x)

    g = compile(f)
    draws = [d for _ in range(3) for d in g(torch.zeros(64))]
    return len({tuple(d.tolist()) for d in draws}), all(bool(((d >= 0) & (d < 1)).all()) for d in draws)


def case_one_draw_many_readers(compile):
    """Every reader of one draw sees the same numbers, through any view or broadcast."""

    def f(x):
        noise = torch.rand(x.shape[1])
        return noise, x + noise, noise.flip(0) * 2, noise.max()

    noise, spread, mirrored, top = compile(f)(torch.zeros(5, 33))
    return (
        torch.equal(spread, noise.expand(5, 33)),
        torch.equal(mirrored, noise.flip(0) * 2),
        torch.equal(top, noise.max()),
    )


def case_dropout_mask_shared_with_backward(compile):
    """Each backward uses the mask of its own forward, even with two forwards pending."""

    def f(x):
        return F.dropout(x * 3, 0.5, training=True)

    g = compile(f)
    inputs = [torch.ones(300, requires_grad=True) for _ in range(2)]
    outs = [g(x) for x in inputs]
    for y in outs:
        y.sum().backward()
    return ([torch.equal(x.grad, y) for x, y in zip(inputs, outs)], torch.equal(*outs), sorted(set(outs[0].tolist())))


def case_dropout_elements_independent(compile):
    """Neighbouring mask elements are independent along every axis after a layout change."""

    def f(x):
        return F.dropout(x.permute(0, 2, 1).contiguous(), 0.5, training=True)

    kept = compile(f)(torch.ones(6, 48, 64)) != 0
    agreement = [(kept == kept.roll(1, axis)).float().mean().item() for axis in range(3)]
    return [abs(rate - 0.5) < 0.04 for rate in agreement + [kept.float().mean().item()]]


@pytest.mark.breaks("generator")
@pytest.mark.no_kernels
def case_seed_set_inside(compile):
    """Seeding inside the function fixes the draws after it but not the draws before it."""

    def f(x):
        early = torch.randn_like(x)
        torch.manual_seed(21)
        return early, torch.randn_like(x)

    with torch.random.fork_rng(devices=[]):
        g = compile(f)
        runs = []
        for outer in (1, 2, 3):
            torch.manual_seed(outer)
            runs.append(g(torch.zeros(32)))
    return [len({tuple(run[i].tolist()) for run in runs}) for i in (0, 1)]


def case_restored_state_repeats_draws(compile):
    """Restoring the generator state repeats a call, including the very first one."""

    def f(x):
        return x + torch.randn_like(x)

    g = compile(f)
    x = torch.zeros(32)
    state = torch.get_rng_state()
    first = [g(x), g(x)]
    torch.set_rng_state(state)
    second = [g(x), g(x)]
    return [torch.equal(a, b) for a, b in zip(first, second)], torch.equal(*first)


@pytest.mark.breaks("generator")
def case_private_generator(compile):
    """A passed generator is the one that advances, and the global generator is left alone."""

    def f(x, source):
        return x + torch.rand(x.shape, generator=source)

    g = compile(f)
    x = torch.zeros(32)
    one, twin = torch.Generator().manual_seed(5), torch.Generator().manual_seed(5)
    state = torch.get_rng_state()
    a, b, c = g(x, one), g(x, one), g(x, twin)
    return torch.equal(a, b), torch.equal(a, c), torch.equal(state, torch.get_rng_state())
