import gc
import os
import subprocess
import sys
import threading
import weakref

import pytest
import sympy
import torch

import jitnb
from jitnb.backends.cpu.launcher import launcher_text
from jitnb.backends.cpu.native import Library, assembly
from jitnb.backends.cpu.runtime import arena_bytes
from jitnb.errors import KernelError
from jitnb.loops.ir import Apply, Axis, Buffer, Constant, FloatInput, Kernel, Load, Store
from tests.backends.cpu.by_hand import AARCH64, build, index

N, SCALE = sympy.Symbol("n", integer=True), sympy.Symbol("scale")


def reverse_and_scale():
    """Two kernels, with a buffer in the arena between them: `launch(x, out, n, scale)`. No x may be negative."""
    x, middle, out = (Buffer(name, torch.float64, N, torch.device("cpu")) for name in ("x", "middle", "out"))
    i = Axis("i", N)
    element = Load(x, index((i, 1)), None)
    scaling = Kernel(
        (i,),
        (),
        (Store(middle, index((i, 1)), Apply("mul", (element, FloatInput(SCALE)), torch.float64)),),
        (Apply("le", (Constant(0.0, torch.float64), element), torch.bool),),
    )
    reversing = Kernel((i,), (), (Store(out, index((i, 1)), Load(middle, index((i, -1), offset=N - 1), None)),))
    arena = {"arena": {middle: 64 * N + 128}, "arena_bytes": 72 * N + 128}
    return build([scaling, reversing], [x, out], integers=[N], floats=[SCALE], hints={N: 1000}, **arena)


def assert_works(run, n, scale=3.0):
    x, out = torch.arange(n, dtype=torch.float64), torch.empty(n, dtype=torch.float64)
    run.launch(x, out, n, scale)
    assert out.tolist() == [value * scale for value in reversed(range(n))]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_any_size_on_any_number_of_threads(threads, count):
    threads(count)
    run = reverse_and_scale()
    for n in (0, 1, 7, 100_003, 8, 64_000):
        assert_works(run, n)


def test_a_tensor_without_memory_is_never_read():
    freed = torch.ones(100, dtype=torch.float64)
    freed.untyped_storage().resize_(0)
    with pytest.raises(KernelError, match="no memory"):
        reverse_and_scale().launch(freed, torch.empty(100, dtype=torch.float64), 100, 1.0)

    compiled, x = jitnb.compile(lambda x: x * 2 + 1), torch.randn(5, requires_grad=True)
    (implicit_zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert compiled(torch.ones(5)).tolist() == [3.0] * 5
    assert compiled(implicit_zeros).tolist() == [1.0] * 5


def test_python_threads_have_arenas_of_their_own():
    run, passed = reverse_and_scale(), []

    def call_often(scale):
        for _ in range(8):
            assert_works(run, 70_000, scale)
        passed.append(scale)

    callers = [threading.Thread(target=call_often, args=(float(scale),)) for scale in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert sorted(passed) == [0, 1, 2]
    assert run.steps[0].clock()[0] == 24


@pytest.mark.parametrize("n", [5, 100_000])
def test_a_failed_check_stops_the_run(n):
    run = reverse_and_scale()
    x, out = torch.ones(n, dtype=torch.float64), torch.zeros(n, dtype=torch.float64)
    x[-1] = -1
    with pytest.raises(KernelError):
        run.launch(x, out, n, 2.0)
    assert not out.any()
    assert_works(run, n)
    assert [step.clock()[0] for step in run.steps] == [2, 1]
    assert run.steps[0].clock()[1] > 0


def test_bad_arguments_raise():
    launch, x = reverse_and_scale().launch, torch.ones(2, dtype=torch.float64)
    for arguments in [(x, x, 2), (x, None, 2, 1.0), (x, x, "2", 1.0), (x, x, 2, None)]:
        with pytest.raises(TypeError):
            launch(*arguments)


@pytest.mark.parametrize("n", [1 << 55, 1 << 57, 1 << 61, (1 << 63) - 1, 1 << 64])
def test_an_arena_that_is_too_large_or_overflows_is_refused(n):
    run, x = reverse_and_scale(), torch.ones(2, dtype=torch.float64)
    with pytest.raises(KernelError, match="too large"):
        run.launch(x, x, n, 1.0)
    assert_works(run, 5)


def test_machine_code_and_the_arena_go_with_the_launcher():
    run = reverse_and_scale()
    library = weakref.ref(next(item for item in run.launch.__self__.kept_alive if isinstance(item, Library)))
    assert_works(run, 3)
    assert arena_bytes() > 0
    steps = run.steps
    del run
    gc.collect()
    assert library() is None
    assert arena_bytes() == 0
    assert steps[0].clock()[0] == 1
    assert "lanes along i" in steps[0].listings["llvm"]()
    assert "ret" in steps[0].listings["assembly"]()


def test_the_launcher_compiles_for_arm():
    assert "CNTVCT_EL0" in assembly(launcher_text(AARCH64, "gnu"), AARCH64)


FORKS_AND_RUNS_WITHOUT_OPENMP = """
import os, signal, torch
from jitnb.backends.cpu import runtime
from tests.backends.cpu.test_runtime import assert_works, reverse_and_scale

torch.set_num_threads(2)
x, out = torch.zeros(200_000, dtype=torch.float64), torch.ones(200_000, dtype=torch.float64)
run = reverse_and_scale()
run.launch(x, torch.empty_like(x), len(x), 1.0)
if os.fork() == 0:
    signal.alarm(30)
    run.launch(x, out, len(x), 1.0)
    runtime.load_runtime.cache_clear()  # as if nothing had been compiled before the fork
    reverse_and_scale().launch(x, out, len(x), 1.0)
    os._exit(int(out.numpy().any()))
assert os.wait()[1] == 0

runtime.find_pool = lambda: None
runtime.load_runtime.cache_clear()
assert_works(reverse_and_scale(), 200_000)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_big_work_runs_on_one_thread_after_a_fork_and_without_openmp(request):
    command = [sys.executable, "-c", FORKS_AND_RUNS_WITHOUT_OPENMP]
    subprocess.run(command, check=True, timeout=120, cwd=request.config.rootpath)
