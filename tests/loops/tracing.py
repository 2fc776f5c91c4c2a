"""Drives the back half of the compiler alone, on graphs from make_fx."""

from torch.fx.experimental.proxy_tensor import make_fx

from jitnb.backends.host import compile_aten
from jitnb.backends.reference import ReferenceTarget
from jitnb.graphs.contracts import AtenGraph
from jitnb.journal.graphs import GraphRecord


def build(function, *args, target=None, symbolic=False):
    graph = make_fx(function, tracing_mode="symbolic" if symbolic else "fake")(*args)
    record = GraphRecord("test")
    return compile_aten(AtenGraph(graph), target or ReferenceTarget(), record).run, record
