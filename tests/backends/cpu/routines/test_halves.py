"""Routines on float16 and bfloat16, which sum in float32 and round where eager does."""

import pytest
import torch
import torch.nn.functional as F

import jitnb
from tests.backends.cpu.routines.cases import attention, matmul
from tests.backends.cpu.routines.checking import check, new_case
from tests.conformance.observing import kernels_run

both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def always_ours(monkeypatch):
    monkeypatch.setenv("JITNB_RACE", "0")
    jitnb.reset()
    torch.manual_seed(0)


def whole_numbers(*shape, dtype):
    """Their sums are exact in float32, in any order, and too long for a half type."""
    return torch.randint(-20, 21, shape).to(dtype)


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "SS"])
@pytest.mark.parametrize("sizes", [(1, 1, 300, 1100), (1, 700, 33, 1), (3, 5, 70, 10), (2, 801, 530, 45)], ids=str)
def test_any_shape_and_layout(sizes, layout):
    check(matmul(new_case(torch.bfloat16), *sizes, layout, epilogue=True))


@both_types
@pytest.mark.parametrize("rows", [2, 16, 70])
def test_sums_are_as_exact_as_float32_with_any_number_of_rows(dtype, rows):
    check(matmul(new_case(dtype, symbolic=(rows,)), 1, rows, 256, 1231, "NT"))


@pytest.mark.parametrize("which", ["forward", "backward"])
@pytest.mark.parametrize("dtype, queries", [(torch.bfloat16, 1), (torch.bfloat16, 45), (torch.float16, 45)], ids=str)
def test_attention(which, dtype, queries):
    bias = torch.randn(6, queries, 150)
    check(attention(new_case(dtype, symbolic=(150,)), which, 2, 6, queries, 150, 20, bias=bias, key_heads=2))


@both_types
def test_a_product_is_rounded_once_after_its_bias_and_before_what_follows(dtype):
    x, weight, bias = (whole_numbers(*shape, dtype=dtype) for shape in [(20, 300), (40, 300), (40,)])
    function = lambda x, weight, bias: (F.linear(x, weight, bias), x @ weight.T + bias, torch.addmv(bias, weight, x[0]))
    exact = x.double() @ weight.double().T
    wanted = (exact + bias).to(dtype), exact.to(dtype) + bias, (exact[0] + bias).to(dtype)
    assert not torch.equal(wanted[0], wanted[1])
    torch.testing.assert_close(jitnb.compile(function)(x, weight, bias), wanted, rtol=0, atol=0)
    assert kernels_run("generated") and not kernels_run("library")


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_autocast_makes_no_copy_of_a_weight(rows, is_transposed):
    x, weight = whole_numbers(rows, 64, dtype=torch.bfloat16), whole_numbers(64, 64, dtype=torch.float32) * 1.001
    function = torch.autocast("cpu", torch.bfloat16)(lambda x, weight: x @ (weight.T if is_transposed else weight))
    torch.testing.assert_close(jitnb.compile(function)(x, weight), function(x, weight), rtol=0, atol=0)
    assert [kernel["kind"] for kernel in jitnb.report().to_dict()["kernels"]] == ["generated"]


def test_a_sum_of_nothing_still_gets_its_bias():
    function = lambda x, bias: torch.addmm(bias, x[3:].T, x[3:])
    compiled, bias = jitnb.compile(function, dynamic=True), whole_numbers(20, dtype=torch.bfloat16)
    for length in (9, 3):
        x = torch.randint(-3, 4, (length, 20)).bfloat16()
        assert torch.equal(compiled(x, bias), function(x, bias))


def test_repeated_heads_of_keys_are_not_copied():
    def attend(query, key, value):
        key, value = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value)

    operands = torch.randn(2, 6, 1, 16), torch.randn(2, 2, 30, 16), torch.randn(2, 2, 30, 16)
    torch.testing.assert_close(jitnb.compile(attend)(*operands), attend(*operands))
    assert [kernel["kind"] for kernel in jitnb.report().to_dict()["kernels"]] == ["generated"]


@both_types
def test_convolution_and_its_gradients(dtype):
    operands = [whole_numbers(*shape, dtype=dtype) / 4 for shape in [(2, 8, 9, 9), (16, 8, 3, 3), (16,)]]
    gradient = whole_numbers(2, 16, 7, 7, dtype=dtype)

    def results(function, dtype):
        leaves = [operand.to(dtype).detach().requires_grad_() for operand in operands]
        out = function(*leaves)
        return [out, *torch.autograd.grad(out, leaves, gradient.to(dtype))]

    wanted = [exact.to(dtype) for exact in results(F.conv2d, torch.float64)]
    torch.testing.assert_close(results(jitnb.compile(lambda *args: F.conv2d(*args)), dtype), wanted, rtol=0, atol=0)
    assert kernels_run("generated") and not kernels_run("library")
