"""Signals during long runs. Work that a signal must stop would take hours, so these tests hang if it does not."""

import signal
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.backends.cpu import CpuTarget
from jitnb.loops.ir import Apply, Axis, Kernel, Load, Store
from jitnb.loops.target import Run
from jitnb.options import Options
from tests.backends.cpu.by_hand import buffer_for, index
from tests.comparing import assert_same, float32_rounding
from tests.conformance.observing import kernels_run

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no interval timers")


@contextmanager
def signalled(handler, every=0.0):
    """The timer counts the process's own time, so the signal comes in the midst of work however busy the machine is."""
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, every or 0.1, every)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.fixture(autouse=True)
def fresh():
    jitnb.reset()
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


# Each takes a size, and needs little memory for any.
ENDLESS = {
    "broadcast": lambda x, n: F.softplus(x[:, None] - x).mean(),
    "rows": lambda x, n: (x[:, None] * x).sin().amax(1),
    "one axis": lambda x, n: (torch.arange(x.shape[0] * x.shape[0]) * x[0]).cos().max(),
    "several passes": lambda x, n: (x[:, None] * x).logsumexp(1),
    "matmul": lambda x, n: x[:1].ceil().expand(64, n * n) @ x[:24].ceil().expand(n * n, 24),
    "attention": lambda x, n: F.scaled_dot_product_attention(*[x[:8].expand(1, 1, n, 8)] * 3),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_a_kernel(name, threads):
    torch.set_num_threads(threads)
    function, x = ENDLESS[name], torch.rand(2_000_000)
    compiled = jitnb.compile(function, dynamic=True, fullgraph=True)
    compiled(x[:100].clone(), 100)
    assert kernels_run("generated") and not kernels_run("library")
    with signalled(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        compiled(x, len(x))
    assert_same(compiled(x[:90].clone(), 90), function(x[:90], 90), numbers=float32_rounding)
    assert len(jitnb.report().to_dict()["graphs"]) == 1


def test_a_handlers_own_exception_arrives_and_nothing_is_done_twice():
    def time_out(*_):
        raise TimeoutError

    @jitnb.compile(dynamic=True)
    def step(count, x):
        count += 1
        return (x[:, None] * x).sin().sum()

    count = torch.zeros(3)
    step(count, torch.rand(100))
    x = torch.rand(2_000_000)
    with signalled(time_out), pytest.raises(TimeoutError):
        step(count, x)
    assert count.tolist() in ([1.0] * 3, [2.0] * 3)
    assert not jitnb.report().to_dict()["fallbacks"]


def test_a_handler_that_returns_lets_the_work_go_on_and_may_call_compiled_code():
    def function(x):
        sums = (x[:, None] * x).sin().sum(1)
        return (sums[:, None] * x).cos().sum(0).flip(0)

    compiled, small, inside = jitnb.compile(function, dynamic=True), torch.rand(300), []
    wanted_small = compiled(small)

    def handler(number, frame):
        inside.append(torch.equal(compiled(small), wanted_small))

    # A run that runs no handlers gives them one turn, at its end.
    x = torch.rand(16_000)
    while len(inside) < 3:
        assert len(x) < 200_000
        inside.clear()
        x = torch.rand(len(x) * 3 // 2)
        with signalled(handler, every=0.05):
            got = compiled(x)
    assert all(inside) and torch.equal(got, compiled(x))


def test_ctrl_c_lands_between_kernels_and_leaves_no_input_half_written():
    x, i = torch.zeros(1 << 21), Axis("i", 1 << 21)
    buffer, place, count = buffer_for(x), index((i, 1)), 1000
    old = Load(buffer, place, None)
    one = Apply("pow", (Apply("cos", (old,), x.dtype), Apply("sub", (old, old), x.dtype)), x.dtype)  # slowly
    step = Kernel((i,), (), (Store(buffer, place, Apply("add", (old, one), x.dtype)),))
    (built,) = CpuTarget(Options()).build([Run((step,) * count, (buffer,), (), (), {}, 0, (), frozenset([step]))], {})
    with signalled(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        built.launch(x)
    assert 0 < x.min() == x.max() < count


def test_only_writes_to_the_callers_tensors_are_indivisible(monkeypatch):
    runs, build = [], CpuTarget.build
    monkeypatch.setattr(CpuTarget, "build", lambda self, new, hints: runs.extend(new) or build(self, new, hints))
    jitnb.compile(lambda x: x.add_((x[:, None] * x).sin().sum(1)))(torch.rand(50))
    (run,) = runs
    assert [(bool(step.reduction_axes), step in run.indivisible) for step in run.steps] == [
        (True, False),
        (False, True),
    ]
