import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.backends.cpu import twister
from jitnb.loops.rules import sorting
from tests.autograd.harness import agree, leaf


@pytest.mark.parametrize("count", [1, 311, 312, 313, 624, 5003])
@pytest.mark.parametrize("words_used", [0, 1, 2, 623, 624, 625])
def test_it_draws_what_torch_draws_from_any_position(count, words_used):
    ours, theirs = (torch.Generator().manual_seed(count) for _ in range(2))
    for generator in (ours, theirs):
        torch.rand(words_used, generator=generator)
    for probability in (0.0, 0.1, 0.9, 1.0):
        memory = torch.full((count + 16,), 7, dtype=torch.uint8)
        assert twister._checked_twister(twister.BERNOULLI).fill(memory[:count], probability, ours)
        expected = torch.empty(count, dtype=torch.uint8).bernoulli_(probability, generator=theirs)
        assert torch.equal(memory[:count], expected) and (memory[count:] == 7).all()
        assert torch.equal(ours.get_state(), theirs.get_state())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_dropout_uses_it(monkeypatch, dynamic):
    fills, fill = [], twister._Twister.fill
    twister._checked_twister(twister.BERNOULLI)
    monkeypatch.setattr(twister._Twister, "fill", lambda *args: fills.append(fill(*args)) or fills[-1])

    def noisy(x):
        return F.dropout(x, 0.3) + torch.randn(1) + F.dropout(x.T, 0.6).T + F.dropout(x[0], 0.5)

    def scenario(compile):
        x = leaf(70, 45)
        y = compile(noisy)(x)
        return y, torch.autograd.grad(y.sum(), x), torch.get_rng_state()

    agree(scenario, "cpu", dynamic=dynamic)
    assert fills == [True, True]


def test_it_stands_back_when_another_thread_draws_meanwhile(monkeypatch):
    mine, generator = twister._Twister(twister.BERNOULLI), torch.Generator().manual_seed(0)
    monkeypatch.setattr(mine, "_draw", lambda *args: generator.manual_seed(5))
    assert not mine.fill(torch.empty(100, dtype=torch.bool), 0.5, generator)
    assert generator.initial_seed() == 5


def seeded(function, *arguments):
    torch.manual_seed(0)
    return [function(*arguments) for _ in range(3)], torch.get_rng_state()


def library_calls(seen):
    return {k.name.rpartition("_")[0] for graph in seen.graphs for k in graph.kernels if k.kind == "library"}


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False), (torch.float64, False)])
def test_multinomial_draws_eagers_categories(dtype, dynamic, seen):
    def sample(weights):
        chosen = weights.multinomial(1), weights[0, :40].multinomial(9), weights[:, 5:].multinomial(1, replacement=True)
        return *chosen, torch.empty_like(weights).exponential_(2.5)

    weights = torch.rand(31, 130).square().to(dtype) * (torch.rand(130) > 0.2)
    got, want = seeded(jitnb.compile(sample, dynamic=dynamic), weights), seeded(sample, weights)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    several_by_aten = {"multinomial"} if not sorting._eagers_ties().topk_is_gnus else set()  # as on Windows
    assert library_calls(seen) == {"draw_exponential", *several_by_aten}


@pytest.mark.parametrize("has_gnus_ties", [True, False])
def test_other_draws_are_made_once_by_aten(has_gnus_ties, monkeypatch, seen):
    monkeypatch.setattr(sorting, "_eagers_ties", lambda: sorting.Ties(False, has_gnus_ties, has_gnus_ties))
    if has_gnus_ties:
        sample = lambda weights: (weights.T.multinomial(1), (weights + 1).multinomial(3, replacement=True))
    else:
        sample = lambda weights: (weights + 1).multinomial(3)
    weights = torch.rand(6, 9)
    torch.testing.assert_close(seeded(jitnb.compile(sample), weights), seeded(sample, weights), rtol=0, atol=0)
    assert library_calls(seen) == {"multinomial"}


@pytest.mark.parametrize("bad", [-1.0, torch.nan, torch.inf, 0.0])
def test_weights_that_eager_refuses_raise_its_error_and_draw_nothing(bad):
    compiled, weights = jitnb.compile(lambda weights: weights.multinomial(1)), torch.eye(3)
    compiled(weights)
    weights[1, 1], before = bad, torch.get_rng_state()
    with pytest.raises(RuntimeError, match="probability tensor contains|invalid multinomial"):
        compiled(weights)
    assert torch.equal(before, torch.get_rng_state())
