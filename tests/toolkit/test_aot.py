import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitnb
from tests.autograd.harness import graphs, leaf, saved_bytes

aten = torch.ops.aten


def spy(seen):
    def compiler(graph, inputs):
        seen.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return graph

    return compiler


def test_each_compiler_gets_its_graph_and_the_backward_waits():
    forward, backward, inference = [], [], []
    f = jitnb.aot_function(
        lambda d: {"y": d["x"].sin()}, spy(forward), spy(backward), inference_compiler=spy(inference)
    )
    x = leaf(3)
    with torch.no_grad():
        assert not f({"x": x})["y"].requires_grad
    y = f({"x": x})["y"]
    assert (forward, backward, inference) == ([[aten.sin.default]], [], [[aten.sin.default]])
    y.sum().backward()
    assert backward == [[aten.cos.default, aten.mul.Tensor]]
    torch.testing.assert_close(x.grad, x.cos())


def test_arguments_are_guarded():
    f = jitnb.aot_function(lambda x, k: x * k)
    x = torch.arange(3)
    for k in (2, 5, 5.0):
        torch.testing.assert_close(f(x, k), x * k)


@pytest.mark.falls_back("unsupported")
def test_structure_and_overlap_are_guarded():
    def f(tensors):
        tensors[0].add_(1)
        return sum(tensors), range(2)

    compiled = jitnb.aot_function(f)
    for arguments in (lambda x: [x, x.clone()], lambda x: [x, x[:]], lambda x: (x, x.view(torch.int32), x)):
        (got, extra), (want, _) = (each(arguments(torch.ones(2))) for each in (compiled, f))
        assert torch.equal(got, want) and extra == range(2)
    assert jitnb.report(compiled).to_dict()["graphs"]


def test_compiler_may_take_its_inputs_as_one_list():
    def boxing(graph, inputs):
        run = lambda arguments: graph(*arguments)
        run._boxed_call = True
        return run

    x = leaf(3)
    jitnb.aot_function(lambda x: x.exp().sum(), boxing)(x).backward()
    torch.testing.assert_close(x.grad, x.exp())


@pytest.mark.parametrize("table", [[aten.silu], {aten.silu: lambda x: x * x.sigmoid()}])
def test_decompositions(table):
    seen, x = [], leaf(3)
    torch.testing.assert_close(jitnb.aot_function(F.silu, spy(seen), decompositions=table)(x), F.silu(x))
    assert aten.silu.default not in seen[0] and aten.mul.Tensor in seen[0]


def test_own_partitioner_has_the_draws_saved_for_it():
    jitnb.reset()
    f = lambda x: F.dropout(x @ x, 0.5).sin().sum()
    x, gradients = leaf(4, 4), []
    for fn in (f, jitnb.aot_function(f, partitioner=lambda joint: [])):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(fn(x), x)
    torch.testing.assert_close(*gradients)
    assert saved_bytes(*graphs()) == 16


def test_module_follows_rebound_parameters():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    compiled = jitnb.aot_module(model, "check")
    compiled(x)
    model.weight = nn.Parameter(torch.ones(2, 3))
    compiled(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, x.sum(0).expand(2, 3))
    assert compiled.state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("overrides", [{}, {"fw_compiler": "aot_eager"}])
def test_memory_efficient_fusion(overrides):
    jitnb.reset()
    f = lambda x: x.cos().cos().cos().sum()
    x = leaf(50)
    got = torch.autograd.grad(jitnb.memory_efficient_fusion(f, **overrides)(x), x)
    torch.testing.assert_close(got, torch.autograd.grad(f(x), x))
    assert saved_bytes(*graphs()) == x.nbytes < graphs()[0].eager_saved_bytes  # a copy of x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jitnb.aot_function(torch.sin, "cpu"), ValueError, "one of aot_eager"),
        (lambda: jitnb.aot_module(torch.sin), TypeError, "takes an nn.Module"),
        (lambda: jitnb.aot_function(torch.sin, decompositions=[torch.sin]), TypeError, "takes operators"),
        (lambda: jitnb.aot_function(torch.sin, decompositions=[aten.mm]), ValueError, "no decomposition of aten.mm"),
        (lambda: jitnb.aot_function(lambda x: x + 1, lambda *_: None)(leaf(1)), TypeError, "must return a callable"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def failing(*args):
    raise LookupError("mine")


@pytest.mark.parametrize(
    "options",
    [
        {"fw_compiler": failing},
        {"bw_compiler": failing},
        {"fw_compiler": lambda graph, inputs: failing},
        {"bw_compiler": lambda graph, inputs: failing},
        {"decompositions": {aten.sin: failing}},
        {"partitioner": failing},
    ],
)
def test_an_exception_in_the_users_compiler_is_theirs(options, monkeypatch, capsys):
    monkeypatch.setenv("JITNB_STRICT", "0")
    f = jitnb.aot_function(lambda x: x.sin().sum(), **options)
    for _ in range(2):
        with pytest.raises(LookupError, match="mine"):
            f(leaf(3)).backward()
    assert not jitnb.report(f).to_dict()["fallbacks"] and not capsys.readouterr().err
