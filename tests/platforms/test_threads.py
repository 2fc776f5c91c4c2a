"""Kernels run on torch's own threads. Where those are out of reach, big work is ATen's, and the report says why."""

from contextlib import contextmanager

import pytest
import torch

import jitnb
from jitnb.backends.cpu import openmp, runtime
from jitnb.backends.cpu.builder import I64
from jitnb.backends.cpu.launcher import launcher_text
from jitnb.backends.cpu.native import Compilation, assembly
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.ir import Kernel
from jitnb.loops.target import Run
from tests.backends.cpu.by_hand import HOST, buffer_for
from tests.conformance.observing import kernels_run


@pytest.fixture(autouse=True)
def three_threads():
    jitnb.reset()
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def roll_call(count, machine=HOST):
    """Which threads come to a task of `count` pieces. Each holds on to its piece until all have come, or gives up."""
    present = torch.zeros(count + 1, dtype=torch.int64)  # the last counts the others
    b, buffer = StepBuilder(machine, {}), buffer_for(present)
    with b.entry(), b.parallel(count) as (_, _, thread):
        b.store(b.constant(1, I64), b.pointer(buffer), thread)
        arrivals = b.offset(b.pointer(buffer), I64, count)
        b.emit(I64, f"atomicrmw add {arrivals}, i64 1 acq_rel")
        turns = b.variable(0)
        with b.repeat() as until:
            until((b.emit(I64, f"load atomic i64, {arrivals} acquire, align 8") >= count) | (turns.value > 1 << 33))
            turns.value += 1
    with Compilation(machine) as compilation:
        library = compilation.load([name := compilation.add(b.text())])
    step = runtime.NativeStep(library.address(name), list(b.arguments), may_use_threads=True)
    launch, _ = runtime.make_launch(Run((Kernel((), (), ()),), (buffer,), (), (), {}, 0), [step], library)
    launch(present)
    return present[:count].tolist()


def test_all_of_torchs_threads_work_at_once():
    assert roll_call(3) == [1, 1, 1]
    torch.set_num_threads(2)
    assert roll_call(2) == [1, 1]


def test_the_launcher_compiles_for_intels_interface():
    assert "__kmpc_fork_call" in assembly(launcher_text(HOST, "intel"), HOST)


@contextmanager
def another_launcher(monkeypatch):
    """A thread's workspace points into the launcher that made it, so none may pass from one launcher to the other."""
    loaded = runtime.load_runtime.__wrapped__()
    monkeypatch.setattr(runtime, "load_runtime", lambda: loaded)
    runtime.release_memory()
    yield
    jitnb.reset()
    runtime.release_memory()


@pytest.fixture
def no_pool(monkeypatch):
    runtime.load_runtime()  # the one that later tests use is made with the real pool
    monkeypatch.setattr(openmp, "find_pool", lambda: None)
    monkeypatch.setattr(runtime, "find_pool", lambda: None)
    with another_launcher(monkeypatch):
        yield


def checked_facts(function, side):
    x = torch.randint(-4, 5, (side, side)).float()  # their sums are exact in any order
    torch.testing.assert_close(jitnb.compile(function)(x), function(x))
    return jitnb.report().to_dict()


@pytest.mark.no_kernels
@pytest.mark.falls_back("unsupported")
def test_without_a_pool_big_tensors_are_atens(no_pool):
    (fallback,) = checked_facts(lambda x: x.sin() + 1, 520)["fallbacks"]
    assert openmp.NO_POOL in fallback["reason"] and not kernels_run("generated")


def test_without_a_pool_a_big_product_is_atens_and_small_work_is_compiled(no_pool):
    (graph,) = checked_facts(lambda x: (x @ x).relu(), 300)["graphs"]
    assert kernels_run("library") and kernels_run("generated")
    assert openmp.NO_POOL in graph["notes"][0]


def test_nothing_is_left_to_an_aten_that_has_one_thread_too(no_pool):
    torch.set_num_threads(1)
    (graph,) = checked_facts(lambda x: (x @ x).relu(), 520)["graphs"]
    assert kernels_run("generated") and not kernels_run("library") and not graph["notes"]
