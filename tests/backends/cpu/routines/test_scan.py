import pytest
import torch

import jitnb
from tests.conformance.observing import kernels_run


@pytest.mark.parametrize(
    "dtype, dim, dynamic",
    [
        (torch.float32, 1, False),
        (torch.float64, 0, False),
        (torch.int64, 1, True),
        (torch.float32, 2, True),
        (torch.bfloat16, 1, False),
        (torch.float16, 2, False),
    ],
    ids=str,
)
def test_running_results_are_eagers_bit_for_bit(dtype, dim, dynamic):
    jitnb.reset()
    torch.manual_seed(0)
    function = lambda x: ((x * 3).cumsum(dim) - 1, x.cumprod(dim))
    compiled = jitnb.compile(function, dynamic=dynamic)
    for shape in [(9, 43, 51), (2, 3, 2500), (3, 4, 5)][: 3 if dynamic else 1]:
        x = (torch.randn(shape) * 4).to(dtype)
        if dtype.is_floating_point:
            x[0, :3, 0] = torch.tensor([torch.inf, torch.nan, -0.0])
        torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0, equal_nan=True)
    assert kernels_run("generated") and not kernels_run("library")


@pytest.mark.parametrize("shape", [(1, 5000, 1), (7, 3000, 3)], ids=str)
def test_columns_too_few_for_a_vector(shape):
    jitnb.reset()
    x = torch.rand(shape)
    assert torch.equal(jitnb.compile(lambda x: x.cumsum(1))(x), x.cumsum(1))
    assert not kernels_run("library")


def test_sampling_a_token_draws_what_eager_draws():
    def sample(logits):
        logits = logits.masked_fill(logits < logits.topk(50).values[..., -1:], -torch.inf)
        ordered, tokens = logits.sort(descending=True)
        shares = ordered.softmax(-1)
        return tokens.gather(-1, torch.multinomial(shares.masked_fill(shares.cumsum(-1) - shares > 0.9, 0), 1))

    jitnb.reset()
    logits, draws = torch.randn(3, 500).bfloat16().float(), []  # which has ties
    for function in (sample, jitnb.compile(sample)):
        torch.manual_seed(0)
        draws.append([*(function(logits) for _ in range(10)), torch.rand(1)])
    torch.testing.assert_close(*draws, rtol=0, atol=0)
