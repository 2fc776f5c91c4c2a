"""A spread of the operator database. `make operators` runs all of it.

An operator must run a generated kernel, with no break or fallback, unless a table here says otherwise.
"""

import zlib

import pytest
import torch

from tests.conformance.operators import TRANSFORMS, check, check_transform, is_comparable, op_db

EVERY = 12
LEFT_TO_ATEN = [
    "__rpow__",
    "_unsafe_masked_index_put_accumulate",
    "block_diag",
    "cholesky",
    "fft.hfft",
    "fft.ifftn",
    "fft.irfft2",
    "gcd",
    "hash_tensor",
    "histc",
    "igamma",
    "kthvalue",
    "linalg.eig",
    "linalg.vecdot",
    "linspace",
    "logspace.tensor_overload",
    "nn.functional.adaptive_max_pool2d",
    "nn.functional.conv_transpose1d",
    "nn.functional.conv_transpose2d",
    "polygamma.polygamma_n_0",
    "signal.windows.cosine",
    "signal.windows.gaussian",
    "special.airy_ai",
    "special.bessel_j0",
    "special.bessel_j1",
    "special.chebyshev_polynomial_t",
    "special.chebyshev_polynomial_u",
    "special.scaled_modified_bessel_k0",
]
VIEWS = [
    "atleast_3d",
    "chunk",
    "hsplit",
    "meshgrid.variadic_tensors",
    "positive",
    "slice",
    "split.list_args",
    "transpose",
]
CUSTOM = ["nn.functional.linear_cross_entropy.chunked", "nn.functional.linear_cross_entropy.chunked_none"]  # boundaries
BREAKS = {
    "masked.amax": "native_call",
    "masked.cumsum": "native_call",
    "masked.logsumexp": "native_call",
    "masked.median": "native_call",
    "masked.std": "native_call",
    "resize_": "tensor_identity",
    "sparse.sampled_addmm": "native_call",
}


def marks_of(name):
    if name in BREAKS:
        return [pytest.mark.breaks(BREAKS[name]), pytest.mark.no_kernels]
    return [pytest.mark.no_kernels] if name in LEFT_TO_ATEN + VIEWS + CUSTOM else []


# Chosen by name, so that the spread is the same with each release of torch.
CASES = [
    pytest.param(op, dtype, id=f"{op.full_name}-{dtype}", marks=marks_of(op.full_name))
    for turn, dtype in enumerate((torch.float32, torch.bfloat16, torch.int64))
    for op in op_db
    if is_comparable(op, dtype) and zlib.crc32(op.full_name.encode()) % EVERY == turn
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_operator_is_equal_to_eager(op, dtype, seen):
    compared, _ = check(op, dtype, sample_count=2)
    assert compared, "eager refused every sample"
    if op.full_name in CUSTOM:
        assert {each.kind for each in seen.break_records} == {"custom_operator"}
    elif op.full_name not in BREAKS and op.full_name not in VIEWS:
        assert seen.has_run("library" if op.full_name in LEFT_TO_ATEN else "generated")


TRANSFORMED = ["mul", "softmax", "cumsum", "matmul", "index_select", "nn.functional.layer_norm", "nn.functional.conv1d"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.no_kernels
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformed_operator_is_equal_to_eager(name, transform):
    op = next(op for op in op_db if op.name == name)
    assert check_transform(op, torch.float32, 2, transform) == (2, True)
