"""Turns Python functions into cached *segments*: each is a guarded graph with the Python that must run round it.

`bytecode` decodes and runs instructions; `tracing` and `handlers` run them on stand-in values; `running` turns a trace
into a Python function, caches it, and joins one to the next.
"""

from importlib import import_module
from typing import Any

from jitnb.capture.breaks import GraphBreakError
from jitnb.capture.markers import disable, graph_break, region

__all__ = ["Compiler", "GraphBreakError", "disable", "graph_break", "region"]


def __getattr__(name: str) -> Any:
    # On first use, so that `bytecode` can be imported and tested on a Python that has no torch.
    if name == "Compiler":
        return import_module("jitnb.capture.compiler").Compiler
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
