import pytest
import torch

import jitnb


@pytest.mark.parametrize("swap", [lambda w: w.t().contiguous().t(), lambda w: w.double().float(), torch.Tensor.half])
def test_a_parameter_whose_data_is_replaced_before_backward(swap):
    def gradient(compile):
        torch.manual_seed(0)
        w, x = torch.nn.Parameter(torch.randn(30, 20)), torch.randn(30, 20, requires_grad=True)
        y = compile(lambda x, w: (x * w).sum())(x, w)
        w.data = swap(w.data)
        return torch.autograd.grad(y, x)

    torch.testing.assert_close(gradient(jitnb.compile), gradient(lambda fn: fn))
    assert jitnb.report().to_dict()["graphs"]
