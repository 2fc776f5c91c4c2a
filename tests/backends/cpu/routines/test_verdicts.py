import dataclasses

import pytest
import torch

from jitnb.backends.cpu.machine import Machine
from jitnb.backends.cpu.routines import accepts
from tests.backends.cpu.routines.cases import Case, convolution, matmul

ZEN = Machine("x86_64-unknown-linux-gnu", "znver3", frozenset(["avx", "avx2", "fma"]))
INTEL = dataclasses.replace(ZEN, cpu="skylake")
APPLE = Machine("arm64-apple-darwin23", "apple-m1", frozenset(["neon"]))


def without_memory(dtype=torch.float32):
    return Case(dtype, allocate=lambda count, dtype: torch.empty(count, dtype=dtype, device="meta"))


@pytest.mark.parametrize(
    "sizes, ours",
    [((1, 4096, 4096), [ZEN, INTEL, APPLE]), ((256, 256, 256), [ZEN, INTEL]), ((2048, 2048, 2048), [ZEN])],
)
def test_large_matmuls_go_to_a_library_that_has_an_advantage(sizes, ours):
    step = matmul(without_memory(), 1, *sizes).step
    assert [machine for machine in (ZEN, INTEL, APPLE) if accepts(step, {}, machine)] == ours


def test_half_precision_is_left_to_aten():
    assert not accepts(matmul(without_memory(torch.bfloat16), 1, 8, 8, 8).step, {}, ZEN)


@pytest.mark.parametrize(
    "inputs, outputs, groups, is_ours",
    [(3, 32, 1, True), (64, 64, 64, True), (64, 64, 2, True), (16, 3, 1, False), (64, 64, 16, False), (3, 3, 3, False)],
)
def test_convolutions_that_would_idle_most_lanes_are_left_to_aten(inputs, outputs, groups, is_ours):
    step = convolution(without_memory(), "forward", (4, inputs, 32, 32), outputs, groups=groups).step
    assert accepts(step, {}, ZEN) == is_ours
