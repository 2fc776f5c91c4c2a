"""`--bench` on whole calls. The clock is one that only the code under test moves, so every figure is known."""

import sys

import pytest
import torch

import jitnb
from jitnb import api
from jitnb.journal import clock
from jitnb.notebook import bench
from tests.capture.harness import run_cell

X = torch.ones(3)


@pytest.fixture
def benched(monkeypatch):
    """Under this clock, time is the number of calls that Python has made."""
    ticks = [0]

    def define(source, **names):
        namespace = run_cell(source, {"torch": torch, "jitnb": jitnb, **names})
        compiled = namespace["f"] = jitnb.compile(namespace["f"], backend="eager")
        unit = api.COMPILER.unit_of(compiled)
        unit.bench = unit.detour = bench.Bench(unit, api.JOURNAL, namespace)
        return compiled, namespace

    def cost(call):
        sys.setprofile(lambda *_: ticks.__setitem__(0, ticks[0] + 1))
        try:
            start = ticks[0]
            call()
            return ticks[0] - start
        finally:
            sys.setprofile(None)

    jitnb.reset()
    monkeypatch.setattr(clock, "perf_counter", lambda: float(ticks[0]))
    monkeypatch.setattr(bench, "_REPEATS", range(3, 5))
    define.cost = cost
    return define


def verdict(compiled):
    return jitnb.report(compiled).to_dict()["verdicts"][0]


THREE_BREAKS = """
def f(x):
    x = x.sin()
    if x.sum() > 0:
        x = x * x.max().tolist()
    jitnb.graph_break()
    return x + torch.rand(3)
"""


@pytest.mark.breaks("requested", "tensor_branch", "tensor_value")
def test_guards_and_breaks_are_timed_and_the_repeats_leave_no_trace(benched):
    f, _ = benched(THREE_BREAKS)
    torch.manual_seed(0)
    expected, next_draw = f.__wrapped__(X), torch.rand(1)
    torch.manual_seed(0)
    results = []
    benched.cost(lambda: results.append(f(X)))
    assert torch.equal(results[0], expected) and torch.rand(1) == next_draw
    facts = jitnb.report(f).to_dict()
    assert [row["count"] for row in facts["breaks"]] == [1, 1, 1] and facts["functions"][0]["calls"] == 1

    found, eager, compiled = verdict(f), benched.cost(lambda: f.__wrapped__(X)), benched.cost(lambda: f(X))
    assert found["text"].startswith("slower") and compiled > 2 * eager
    assert found["compiled_seconds"] - found["eager_seconds"] == pytest.approx(compiled - eager, abs=4)


def test_the_notebooks_variables_are_put_back(benched):
    f, namespace = benched("def f():\n    global total, new\n    total = new = total + 1", total=X)
    benched.cost(f)
    assert namespace["total"].tolist() == namespace["new"].tolist() == [2, 2, 2] and verdict(f)["speedup"]


@pytest.mark.parametrize(
    "effect",
    [
        "log.append(1)",
        "count.add_(1)",
        "count[x.sum() > 0] += 1",
        "torch.compiler.disable(log.append)(1)",
        "torch.compiler.is_compiling() or log.append(1)",
        "try: x[torch.tensor([9]) + x.long()[:1]]\n    except IndexError: log.append(1)",
    ],
)
@pytest.mark.breaks
def test_a_call_with_an_effect_runs_once_and_later_calls_take_turns(benched, effect):
    f, namespace = benched(f"def f(x):\n    {effect}\n    return x * 2", log=[], count=torch.zeros(()))
    effects = lambda: len(namespace["log"]) + namespace["count"].item()
    benched.cost(lambda: f(X))
    assert effects() <= 1 and verdict(f)["text"].startswith("not timed yet") and verdict(f)["speedup"] is None
    benched.cost(lambda: [f(X) for _ in range(29)])
    assert effects() == (3 if "is_compiling" in effect else 30)
    assert verdict(f)["speedup"] and "3 further calls ran eagerly" in verdict(f)["text"]
