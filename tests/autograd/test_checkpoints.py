"""A checkpoint around compiled code, whatever the compiler does between a forward pass and its recomputation."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from torch.utils.flop_counter import FlopCounterMode

import jitnb
from tests.autograd.harness import agree, leaf

OTHER_GRAPH = "a checkpoint's recomputation took another graph, so the first one ran again uncompiled"


def block(x):
    return F.dropout((x @ x).sin(), 0.3).exp().cos() * x


def in_pieces(x):
    y = block(x)
    return block(y * y[y > 0][:99].square().mean())


def nested(x):
    return checkpoint(block, x.sin()[(x > -9).all(1)], use_reentrant=False).tanh()


@contextlib.contextmanager
def forgetting():
    jitnb.reset()
    yield


def eagerly():
    return FlopCounterMode(display=False)


@pytest.mark.breaks
@pytest.mark.falls_back
@pytest.mark.parametrize("function", [block, in_pieces, nested])
@pytest.mark.parametrize(
    ("forward", "backward", "stops_early"),
    [
        (contextlib.nullcontext, contextlib.nullcontext, False),
        (contextlib.nullcontext, forgetting, True),
        (contextlib.nullcontext, eagerly, True),
        (eagerly, contextlib.nullcontext, True),
        (eagerly, contextlib.nullcontext, False),
    ],
)
def test_the_recomputation_takes_another_course(function, forward, backward, stops_early, seen):
    def gradients(function):
        torch.manual_seed(0)
        x = leaf(4, 4)
        function(x)
        with forward(), set_checkpoint_early_stop(stops_early):
            y = checkpoint(lambda x: function(function(x.cos()).sin()), x, use_reentrant=False).sum()
        with backward():
            return [torch.autograd.grad(y, x, retain_graph=True) for _ in range(2)], torch.rand(2)

    jitnb.reset()
    compiled = jitnb.compile(function, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled), gradients(function))
    assert seen.graphs


def test_a_recomputation_by_the_same_graph_is_compiled_and_repeats_its_writes():
    def scenario(compile):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU()).double()
        checkpoint(compile(model), leaf(5, 3), use_reentrant=False).square().sum().backward()
        return model.state_dict(), [parameter.grad for parameter in model.parameters()]

    (graph,) = agree(scenario, "cpu")
    assert not graph.fallbacks


@pytest.mark.falls_back("unsupported")
def test_a_recomputation_by_another_graph_is_reported():
    def scenario(compile):
        x, f = leaf(3), compile(lambda x, base: base ** x.sin())
        return torch.autograd.grad(sum(checkpoint(f, x, base, use_reentrant=False).sum() for base in (2.0, 3.0)), x)

    assert [graph.fallbacks for graph in agree(scenario)] == [[OTHER_GRAPH], []]


def test_a_gradient_taken_inside_the_checkpoint():
    def scenario(compile):
        f, x = compile(block), leaf(3, 3)
        inner = lambda x: f(x * torch.autograd.grad(f(x).sum(), x)[0])
        return torch.autograd.grad(checkpoint(inner, x, use_reentrant=False).sum(), x)

    agree(scenario)


@pytest.mark.falls_back
@pytest.mark.parametrize("mode", [contextlib.nullcontext, eagerly])
def test_what_is_saved_is_let_go(mode):
    storages = []

    def watching(graph, inputs):
        def run(*inputs):
            results = graph(*inputs)
            storages.extend(weakref.ref(each.untyped_storage()) for each in results[1:])
            return results

        return run

    def f(x):
        hidden = x @ x
        if mode is eagerly:
            storages.append(weakref.ref(hidden.untyped_storage()))
        return hidden.sin()

    with mode():
        y = checkpoint(jitnb.aot_function(f, watching), leaf(3, 3), use_reentrant=False)
    assert y.requires_grad and [storage() for storage in storages] == [None]


class Noting(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.ending, self.log, self.average = ending, [], torch.zeros(3, 3).double()

    def forward(self, x):
        self.log.append("start")
        return self.ending(self, block(x))


def appending(self, y):
    self.log.append("end")
    return y * 2


def averaging(self, y):
    self.average.lerp_(y.detach(), 0.5)
    return y


def after_a_break(self, y):
    self.log.append(y.tolist())
    return y + 1


def after_a_break_and_more_work(self, y):
    try:
        y = y * max(y.flatten().tolist())
        return appending(self, y.sin())
    finally:
        self.log.append("finally")


def before_more_work(self, y):
    return appending(self, averaging(self, y)).sin()


@pytest.mark.parametrize(("stops_early", "backend"), [(True, "check"), (True, "eager"), (False, "check")])
@pytest.mark.parametrize(
    ("ending", "is_eager"),
    [(appending, 1), (averaging, 1), (after_a_break, 0), (after_a_break_and_more_work, 1), (before_more_work, 0)],
)
@pytest.mark.breaks
@pytest.mark.falls_back
def test_side_effects_are_repeated_as_far_as_in_eager(ending, is_eager, stops_early, backend):
    def scenario(compile):
        model, x = Noting(ending), leaf(3, 3)
        compiled = compile(model)
        for _ in range(2):
            with set_checkpoint_early_stop(stops_early):
                checkpoint(compiled, x, use_reentrant=False).sum().backward()
        return x.grad, model.average, [len(entry) for entry in model.log]

    reasons = [reason for graph in agree(scenario, backend, fullgraph=False) for reason in graph.fallbacks]
    assert any("ends in a side effect" in reason for reason in reasons) == (is_eager and stops_early)


@pytest.mark.falls_back("unsupported")
def test_a_hook_on_the_last_of_several_blocks_fires_once():
    def scenario(compile):
        model, seen = nn.Sequential(*(Noting(before_more_work) for _ in range(8))), []
        model[-1].register_forward_hook(lambda module, args, result: seen.append(result.detach()))
        x = leaf(3, 3)
        checkpoint(compile(model), x * 0.1, use_reentrant=False).sum().backward()
        return x.grad, seen, [len(each.log) for each in model]

    agree(scenario, fullgraph=False)
