"""Forks and interrupts that come in the middle of a compile."""

import gc
import os
import signal
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch
from torch.testing import assert_close

import jitnb
from jitnb import collector, fixed_sizes, forks
from jitnb.autograd.tracer import AtenTracer
from jitnb.compiling import compile_in_progress
from jitnb.torch_private import current_autograd_node

X = torch.tensor([1.0, -2.0, 3.0])


@pytest.fixture
def interruptible():
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize("has_time_to_wait", [True, False])
def test_a_child_that_is_forked_while_another_thread_compiles_can_compile(has_time_to_wait, monkeypatch):
    started, forked = threading.Event(), threading.Event()
    if not has_time_to_wait:
        monkeypatch.setattr(forks, "LONGEST_WAIT", 0.01)

    def backend(graph, inputs):
        started.set()
        forked.wait(0.2 if has_time_to_wait else None)
        return graph.forward

    jitnb.compile(lambda x: x.cos(), backend="eager")(X)  # which imports all that the child needs
    settings = gc.get_threshold(), list(warnings.filters)
    thread = threading.Thread(target=jitnb.compile(lambda x: x + 1, backend=backend), args=(X,))
    thread.start()
    started.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            compiled = jitnb.compile(lambda x: x * 2, backend="eager")
            assert compiled(X).equal(X * 2)
            assert jitnb.report(compiled).to_dict()["graphs"]
            assert not has_time_to_wait or (gc.get_threshold(), warnings.filters) == settings
            os._exit(0)
        finally:
            os._exit(1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_an_interrupt_in_the_collection_that_ends_a_compile_is_not_lost(interruptible):
    def press(phase, info):  # Python ignores what a callback of the collector raises
        gc.callbacks.remove(press)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), compile_in_progress():
        many = [[] for _ in range(20_000)]  # noqa: F841
        gc.callbacks.append(press)


def test_an_interrupt_leaves_no_library_half_imported(interruptible, tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nimport math")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setitem(fixed_sizes._SLOW_MODULES, "never_imported", {})  # so that each import goes through our hook
    with pytest.raises(KeyboardInterrupt), compile_in_progress():
        import slow_library  # noqa: F401
    assert sys.modules.pop("slow_library").math


def test_an_interrupt_lands_before_a_backward_pass_has_been_traced_to_its_end(interruptible, monkeypatch):
    dispatch, operators = AtenTracer.__torch_dispatch__, []

    def pressing(tracer, op, *rest, **named):
        if current_autograd_node() and op.namespace == "aten":
            operators.append(op)
            if len(operators) == 1:
                signal.raise_signal(signal.SIGINT)
        return dispatch(tracer, op, *rest, **named)

    monkeypatch.setattr(AtenTracer, "__torch_dispatch__", pressing)
    function = lambda x: x.sin().cos().sin().cos().sum()
    compiled, x = jitnb.compile(function), X.clone().requires_grad_()
    with pytest.raises(KeyboardInterrupt):
        compiled(x)
    assert len(operators) == 1
    assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(function(x), x))
    assert len(operators) > 8


def test_compiling_imports_none_of_torchs_compilers():
    script = """
import sys, torch, jitnb
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ELU(), torch.nn.LayerNorm(4))
compiled = jitnb.compile(model, backend="aot_eager")
compiled(torch.ones(3, 4)).sum().backward()
compiled(torch.ones(5, 4)).sum().backward()
jitnb.compile(torch.nn.Embedding(4, 4), backend="aot_eager")(torch.arange(3))
jitnb.compile(torch.nn.Tanh(), backend="aot_eager")(model(torch.ones(3, 4)))
assert len(jitnb.report(compiled).to_dict()["graphs"]) == 2
gradients = jitnb.compile(torch.func.vmap(torch.func.grad(lambda x: x.square().sum())), backend="aot_eager")
assert gradients(torch.ones(3, 4)).sum() == 24
assert not {"torch._dynamo", "torch._inductor", "torch.distributed.tensor"} & sys.modules.keys()
assert "getattr" not in vars(torch._compile)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_garbage_of_compiles_is_collected_in_the_end(monkeypatch):
    with compile_in_progress():
        cycle = torch.nn.Identity()
        cycle.itself, alive = [[cycle] for _ in range(20_000)], weakref.ref(cycle)
    del cycle
    monkeypatch.setattr(collector, "_MOST_UNCOUNTED", 100)
    with compile_in_progress():
        kept = [[] for _ in range(20_000)]
    assert alive() is None and kept
