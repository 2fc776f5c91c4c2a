import gc
import subprocess
import sys

import pytest
import torch
from torch import nn

import jitnb


def test_every_public_name_exists():
    assert all(callable(getattr(jitnb, name)) for name in jitnb.__all__)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "inductor"}, "backend is 'inductor', which is neither a callable nor one of auto, cpu"),
        ({"dynamic": "yes"}, "dynamic must be True, False or None"),
        ({"memory_budget": 2}, "memory_budget must be a number from 0 to 1"),
        ({"recompile_limit": 0}, "recompile_limit must be a whole number"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        jitnb.compile(**options)


def test_a_callable_backend_gets_the_captured_graph():
    seen = []

    @jitnb.compile(backend=lambda graph, inputs: seen.append(graph) or graph)
    def double(x):
        return x * 2

    assert double(torch.ones(1)) == 2
    assert [type(graph).__mro__[1] for graph in seen] == [torch.fx.GraphModule]


def test_what_a_callable_backend_raises_reaches_its_author(monkeypatch):
    monkeypatch.delenv("JITNB_STRICT")
    with pytest.raises(ZeroDivisionError):
        jitnb.compile(lambda x: x.sin() - 5, backend=lambda graph, inputs: 1 / 0)(torch.ones(2))


def test_a_compiled_module_shares_its_parameters():
    model = nn.Linear(3, 2)
    compiled, x = jitnb.compile(model), torch.randn(4, 3)
    torch.testing.assert_close(compiled(x), model(x))
    assert compiled.weight is model.weight and list(compiled.state_dict()) == list(model.state_dict())
    assert jitnb.report(compiled).to_dict()["graphs"]
    with pytest.raises(ValueError, match="Linear is not compiled"):
        jitnb.report(model)


def test_assert_no_recompiles_says_what_changed():
    scale = jitnb.compile(lambda x, k: x * k)
    with jitnb.assert_no_recompiles():
        scale(torch.ones(2), 1)
        scale(torch.ones(2), 1)
    with pytest.raises(AssertionError, match="k changed 1 -> 2"), jitnb.assert_no_recompiles():
        scale(torch.ones(2), 2)


def test_it_is_a_backend_of_torch_compile():
    from jitnb.peer import compile_for_dynamo

    model, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh()), torch.randn(4, 3)
    jitnb.reset()
    compiled = torch.compile(model, backend=compile_for_dynamo)
    for x in (torch.randn(4, 3), torch.randn(5, 3), torch.randn(6, 3)):
        got, want = (torch.autograd.grad(f(x).sum(), list(model.parameters())) for f in (compiled, model))
        torch.testing.assert_close(got, want)
    assert {"forward", "backward"} <= {k["phase"] for k in jitnb.report().to_dict()["kernels"] if k["calls"]}
    # torch.compile has now patched nn.Module.__init__, for the rest of the process.
    torch.testing.assert_close(jitnb.compile(lambda x: nn.Tanh()(x), fullgraph=True)(x), x.tanh())


@pytest.mark.breaks("native_call")
@pytest.mark.parametrize("original", [nn.Tanh(), lambda x: x.tanh()])
def test_what_torch_compile_has_compiled_is_left_to_it(original):
    jitnb.reset()
    theirs, x = torch.compile(original, backend="eager", fullgraph=True), torch.randn(3)
    ours = jitnb.compile(lambda x: theirs(x) * 2)
    torch.testing.assert_close(ours(x), x.tanh() * 2)
    (found,) = jitnb.report(ours).to_dict()["breaks"]
    assert "is compiled by torch.compile" in found["reason"]


def test_torch_compile_sees_the_original_of_a_compiled_function():
    operators, x = [], torch.randn(3)

    def backend(graph, _inputs):
        operators.extend(node.target for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    ours = jitnb.compile(lambda x: x.sin().cos())
    torch.testing.assert_close(torch.compile(ours, backend=backend, fullgraph=True)(x), ours(x))
    assert operators == ["sin", "cos"] and len(jitnb.report(ours).to_dict()["graphs"]) == 1


@pytest.mark.breaks("tensor_value")
def test_a_break_that_was_edited_away_leaves_the_report():
    namespace = {}
    for body, breaks in (("x * x.sum().tolist()", 1), ("x * x.sum()", 0)):
        exec(f"def scale(x): return {body}", namespace)
        compiled = jitnb.compile(namespace["scale"])
        compiled(torch.ones(2))
        assert len(jitnb.report(compiled).to_dict()["breaks"]) == breaks


def test_a_compile_leaves_the_garbage_collectors_settings_as_they_were():
    before = gc.get_threshold()
    jitnb.compile(lambda x: x.cos().sum() * 7)(torch.ones(3, requires_grad=True)).backward()
    assert gc.get_threshold() == before and max(before) < 1 << 30 and gc.isenabled()


@pytest.mark.parametrize("setting", ["", "gc.disable()", "gc.freeze()"])
def test_loading_the_compiler_leaves_the_collector_as_it_was_and_cycles_collectable(setting):
    script = f"""
import gc, weakref, torch
{setting}
before = gc.isenabled(), gc.get_freeze_count() > 10_000
cycle = torch.nn.Identity()
cycle.itself, alive = [cycle], weakref.ref(cycle)
import jitnb
jitnb.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
assert (gc.isenabled(), gc.get_freeze_count() > 10_000) == before
del cycle
gc.collect()
assert alive() is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("rows", [1024, 2])
def test_a_result_that_was_large_when_compiled(rows):
    scaled = jitnb.compile(lambda x: x * 11 + 1, dynamic=True)
    for x in (torch.ones(1024, 1030), torch.ones(rows, 1030)):
        assert torch.equal(scaled(x), x * 11 + 1)


@pytest.mark.breaks("native_call")
def test_a_function_with_the_users_back_end_keeps_it_when_compiled_code_calls_it():
    given, x = [], torch.ones(2)
    inner = jitnb.compile(lambda x: x.sin(), backend=lambda graph, inputs: given.append(graph) or graph.forward)
    torch.testing.assert_close(jitnb.compile(lambda x: inner(x * 2) + 1)(x), (x * 2).sin() + 1)
    assert len(given) == 1
