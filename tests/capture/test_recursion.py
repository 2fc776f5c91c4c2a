"""Recursion goes as deep as it does in eager code, and ends in the same error, with a bounded number of compiles."""

import inspect
import sys

import pytest
import torch

from jitnb.capture import limits
from tests.capture.harness import run_cell
from tests.comparing import assert_same

SOURCES = {
    "with a break": "def f(x, n): return f(x / 2, n - 1) if x.max() >= 0 and n else x + 1",
    "with none": "def f(x, n): return f(x / 2, n - 1) if n else x + 1",
    "left to Python": "def f(x, n): return f(eval('x') / 2, n - 1) if n else x + 1",
    "in a with": "def f(x, n):\n    with torch.no_grad():\n        return f(x / 2, n - 1) if x.max() >= 0 and n else x",
}


@pytest.fixture
def room():
    """How many more frames fit. The limit is lowered to keep the tests quick."""
    before, lowered = sys.getrecursionlimit(), len(inspect.stack(0)) + 300
    sys.setrecursionlimit(lowered)
    yield 300
    after = sys.getrecursionlimit()
    sys.setrecursionlimit(before)
    assert after == lowered


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.breaks
@pytest.mark.falls_back("limit")
def test_a_compiled_function_calls_itself_as_deep_as_eager_and_fails_like_it(capture, monkeypatch, room, name):
    monkeypatch.setattr(limits, "INLINING_DEPTH", 10)
    x, cell = torch.ones(3), run_cell(SOURCES[name], {"torch": torch})
    want = cell["f"](x, room - 20)
    cell["f"] = capture(cell["f"])
    with pytest.raises(RecursionError):
        cell["f"](x, -1)
    assert torch.is_grad_enabled()
    assert_same(cell["f"](x, room - 20), want)
    assert bool(capture.graphs) == (name != "left to Python") and len(capture.graphs) < 20
    assert {each.kind for each in capture.fallbacks} <= {"limit"}


@pytest.mark.breaks("tensor_value")
def test_modules_that_hold_their_like_are_no_recursion(capture):
    class Nest(torch.nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.inner = Nest(depth - 1) if depth else None

        def forward(self, x):
            return self.inner(x + 1) if self.inner else x * x.sum().tolist()

    model = Nest(2 * limits.RECURSION_WITH_BREAKS)
    assert_same(capture(model)(torch.ones(3)), model(torch.ones(3)))
    assert capture.kinds == ["tensor_value"] and len(capture.graphs) == 2 and not capture.fallbacks
