"""A repeated block is compiled once, and blocks that differ in any way still give eager's results."""

import copy

import pytest
import torch
from torch import nn

import jitnb
from jitnb.capture import limits
from tests.capture.harness import assert_same

X = torch.tensor([[1.0, -2.0, 3.0]], requires_grad=True)  # like the input of every layer after the first


class Block(nn.Module):
    def __init__(self, act="tanh"):
        super().__init__()
        self.layer, self.act = nn.Linear(3, 3), act

    def forward(self, x):
        return x + getattr(self.layer(x), self.act)()


def _marked(**settings):
    return type("Block", (Block,), {"forward": jitnb.region(Block.forward, **settings)})


def _reuse(capture):
    return [each.reused for each in capture.journal.units[0].regions]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_layers_share_one_graph_and_each_gets_its_own_gradient(capture, fullgraph):
    block = _marked()
    model = nn.Sequential(*[block() for _ in range(12)])
    eager, compiled = copy.deepcopy(model), capture(model, fullgraph=fullgraph)
    for _ in range(2):
        for each in (compiled, eager):
            each(X).sum().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
    assert len(capture.graphs) == 1 and _reuse(capture) == [False] + [True] * 11
    assert not (capture.breaks or capture.recompiles or capture.fallbacks)


def test_a_layer_that_differs_gets_its_own_version_and_the_report_says_why(capture):
    block = _marked()
    model = nn.Sequential(block(), block("sin"), block(), block("sin"))
    assert_same(capture(model)(X), model(X))
    assert _reuse(capture) == [False, False, True, True] and not capture.recompiles
    assert capture.journal.units[0].regions[1].reason == "self.act is 'sin', not 'tanh'"


def test_duplicates_closures_constant_types_and_containers_are_told_apart(capture):
    subtract, scale = jitnb.region(lambda a, b: [a - b]), jitnb.region(lambda x, k: x * k)
    by = [*map(lambda k: jitnb.region(lambda x: x * k), (2, 3))]

    def f(x, y, n):
        return subtract(x, x), subtract(x, y), by[0](x), by[1](x), scale(n, 1), scale(n, 1.0)

    args = X, X * 5, torch.arange(3)
    assert_same(capture(f)(*args), f(*args))


def test_a_body_may_break_write_to_its_inputs_and_raise(capture):
    log = []

    @jitnb.region
    def body(x, rows):
        log.append(x.add_(1).sum().item())
        return x[0, rows]

    def f(x):
        try:
            return [body(x, torch.tensor([row])) for row in (0, 1, 9)]
        except IndexError:
            return x

    assert_same(capture(f)(X.detach().clone()), f(X.detach().clone()))
    assert log == [5.0, 8.0, 11.0] * 2 and capture.kinds == ["tensor_value"]


def test_past_max_reuse_entries_calls_are_inlined(capture):
    block = _marked(max_reuse_entries=1)
    model = nn.Sequential(block(), block("sin"), block())
    compiled = capture(model)
    for _ in range(3):
        assert_same(compiled(X), model(X))
    assert "inlined" in capture.journal.units[0].regions[1].reason
    assert len(capture.graphs) == 2 and _reuse(capture)[:3] == [False, False, True] and not capture.fallbacks


def test_a_reuse_hash_that_is_too_coarse_is_reported_and_harmless(capture):
    block = _marked(reuse_hash_fn=lambda self, x: 0)
    model = nn.Sequential(block(), block("sin"))
    assert_same(capture(model)(X), model(X))
    assert "reuse_hash_fn" in capture.journal.units[0].regions[1].reason
    with pytest.raises(TypeError, match="must return an int"):
        capture(nn.Sequential(_marked(reuse_hash_fn=lambda self, x: "key")()))(X)


def test_a_region_has_options_of_its_own():
    seen = []
    body = jitnb.region(lambda x: x.sin(), backend=lambda graph, inputs: seen.append(graph) or graph.forward)
    assert_same(jitnb.compile(lambda x: body(body(x + 1)) * 2, backend="eager")(X), (X + 1).sin().sin() * 2)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"function": 3}, "takes a function"),
        ({"max_reuse_entries": 0}, "positive"),
        ({"reuse_hash_fn": 1}, "must be a function"),
        ({"speed": 1}, "no option 'speed'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jitnb.region(**settings)


@pytest.mark.parametrize(("threshold", "fullgraph", "calls"), [(1, False, 8), (10**6, False, 0), (1, True, 0)])
def test_large_repeated_blocks_are_regions_by_themselves(capture, monkeypatch, threshold, fullgraph, calls):
    monkeypatch.setattr(limits, "MULTIPLICATIONS_WORTH_A_REGION", threshold)
    model = nn.Sequential(*[Block() for _ in range(8)])
    assert_same(capture(model, fullgraph=fullgraph)(X), model(X))
    assert len(capture.graphs) == 1 and len(_reuse(capture)) == calls and not capture.breaks


def test_a_region_is_inlined_while_a_generator_is_half_run(capture):
    body = jitnb.region(lambda x: x.sin())

    def f(x):
        for k in (each for each in (1, 2)):
            x = body(x * k)
        return x

    assert_same(capture(f, fullgraph=True)(X), f(X))
    assert len(capture.graphs) == 1
