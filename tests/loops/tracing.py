"""Drives the back half of the compiler alone, on graphs from make_fx."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from jitnb.backends.host import compile_aten
from jitnb.backends.reference import ReferenceTarget
from jitnb.journal.graphs import GraphRecord


def build(function, *args, target=None, symbolic=False):
    graph = make_fx(function, tracing_mode="symbolic" if symbolic else "fake")(*args)
    record = GraphRecord("test")
    return compile_aten(graph, args, target or ReferenceTarget(), record, "inference"), record


def assert_same(got, want):
    torch.testing.assert_close(list(got), list(want), equal_nan=True, rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(got, want):
        assert [s for s, n in zip(ours.stride(), ours.shape) if n > 1] == [
            s for s, n in zip(theirs.stride(), theirs.shape) if n > 1
        ]
