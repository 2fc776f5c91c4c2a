"""Devices for which no code is generated: MPS, and CUDA where Triton cannot run. The meta device stands in for them."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitnb
from jitnb.backends import registry
from jitnb.backends.cpu import CpuTarget
from jitnb.options import Options

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def afresh():
    jitnb.reset()


def operators_of(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return [event.name for event in profile.events() if event.cpu_parent is None]


@pytest.mark.falls_back("unsupported")
def test_a_write_to_part_of_a_tensor_copies_no_more_than_eager():
    def decode(cache, new, places):
        cache[:, :, 5:6] = new
        cache.index_copy_(2, places, new)
        return F.scaled_dot_product_attention(new, cache, cache)

    with torch.device("meta"):
        args = torch.empty(1, 2, 9, 4), torch.empty(1, 2, 1, 4), torch.empty(1, dtype=torch.int64)
    compiled = jitnb.compile(decode)
    compiled(*args)
    assert operators_of(compiled, *args) == operators_of(decode, *args)
    assert "operators on meta run one by one" in str(jitnb.report(compiled))


@pytest.mark.breaks("print")
@pytest.mark.falls_back("unsupported")
def test_training_is_eagers_and_breaks_and_recompiles_are_reported(monkeypatch):
    monkeypatch.setattr(CpuTarget, "handles", lambda self, device: False)

    def train(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

        @compile
        def step(x):
            optimizer.zero_grad()
            model(x).sin().sum().backward()
            print(end="")
            optimizer.step()

        step(torch.randn(5, 3))
        step(torch.randn(6, 3))
        return model.state_dict(), [name for name in operators_of(step, torch.randn(6, 3)) if "AdamW.step" in name]

    (got, steps), (want, torchs_steps) = train(jitnb.compile), train(lambda function: function)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    facts = jitnb.report().to_dict()
    assert steps == torchs_steps != [] and len(facts["recompiles"]) == 1 and not facts["kernels"]


def test_the_reason_for_mps():
    assert "on mps" in registry.why_no_kernels(Options(), {torch.device("cpu"), torch.device("mps")})
    assert registry.why_no_kernels(Options(backend="aot_eager"), {torch.device("mps")}) is None


def test_the_reason_for_cuda_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "Triton is not installed" in registry.why_no_kernels(Options(), {CUDA})


def test_the_reason_for_cuda_without_a_c_compiler(monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from triton.runtime.build import compile_module_from_src

    start = property(lambda _: compile_module_from_src("int unused;", "launcher"))  # as Triton's CUDA driver starts
    monkeypatch.setattr(type(triton.runtime.driver), "active", start)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setenv("CC", str(tmp_path / "no-such-cc"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert "It needs a C compiler" in registry.why_no_kernels(Options(), {CUDA})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    assert "compute capability 7" in registry.why_no_kernels(Options(), {CUDA})
