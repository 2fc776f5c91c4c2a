"""What only a GPU does: compiled launches, event timings and autotuning. Without one, `SimulatedGpu` stands in."""

import json
from pathlib import Path

import pytest
import sympy
import torch

from jitnb.backends.triton import TritonTarget, tuning
from jitnb.backends.triton.tiling import Blocks
from jitnb.loops.ir import Axis, Buffer, Constant, FloatInput, Kernel, Load, Store
from jitnb.loops.target import Run
from jitnb.options import Options
from tests.backends.triton.building import DEVICE, N, apply, at, build, index_add, softmax

RATE = sympy.Symbol("rate")
SAMPLE = Path(__file__).with_name("tuning-v1.json")


def scaling(**options):
    """`x *= rate`, in place."""
    i, x = Axis("i", N), Buffer("x", torch.float32, N, DEVICE)
    value = apply("mul", Load(x, at((i, 1)), None), apply("cast", FloatInput(RATE), dtype=torch.float32))
    run = Run((Kernel((i,), (), (Store(x, at((i, 1)), value),)),), (x,), (N,), (RATE,), {}, 0)
    return TritonTarget(Options(**options)).build([run], {N: 96})[0]


@pytest.mark.parametrize("start, length", [(0, 96), (1, 96), (0, 97), (0, 1), (0, 0)])
def test_any_alignment_and_size(gpu, start, length):
    x = torch.arange(100.0, device=DEVICE)
    wanted = x.clone()
    wanted[start : start + length] *= 0.1
    scaling().launch(x[start:], length, 0.1)
    assert torch.equal(x, wanted)


def test_split_reductions(gpu):
    kernel, buffers = softmax(2, 70_000)
    x, y = torch.randn(2, 70_000, generator=torch.Generator().manual_seed(0)), torch.empty(2, 70_000)
    build([kernel], buffers).launch(x, y, torch.empty(2))
    torch.testing.assert_close(y, x.softmax(1), rtol=1e-5, atol=0)


def test_a_bad_index_fails_an_assertion_on_the_device(simulated):
    kernel, buffers = index_add(torch.float32)
    built = build([kernel], buffers)
    for failures, place in enumerate((6, 7)):
        built.launch(torch.full((50,), place), torch.ones(50, 5), torch.zeros(7, 5))
        assert simulated.failed_assertions == failures
    assert "__assertfail" in built.steps[0].listings["ptx"]()


def test_autotuning_fails_no_assertion(simulated, monkeypatch, tmp_path):
    monkeypatch.setenv("JITNB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "FLUSHED_BYTES", 64)
    i, x = Axis("i", 96), Buffer("x", torch.int64, 96, DEVICE)
    is_positive = apply("lt", Constant(0, torch.int64), Load(x, at((i, 1)), None))
    build([Kernel((i,), (), (), (is_positive,))], [x], autotune=True).launch(torch.ones(96, dtype=torch.int64))
    assert simulated.launches > tuning.REPEATS and not simulated.failed_assertions


def test_timing_waits_only_when_it_is_read(gpu):
    built, x = scaling(), torch.ones(96, device=DEVICE)
    for _ in range(70):
        built.launch(x, 96, 1.0)
    assert gpu is None or gpu.waits == 0
    calls, seconds = built.steps[0].clock()
    assert calls == 70 and seconds > 0
    assert gpu is None or gpu.waits == 10  # the first eight calls, then every 32nd


def test_autotuning_touches_no_operand_and_is_remembered(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("JITNB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "FLUSHED_BYTES", 64)
    x = torch.ones(96, device=DEVICE)
    scaling(autotune=True).launch(x, 96, 2.0)
    assert x.tolist() == [2] * 96
    (choice,) = (tmp_path / "triton-tuning").iterdir()
    assert json.loads(choice.read_text()).keys() == json.loads(SAMPLE.read_text()).keys()

    monkeypatch.setattr(tuning, "_time_all", lambda *_: pytest.fail("tuned again"))
    choice.write_bytes(SAMPLE.read_bytes())
    scaling(autotune=True).launch(x, 96, 2.0)
    assert x.tolist() == [4] * 96


def test_a_stored_choice_is_used_only_if_it_is_a_candidate(tmp_path):
    candidates = [Blocks(x=128, warps=1), Blocks(x=64, warps=1)]
    assert tuning.read_choice(SAMPLE, candidates) == candidates[1]
    assert tuning.read_choice(SAMPLE, candidates[:1]) is None
    for spoilt in (b"", b"[]", b"\xff", SAMPLE.read_bytes()[:20], SAMPLE.read_bytes().replace(b": 1,", b": 2,", 1)):
        (tmp_path / "choice.json").write_bytes(spoilt)
        assert tuning.read_choice(tmp_path / "choice.json", candidates) is None
