import pytest
import torch
import torch.nn.functional as F

import jitnb

PROGRAMS = {
    "rows": lambda x, w: x[3:] @ w + 1,
    "depth": lambda x, w: x[3:].T @ x[3:] + w[:, :1],
    "images": lambda x, w: F.conv2d(x[3:, :, None, None], w.view(8, 20, 3, 3), padding=1),
    "queries": lambda x, w: F.scaled_dot_product_attention(x[None, None, 3:], *[w.view(1, 1, 72, 20)] * 2),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_symbolic_size_that_turns_out_to_be_zero(name):
    torch.manual_seed(0)
    program, w = PROGRAMS[name], torch.randn(20, 72, requires_grad=True)
    compiled = jitnb.compile(program, dynamic=True)
    for length in (40, 4, 3):
        x = torch.randn(length, 20, requires_grad=True)
        got, wanted = ((out, *torch.autograd.grad(out.sum(), (x, w))) for out in (compiled(x, w), program(x, w)))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    assert jitnb.report(compiled).to_dict()["graphs"]
