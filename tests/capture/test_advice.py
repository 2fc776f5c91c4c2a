"""Each break names its own cause, and following its hint removes it."""

import functools
import importlib
import random
import re
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributions import Distribution, Normal
from torch.utils.checkpoint import checkpoint

import jitnb
from jitnb.capture.breaks import Hint
from tests.capture.harness import Capture, run_cell
from tests.comparing import assert_same

X, WEIGHT = torch.tensor([1.0, -2.0, 3.0]), torch.ones(3, requires_grad=True)
ARRAY, MANY = np.ones(3, np.float32), [1.0] * 6_000
MANY_AS_TENSOR = torch.tensor(MANY)

LIBRARY = run_cell(
    """
import time, torch

def solve(x):
    while x.abs().max() > 1:
        x = x / 2
    return x

def log(x):
    time.time()

def late(x):
    for _ in range(14):
        x = x.sin()
    return x.tolist()

def double(x):
    return x * 2
""",
    {"__name__": "solvers"},
    "/site-packages/solvers.py",
)
solve, log, late, double = (LIBRARY[name] for name in ("solve", "log", "late", "double"))


def defines_a_class(x):
    class Settings:
        scale = 2

    return x * Settings.scale


class Settings:
    scale = 2

    @property
    def now(self):
        return time.time()


def shifted(x):
    return x + 1


cached = functools.cache(shifted)


class Scale(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: [x * 2])
    backward = staticmethod(lambda ctx, grad: grad * 2)


class PlainScale(Scale):
    forward = staticmethod(lambda ctx, x: x * 2)


class Pair(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x * 2, x * 3))
    backward = staticmethod(lambda ctx, first, second: first * 2 + second * 3)


class SparingPair(Pair):
    forward = staticmethod(lambda ctx, x: ctx.set_materialize_grads(False) or (x * 2, x * 3))


def noisy(x):
    return x * torch.rand(3)


# For each hint: words of the reason, code that is given the hint, and the same code once it has been followed.
CASES = {
    Hint.DEFINE_OUTSIDE: ("makes a class", defines_a_class, lambda x: x * Settings.scale),
    Hint.USE_TORCH: ("writes to an array", lambda x: [np.abs(ARRAY, out=ARRAY), x + 1][1], lambda x: X.abs() + x),
    Hint.USE_A_TENSOR: ("more than 5,000 items", lambda x: x * sum(MANY), lambda x: x * MANY_AS_TENSOR.sum()),
    Hint.REMOVE_CACHE: ("is cached", lambda x: cached(x * 2), lambda x: shifted(x * 2)),
    Hint.NOT_REENTRANT: (
        "is reentrant",
        lambda x: checkpoint(lambda y: [y.sin()], x * WEIGHT, use_reentrant=True),
        lambda x: checkpoint(lambda y: [y.sin()], x * WEIGHT, use_reentrant=False),
    ),
    Hint.PLAIN_CHECKPOINT: (
        "new random numbers",
        lambda x: checkpoint(noisy, x * WEIGHT, use_reentrant=False, preserve_rng_state=False),
        lambda x: checkpoint(noisy, x * WEIGHT, use_reentrant=False),
    ),
    Hint.PLAIN_FUNCTION: ("a container", lambda x: Scale.apply(x * WEIGHT), lambda x: PlainScale.apply(x * WEIGHT)),
    Hint.MATERIALIZE: ("missing gradients", lambda x: SparingPair.apply(x * WEIGHT), lambda x: Pair.apply(x * WEIGHT)),
}


@pytest.mark.parametrize("hint", CASES, ids=lambda hint: hint.name)
@pytest.mark.breaks
def test_following_the_hint_of_a_cause_removes_its_break(capture, hint):
    words, broken, mended = CASES[hint]
    capture(broken)(X)
    assert capture.breaks[0].hint == hint and words in capture.breaks[0].reason
    whole = Capture()
    whole(mended, fullgraph=True)(X)
    assert len(whole.graphs) == 1


@pytest.mark.breaks("native_call")
def test_removing_the_call_of_torch_compile_removes_its_break(capture):
    peers = torch.compile(shifted, backend="eager")
    capture(lambda x: peers(x * 2))(X)
    assert [each.hint for each in capture.breaks] == [Hint.REMOVE_PEER]
    whole = Capture()
    whole(lambda x: shifted(x * 2), fullgraph=True)(X)
    assert len(whole.graphs) == 1


def test_every_hint_of_a_cause_is_tested():
    assert set(Hint) == {*CASES, Hint.LIBRARY, Hint.LIBRARY_IN_ONE_GRAPH, Hint.VALIDATION, Hint.REMOVE_PEER}


def test_no_native_call_lacks_a_cause():
    sources = [path.read_text(encoding="utf-8") for path in Path(jitnb.capture.__file__).parent.rglob("*.py")]
    assert not [found for text in sources for found in re.findall(r'Break\("native_call"(?:, f?"[^"]*")?\)', text)]


@pytest.mark.parametrize(
    "call, reason",
    [
        (lambda: time.time(), "time.time() runs in Python because it is not written in Python"),
        (lambda: random.choice([1, 2]), "random.choice() runs in Python because it reaches getrandbits(), which is"),
        (lambda: Settings().now, ".now runs in Python because it reaches time.time(), which is not written"),
        (lambda: warnings.warn("", stacklevel=1), "warnings.warn() runs in Python because it shows a warning"),
        (lambda: importlib.import_module("os"), "importlib.import_module() runs in Python because it looks for"),
    ],
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.breaks("native_call")
def test_the_reason_names_what_could_not_be_traced(capture, call, reason):
    capture(lambda x: [call(), x + 1][1])(X)
    assert [each.reason[: len(reason)] for each in capture.breaks] == [reason]
    assert capture.breaks[0].hint != Hint.LIBRARY


@pytest.mark.parametrize(
    "function",
    [
        lambda x: solve(x) + 1,
        lambda x: log(x) or x + 1,
        lambda x: late(x),
        lambda x: checkpoint(solve, x * WEIGHT, use_reentrant=False),
    ],
)
@pytest.mark.breaks
def test_nobody_is_told_to_rewrite_a_library(capture, function):
    assert_same(capture(function)(X), function(X))
    assert {each.hint for each in capture.breaks} == {Hint.LIBRARY} and capture.graphs
    with pytest.raises(jitnb.GraphBreakError, match=Hint.LIBRARY_IN_ONE_GRAPH):
        Capture()(function, fullgraph=True)(X)


@pytest.mark.breaks("unsupported_tensor")
def test_a_librarys_caller_is_told_of_an_argument_that_causes_the_break(capture):
    capture(lambda x: double(x))(X.to_sparse())
    assert [each.hint for each in capture.breaks] == ["Pass a plain dense tensor."]


@pytest.mark.breaks("library_check")
def test_turning_validation_off_removes_a_distributions_check(capture, monkeypatch):
    def mean(scale):
        try:
            return Normal(X, scale).mean + 1
        except ValueError:
            return X + 1

    compiled = capture(mean)
    for _ in range(6):
        assert_same(compiled(-X.abs()), X + 1)
    assert {each.hint for each in capture.breaks} == {Hint.VALIDATION}
    monkeypatch.setattr(Distribution, "_validate_args", True)  # so that it is put back
    Distribution.set_default_validate_args(False)
    assert_same(Capture()(mean, fullgraph=True)(-X.abs()), X + 1)
