"""Breaks: where they may come, what the report says of them, and that each hint works."""

import contextlib
import heapq
import inspect
import random
import traceback
import typing
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitnb
from jitnb.capture import limits
from jitnb.capture.breaks import KINDS
from jitnb.recording import refusal
from tests.capture import breaks_page
from tests.capture.harness import Capture
from tests.comparing import assert_same

X = torch.tensor([1.0, -2.0, 3.0])


def _hooked(hook):
    layer = nn.Tanh()
    if hook:
        layer.register_full_backward_hook(lambda *_: None)
    return layer


def _evaluates(x):
    return eval("x") + 1


def _long_loop(x):
    for _ in range(10_000):
        x = ((x * 0.5 + 1).sin() * 2 - 1).cos()
    return x


def _counts(x):
    total = 0
    for i in range(50_000):
        total += i
    return x + total


def _checks_a_number(x):
    if x.sum().item() < 0:
        raise ValueError("negative")
    return x + 1


def _checks_a_tensor(x):
    if x.sum() < 0:
        raise ValueError("negative")
    return x + 1


def _plus_one(x):
    return x + 1


class _Pure(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


class _Logged(_Pure):
    forward = staticmethod(lambda ctx, x: _SEEN.append(1) or x * 2)


_WEIGHT, _SEEN = torch.ones(3, requires_grad=True), []
_DISABLED = jitnb.disable(_plus_one)
_HOOKED, _UNHOOKED = _hooked(True), _hooked(False)
_ARRAY = np.zeros(4, np.float32)
_WRITTEN, _OVERLAPPING = torch.from_numpy(_ARRAY[:3]), torch.from_numpy(_ARRAY[1:])
_ITERATOR, _SPARSE = iter(int, 1), X.to_sparse()

# For each kind: code that has the break, and the same code once the hint has been followed.
HINTS = {
    "print": (lambda x: print(x + 1), lambda x: x + 1),
    "tensor_branch": (lambda x: x if x.sum().item() > 0 else -x, lambda x: torch.where(x.sum() > 0, x, -x)),
    "assertion": (_checks_a_number, _checks_a_tensor),
    "library_check": (lambda x: x + heapq.nlargest(1, x, key=_plus_one)[0], lambda x, top=X[2]: x + top),
    "transform": (lambda x: torch.func.vmap(lambda y: _SEEN.append(1) or y + 1)(x), torch.func.vmap(_plus_one)),
    "shared_memory": (lambda x: _WRITTEN.copy_(x) + _OVERLAPPING, lambda x: _WRITTEN.copy_(x) + X),
    "raises": (lambda x: [iter(int, 1), x + 1][1], lambda x, items=_ITERATOR: x + 1),
    "tensor_value": (lambda x: (x, x.sum().item()), lambda x: (x, x.sum())),
    "data_dependent_shape": (lambda x: (x, len(x[x > 0])), lambda x: (x, (x > 0).sum())),
    "unsupported_tensor": (lambda x: (_SPARSE * 2).to_dense() + x, lambda x: X * 2 + x),
    "tensor_identity": (lambda x: (x + 1).data_ptr() > 0, _plus_one),
    "input_metadata": (lambda x: x.unsqueeze_(0) + 1, lambda x: x.unsqueeze(0) + 1),
    "generator": (lambda x: torch.manual_seed(0) and x + torch.rand(3), lambda x: x + torch.rand(3)),
    "global_state": (lambda x: torch.set_default_dtype(torch.float32) or x + 1, _plus_one),
    "native_call": (lambda x: x * random.choice([2]), lambda x, k=2: x * k),
    "outside_iterator": (lambda x: x + next(_ITERATOR), lambda x, items=[0]: x + items[0]),
    "live_generator": (lambda x: (x * k for k in (1, 2)), lambda x: [x * k for k in (1, 2)]),
    "unsupported_code": (lambda x: _evaluates(x), _plus_one),
    "backward_hook": (lambda x: _HOOKED(x), lambda x: _UNHOOKED(x)),
    "custom_function": (lambda x: _Logged.apply(x * _WEIGHT), lambda x: _Pure.apply(x * _WEIGHT)),
    "checkpoint": (
        lambda x: checkpoint(lambda y: [_SEEN.append(1), y.sin()][1], x * _WEIGHT, use_reentrant=False),
        lambda x: checkpoint(torch.sin, x * _WEIGHT, use_reentrant=False),
    ),
    "unsupported_operator": (lambda x: torch.histogramdd(x[:, None], bins=[2]).hist + 1, _plus_one),
    "disabled": (lambda x: _DISABLED(x), lambda x: _plus_one(x)),
    "requested": (lambda x: jitnb.graph_break() or x + 1, _plus_one),
    "long_loop": (_long_loop, lambda x: ((x * 0.5 + 1).sin() * 2 - 1).cos()),
    "limit": (_counts, _plus_one),
}


@pytest.mark.parametrize("kind", HINTS)
@pytest.mark.breaks
@pytest.mark.falls_back
def test_each_hint_removes_its_break(capture, kind):
    broken, mended = HINTS[kind]
    got, want = capture(broken)(X.clone()), broken(X.clone())
    if isinstance(want, torch.Tensor):
        assert_same(got, want)
    assert set(capture.kinds) == {kind}
    assert capture.breaks[0].origin.file == __file__ and capture.breaks[0].hint == KINDS[kind].hint
    whole = Capture()
    whole(mended, fullgraph=True)(X.clone())
    assert len(whole.graphs) == 1


@pytest.mark.breaks("varying")
def test_padding_removes_a_break_at_a_length_that_varies(capture):
    padded = Capture()
    plain, whole = (each(lambda rows: torch.stack(rows).sum(0)) for each in (capture, padded))
    for length in range(1, 7):
        assert_same([plain([X] * length), whole([X * (row < length) for row in range(7)])], [X * length] * 2)
    assert capture.kinds == ["varying"] and not padded.kinds


def test_leaving_a_mode_lets_the_call_be_captured():
    with torch.autograd.set_detect_anomaly(True), pytest.raises(jitnb.GraphBreakError, match="Leave the mode"):
        jitnb.export(nn.Tanh(), (X,))
    assert_same(jitnb.export(nn.Tanh(), (X,))(X), X.tanh())


def test_every_hint_is_tested():
    asked = {kind for kind, each in KINDS.items() if not each.is_boundary}
    assert asked == {*HINTS, "varying", "active_mode"}


def test_the_manual_lists_the_kinds_as_the_code_has_them():
    text = breaks_page.PAGE.read_text()
    assert text == breaks_page.updated(text), "run python -m tests.capture.breaks_page"


def test_every_refusal_of_the_recorder_is_a_kind_of_break():
    assert set(typing.get_args(refusal.Kind)) <= set(KINDS)


@pytest.mark.breaks("print")
def test_tensor_work_goes_on_after_a_break_in_a_callee_a_with_and_a_try(capture, capsys):
    def inner(x):
        with torch.no_grad():
            try:
                y = x * 2
                print("inside", torch.is_grad_enabled())
                return y + 1
            finally:
                x = x - 1

    def outer(x):
        return inner(x.sin()) * x

    x = X.clone().requires_grad_()
    compiled = capture(outer)
    for _ in range(2):
        assert_same(compiled(x), outer(x))
    assert capsys.readouterr().out == "inside False\n" * 4
    assert len(capture.graphs) == 2 and capture.breaks[0].count == 2 and torch.is_grad_enabled()


def test_fullgraph_names_the_users_line_and_runs_nothing(capture):
    log = []

    def f(x):
        log.append(1)
        return x.tolist()

    line = inspect.getsourcelines(f)[1] + 2
    with pytest.raises(jitnb.GraphBreakError, match=f"tensor_value.*test_breaks.py, line {line}"):
        capture(f, fullgraph=True)(X)
    assert not log


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_mistake_raises_eagers_exception_with_eagers_frames(capture, fullgraph):
    layer = nn.Linear(4, 2)

    def helper(x):
        return layer(x + 1)

    def f(x):
        return helper(x) * 2

    def failure(function):
        with pytest.raises(RuntimeError) as caught:
            function(X[None])
        frames = traceback.extract_tb(caught.value.__traceback__)
        return str(caught.value), [(each.name, each.lineno) for each in frames if "module.py" not in each.filename]

    message, frames = failure(capture(f, fullgraph=fullgraph))
    assert frames.pop(1)[0] == "compiled"
    assert (message, frames) == failure(f) and not capture.breaks


@pytest.mark.breaks("native_call")
def test_a_warning_points_at_the_users_line(capture):
    def f(x):
        warnings.warn("careful", stacklevel=1)
        return x + 1

    with pytest.warns(UserWarning) as seen:
        capture(f)(X)
    assert (seen[0].filename, seen[0].lineno) == (__file__, inspect.getsourcelines(f)[1] + 1)


@pytest.mark.breaks("print", "tensor_value")
def test_a_training_loop_compiles_its_body_once(capture, capsys):
    def train(model, optimizer, batches):
        total = 0.0
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            loss = model(batch).square().mean() * (1 + step / 100)
            loss.backward()
            optimizer.step()
            total += loss.item()
            if step % 10 == 0:
                print(f"{step}: {total:.3f}")
        return total

    def run(function):
        torch.manual_seed(0)
        model = nn.Linear(3, 1)
        total = function(model, torch.optim.Adam(model.parameters()), list(torch.randn(25, 4, 3)))
        return total, capsys.readouterr().out, list(model.parameters())

    assert_same(run(capture(train)), run(train))
    assert len(capture.graphs) == 1 and not capture.fallbacks
    assert [each.kind for each in capture.breaks if not each.is_boundary] == ["tensor_value", "print"]


@pytest.mark.breaks("requested")
def test_layers_that_differ_each_resume_at_a_point_of_their_own(capture):
    class Layer(nn.Linear):
        def forward(self, x):
            jitnb.graph_break()
            return super().forward(x)

    model = nn.Sequential(*[Layer(n, n + 1) for n in range(3, 15)])
    compiled = capture(model)
    for _ in range(2):
        assert_same(compiled(X), model(X))
    assert len(capture.graphs) == 12 and not capture.recompiles and not capture.fallbacks


@pytest.mark.breaks("requested", "varying")
def test_a_growing_list_ends_up_as_a_break_and_not_as_endless_compiles(capture):
    def f(x):
        outs = []
        for _ in range(30):
            outs.append(x * 2)
            x = torch.stack(outs).mean(0)
            jitnb.graph_break()
        return x.sin()

    assert_same(capture(f)(X), f(X))
    assert "varying" in capture.kinds and len(capture.graphs) < 9


@pytest.mark.breaks("live_generator", "outside_iterator", "tensor_value")
def test_a_break_inside_a_context_manager_made_from_a_generator(capture):
    log = []

    @contextlib.contextmanager
    def managed():
        log.append("in")
        try:
            yield
        finally:
            log.append("out")

    def f(x):
        with managed():
            log.append((x * 2).sum().item())
        return x + 1

    assert_same(capture(f)(X), X + 1)
    assert log == ["in", 4.0, "out"] and len(capture.graphs) == 2


@pytest.mark.breaks("live_generator", "outside_iterator")
def test_a_dropped_generator_runs_its_finally_clause(capture):
    def source(log):
        try:
            yield 2
        finally:
            log.append("closed")

    log = []
    assert_same(capture(lambda x: x * next(source(log)))(X), X * 2)
    assert log == ["closed"]


@pytest.mark.breaks("native_call", "requested")
def test_an_object_that_is_no_longer_used_stays_alive_until_the_function_ends(capture):
    log = []

    class Resource:
        def __del__(self):
            log.append("released")

    def f(x):
        _held = Resource()
        jitnb.graph_break()
        jitnb.graph_break()
        log.append("working")
        return x + 1

    capture(f)(X)
    assert log == ["working", "released"]


@pytest.mark.breaks("disabled", "requested")
def test_torchs_own_marks_are_honoured(capture):
    calls = []

    @torch.compiler.assume_constant_result
    def gain():
        calls.append(1)
        return 3

    hidden = torch.compiler.disable(_plus_one)

    def f(x):
        x = hidden(x * gain())
        torch._dynamo.graph_break()
        return x * (2 if torch.compiler.is_compiling() else 0)

    compiled = capture(f)
    compiled(X)
    asked = len(calls)
    assert_same(compiled(X), (X * 3 + 1) * 2)
    assert capture.kinds == ["disabled", "requested"] and len(calls) == asked and not torch.compiler.is_compiling()


@pytest.mark.breaks("limit")
@pytest.mark.falls_back("limit")
def test_deep_recursion_is_left_to_python(capture):
    def down(x, n):
        return x + 1 if n == 0 else down(x, n - 1)

    assert_same(capture(down)(X, limits.INLINING_DEPTH * 2), X + 1)
    assert capture.kinds == ["limit"] and capture.fallbacks[0].kind == "limit"


@pytest.mark.breaks("limit", "tensor_value")
@pytest.mark.falls_back("limit")
def test_a_long_python_loop_after_a_break_is_native_from_the_next_call(capture):
    def f(x):
        total = int(x.sum())
        for i in range(5000):
            total += i
        return x + total

    compiled = capture(f)
    for _ in range(3):
        assert_same(compiled(X), f(X))
    assert capture.breaks[-1].kind == "limit" and capture.breaks[-1].count == 2


def test_a_graph_that_raises_is_redone_with_the_same_random_numbers(capture):
    def f(x, rows):
        noise = torch.rand(3)
        x.add_(1)
        try:
            with torch.no_grad():
                return x[rows] + noise[0]
        except IndexError:
            return noise

    compiled = capture(f)
    for rows in ([0], [7], [1]):
        results = []
        for function in (compiled, f):
            torch.manual_seed(1)
            x = X.clone()
            results.append((function(x, torch.tensor(rows)), x, torch.rand(1), torch.is_grad_enabled()))
        assert_same(*results)
    assert len(capture.graphs) == 1


@pytest.mark.breaks("print")
@pytest.mark.falls_back("limit")
def test_a_long_loop_with_a_break_and_no_tensor_work_is_native_from_the_next_call(capture):
    def f(x):
        total = 0
        for i in range(2 * limits.UNROLLED_PASSES):
            total += i
            if i % 1000 == 0:
                print(end="")
        return x + total

    compiled = capture(f)
    assert_same(compiled(X), f(X))
    hits = sum(each.hits for each in capture.variants)
    assert_same(compiled(X), f(X))
    assert sum(each.hits for each in capture.variants) == hits and capture.fallbacks[0].kind == "limit"


@pytest.mark.parametrize("f", [lambda x: x + sum(range(10**6)), lambda x: x + max([0] * 10**6)])
@pytest.mark.breaks("native_call")
def test_a_huge_container_is_not_traced(capture, f):
    assert_same(capture(f)(X), f(X))
    assert set(capture.kinds) == {"native_call"} and len(capture.graphs) == 1


def test_a_mistake_that_has_been_mended_leaves_no_break(capture):
    def f(x, table):
        with torch.no_grad():
            return x * table["k"] + 1

    compiled = capture(f, fullgraph=True)
    with pytest.raises(KeyError):
        compiled(X, {})
    for _ in range(2):
        assert_same(compiled(X, {"k": 2}), X * 2 + 1)
    assert not capture.breaks and capture.graphs[-1].ops >= 2


@pytest.mark.breaks("disabled")
def test_a_disabled_module_is_still_a_module(capture):
    model = nn.Sequential(nn.Tanh(), jitnb.disable(nn.Linear(3, 3)), nn.Tanh())
    assert_same(capture(model)(X), model(X))
    assert capture.kinds == ["disabled"] and list(model.state_dict()) == ["1.weight", "1.bias"]


@pytest.mark.parametrize("rows", [lambda x: x, lambda x: (x[t] for t in range(len(x)))], ids=["rows", "range"])
@pytest.mark.breaks
def test_a_loop_over_a_length_that_keeps_changing_stops_being_unrolled(capture, rows):
    def f(x):
        h = x[0]
        for row in rows(x):
            h = (h + row).tanh()
        return h

    compiled = capture(f)
    for length in range(2, 16):
        x = torch.randn(length, 3)
        assert_same(compiled(x), f(x))
    assert len(capture.graphs) < 9 and not capture.fallbacks
