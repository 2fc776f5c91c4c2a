"""Lowering rules on the kinds of argument that the operator database does not reach, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

import jitnb
from tests.conformance.observing import kernels_run

LABELS = torch.tensor([3, -100, 0, 8, 8])
# name: (function, input shapes)
PROGRAMS = {
    "transposed convolution": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, output_padding=1).relu(),
        [(2, 16, 5, 6), (16, 24, 3, 3), (24,)],
    ),
    "1-d convolution": (lambda x, w: F.conv1d(x, w, stride=2, padding=2), [(2, 16, 19), (24, 16, 5)]),
    "cross entropy": (lambda x, w: F.cross_entropy(x, LABELS, w.detach().abs()) * w.sum(), [(5, 9), (9,)]),
    "smoothed cross entropy": (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1), [(5, 9)]),
    "overlapping max pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), [(2, 3, 8, 9)]),
    "padded average pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), [(2, 3, 8, 9)]),
    "group norm": (lambda x, w: F.group_norm(x, 2, w).sin(), [(3, 6, 5, 2), (6,)]),
    "short scan": (lambda x: x.cumsum(0).sin(), [(6, 5)]),
}


def observe(function, shapes):
    torch.manual_seed(0)
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    result = function(*args)
    return result, torch.autograd.grad(result, args, torch.randn_like(result))


def test_a_write_to_part_of_an_expanded_input_reaches_all_of_it():
    x = torch.zeros(3).expand(2, 3)
    compiled = jitnb.compile(lambda x: x[1].add_(1).sum())
    assert compiled(x) == 3 and x.all()
    assert "share their memory" in jitnb.report(compiled).to_dict()["fallbacks"][0]["reason"]


def test_a_flat_piece_whose_symbolic_size_is_zero_is_skipped_by_cat():
    function, x = lambda x: torch.cat([x.sum(0).diagonal(2, -1, 0), x]).erf(), torch.randn(2, 2, 3)
    torch.testing.assert_close(jitnb.compile(function, dynamic=True)(x), function(x))


def test_an_integer_tensor_that_has_come_to_require_grad():
    def function(x):
        counts = torch.zeros(4, dtype=torch.int64)
        counts[::2] = x.sum()
        jitnb.graph_break()
        return counts.to(torch.int16)

    x = torch.ones(3, requires_grad=True)
    assert jitnb.compile(function)(x).tolist() == function(x).tolist()


@pytest.mark.parametrize("exponent", [3, -2, -0.5])
def test_powers_of_bfloat16_round_as_eagers_do(exponent):
    x = torch.linspace(0.1, 9, 40).bfloat16()
    assert torch.equal(jitnb.compile(lambda x: x**exponent, dynamic=False)(x), x**exponent)


def test_a_symbolic_size_that_is_one_broadcasts():
    function = lambda x: x.chunk(2)[-1] - x
    compiled = jitnb.compile(function, dynamic=True)
    for x in (torch.randn(3, 4), torch.randn(3, 5)):
        torch.testing.assert_close(compiled(x), function(x))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_rule(name, backend):
    jitnb.reset()
    function, shapes = PROGRAMS[name]
    torch.testing.assert_close(observe(jitnb.compile(function, backend=backend), shapes), observe(function, shapes))
    assert backend == "reference" or (kernels_run("generated") and not kernels_run("library"))
