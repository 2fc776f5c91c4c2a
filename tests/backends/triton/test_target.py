"""The back end as a user meets it, through `jitnb.compile`."""

import sys

import pytest
import torch
import torch.nn.functional as F

import jitnb
from benchmarks import gpu as gpu_benchmark
from jitnb.backends.triton import listings, unavailable_reason
from tests.backends.triton.building import DEVICE, softmax


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_training_with_a_changing_batch(dtype):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    table = torch.randn(11, 24, dtype=dtype, device=DEVICE, requires_grad=True)

    def loss(ids):
        return F.cross_entropy(F.gelu(F.layer_norm(F.embedding(ids, table), (24,))), ids)

    compiled = jitnb.compile(loss, backend="triton", fullgraph=True)
    for batch in (6, 9, 40):
        ids = torch.randint(11, (batch,), device=DEVICE)
        got, want = ([value := f(ids), *torch.autograd.grad(value, table)] for f in (compiled, loss))
        torch.testing.assert_close(got, want, **({"rtol": 2e-2, "atol": 2e-3} if dtype == torch.bfloat16 else {}))
    report = jitnb.report(compiled)
    generated = [kernel for kernel in report.to_dict()["kernels"] if kernel["kind"] == "generated"]
    assert generated and all("@triton.jit" in kernel["source"] and kernel["calls"] for kernel in generated)
    assert ("for study" in str(report)) == (DEVICE.type == "cpu")


def test_a_bad_index_raises_eagers_exception_and_writes_nothing():
    pytest.importorskip("triton")
    compiled = jitnb.compile(lambda x, places: x.add_(x[places]), backend="triton", fullgraph=True)
    x = torch.ones(3)
    compiled(x, torch.tensor([0, 1, 2]))
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        compiled(x, torch.tensor([0, 1, 3]))
    assert x.tolist() == [2, 2, 2]


def test_ptx_is_listed_without_a_gpu():
    pytest.importorskip("triton")
    ptx = listings(softmax(64, 128)[0], {})["ptx"]()
    assert ".entry fused_softmax" in ptx and "ld.global.v4" in ptx and ".loc" not in ptx


def test_without_triton_there_is_text_and_a_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    texts = listings(softmax(64, 128)[0], {})
    assert list(texts) == ["triton"] and "def fused_softmax(" in texts["triton"]()
    compiled = jitnb.compile(lambda x: x + 1, backend="triton")
    assert compiled(torch.zeros(2)).tolist() == [1, 1]
    assert "not installed" in unavailable_reason() and "not installed" in str(jitnb.report(compiled))


@torch.no_grad()
def test_the_benchmark_decodes_with_and_without_cuda_graphs(gpu):
    jitnb.reset()
    with torch.device(DEVICE):
        work = gpu_benchmark.decoding(vocab=16, width=8, depth=1, context=3)
    contenders = [name for name in gpu_benchmark.CONTENDERS if "torch" not in name]
    steps, faults = gpu_benchmark.checked_steps(work, contenders, {"backend": "triton"})
    assert not faults and list(steps) == contenders and "not replayed" not in str(jitnb.report())
    assert gpu_benchmark.seconds_per_call({"eager": steps["eager"]}, lambda: None)["eager"] > 0


def test_every_workload_of_the_benchmark_can_be_enlarged():
    for name in gpu_benchmark.REPEATS.keys() - gpu_benchmark.FROM_CONFIGS.keys():
        work = gpu_benchmark.build(name, "meta")
        assert name == "decoding" or work.fn(*work.args).is_meta


def test_a_tensor_without_memory_is_never_read():
    compiled, x = jitnb.compile(lambda x: x * 2 + 1, backend="triton"), torch.randn(5, requires_grad=True)
    (implicit_zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert compiled(torch.ones(5)).tolist() == [3.0] * 5
    assert compiled(implicit_zeros).tolist() == [1.0] * 5
