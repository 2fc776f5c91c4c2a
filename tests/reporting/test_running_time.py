"""What a compile takes is no part of a call's time. The clock is made to leap, so nothing here depends on speed."""

import gc
import threading
import time

import pytest
import torch

import jitnb
from jitnb.journal import clock
from jitnb.journal.graphs import GraphRecord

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


def test_the_full_collection_that_a_compile_brings_due_is_not_charged_to_the_call(leaps):
    kept = []

    def make_many_objects(graph, inputs):
        kept.extend([] for _ in range(len(gc.get_objects())))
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
    assert kept and max(all_seconds(compiled)) < LEAP


def test_the_clock_goes_on_after_the_last_of_overlapping_compiles(leaps):
    start, other = clock.running_time(), clock.clock_stopped()
    with pytest.raises(KeyboardInterrupt), clock.clock_stopped():
        thread = threading.Thread(target=other.__enter__)
        thread.start()
        thread.join()
        raise KeyboardInterrupt
    leaps.append("compile")
    other.__exit__(None, None, None)
    leaps.append("work")
    assert LEAP < clock.running_time() - start < 2 * LEAP
