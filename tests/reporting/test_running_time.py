"""Time is charged to what spent it. The clock is made to leap, so nothing here depends on speed."""

import gc
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import jitnb
from jitnb import collector
from jitnb.autograd import passes
from jitnb.capture.running.diversions import calls_diverted
from jitnb.journal import clock, graphs
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.origin import Origin
from jitnb.journal.timesheet import Activity, Timesheet, keeping
from jitnb.reporting.report import current_facts
from tests.capture.harness import run_cell

LEAP = 1e6


@pytest.fixture
def leaps(monkeypatch):
    """The clock leaps once for each item that is appended."""
    leaps = []
    monkeypatch.setattr(clock, "perf_counter", lambda: time.perf_counter() + LEAP * len(leaps))
    return leaps


def all_seconds(compiled):
    facts = jitnb.report(compiled).to_dict()
    return [row["seconds"] for table in ("functions", "breaks", "boundaries", "overheads") for row in facts[table]]


def test_compiling_a_backward_or_an_update_is_not_charged_to_the_call(leaps, monkeypatch):
    timing = GraphRecord.timing
    monkeypatch.setattr(GraphRecord, "timing", lambda record, phase: leaps.append(phase) or timing(record, phase))
    layer = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(layer.parameters())

    @jitnb.compile
    def step(x):
        layer(x).tanh().sum().backward()
        optimizer.step()

    step(torch.ones(4, 3))
    assert leaps.count("codegen") == 3  # forward, backward and update
    assert all(0 < seconds < LEAP for seconds in all_seconds(step))


@pytest.mark.breaks("disabled")
def test_a_compile_within_a_break_is_not_charged_to_it_but_the_rest_is(leaps):
    inner = jitnb.compile(lambda x: x.sin(), backend=lambda graph, inputs: leaps.append("compile") or graph)

    @torch.compiler.disable
    def aside(x):
        leaps.append("work")
        return inner(x)

    outer = jitnb.compile(lambda x: aside(x.cos()))
    outer(torch.ones(3))
    assert leaps == ["work", "compile"]
    (cost,) = (row["seconds"] for row in jitnb.report(outer).to_dict()["breaks"])
    assert LEAP < cost < 2 * LEAP


def test_the_full_collection_that_a_compile_brings_due_is_not_charged_to_the_call(leaps, monkeypatch):
    monkeypatch.setattr(collector, "_MOST_UNCOUNTED", 10_000)
    kept = []

    def make_many_objects(graph, inputs):
        kept.extend([] for _ in range(20_000))
        return lambda *inputs: kept.extend([] for _ in range(5000)) or graph(*inputs)

    def leap_if_full(phase, info):
        if info["generation"] == 2:
            leaps.append(phase)

    compiled = jitnb.compile(lambda x: x.sin() + 1, backend=make_many_objects)
    gc.callbacks.append(leap_if_full)
    try:
        compiled(torch.ones(3))
    finally:
        gc.callbacks.remove(leap_if_full)
    assert leaps and max(all_seconds(compiled)) < LEAP


@pytest.mark.breaks("disabled")
def test_another_threads_compile_takes_nothing_off_a_call(leaps):
    inner = jitnb.compile(lambda x: x.tan(), backend=lambda graph, inputs: leaps.append("compile") or graph)

    @torch.compiler.disable
    def wait_for_a_thread(x):
        thread = threading.Thread(target=inner, args=(x,))
        thread.start()
        thread.join()

    outer = jitnb.compile(lambda x: wait_for_a_thread(x.cos()))
    outer(torch.ones(3))
    assert LEAP < max(all_seconds(outer)) < 2 * LEAP and max(all_seconds(inner)) < LEAP


@pytest.mark.breaks("disabled")
def test_a_break_that_raises_is_counted_and_timed(leaps):
    @torch.compiler.disable
    def fail(x):
        leaps.append("work")
        raise KeyError

    compiled = jitnb.compile(lambda x: fail(x.exp()))
    with pytest.raises(KeyError):
        compiled(torch.ones(3))
    (row,) = jitnb.report(compiled).to_dict()["breaks"]
    assert row["count"] == 1 and row["seconds"] > LEAP


@pytest.mark.breaks("tensor_value")
def test_numpys_work_on_what_a_break_hands_over_is_charged_to_the_break(leaps, monkeypatch):
    numpy = pytest.importorskip("numpy")
    compiled = jitnb.compile(lambda x: x * float(numpy.median(x.sin().numpy())))
    compiled(torch.ones(3))
    inside, partition = numpy.median.__wrapped__.__globals__, numpy.partition
    monkeypatch.setitem(inside, "partition", lambda *args, **kwargs: leaps.append("work") or partition(*args, **kwargs))
    sheet = Timesheet(print, Origin("cell", 1))
    with calls_diverted(), keeping(sheet, Activity(sheet.line)):
        compiled(torch.ones(3))
    assert sheet.compiled_seconds < LEAP / 2 < sum(sheet.uncompiled.values())
    facts = jitnb.report(compiled).to_dict()
    assert leaps == ["work"] and max(row["seconds"] for row in facts["breaks"]) > LEAP
    assert [row["name"] for row in facts["overheads"] if row["seconds"] > LEAP / 2] == ["Python at breaks"]


STEP = """
def step(x):
    layer(x).mul({}).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def define_step():
    layer = torch.nn.Linear(4, 4)
    names = {"layer": layer, "optimizer": torch.optim.AdamW(layer.parameters())}

    def define(factor, calls):
        step = jitnb.compile(run_cell(STEP.format(factor), names, f"<cell {factor}>")["step"])
        for _ in range(calls):
            step(torch.ones(4))
        return jitnb.report(step)

    return define


def assert_parts_add_up(facts):
    parts = sum(row["seconds"] for row in facts["kernels"] + facts["overheads"])
    assert parts == pytest.approx(facts["functions"][0]["seconds"])


def test_an_update_is_counted_by_steps_and_weighed_by_the_real_parameters(define_step):
    facts = define_step(2, calls=3).to_dict()
    assert [(row["name"], row["calls"]) for row in facts["graphs"]] == [("step", 3), ("AdamW.step", 3)]
    assert facts["kernels"][-1]["bytes"] == 4 * 4 * (16 + 4) // 2  # four float32 tensors, for weight and bias
    assert_parts_add_up(facts)


def test_after_an_edit_an_updates_figures_start_afresh(define_step):
    define_step(2, calls=5)
    report = define_step(3, calls=2)
    today = current_facts(report)
    assert [row["calls"] for row in today["functions"] + today["graphs"]] == [2, 2, 2]
    assert today["kernels"][-1]["calls"] == 4 and today["kernels"][-1]["where"] == today["boundaries"][-1]["where"]
    assert_parts_add_up(today)
    assert_parts_add_up(report.earlier().to_dict())


@pytest.mark.breaks("disabled", "print")
def test_an_edit_is_noticed_where_no_graph_starts(leaps):
    helper = "def helper(x):\n    wait()\n    return x.{}()"
    names = {"wait": torch.compiler.disable(lambda: leaps.append("work"))}
    run_cell(helper.format("sin") + "\ndef f(x):\n    x = x * 2\n    print(end='')\n    return helper(x)", names)
    compiled = jitnb.compile(names["f"])
    compiled(torch.ones(3))
    run_cell(helper.format("cos"), names)
    compiled(torch.ones(3))
    today = current_facts(jitnb.report(compiled))
    assert [len(today[table]) for table in ("graphs", "breaks", "recompiles")] == [2, 2, 1]
    assert [row["name"] for row in today["overheads"] if row["seconds"] > LEAP / 2] == ["Python at breaks"]


def test_tracing_that_gives_no_graph_shows_as_compile_time():
    compiled = jitnb.compile(lambda words: words.split(), backend="eager")
    compiled("no tensors")
    report = jitnb.report(compiled)
    (function,) = report.to_dict()["functions"]
    assert not function["graphs"] and function["compile_seconds"] > 0 and "traced in" in str(report)


def test_tracing_a_second_derivative_is_compile_time(leaps, monkeypatch):
    derive = passes.derive
    monkeypatch.setattr(passes, "derive", lambda *request: leaps.append("derive") or derive(*request))
    monkeypatch.setattr(graphs, "time", SimpleNamespace(perf_counter=clock.perf_counter))
    compiled, x = jitnb.compile(lambda x: x.sin().sum()), torch.ones(3, requires_grad=True)
    y, before = compiled(x), clock.running_time()
    torch.autograd.grad(y, x, create_graph=True)
    assert (
        leaps
        and clock.running_time() - before < LEAP < jitnb.report(compiled).to_dict()["functions"][0]["compile_seconds"]
    )
