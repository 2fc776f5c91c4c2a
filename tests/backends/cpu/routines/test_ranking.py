"""`sort` and `topk` give eager's places, also among equal elements."""

import pytest
import torch

import jitnb
from jitnb.loops.rules import sorting

pytestmark = pytest.mark.skipif(not sorting._eagers_ties().topk_is_gnus, reason="this PyTorch orders ties otherwise")


def library_calls(seen):
    return {k.name.rpartition("_")[0] for graph in seen.graphs for k in graph.kernels if k.kind == "library"}


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert torch.equal(ours.indices, theirs.indices) and ours.indices.stride() == theirs.indices.stride()
        torch.testing.assert_close(ours.values, theirs.values, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(*(each.values.signbit() & (each.values == 0) for each in (ours, theirs)))


def awkward_rows(length):
    """Ties of each density, and orders that make a quicksort give up and use a heap."""
    rising = torch.arange(length)
    peak = torch.minimum(rising, length - rising)
    drawn = [torch.randint(-limit, limit, (length,)) for limit in (1, 4, 100, 10**6)]
    rows = torch.stack([*drawn, rising, -rising // 3, peak, -peak, peak // 2, -peak // 2, rising * 0]).float()
    rows[2, ::7], rows[2, 1::11], rows[2, 2::13], rows[1, ::5] = torch.nan, -torch.nan, -torch.inf, -0.0
    return rows


def test_every_length_and_count(seen):
    def ranked(x, like):
        count = len(like)
        return x.sort(), x.sort(descending=True), x.topk(count), x.topk(count, largest=False, sorted=False)

    torch.manual_seed(0)
    compiled = jitnb.compile(ranked, dynamic=True)
    for length in (700, 2, 3, 4, 5, 16, 17, 18, 33, 127, 128, 129, 3001):
        for count in {2, 3, length // 64, length // 64 + 1, length // 2, length - 1, length}:
            if 2 <= count <= length:
                arguments = awkward_rows(length), torch.empty(count)
                assert_same(compiled(*arguments), ranked(*arguments))
    assert not library_calls(seen)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.uint8], ids=str)
def test_types_and_dimensions(dtype, seen):
    def ranked(x):
        return x.sort(0, descending=True), x.T.topk(1, 0), (x + 1).topk(7, largest=False), x[:, ::2].sort()

    torch.manual_seed(0)
    x = awkward_rows(150) if dtype.is_floating_point else awkward_rows(150).nan_to_num(0, 0, 0).long() << 40 | 3
    x = x.to(dtype) if dtype != torch.uint8 else (x >> 40).to(dtype)
    assert_same(jitnb.compile(ranked)(x), ranked(x))
    assert not library_calls(seen)


def test_a_stable_sort_keeps_ties_in_order(seen):
    ranked = lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True))
    x = awkward_rows(300)
    assert_same(jitnb.compile(ranked)(x), ranked(x))
    assert not library_calls(seen)


def test_what_eager_sorts_by_other_methods_is_left_to_it(seen):
    ranked = lambda x: ((x + 1).sort(), x[:1].expand(40).sort(), x[:99].sort(stable=True))
    x = torch.randint(5, (40_000,))
    assert_same(jitnb.compile(ranked)(x), ranked(x))
    assert library_calls(seen) == {"sort"}


def test_gradients_go_to_eagers_choice_among_ties(seen):
    function = lambda x: x.topk(5).values.cumsum(1).sum() + (x.sort().values * torch.arange(40)).sum()
    x = torch.randint(3, (4, 40)).float().requires_grad_()
    got, want = (torch.autograd.grad(each(x), x)[0] for each in (jitnb.compile(function), function))
    assert torch.equal(got, want) and not library_calls(seen)
