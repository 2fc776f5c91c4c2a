"""The corpus against CPython: traced whole, interpreted concretely, and with a break forced at every step."""

import pytest
import torch

from jitnb.capture.breaks import Break
from jitnb.capture.bytecode.decoder import decode
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.bytecode.machine import Frame, Raised
from jitnb.capture.running.concrete import Concrete
from jitnb.capture.tracing.tracer import Tracer
from tests.capture.corpus import CORPUS, outcome
from tests.comparing import assert_same

X = torch.arange(3.0)
NEEDS_PYTHON = {"current_exception", "class_made_inside"}
each_case = pytest.mark.parametrize("name", CORPUS)


@each_case
@pytest.mark.breaks
def test_tracing_does_what_cpython_does(capture, name):
    compiled = capture(CORPUS[name], fullgraph=name not in NEEDS_PYTHON)
    for _ in range(2):
        assert_same(outcome(compiled, X), outcome(CORPUS[name], X))
    assert capture.graphs and not capture.recompiles and not capture.fallbacks


@each_case
def test_the_concrete_interpreter_does_what_cpython_does(name):
    function = CORPUS[name]
    decoded = decode(function.__code__)

    def interpreted(*args):
        slots = [*args, *[EMPTY] * (len(decoded.names) - len(args)), None, function]
        try:
            return Concrete([Frame(decoded, slots, [])]).run()
        except Raised as raised:
            raise raised.error from None

    assert outcome(interpreted, 5) == outcome(function, 5)


@each_case
@pytest.mark.parametrize("stride", [1, 5])
@pytest.mark.breaks
def test_a_break_may_come_at_any_step(capture, monkeypatch, name, stride):
    """With a stride of 1 every step of the function is native. With 5 it also stops inside what it calls."""
    perform = Tracer.perform

    def breaking(self, function, args, kwargs):
        if self._resumable is None and len(self.frames) > 1 and (self.step + 1) % stride == 0:
            self.plan.step, self.plan.cause = self.step + 1, Break("requested")
        return perform(self, function, args, kwargs)

    monkeypatch.setattr(Tracer, "perform", breaking)
    compiled = capture(CORPUS[name], recompile_limit=64)
    for _ in range(2):
        assert_same(outcome(compiled, X), outcome(CORPUS[name], X))
    assert capture.breaks and not capture.fallbacks
