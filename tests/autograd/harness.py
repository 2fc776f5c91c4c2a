"""Runs one scenario eagerly and compiled, and compares all that it returns."""

import torch

import jitnb
from jitnb import api


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def graphs():
    return [graph for unit in api.JOURNAL.units for graph in unit.graphs]


def outcome(call, *args, **kwargs):
    """The result of the call, or whether it raised a RuntimeError."""
    try:
        return call(*args, **kwargs)
    except RuntimeError:
        return False


def agree(scenario, backend="check", fullgraph=True, **options):
    """`scenario(compile)` must give the same with `jitnb.compile` as with no compiler. Returns the graphs compiled."""
    jitnb.reset()
    torch.manual_seed(0)
    want = scenario(lambda fn: fn)
    torch.manual_seed(0)
    got = scenario(jitnb.compile(backend=backend, fullgraph=fullgraph, **options))
    torch.testing.assert_close(got, want, equal_nan=True)
    assert graphs()
    assert not [fallback.reason for unit in api.JOURNAL.units for fallback in unit.fallbacks]
    return graphs()


def saved_bytes(graph):
    return sum(tensor.bytes for tensor in graph.saved if not tensor.is_input)
