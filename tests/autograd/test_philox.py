import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.autograd.philox import philox


@pytest.mark.parametrize(
    ("counter_and_key", "words"),
    [((0, 0, 0), (0xFF1DAE59, 0x6CD10DF2)), ((0x243F6A88, 0x85A308D3, 0x13198A2E), (0xDD7CE038, 0xF62A4C12))],
)
def test_cipher_gives_the_published_answers(counter_and_key, words):
    assert tuple(word.item() for word in philox(*map(torch.tensor, counter_and_key))) == words


def test_draws_are_fresh_repeatable_and_well_distributed():
    compiled = jitnb.compile(lambda x: (torch.rand_like(x), torch.randn(x.shape)), rng="philox")
    x = torch.zeros(200, 200)
    torch.manual_seed(0)
    (uniform, normal), later = compiled(x), compiled(x)
    torch.manual_seed(0)
    assert torch.equal(compiled(x)[0], uniform) and not torch.equal(later[0], uniform)
    assert uniform.min() >= 0 and uniform.max() < 1
    moments = torch.stack([uniform.mean(), uniform.var(), normal.mean(), normal.var(), (normal * normal.t()).mean()])
    torch.testing.assert_close(moments, torch.tensor([0.5, 1 / 12, 0, 1, 0]), rtol=0.02, atol=0.02)
    library_calls = [k["name"] for k in jitnb.report(compiled).to_dict()["kernels"] if k["kind"] == "library"]
    assert all("randint" in name for name in library_calls)


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_uses_the_forwards_mask(create_graph):
    torch.manual_seed(0)
    x = torch.ones(4000, requires_grad=True)
    y = jitnb.compile(lambda x: F.dropout(x, 0.25), rng="philox")(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0], y)
    assert abs((y == 0).float().mean() - 0.25) < 0.03
