"""A few random programs on every back end. `python -m tests.programs` runs many, and shrinks the failures."""

import re

import pytest
import torch

import jitnb
from tests.programs.generator import generate
from tests.programs.judge import NOT_COMPILED, judge, judge_backend
from tests.programs.program import Program, Statement
from tests.programs.shrinker import shrink

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # random programs broadcast in ways that eager warns of

# Such as a mask that keeps fewer than two elements. The results must be right all the same.
KNOWN_LIMITS = "tensor's value|depends on data|tensors that overlap"
SEEDS = {"cpu": range(25), "triton": range(25, 40), "reference": range(60, 66), "aot_eager": range(70, 76)}


@pytest.mark.parametrize("backend", SEEDS)
@pytest.mark.falls_back
@pytest.mark.breaks
def test_random_programs_equal_eager(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    generated = 0
    for seed in SEEDS[backend]:
        failure = judge_backend(generate(seed), backend)
        if failure and failure.kind == NOT_COMPILED and re.search(KNOWN_LIMITS, failure.detail):
            continue
        assert not failure, f"{failure}\npython -m tests.programs --backend {backend} --seed {seed} --count 1"
        generated += any(k["kind"] == "generated" and k["calls"] for k in jitnb.report().to_dict()["kernels"])
    assert backend == "aot_eager" or generated > len(SEEDS[backend]) / 2


def test_a_seed_gives_one_program():
    assert generate(5) == generate(5) != generate(6)


PROGRAM = Program(
    (Statement("x0 = data((n, 3), f32, 1).requires_grad_()"), Statement("x1 = data((n, 3), f32, 2)")),
    tuple(map(Statement, ["t0 = x0 * 2", "t1 = t0.t()", "x1.add_(1)", "t3 = t1.sin()", "t4 = x1 + 1"])),
    ("t0", "t1", "t3", "t4"),
    (4, 6),
)
SPOILERS = {
    "values": lambda t0, t1, t3, t4: [t0, t1, t3, t4 + 0.01],
    "strides": lambda t0, t1, t3, t4: [t0, t1, t3.contiguous(), t4],
    "aliasing": lambda t0, t1, t3, t4: [t0, t1.clone(), t3, t4],
    "type": lambda t0, t1, t3, t4: [t0, t1, t3.detach(), t4],
    "gradient": lambda t0, t1, t3, t4: [t0, t1, 2 * t3 - t3.detach(), t4],
}


@pytest.mark.parametrize("kind", SPOILERS)
def test_the_judge_sees_each_kind_of_fault(kind):
    assert judge(PROGRAM, lambda f: f) is None
    assert judge(PROGRAM, lambda f: lambda *inputs: SPOILERS[kind](*f(*inputs))).kind == kind


def test_shrinking_leaves_only_the_faulty_operator():
    class WrongSine(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result + 1 if function is torch.Tensor.sin else result

    def faulty(function):
        def run(*inputs):
            with WrongSine():
                return function(*inputs)

        return run

    smallest, failure = shrink(PROGRAM, judge(PROGRAM, faulty), lambda program: judge(program, faulty))
    assert failure.kind == "values" and [statement.text for statement in smallest.body] == ["t3 = x0.sin()"]
    assert len(smallest.inputs) == len(smallest.sizes) == 1
