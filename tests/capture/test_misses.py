"""What a recompile is blamed on, and which sizes share a symbol."""

import types

import pytest
import torch

import jitnb
from jitnb.recording import tensor_guards


def last_changes(capture):
    return [(each.name, each.old, each.new) for each in capture.recompiles[-1].changes]


def test_the_nearest_variant_is_the_one_with_the_fewest_differences(capture):
    compiled = capture(lambda x: x.sin())
    for x in (torch.ones(8, 16), torch.ones(8, 16).double(), torch.ones(2, 16)):
        compiled(x)
    assert last_changes(capture) == [("x.shape", "(8, 16)", "(2, 16)")]


def test_every_difference_is_named(capture):
    compiled = capture(lambda x, mode: x.sin() if mode == "a" else x.cos())
    compiled(torch.ones(8, 16), "a")
    compiled(torch.ones(8, 4).double(), "b")
    assert [name for name, _, _ in last_changes(capture)] == ["mode", "x.dtype", "x.shape"]


@pytest.mark.falls_back("budget")
def test_a_value_that_changed_once_is_not_said_to_keep_changing(capture):
    compiled = capture(lambda x, y: x.sin() + y, recompile_limit=2)
    x = torch.ones(2)
    for args in [(x, x + 1), (x.double(), x), *[(x, x.double())] * 5]:
        compiled(*args)
    assert [each.reason for each in capture.fallbacks] == [
        "y.dtype has changed: after 2 variants, new cases run eagerly"
    ]


def test_an_int_is_no_size_whatever_its_name(capture):
    compiled = capture(lambda x, reshape: x * reshape, dynamic=False)
    compiled(torch.ones(2), 0), compiled(torch.ones(2), 1)
    assert last_changes(capture) == [("reshape", "0", "1")] and capture.recompiles[0].outcome == ""


CACHES = {
    "objects": (lambda k, v: types.SimpleNamespace(keys=k, values=v), lambda layer: layer.keys + layer.values),
    "tuples": (lambda k, v: (k, v), lambda layer: layer[0] + layer[1]),
    "dicts": (lambda k, v: {"k": k, "v": v}, lambda layer: layer["k"] + layer["v"]),
    "tensors": (lambda k, v: k, lambda layer: layer + 1),
}


@pytest.mark.parametrize("kind", CACHES)
def test_the_layers_of_any_cache_share_a_symbol(capture, kind):
    make, use = CACHES[kind]
    compiled = capture(lambda cache: [use(layer) for layer in cache], fullgraph=True)
    for length in (2, 3, 4):
        compiled([make(torch.ones(length), torch.ones(length)) for _ in range(3)])
    assert len(capture.graphs) == 2 and capture.variants[1].source.count(":=") == 1


def test_a_guard_on_a_property_of_tensors_is_one_entry(capture, monkeypatch):
    monkeypatch.setitem(tensor_guards.PROPERTIES, "storage_offset()", lambda x, _: x.offset)
    compiled, x = capture(lambda x: x.sin()), torch.ones(3)
    compiled(x[:2]), compiled(x[1:])
    assert last_changes(capture) == [("x.storage_offset()", "0", "1")]


def test_a_value_that_changes_while_its_code_is_compiled_is_traced_again():
    settings = {"function": torch.sin}

    def backend(graph, inputs):
        settings["function"] = torch.cos  # as another thread might, or a finalizer
        return graph.forward

    compiled, x = jitnb.compile(lambda x: settings["function"](x), backend=backend), torch.ones(2)
    assert torch.equal(compiled(x), x.cos())
    assert not jitnb.report(compiled).to_dict()["fallbacks"]
