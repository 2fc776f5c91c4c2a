"""Replaying whole graphs, on a GPU or on `SimulatedGpu`."""

import weakref

import pytest
import torch

from jitnb.backends.triton import TritonTarget
from jitnb.backends.triton.cuda_graphs import MOST_RECORDINGS, RECORDINGS_KEPT
from jitnb.options import Options
from tests.backends.triton.building import DEVICE
from tests.comparing import assert_same_with_strides
from tests.loops.tracing import build


@pytest.fixture
def captures(gpu, monkeypatch):
    """A weak reference to each CUDA graph that gets made."""
    made, new_graph = [], torch.cuda.CUDAGraph

    class Counted(new_graph):
        def __init__(self):
            super().__init__()
            made.append(weakref.ref(self))

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    torch.manual_seed(0)
    return made


def replayed(function, *args):
    return build(function, *args, target=TritonTarget(Options(cuda_graphs=True)))


def test_replays_see_new_values_and_keep_old_results(captures):
    def f(x, w):
        y = (x @ w).relu()
        return y, y[1:].t(), y, x, x[1]

    x, w = torch.randn(5, 8, device=DEVICE)[1:], torch.randn(8, 8, device=DEVICE)
    compiled, record = replayed(f, x, w)
    rounds = []
    for _ in range(4):
        x.normal_()
        rounds.append((compiled(x, w), f(x, w)))
    for got, want in rounds:
        assert_same_with_strides(got, want)
        assert got[2] is got[0] and got[1].data_ptr() == got[0][1].data_ptr() and got[4].data_ptr() == x[1].data_ptr()
    assert len(captures) == 1 and not record.notes
    assert {kernel.kind for kernel in record.kernels} == {"generated", "library"}
    assert all(kernel.clock()[0] == 4 for kernel in record.kernels if kernel.kind == "generated")


def test_an_input_is_written_once_a_call(captures):
    x = torch.zeros(8, device=DEVICE)
    compiled, _ = replayed(lambda x: ((x + 1).sum(), x.copy_(x + 1))[:1], x)
    assert [compiled(x)[0].item() for _ in range(4)] == [8, 16, 24, 32] and len(captures) == 1


def test_recordings_are_bounded(captures):
    rows = torch.randn(MOST_RECORDINGS + 2, 16, device=DEVICE)
    compiled, _ = replayed(lambda x: (x * 2,), rows[0].clone())
    for row in rows:
        for _ in range(3):
            assert torch.equal(compiled(row)[0], row * 2)
    assert len(captures) == MOST_RECORDINGS and sum(graph() is not None for graph in captures) == RECORDINGS_KEPT


def test_a_replay_checks_indices(captures, simulated):
    x, places = torch.zeros(8), torch.tensor([1, 2])
    compiled, record = replayed(lambda x, places: (x.copy_(x + x[places].sum() + 1),)[:0], x, places)
    for _ in range(3):
        compiled(x, places)
    assert x.tolist() == [13] * 8 and len(captures) == 1 and not record.notes and not simulated.failed_assertions
    compiled(x, places.fill_(8))
    assert simulated.failed_assertions == 1


def test_cpu_tensors_are_not_replayed():
    pytest.importorskip("triton")
    compiled, record = replayed(lambda x: (x + 1,), torch.zeros(3))
    assert compiled(torch.zeros(3))[0].tolist() == [1, 1, 1] and "not all on one GPU" in record.notes[0]
