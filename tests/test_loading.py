"""A first result imports only what it needs, and leaves torch and Python as they were."""

import builtins
import dataclasses
import math
import os
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental import symbolic_shapes

import jitnb
from jitnb import fixed_sizes, loading
from jitnb.deferred import unloaded_class
from jitnb.torch_private import ShapeEnv

SCRIPT = """
import builtins, dataclasses, sys
import torch, torch.nn.functional as F
from torch._library.simple_registry import GenericTorchDispatchRuleHolder as Rules

state = lambda: (builtins.__import__, Rules.find, set(vars(dataclasses)))
before, is_warm = state(), sys.argv[1] == "warm"
import jitnb

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU())

def loss(x):
    y = net(x).flatten(2).roll(1, 2)
    return (y[:, 0] @ y[:, 1].t() + torch.arange(len(x)) * torch.tensor([2])).double().logsumexp(1).mean()

def agree(x):
    got, want = (torch.autograd.grad(f(x), net[0].weight)[0] for f in (compiled, loss))
    return (got - want).norm() < 1e-3 * want.norm()

compiled = jitnb.compile(loss)
assert agree(torch.randn(3, 2, 5, 5))
loaded = set(sys.modules)
assert loaded.isdisjoint({"sympy", "torch._dynamo", "torch.distributed.tensor"})
generator = {"jitnb.backends.driver", "jitnb.loops.rules", "jitnb.backends.cpu.nest", "jitnb.backends.triton.emit"}
assert loaded.isdisjoint(generator) if is_warm else loaded > generator
assert state() == before

report = jitnb.report(compiled)
facts = report.to_dict()
assert not facts["breaks"] and not facts["fallbacks"]
kernels = [each for each in facts["kernels"] if each["kind"] == "generated" and each["calls"]]
assert {each["phase"] for each in kernels} == {"forward", "backward"}
if is_warm:  # what was left out is there when it is wanted
    assert "define" in report.listing(kernels[0]["id"], "llvm")
    varying = jitnb.compile(lambda x: x[1:].sum(), dynamic=True)
    assert [varying(torch.ones(n)).item() for n in (5, 9)] == [4, 8]
    assert len(jitnb.report(varying).to_dict()["graphs"]) == 1 and "sympy" in sys.modules
    assert state() == before
    from torch.fx.experimental.symbolic_shapes import guard_or_false
    assert guard_or_false.__module__ == "torch.fx.experimental.symbolic_shapes"
"""


def test_fixed_sizes_need_no_sympy_and_a_hit_needs_no_code_generator(tmp_path):
    env = os.environ | {"JITNB_CACHE_DIR": str(tmp_path), "JITNB_GRAPH_CACHE": "1"}
    for state in ("cold", "warm"):
        done = subprocess.run([sys.executable, "-c", SCRIPT, state], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def calls_of(name, size):
    """Arguments that torch's shape rules might pass to it."""
    if name == "sym_eq":
        return [(size, 5), (size, 4), ((size, 2), [5, 2]), ((size, 2), (5,)), (torch.Size([2]), (3,))]
    if name in ("sym_and", "sym_or"):
        return [(size > 9,), (size > 2, False), (size > 2, True, True), (False, size > 9)]
    if name.startswith(("guard_or", "statically", "expect")):
        return [(size > 1,), (size > 9,)]
    if "symbols" in name or "iterate" in name:
        return [(size,), (torch.ones(2),), ([size, None, 1.5],)]
    return [(size,)]


@pytest.mark.parametrize("name", [name for name in fixed_sizes._ANSWERS if hasattr(symbolic_shapes, name)])
def test_each_stand_in_answers_as_torch_does(name):
    environment = ShapeEnv()
    symbol = environment.create_symbol(5, jitnb.torch_private.NamedSource("n"))
    read = list if name.startswith(("free", "_iterate")) else repr
    for size in (5, environment.create_symintnode(symbol, hint=5)):
        for args in calls_of(name, size):
            assert read(fixed_sizes._STAND_INS[name](*args)) == read(getattr(symbolic_shapes, name)(*args))


def test_a_class_is_imported_only_to_be_used(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("class Thing:\n    LIMIT = 3")
    monkeypatch.syspath_prepend(tmp_path)
    thing = unloaded_class("slow_module", "Thing")
    assert not isinstance(1, thing | None) and not issubclass(int, thing) and "slow_module" not in sys.modules
    assert isinstance(thing(), thing) and thing.LIMIT == 3 and not isinstance(1, thing)
    del sys.modules["slow_module"]


@pytest.mark.breaks("native_call")
@pytest.mark.parametrize("call", ["__import__('math')", "builtins.__import__('math')"])
def test_the_users_code_does_not_see_the_import_hook(monkeypatch, call):
    monkeypatch.setitem(fixed_sizes._SLOW_MODULES, "never_imported", {})  # so that there is a hook
    compiled, x = jitnb.compile(eval(f"lambda x: x * {call}.pi + 1", {"builtins": builtins})), torch.ones(3)
    compiled(x)
    with jitnb.assert_no_recompiles():
        assert compiled(x).equal(x * math.pi + 1)


def test_another_librarys_dataclass_is_made_as_usual_during_an_import():
    make = lambda: dataclasses.make_dataclass("Point", [("x", int)]).__init__.__annotations__
    with loading._methods_from_disk("jitnb.api"):
        during = make()
    assert during == make()


@pytest.mark.falls_back
@pytest.mark.no_kernels
def test_no_more_is_imported_once_the_files_have_changed(monkeypatch):
    compiled, x = jitnb.compile(lambda x: x.sin() + 1), torch.ones(3)
    monkeypatch.setattr(loading, "SOURCE_HASH", "of an older version")
    monkeypatch.delitem(sys.modules, "jitnb.backends.host", raising=False)
    assert compiled(x).equal(x.sin() + 1)
    (fallback,) = jitnb.report(compiled).to_dict()["fallbacks"]
    assert "restart Python" in fallback["reason"]
