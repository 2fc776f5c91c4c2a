import pytest
import torch
import torch.nn.functional as F

from jitnb.backends.cpu import twister
from tests.autograd.harness import agree, leaf


@pytest.mark.parametrize("count", [1, 311, 312, 313, 624, 5003])
@pytest.mark.parametrize("words_used", [0, 1, 2, 623, 624, 625])
def test_it_draws_what_torch_draws_from_any_position(count, words_used):
    ours, theirs = (torch.Generator().manual_seed(count) for _ in range(2))
    for generator in (ours, theirs):
        torch.rand(words_used, generator=generator)
    for probability in (0.0, 0.1, 0.9, 1.0):
        memory = torch.full((count + 16,), 7, dtype=torch.uint8)
        assert twister._checked_twister().fill(memory[:count], probability, ours)
        expected = torch.empty(count, dtype=torch.uint8).bernoulli_(probability, generator=theirs)
        assert torch.equal(memory[:count], expected) and (memory[count:] == 7).all()
        assert torch.equal(ours.get_state(), theirs.get_state())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_dropout_uses_it(monkeypatch, dynamic):
    fills, fill = [], twister._Twister.fill
    twister._checked_twister()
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
    mine, generator = twister._Twister(), torch.Generator().manual_seed(0)
    monkeypatch.setattr(mine, "_draw", lambda *args: generator.manual_seed(5))
    assert not mine.fill(torch.empty(100, dtype=torch.bool), 0.5, generator)
    assert generator.initial_seed() == 5
