import pytest
import torch

from jitnb.backends.cpu.modules import step_module
from jitnb.backends.cpu.native import assembly
from jitnb.backends.cpu.step import SharedFunction
from tests.backends.cpu.by_hand import AARCH64
from tests.backends.cpu.routines.cases import attention, convolution, matmul
from tests.backends.cpu.routines.checking import check, emulated_avx512, narrower_machine, new_case

# Together these use every kind of leaf.
CASES = [
    (matmul, 1, 50, 70, 37, "NT"),
    (matmul, 1, 5, 70, 37, "NT"),
    (attention, "forward", 1, 2, 20, 150, 16, True),
    (attention, "forward", 1, 2, 1, 50, 16),
    (attention, "forward", 1, 1, 45, 30, 20, False, (torch.arange(30) < 11).log()),
    (attention, "backward", 1, 2, 20, 150, 16, True),
    *((convolution, which, (2, 3, 9, 9), 16) for which in ("forward", "image", "weight")),
    *((convolution, which, (4, 16, 12, 12), 16) for which in ("forward", "weight")),
    *((convolution, which, (2, 19, 6, 6), 19, 3, 1, 1, 1, 19) for which in ("forward", "weight")),
]


@pytest.mark.parametrize("level", ["avx2", "sse2"])
def test_narrower_x86(level):
    for make, *arguments in CASES:
        check(make(new_case(), *arguments), narrower_machine(level))


def test_the_vectors_and_tiles_of_avx512():
    for make, *arguments in [*CASES, (matmul, 1, 100, 70, 150, "TN"), (convolution, "forward", (1, 20, 7, 7), 70)]:
        check(make(new_case(), *arguments), emulated_avx512())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_without_instructions_that_convert_them(dtype):
    for make, *arguments in CASES[:2] + CASES[3:4]:
        check(make(new_case(dtype), *arguments), narrower_machine("sse2"))


def test_everything_compiles_for_neon():
    machine = AARCH64
    modules = [step_module(make(new_case(), *arguments).step, machine, {}) for make, *arguments in CASES]
    leaves = {argument for module in modules for argument in module.arguments if isinstance(argument, SharedFunction)}
    texts = [module.text for module in modules] + [leaf.text(machine) for leaf in leaves]
    assert "fmla" in "".join(assembly(text, machine) for text in texts)
