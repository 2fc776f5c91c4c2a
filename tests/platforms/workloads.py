"""Whole programs against eager, few enough for an emulator. `make platforms` runs them; `make test` has wider ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitnb
from tests.conformance.observing import kernels_run

MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(33, 70), nn.GELU(), nn.Dropout(0.2), nn.Linear(70, 5)), (300, 33)),
    "convolutions": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3, groups=16)
        ),
        (4, 3, 14, 14),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(32, 2, 48, 0.0, "gelu", batch_first=True), (3, 20, 32)),
}


@pytest.fixture(autouse=True)
def everything_is_compiled(seen):
    jitnb.reset()
    torch.manual_seed(0)
    yield
    assert kernels_run("generated") and not seen.breaks and not seen.fallbacks


@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    make, shape = MODELS[name]
    model, x = make(), torch.randn(shape)
    twin = copy.deepcopy(model)
    for each, call in ((model, jitnb.compile(model)), (twin, twin)):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            call(x).sin().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_sizes_that_vary():
    def function(x, picks):
        return F.layer_norm(x[picks], x.shape[1:]).softmax(1).cumsum(0)

    compiled = jitnb.compile(function, dynamic=True)
    for rows, columns in ((9, 7), (300, 257)):
        x, picks = torch.randn(rows, columns), torch.randint(rows, (rows + 2,))
        torch.testing.assert_close(compiled(x, picks), function(x, picks))
    with pytest.raises(IndexError):
        compiled(x, picks + rows)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(dtype):
    def function(x, weight, image, filters):
        heads = x.view(1, 2, 10, 32)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return (x * 3 + 1).tanh(), x.softmax(1), F.linear(x, weight).relu(), attended, F.conv2d(image, filters)

    # Sums of a few eighths are exact, so the products do not depend on the order of their terms.
    shapes = (20, 32), (17, 32), (2, 3, 8, 8), (16, 3, 3, 3)
    arguments = [(torch.randint(-8, 9, shape) / 8).to(dtype) for shape in shapes]
    step = torch.finfo(dtype).eps
    torch.testing.assert_close(jitnb.compile(function)(*arguments), function(*arguments), rtol=step, atol=step)
