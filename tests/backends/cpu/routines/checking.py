"""Run a case and compare it with ATen in float64. Each tensor ends at a page that faults when touched."""

import pytest
import torch

from jitnb.backends.cpu.machine import Processor, host_machine, narrowed
from jitnb.loops.routines import Matmul
from tests.backends.cpu.fences import fenced
from tests.backends.cpu.routines.cases import Case

# On the largest error, as a share of the largest element.
TOLERANCES = {torch.float32: 5e-6, torch.float64: 1e-13, torch.bfloat16: 2**-7, torch.float16: 2**-10}


def new_case(dtype=torch.float32, symbolic=()):
    torch.manual_seed(0)
    return Case(dtype, symbolic, fenced)


def narrower_machine(level):
    if not (host_machine().is_x86 and "avx2" in host_machine().features):
        pytest.skip("only an x86 processor with AVX2 can run the code of narrower ones")
    return narrowed(host_machine(), level)


class _Emulated(Processor):
    has_avx512 = True


def emulated_avx512():
    """Code is written as for AVX-512, with its widths, tiles and masks. LLVM then splits each vector for AVX2."""
    machine = narrower_machine("avx2")
    return _Emulated(machine.triple, "haswell", machine.features, l1_bytes=48 << 10, l2_bytes=1 << 20)


def check(case, machine=None, hints=None):
    expected = case.reference(torch.Tensor.double)
    launch = case.build(machine, hints)
    for _ in range(2):  # the second call finds the first one's leavings in the scratch memory
        for result in case.results:
            result.fill_(torch.nan)
        launch()
        for result, wanted in zip(case.results, expected, strict=True):
            tolerated = result.dtype if isinstance(case.step, Matmul) else case.dtype
            largest = max(wanted.nan_to_num(0, 0, 0).abs().max().item(), 1)
            torch.testing.assert_close(
                result.double(), wanted, rtol=0, atol=TOLERANCES[tolerated] * largest, equal_nan=True
            )
