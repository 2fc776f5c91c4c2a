"""The races are real, but their clock is made up, so that the outcome is known."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.backends.cpu import CpuTarget
from jitnb.backends.cpu.routines import verdicts
from jitnb.backends.cpu.routines.trials import TrialTensors, trial_for
from jitnb.loops.target import Run
from jitnb.options import Options
from tests.backends.cpu.routines.cases import Case, attention, convolution, matmul
from tests.conformance.observing import kernels_run

TARGET = CpuTarget(Options())


def is_selected(step):
    return TARGET.implements(step, {}) and not TARGET.race_against_aten([step], {})


def without_memory(dtype=torch.float32):
    return Case(dtype, allocate=lambda count, dtype: torch.empty(count, dtype=dtype, device="meta"))


SKINNY = matmul(without_memory(), 1, 16, 600, 600).step


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """`rig(*rounds)` is a new process, in whose races ours and ATen take these pairs of times, over and over."""
    monkeypatch.setenv("JITNB_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("JITNB_RACE")

    def start(*rounds, interruptions=0):
        monkeypatch.setattr(verdicts, "_interruptions", itertools.count(0, interruptions).__next__)
        readings = itertools.cycle([reading for pair in rounds for seconds in pair for reading in (0, seconds)])
        monkeypatch.setattr(verdicts, "perf_counter", readings.__next__)
        monkeypatch.setattr(verdicts, "_VERDICTS", {})

    return start


@pytest.mark.parametrize(
    "rounds, is_ours",
    [
        ([(1, 2)], True),
        ([(1.03, 1)], True),
        ([(1.2, 1)], False),
        ([(9, 1)] * 8 + [(1, 1)], True),  # ours was held up at first
        ([(2, 9), (2, 9), (2, 1)], False),  # ATen was
    ],
)
def test_aten_wins_only_if_it_stays_clearly_ahead(rig, rounds, is_ours):
    rig(*rounds)
    assert is_selected(SKINNY) == is_ours


def test_a_verdict_is_remembered_for_like_sizes_unless_it_is_damaged(rig, tmp_path):
    rig((2, 1))
    assert not is_selected(SKINNY)
    rig((1, 2))
    assert not is_selected(matmul(without_memory(), 1, 17, 610, 590).step)
    (entry,) = tmp_path.glob("cpu/verdict_*")
    entry.write_bytes(entry.read_bytes()[:-1])
    rig((1, 2))
    assert is_selected(SKINNY)


def test_a_loss_on_a_busy_machine_holds_only_for_this_process(rig):
    rig((2, 1), interruptions=100)
    assert not is_selected(SKINNY)
    rig((1, 2))
    assert is_selected(SKINNY)


@pytest.mark.parametrize("times, races", [((1, 2), 1), ((1, 1), 3)])
def test_one_race_settles_ordinary_products_if_aten_is_far_behind(rig, tmp_path, times, races):
    rig(times)
    assert all(is_selected(matmul(without_memory(), 1, rows, 400, 400).step) for rows in (64, 200))
    assert len(list(tmp_path.glob("cpu/verdict_*"))) == races


def test_asking_what_is_implemented_runs_no_race(rig, tmp_path):
    rig((2, 1))
    assert TARGET.implements(SKINNY, {})
    assert not list(tmp_path.iterdir())


def test_there_is_no_race_when_results_must_be_reproducible(rig, monkeypatch):
    rig((2, 1))
    torch.use_deterministic_algorithms(True)
    try:
        assert is_selected(SKINNY)
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("JITNB_RACE", "0")
    assert is_selected(SKINNY)


@pytest.mark.parametrize("times, is_ours", [((1, 2), True), ((2, 1), False)])
def test_a_program_follows_the_verdicts_and_keeps_its_random_state(rig, times, is_ours):
    rig(times)
    jitnb.reset()
    function = lambda x, w: F.conv2d(x, w, padding=1).relu()
    x, w = torch.randn(4, 8, 65, 65, dtype=torch.float64), torch.randn(8, 8, 3, 3, dtype=torch.float64)
    state = torch.get_rng_state()
    torch.testing.assert_close(jitnb.compile(function)(x, w), function(x, w))
    assert torch.equal(torch.get_rng_state(), state)
    assert bool(kernels_run("library")) != is_ours


STEPS = {
    "batched product": matmul(without_memory(), 5, 37, 21, 50, "TN"),
    **{
        f"convolution, {which}": convolution(without_memory(), which, (3, 8, 11, 14), 6, (3, 2), 2, 1, (1, 2), 2)
        for which in ("forward", "image", "weight")
    },
    "mostly padding": convolution(without_memory(), "forward", (1, 4, 1, 1), 4, 1, 1, 7),
    "attention": attention(without_memory(), "forward", 2, 3, 20, 33, 8, is_causal=True),
}


@pytest.mark.parametrize("name", STEPS)
def test_both_sides_of_a_trial_do_the_same_work(name):
    tensors = TrialTensors(torch.float32)
    step, atens = trial_for(STEPS[name].step, {}).contest(tensors)
    TARGET.build([Run((step,), tuple(tensors), (), (), {}, 0)], {})[0].launch(*tensors.values())
    ours, theirs = tensors[step.results[0].buffer].clone(), atens()
    theirs = theirs if isinstance(theirs, torch.Tensor) else next(x for x in theirs if x is not None)
    torch.testing.assert_close(ours, theirs)


def test_the_trial_for_a_huge_product_is_modest():
    assert trial_for(matmul(without_memory(), 64, 9000, 9000, 9000).step, {}).work <= 1 << 30


def test_half_precision_is_left_to_aten():
    assert not is_selected(matmul(without_memory(torch.bfloat16), 1, 8, 8, 8).step)
