import pytest
import torch

import jitnb
from tests.conformance.observing import kernels_run


@pytest.mark.parametrize(
    "dtype, dim, dynamic", [(torch.float32, 1, False), (torch.float64, 0, False), (torch.int64, 1, True)], ids=str
)
def test_running_results_are_eagers_bit_for_bit(dtype, dim, dynamic):
    jitnb.reset()
    torch.manual_seed(0)
    function = lambda x: ((x * 3).cumsum(dim) - 1, x.cumprod(dim))
    compiled = jitnb.compile(function, dynamic=dynamic)
    for shape in [(9, 43, 51), (2, 3, 2500), (3, 2, 5)][: 3 if dynamic else 1]:
        x = (torch.randn(shape) * 4).to(dtype)
        if dtype.is_floating_point:
            x[0, :3, 0] = torch.tensor([torch.inf, torch.nan, -0.0])
        torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0, equal_nan=True)
    assert kernels_run("generated") and not kernels_run("library")
