"""Sizes that can be seen to vary are symbols from the first compile, and a large model's prompt runs in Python."""

import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jitnb
from jitnb.capture import limits, policy


def run_as_a_cell(source, **variables):
    namespace = {"f": jitnb.compile(lambda x, y: (x.exp().sum(1) + y).sum(), backend="eager"), **variables}
    exec(source, namespace)
    return [guard["text"] for guard in jitnb.report().to_dict()["guards"] if "shape" in guard["text"]]


@pytest.fixture(autouse=True)
def forget():
    jitnb.reset()


def count_graphs():
    return len(jitnb.report().to_dict()["graphs"])


@pytest.mark.parametrize(("rows", "shape"), [((5, 6, 7), "(n, 3)"), ((5, 5, 5), "(5, 3)")])
def test_a_loop_over_a_list_shows_which_sizes_will_vary(rows, shape):
    guards = run_as_a_cell("for x, y in data: f(x, y)", data=[(torch.ones(n, 3), torch.ones(n)) for n in rows])
    assert count_graphs() == 1 and shape in guards[0]


@pytest.mark.parametrize(
    ("length", "drop_last", "shape"), [(10, False, "(n, 3)"), (8, False, "(4, 3)"), (10, True, "(4, 3)")]
)
def test_a_loader_shows_whether_its_last_batch_is_short(length, drop_last, shape):
    data = DataLoader(TensorDataset(torch.ones(length, 3), torch.ones(length)), 4, drop_last=drop_last)
    guards = run_as_a_cell("for i, (x, y) in enumerate(data): f(x, y)", data=data)
    assert count_graphs() == 1 and shape in guards[0]


@pytest.mark.parametrize(("length", "shape"), [(10, "(n, 3)"), (8, "(4, 3)")])
@pytest.mark.parametrize(
    "source", ["for i in range(0, len(x), 4): f(x[i : i + 4], x[i : i + 4, 0])", "for b in x.split(4): f(b, b[:, 0])"]
)
def test_so_does_a_loop_over_slices(source, length, shape):
    guards = run_as_a_cell(source, x=torch.ones(length, 3))
    assert count_graphs() == 1 and shape in guards[0]


def test_batches_that_are_padded_to_their_longest_row_compile_once():
    f = jitnb.compile(lambda ids, mask: (ids * mask).sum(1))
    for lengths in ([3, 5, 2], [7, 2, 2], [4, 1]):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        assert f(ids=torch.ones(mask.shape), mask=mask).tolist() == lengths
    assert count_graphs() == 1


def test_a_wrong_guess_costs_a_compile_and_nothing_else():
    f = jitnb.compile(lambda x, y: x.sum() + y.sum())
    for n, m in ((4, 4), (5, 5), (6, 9), (1, 0)):
        assert f(torch.ones(n), torch.ones(m)) == n + m


def test_looking_runs_none_of_the_users_code():
    class Touchy(list):
        def __getattribute__(self, name):
            pytest.fail(name)

        __iter__ = __len__ = __getitem__ = lambda *args: pytest.fail("looked into")
        __dict__ = property(lambda self: pytest.fail("__dict__"))

    assert jitnb.compile(lambda x, other: x + 1)(torch.ones(3), Touchy([1])).sum() == 6


class Layer(nn.Linear):
    def forward(self, x, cache):
        past = cache.layers[self.index]
        past.keys = super().forward(x) if past.keys is None else torch.cat([past.keys, super().forward(x)], 1)
        past.seen += x.shape[1]
        return (x + past.keys.sum(1, keepdim=True) / past.seen).tanh()


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer(3, 3) for _ in range(4))
        for index, layer in enumerate(self.layers):
            layer.index = index

    def forward(self, x, cache):
        for layer in self.layers:
            x = layer(x, cache)
        return x.mean(1, keepdim=True)


@torch.no_grad()
def generate(model, file=__file__, length=5, dtype=torch.float32):
    cache = types.SimpleNamespace(layers=[types.SimpleNamespace(keys=None, seen=0) for _ in range(4)])
    namespace = {"model": model, "cache": cache, "x": torch.linspace(0, 1, 3 * length, dtype=dtype).view(1, length, 3)}
    exec(compile("for _ in range(6): x = model(x, cache)", file, "exec"), namespace)
    return namespace["x"], [each.keys for each in cache.layers]


def test_a_cache_that_appears_after_a_prompt_is_expected_to_grow():
    model = Decoder()
    torch.testing.assert_close(generate(jitnb.compile(model)), generate(model))
    assert count_graphs() == 2


@pytest.mark.falls_back("limit")
def test_a_librarys_large_model_compiles_one_block_and_not_for_its_prompt(monkeypatch):
    monkeypatch.setattr(limits, "WEIGHTS_OF_A_LARGE_MODEL", 10)
    monkeypatch.setattr(limits, "MULTIPLICATIONS_WORTH_A_REGION", 1)
    model = Decoder()
    torch.testing.assert_close(generate(jitnb.compile(model), "/site-packages/driver.py"), generate(model))
    facts = jitnb.report().to_dict()
    assert [graph["calls"] for graph in facts["graphs"]] == [20, 5] and not facts["recompiles"]
    assert "a short prompt" in facts["fallbacks"][0]["reason"]


@pytest.mark.falls_back("limit")
def test_a_prompt_that_ran_eagerly_does_so_every_time(monkeypatch):
    monkeypatch.setattr(limits, "WEIGHTS_OF_A_LARGE_MODEL", 10)
    compiled = jitnb.compile(Decoder())
    first, *later = (generate(compiled, "/site-packages/driver.py") for _ in range(3))
    for result in later:
        torch.testing.assert_close(result, first, rtol=0, atol=0)
    assert [graph["calls"] for graph in jitnb.report().to_dict()["graphs"]] == [15]


@pytest.mark.falls_back("limit")
def test_a_prompts_half_precision_layers_are_compiled_once_for_every_length(monkeypatch):
    monkeypatch.setattr(limits, "WEIGHTS_OF_A_LARGE_MODEL", 10)
    monkeypatch.setattr(limits, "WEIGHTS_OF_A_SLOW_LAYER", 9)
    model = Decoder().bfloat16()
    model.last = nn.Linear(3, 3).bfloat16()
    model.register_forward_hook(lambda self, args, result: self.last(result))
    for layer in model.layers:
        layer.inner = nn.Linear(3, 3).bfloat16()
        layer.register_forward_pre_hook(lambda self, args: (self.inner(args[0]), args[1]))
    compiled = jitnb.compile(model)
    for length in (5, 7, 5):
        got, want = (generate(each, "/site-packages/driver.py", length, torch.bfloat16) for each in (compiled, model))
        torch.testing.assert_close(got, want)
    graphs = jitnb.report().to_dict()["graphs"]
    assert [each["calls"] for each in graphs if each["name"].startswith("Linear")] == [12, 3]  # long rows, and one row


def test_a_librarys_other_calls_are_compiled_at_once_and_for_texts_of_any_length(monkeypatch):
    monkeypatch.setattr(limits, "WEIGHTS_OF_A_LARGE_MODEL", 10)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Tanh())
    namespace = {"model": jitnb.compile(model)}
    for length in (5, 7):
        namespace["ids"] = ids = torch.arange(length)[None]
        with torch.no_grad():
            torch.testing.assert_close(
                eval(compile("model(ids)", "/site-packages/driver.py", "eval"), namespace), model(ids)
            )
    assert [graph["calls"] for graph in jitnb.report().to_dict()["graphs"]] == [2]


@pytest.mark.parametrize(
    ("weights", "tokens", "is_eager"), [(10**6, 20, False), (10**8, 20, True), (10**8, 2000, False)]
)
def test_only_a_large_models_short_prompt_runs_in_python(weights, tokens, is_eager):
    assert (policy.for_prompt("model", weights, tokens).action is policy.Action.EAGER_CALL) == is_eager
