import pytest
import torch

import jitnb


@pytest.mark.parametrize("length", [1, 9, 17, 33])
def test_a_tail_of_one_narrowed_element_writes_only_that_element(length):
    def narrow(x, *targets):
        for target in targets:
            target.copy_((x if target.is_floating_point() else x.long() * 3) + 1)

    dtypes = torch.bfloat16, torch.float16, torch.int32, torch.int16, torch.int8, torch.bool
    x = torch.arange(3.0 * length).view(3, length)
    ours, theirs = ([torch.zeros(3, length + 8, dtype=dtype) for dtype in dtypes] for _ in range(2))
    for whole in (*ours, *theirs):
        whole[:, length + 1 :: 2] = 1
        whole[:, length] = 1
    jitnb.compile(narrow, fullgraph=True, dynamic=False)(x, *(whole[:, :length] for whole in ours))
    narrow(x, *(whole[:, :length] for whole in theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.bfloat16])
def test_interleaved_stores_with_a_masked_tail(dtype):
    def pairs(t):
        return t.diagonal(1, -1, 1) * 2, t.diagonal(1, -1, 1) + 0

    compiled = jitnb.compile(pairs, dynamic=False)
    for rows in (70, 81):
        t = (torch.arange(rows * 32) % 50 + 1).view(rows, 16, 2).to(dtype)
        torch.testing.assert_close(compiled(t), pairs(t), rtol=0, atol=0)
