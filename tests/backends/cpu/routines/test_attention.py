import pytest
import torch

from tests.backends.cpu.routines.cases import attention
from tests.backends.cpu.routines.checking import check, new_case

both_passes = pytest.mark.parametrize("which", ["forward", "backward"])


@both_passes
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 1), (2, 3, 1, 300, 64), (2, 2, 70, 33, 20), (1, 2, 200, 290, 80)], ids=str
)
def test_any_shape(which, sizes, is_causal):
    check(attention(new_case(), which, *sizes, is_causal))


@both_passes
@pytest.mark.parametrize("shape", [(50, 140), (2, 1, 1, 140), (3, 50, 1)], ids=str)
def test_a_bias_that_broadcasts(which, shape):
    check(attention(new_case(), which, 2, 3, 50, 140, 16, bias=torch.randn(shape)))


@both_passes
def test_queries_that_see_no_key_or_only_late_ones(which):
    bias = torch.zeros(20, 200)
    bias[3], bias[5, :150] = -torch.inf, -torch.inf
    check(attention(new_case(), which, 1, 2, 20, 200, 16, bias=bias))


@pytest.mark.parametrize("hidden", [slice(0, 20), slice(None)], ids=["some", "all"])
def test_one_query_with_hidden_keys(hidden):
    bias = torch.randn(1, 150)
    bias[:, hidden] = -torch.inf
    check(attention(new_case(symbolic=(150,)), "forward", 2, 4, 1, 150, 24, bias=bias, key_heads=2))


@pytest.mark.parametrize("spoilt", [None, "key", "value"])
def test_padded_keys_count_only_if_they_are_not_finite(spoilt):
    bias = torch.zeros(3, 1, 21, 150)
    bias[0, ..., 9:], bias[1, ..., 140:], bias[1, 0, 20, 147], bias[2] = -torch.inf, -torch.inf, 0, -torch.inf
    case = attention(new_case(), "forward", 3, 2, 21, 150, 20, bias=bias)
    if spoilt:
        case.tensors[getattr(case.step, spoilt).buffer][0, 1, 60, 19] = torch.nan
    check(case)


def test_a_padded_key_counts_if_its_score_overflows():
    bias = torch.zeros(21, 30)
    bias[:, 9:] = -torch.inf
    case = attention(new_case(torch.float64), "forward", 1, 2, 21, 30, 20, bias=bias)
    case.tensors[case.step.query.buffer][0, 1, 20, 19] = 1e200
    case.tensors[case.step.key.buffer][0, 1, 29, 19] = 1e150
    check(case)


def test_a_nan_spoils_only_the_queries_that_see_it():
    case = attention(new_case(), "forward", 1, 2, 40, 40, 16, is_causal=True)
    case.tensors[case.step.key.buffer][0, 1, 25, 3] = torch.nan
    check(case)


@both_passes
def test_shared_keys_in_float64_with_symbolic_sizes(which):
    check(attention(new_case(torch.float64, symbolic=(2, 45, 150)), which, 2, 6, 45, 150, 24, True, key_heads=3))
