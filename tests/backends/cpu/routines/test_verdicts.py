"""What is left to ATen follows from the routine and the processor."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.backends.cpu import CpuTarget
from jitnb.backends.cpu.machine import Processor
from jitnb.backends.cpu.routines import verdicts
from jitnb.options import Options
from tests.backends.cpu.routines.cases import Case, attention, convolution, matmul
from tests.conformance.observing import kernels_run

ZEN = Processor("x86_64-unknown-linux-gnu", "znver3", frozenset({"avx2"}))
INTEL, APPLE = replace(ZEN, cpu="skylake"), Processor("arm64-apple-darwin", "apple-m1", frozenset())


def without_memory(dtype=torch.float32):
    return Case(dtype, allocate=lambda count, dtype: torch.empty(count, dtype=dtype, device="meta"))


def takers(case):
    return [machine for machine in (ZEN, INTEL, APPLE) if CpuTarget(Options(), machine).implements(case.step, {})]


@pytest.mark.parametrize(
    "case, expected",
    [
        (matmul(without_memory(), 1, 32, 32, 32), [ZEN, INTEL, APPLE]),
        (matmul(without_memory(), 1, 16, 600, 600), [ZEN, INTEL]),
        (matmul(without_memory(), 1, 600, 600, 600), [ZEN]),
        (convolution(without_memory(), "forward", (4, 64, 56, 56), 64, 3, 1, 1), [ZEN, INTEL]),
        (attention(without_memory(), "forward", 2, 8, 600, 600, 64, is_causal=True), [ZEN, INTEL]),
    ],
)
def test_large_work_is_left_to_aten_where_it_may_be_faster(monkeypatch, case, expected):
    assert takers(case) == [ZEN, INTEL, APPLE]  # the suite sets the variable
    monkeypatch.delenv("JITNB_RACE")
    assert takers(case) == expected


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_program_follows_the_verdict(monkeypatch, is_ours):
    monkeypatch.setattr(verdicts, "_aten_may_be_faster", lambda *_: not is_ours)
    jitnb.reset()
    function = lambda x, w: F.conv2d(x, w, padding=1).relu()
    x, w = torch.randn(4, 8, 65, 65, dtype=torch.float64), torch.randn(8, 8, 3, 3, dtype=torch.float64)
    torch.testing.assert_close(jitnb.compile(function)(x, w), function(x, w))
    assert bool(kernels_run("library")) != is_ours


@pytest.mark.parametrize("rows, is_ours_with_amx", [(1, True), (600, False)])
def test_half_types_are_left_to_a_processors_own_instructions_unless_memory_is_the_limit(
    monkeypatch, rows, is_ours_with_amx
):
    monkeypatch.delenv("JITNB_RACE")
    case = matmul(without_memory(torch.bfloat16), 1, rows, 900, 900)
    with_amx = replace(INTEL, features=frozenset({"amx-bf16"}))
    assert takers(case)[:2] == [ZEN, INTEL]
    assert CpuTarget(Options(), with_amx).implements(case.step, {}) == is_ours_with_amx
