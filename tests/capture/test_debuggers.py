"""Under a debugger or a coverage tool each line must run, so the call is eager. Under a profiler it is not."""

import bdb
import cProfile
import io
import pdb
import sys
import threading
import types
from contextlib import contextmanager

import pytest
import torch

from jitnb.capture.running import debuggers
from tests.comparing import assert_same

X = torch.ones(3)


def f(x):
    y = x * 2
    return y + 1


@pytest.fixture(autouse=True)
def tracers_are_heeded(monkeypatch):
    monkeypatch.delenv("JITNB_IGNORE_TRACER", raising=False)


@contextmanager
def tracing(module="a_coverage_tool"):
    lines, before = [], sys.gettrace()

    def tracer(frame, event, _):
        if frame.f_code is f.__code__:
            lines.extend([frame.f_lineno - f.__code__.co_firstlineno] * (event == "line"))
            return tracer

    tracer.__module__ = module
    sys.settrace(tracer)
    try:
        yield lines
    finally:
        sys.settrace(before)


@pytest.mark.falls_back("unsupported")
def test_a_tracer_sees_each_line_of_warm_code_and_the_report_says_why(capture):
    compiled = capture(f)
    compiled(X)
    with tracing() as lines:
        assert_same(compiled(X), X * 3)
    compiled(X)
    assert lines == [1, 2] and [each.hits for each in capture.variants] == [2] and not capture.recompiles
    assert ["under a debugger or tracer (a_coverage_tool)" in each.reason for each in capture.fallbacks] == [True]


@pytest.mark.falls_back("unsupported")
def test_a_breakpoint_stops_with_the_variables_there(capture):
    output, compiled = io.StringIO(), capture(f)
    debugger = pdb.Pdb(stdin=io.StringIO("continue\np y\ncontinue\n"), stdout=output, nosigint=True, readrc=False)
    debugger.set_break(__file__, f.__code__.co_firstlineno + 2)
    compiled(X)
    try:
        debugger.runcall(compiled, X)
    finally:
        debugger.clear_all_breaks()
    assert "tensor([2., 2., 2.])" in output.getvalue() and len(capture.graphs) == 1


@pytest.mark.breaks("unsupported_code")
def test_a_function_that_starts_a_debugger_has_a_real_frame(capture):
    class Peeking(bdb.Bdb):
        def set_trace(self):
            seen.update(sys._getframe(1).f_locals)

    def stops(x):
        y = x * 2
        Peeking().set_trace()
        return y

    seen = {}
    capture(lambda x: stops(x + 1))(X)
    assert_same(seen["y"], X * 4)
    assert capture.kinds == ["unsupported_code"] and capture.graphs


def test_profilers_leave_the_compiler_on(capture):
    compiled = capture(f)
    cProfile.Profile().runcall(compiled, X)
    with tracing("line_profiler") as lines:
        compiled(X)
    assert not lines and [each.hits for each in capture.variants] == [2] and not capture.fallbacks


@pytest.mark.falls_back("unsupported")
def test_the_kernels_debugger_counts_only_while_it_has_a_breakpoint(capture, monkeypatch):
    engine = types.SimpleNamespace(breakpoints={__file__: {}}, function_breakpoint_name_to_breakpoint={})
    engine.threading_current_thread = threading.current_thread
    monkeypatch.setitem(sys.modules, "pydevd", types.SimpleNamespace(get_global_debugger=lambda: engine))
    compiled = capture(f)
    compiled(X)
    with tracing("_pydevd_bundle.pydevd_cython") as lines:
        compiled(X)
        assert not lines and not capture.fallbacks
        engine.breakpoints[__file__][1] = "a breakpoint"
        compiled(X)
    assert lines == [1, 2] and capture.fallbacks


@pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="it is new in Python 3.12")
def test_a_coverage_tool_that_uses_monitoring_is_found():
    sys.monitoring.use_tool_id(sys.monitoring.COVERAGE_ID, "a tool")
    try:
        assert debuggers.line_watcher() == "a tool"
    finally:
        sys.monitoring.free_tool_id(sys.monitoring.COVERAGE_ID)
