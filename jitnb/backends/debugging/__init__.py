"""Back ends that generate no code: each takes an ATen graph, shows or checks it, and runs it operator by operator."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from jitnb import saving
from jitnb.autograd import GraphCompiler
from jitnb.autograd.listing import listing
from jitnb.backends.debugging.check import checked
from jitnb.backends.debugging.drawing import draw_svg
from jitnb.backends.debugging.scripts import new_path, write_script
from jitnb.backends.debugging.torchscript import scripted


def _run_as_is(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    return graph


def _print(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    print(listing(graph, graph.meta["phase"]).text)
    return graph


def _draw(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    picture = draw_svg(listing(graph, graph.meta["phase"]).nodes)
    path = new_path(graph.meta["name"], graph.meta["phase"], ".svg")
    saving.write_text(path, picture)
    print(f"jitnb drew {path}")
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.publish_display_data({"image/svg+xml": picture})
    return graph


def _dump(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    graphs = {graph.meta["phase"]: graph.graph} | ({"joint": graph.meta["joint"]} if "joint" in graph.meta else {})
    for phase, part in graphs.items():
        print(f"jitnb wrote {write_script(new_path(graph.meta['name'], phase, '.py'), part)}")
    return graph


GRAPH_COMPILERS: dict[str, GraphCompiler] = {
    "aot_eager": _run_as_is,
    "print": _print,
    "draw": _draw,
    "check": checked,
    "torchscript": scripted,
    "dump": _dump,
}
