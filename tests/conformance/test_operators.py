"""A spread of the operator database. `make operators` runs all of it."""

import pytest
import torch

from tests.conformance.operators import check, is_comparable, op_db

EVERY = 12
CASES = [
    pytest.param(op, dtype, id=f"{op.full_name}-{dtype}")
    for start, dtype in enumerate((torch.float32, torch.bfloat16, torch.int64))
    for op in [op for op in op_db if is_comparable(op, dtype)][start::EVERY]
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_operator_is_equal_to_eager(op, dtype):
    check(op, dtype, sample_count=2)
