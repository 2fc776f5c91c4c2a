"""Recompiles and their budget, cells that are run again, compiled modules, and failures of the compiler itself."""

import copy
import inspect
import io
import pickle
import signal
import threading

import pytest
import torch
from torch import nn

import jitnb
from jitnb.capture import Compiler
from jitnb.capture.bytecode import decoder
from jitnb.errors import Unsupported
from jitnb.journal.units import Change
from tests.capture.harness import run_cell
from tests.comparing import assert_same

X = torch.tensor([1.0, -2.0, 3.0])

CELL = """
import dataclasses, torch
from torch import nn

@dataclasses.dataclass
class Settings:
    gain: int = 2

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.settings = nn.Linear(3, 3), Settings()
    def forward(self, x):
        y = self.layer(x) * self.settings.gain
        print(end="")
        return [y + k for k in range(2)][isinstance(self.settings, Settings)]
"""


@pytest.mark.parametrize("values", [range(1, 101), [0.1 * 0.9**i for i in range(100)]])
def test_a_global_number_that_changes_costs_two_compiles(capture, values):
    cell = run_cell("def f(x): return x * rate", {})
    compiled = capture(cell["f"])
    for cell["rate"] in values:
        assert_same(compiled(X), cell["f"](X))
    (record,) = capture.recompiles
    assert len(capture.graphs) == 2 and (record.call, record.cause) == (2, "input")
    assert record.changes == [Change("rate", repr(values[0]), repr(values[1]))]
    assert record.outcome == "rate is now an input, so other values reuse this."


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2), (False, 4)])
def test_dynamic_says_when_numbers_become_inputs(capture, dynamic, graphs):
    compiled = capture(lambda x, k: x * k, dynamic=dynamic)
    for k in (2, 3, 0, -1):
        assert_same(compiled(X, k), X * k)
    assert len(capture.graphs) == graphs


def test_a_branch_on_a_number_guards_only_its_outcome(capture):
    compiled = capture(lambda x, step: x.sin() if step % 10 == 0 else x.cos())
    for step in range(30):
        assert_same(compiled(X, step), X.sin() if step % 10 == 0 else X.cos())
    assert len(capture.graphs) == 2 and capture.changes == [("step", "0", "1")]


def test_a_change_of_mode_is_told_from_a_change_of_input(capture):
    compiled = capture(lambda x: x * 2)
    compiled(X)
    with torch.no_grad():
        compiled(X)
    compiled(X.double())
    assert [each.cause for each in capture.recompiles] == ["mode", "input"]


@pytest.mark.falls_back("budget")
def test_past_the_budget_new_cases_run_eagerly_and_the_culprit_is_named(capture):
    def f(x, name):
        return getattr(x, name)()

    compiled = capture(f, recompile_limit=3)
    for name in ["sin", "cos", "exp", "abs", "neg", "tanh", "sin"]:
        assert_same(compiled(X, name), f(X, name))
    (fallback,) = capture.fallbacks
    assert len(capture.graphs) == 3 and (fallback.kind, fallback.culprit) == ("budget", "name")
    assert capture.variants[0].hits == 2


@pytest.mark.breaks("print")
def test_running_a_cell_again_compiles_nothing_and_moves_the_report(capture):
    namespace = {}
    for run in range(50):
        net = run_cell("# a comment\n" * run + CELL, namespace, f"<cell {run}>")["Net"]
        eager, net.forward = net.forward, capture(net.forward)
        model = net()
        assert_same(model(X), eager(model, X))
    assert len(capture.graphs) == 2 and not capture.recompiles
    assert (capture.breaks[0].origin.file, capture.breaks[0].origin.line) == ("<cell 49>", 15 + 49)


@pytest.mark.breaks("print")
def test_an_object_of_an_earlier_class_is_no_instance_of_the_new_one(capture):
    namespace = run_cell(CELL, {})
    model = namespace["Net"]()
    compiled = capture(model)
    compiled(X)
    run_cell(CELL, namespace)
    assert_same(compiled(X), model(X))


def test_edits_spend_no_budget_and_undoing_one_compiles_nothing(capture):
    namespace = run_cell("def f(x): return helper(x) + 1", {})
    compiled = capture(namespace["f"])
    for edit in [*range(50), 3]:
        run_cell(f"def helper(x): return x * {edit}", namespace, f"<cell {edit}>")
        assert_same(compiled(X), X * edit + 1)
    assert len(capture.graphs) == 50 and not capture.fallbacks
    assert {(each.cause, each.changes[0].name) for each in capture.recompiles} == {("edit", "helper")}


def test_would_recompile_answers_without_running(capture):
    log = []
    compiled = capture(lambda x, k: log.append(1) or x * k)
    compiled(X, 2)
    ask = capture.compiler.would_recompile
    assert ask(compiled, X, 2) == [] and ask(compiled, X, 3) == [Change("k", "2", "3")] and log == [1]


def test_reset_forgets_the_code_of_functions_that_are_still_in_use(capture):
    compiled = capture(lambda x: x + 1)
    compiled(X)
    capture.compiler.reset()
    capture.journal.clear()
    compiled(X)
    assert len(capture.graphs) == 1 and capture.journal.units[0].calls == 1


def test_a_compiled_function_looks_like_the_original(capture):
    def f(x, k=2):
        """Scale."""
        return x * k

    compiled = capture(f)
    assert (compiled.__name__, compiled.__doc__, inspect.signature(compiled)) == ("f", "Scale.", inspect.signature(f))
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        compiled()
    assert_same(capture(lambda x: compiled(x, k=3) + 1, fullgraph=True)(X), X * 3 + 1)


def test_a_compiled_module_shares_its_state_and_can_be_copied_and_saved(capture):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    compiled, x = capture(model, fullgraph=True), torch.randn(4, 3)
    assert isinstance(compiled, nn.Sequential) and list(compiled.state_dict()) == list(model.state_dict())
    assert type(model) is nn.Sequential and compiled[0].weight is model[0].weight
    compiled.eval()
    duplicate = copy.deepcopy(compiled)
    for each in (compiled, duplicate, compiled.forward, pickle.loads(pickle.dumps(compiled))):
        assert_same(each(x), model(x))
    assert_same(compiled[:1](x), model[0](x))
    assert not model.training and duplicate[0].weight is not model[0].weight and capture.journal.units[0].calls == 3


@pytest.mark.parametrize("target", [3, nn.Linear])
def test_only_functions_and_modules_can_be_compiled(capture, target):
    with pytest.raises(TypeError, match="jitnb.compile takes"):
        capture(target)
    with pytest.raises(TypeError, match="jitnb.disable takes"):
        jitnb.disable(target)


@pytest.mark.breaks("tensor_value")
def test_threads_share_compiled_code(capture):
    compiled, results = capture(lambda x: x * x.sum().tolist()), []
    threads = [threading.Thread(target=lambda: results.extend(compiled(X) for _ in range(50))) for _ in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert_same(results, [X * 2] * 200)
    assert len(capture.graphs) == 2


def _with_backend(capture, compile_graph):
    capture.compiler = Compiler(compile_graph, capture.journal)
    log = []

    def f(x):
        log.append(len(log))
        print(end="")
        return x + 1

    return capture(f), log


def _raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("backend", [_raising(KeyError("oops")), lambda *_: _raising(KeyError("oops"))])
@pytest.mark.breaks("print")
@pytest.mark.falls_back("bug")
def test_a_bug_runs_eagerly_and_says_so_once_unless_strict(capture, monkeypatch, capsys, backend):
    with pytest.raises(KeyError, match="oops"):
        _with_backend(capture, backend)[0](X)
    monkeypatch.setenv("JITNB_STRICT", "0")
    compiled, log = _with_backend(capture, backend)
    for _ in range(3):
        assert_same(compiled(X), X + 1)
    assert log == [0, 1, 2] and [each.kind for each in capture.fallbacks] == ["bug"]
    assert capsys.readouterr().err.count("oops") == 1


@pytest.mark.breaks("print")
@pytest.mark.falls_back("unsupported")
def test_a_graph_that_the_back_end_declines_runs_as_it_is(capture):
    assert_same(_with_backend(capture, _raising(Unsupported("too odd")))[0](X), X + 1)
    assert [(each.kind, each.reason) for each in capture.fallbacks] == [("unsupported", "too odd")]


@pytest.mark.falls_back("unsupported")
def test_an_unknown_python_runs_eagerly_with_one_message(capture, monkeypatch, capsys):
    monkeypatch.setattr(decoder, "IS_SUPPORTED", False)
    compiled = capture(lambda x: x + 1)
    assert_same([compiled(X), compiled(X)], [X + 1] * 2)
    assert capsys.readouterr().err.count("does not know the bytecode") == 1 and not capture.graphs


@pytest.mark.falls_back("unsupported")
def test_under_a_transform_the_function_runs_eagerly(capture):
    compiled = capture(lambda x: x.sin().sum())
    compiled(X)
    assert_same(torch.func.grad(compiled)(X), X.cos())
    assert capture.fallbacks[0].kind == "unsupported"


def test_a_compiled_module_follows_its_original_into_another_class(capture):
    lazy, layer = capture(nn.LazyLinear(2)), nn.Linear(3, 2)
    lazy(X)
    compiled = nn.utils.parametrizations.weight_norm(capture(layer))
    assert_same([compiled(X), compiled.forward(X), compiled.weight], [layer(X), layer(X), layer.weight])
    assert_same(capture(lambda x: compiled(x) + isinstance(lazy, nn.Linear), fullgraph=True)(X), layer(X) + 1)
    assert lazy.__class__ is nn.Linear


@pytest.mark.parametrize("when", ["compiling", "running"])
@pytest.mark.breaks("requested")
def test_an_interrupt_passes_through_the_users_with_and_try_blocks(capture, when):
    interrupt = _raising(KeyboardInterrupt())
    capture.compiler = Compiler(interrupt if when == "compiling" else lambda *_: interrupt, capture.journal)

    def f(x):
        try:
            with torch.no_grad():
                for _ in range(3):
                    jitnb.graph_break()
                    x = x + 1
        except KeyboardInterrupt:
            return torch.is_grad_enabled()

    assert capture(f)(X) is True and torch.is_grad_enabled()


def test_an_interrupt_inside_torch_waits_for_our_own_code(capture, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    reached = []

    @torch.no_grad()  # which puts a frame of torch's under this one
    def backend(graph, *_):
        signal.raise_signal(signal.SIGINT)
        reached.append("the end of the foreign code")
        return graph.module.forward

    handler, capture.compiler = signal.getsignal(signal.SIGINT), Compiler(backend, capture.journal)
    with pytest.raises(KeyboardInterrupt):
        capture(lambda x: x + 1)(X)
    assert reached and signal.getsignal(signal.SIGINT) is handler


def test_an_interrupt_that_is_swallowed_while_compiling_is_raised_again(capture, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def backend(graph, *_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            return graph.module.forward

    capture.compiler = Compiler(backend, capture.journal)
    with pytest.raises(KeyboardInterrupt):
        capture(lambda x: x + 1)(X)


def test_a_deep_copy_of_a_module_with_a_compiled_forward_uses_its_own_weights(capture):
    model = nn.Linear(3, 2)
    model.forward = capture(model.forward)
    duplicate = copy.deepcopy(model)
    nn.init.zeros_(duplicate.weight)
    assert_same([model(X), duplicate(X)], [nn.Linear.forward(model, X), duplicate.bias + 0])
    assert len(capture.graphs) == 1 and capture.compiler.unit_of(model) is capture.journal.units[0]


def test_an_enumeration_that_is_defined_again_compiles_nothing_unless_it_differs(capture):
    cell = """
import enum
class Mode(enum.Enum):
    ON, OFF = {}, 0
    def gain(self): return self.value * 2
def f(x, mode): return x * (mode.gain() if mode is Mode.ON else -1), (Mode.OFF, mode)
"""
    namespace, members = {}, []
    for value, graphs in ((1, 1), (1, 1), (1, 1), (5, 2)):
        run_cell(cell.format(value), namespace)
        members.append(namespace["Mode"].ON)
        compiled = capture(namespace["f"])
        assert_same(compiled(X, members[-1]), namespace["f"](X, members[-1]))
        assert len(capture.graphs) == graphs
    run_cell(cell.format(5), namespace)
    assert_same(compiled(X, members[-1]), namespace["f"](X, members[-1]))  # a member of the earlier class


@pytest.mark.breaks("disabled")
def test_a_disabled_modules_forward_is_not_traced(capture):
    model = jitnb.disable(nn.Linear(3, 2))
    assert_same(capture(lambda x: model.forward(x) + model(x))(X), model(X) * 2)
    assert set(capture.kinds) == {"disabled"}


def test_a_compiled_modules_forward_follows_its_class(capture):
    class Net(nn.Module):
        def forward(self, x):
            return x + 1

    compiled = capture(Net())
    before = compiled.forward(X)
    Net.forward = lambda self, x: x * 3
    assert_same([before, compiled.forward(X), compiled(X)], [X + 1, X * 3, X * 3])
    assert len(capture.graphs) == 3


def test_a_pickler_that_stores_code_is_given_the_original(capture, monkeypatch):
    stored = []

    class ByValue(pickle._Pickler):
        dispatch = pickle._Pickler.dispatch | {type(run_cell): lambda self, f: stored.append(f) or self.save(None)}

    compiled = capture(run_cell)
    monkeypatch.setattr("tests.capture.harness.run_cell", compiled)  # as a decorator leaves it
    ByValue(io.BytesIO()).dump(compiled)
    assert stored == [compiled.__wrapped__] and pickle.loads(pickle._dumps(compiled)) is compiled
