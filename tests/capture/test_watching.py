"""The modules and optimizers that native calls run are compiled, and torch is left as it was."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.checkpoint import checkpoint

import jitnb
from jitnb import api
from jitnb.capture.running.diversions import calls_diverted
from jitnb.journal.timesheet import Activity, doing
from jitnb.options import Options

X = torch.linspace(-1, 1, 12).view(3, 4)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def watched(function, *args):
    jitnb.reset()
    with calls_diverted(), doing(Activity(None, api.COMPILER.watch(Options()))):
        return function(*args)


def compiled_units():
    return {row["name"]: row["calls"] for row in jitnb.report().to_dict()["functions"] if row["graphs"]}


def test_instances_of_one_structure_share_code_and_nothing_stays_patched():
    before = dict(vars(nn.Module)), optimizers._global_optimizer_pre_hooks
    first, second = network(), network()
    got = watched(lambda: (first(X), second(X)))
    torch.testing.assert_close(got, (first(X), second(X)))
    assert compiled_units() == {"Sequential": 2} and len(jitnb.report().to_dict()["graphs"]) == 1
    assert dict(vars(nn.Module)) == before[0] and optimizers._global_optimizer_pre_hooks is before[1]


def test_another_thread_and_a_disabled_function_are_left_alone():
    model = network()

    def run():
        thread = threading.Thread(target=model, args=(X,))
        thread.start()
        thread.join()
        jitnb.disable(lambda: model(X))()
        model(X)

    watched(run)
    assert compiled_units() == {"Sequential": 1}


@pytest.mark.breaks("unsupported_code")
def test_the_children_of_a_module_that_cannot_be_traced_are_compiled():
    class Opaque(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = network()

        def forward(self, x):
            return eval("self.inner(x)")

    model = Opaque()
    jitnb.reset()
    compiled = jitnb.compile(model)
    for _ in range(3):
        torch.testing.assert_close(compiled(X), model(X))
    assert [(row["name"], row["graphs"], row["calls"]) for row in jitnb.report(compiled).to_dict()["functions"]] == [
        ("Opaque", 0, 3),
        ("Sequential", 1, 3),
    ]
    assert nn.Module._compiled_call_impl is None


def test_a_class_with_its_own_call_runs_it_once():
    calls = []

    class Counting(nn.Linear):
        def __call__(self, x):
            calls.append(x)
            return super().__call__(x) * 2

    model = Counting(4, 4)
    torch.testing.assert_close(watched(model, X), model(X))
    assert len(calls) == 2 and compiled_units() == {"Counting": 1}


def test_other_tools_see_the_module_as_it_is():
    model, x = network(), X.clone().requires_grad_()

    def run():
        assert len(torch.fx.symbolic_trace(model).graph.nodes) == 4
        assert "tanh" in str(torch.jit.trace(model, X, check_trace=False).inlined_graph)
        torch.func.vmap(model)(X)
        return checkpoint(model, x, use_reentrant=False)

    y = watched(run)
    assert not compiled_units()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(model(x).sum(), x))


@pytest.mark.parametrize("with_closure", [False, True])
def test_an_optimizers_step_is_fused_and_its_closure_runs_once(with_closure):
    def train(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        scheduler, losses = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []

        def closure():
            optimizer.zero_grad()
            losses.append(model(X).square().sum())
            losses[-1].backward()
            return losses[-1]

        for _ in range(3):
            assert optimizer.step(closure=closure) is losses[-1] if with_closure else closure() and not optimizer.step()
            scheduler.step()
        return losses, list(model.parameters()), optimizer.state_dict()["state"]

    model = network()
    torch.testing.assert_close(watched(train, copy.deepcopy(model)), train(model))
    assert compiled_units() == {"Sequential": 3, "AdamW.step": 3}
