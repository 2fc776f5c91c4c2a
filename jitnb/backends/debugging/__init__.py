"""Back ends that generate no code: each takes an ATen graph, shows or checks it, and runs it operator by operator."""

from __future__ import annotations

import sys

from jitnb import saving
from jitnb.backends.debugging.check import checked
from jitnb.backends.debugging.drawing import draw_svg
from jitnb.backends.debugging.scripts import new_path, write_script
from jitnb.backends.debugging.torchscript import scripted
from jitnb.graphs.contracts import AtenCompiler, AtenGraph, CompiledGraph, without_contract
from jitnb.graphs.listing import listing


def _run_as_is(graph: AtenGraph) -> CompiledGraph:
    return CompiledGraph(graph.module)


def _print(graph: AtenGraph) -> CompiledGraph:
    print(listing(graph.module.graph, graph.phase, graph.labels).text)
    return CompiledGraph(graph.module)


def _draw(graph: AtenGraph) -> CompiledGraph:
    picture = draw_svg(listing(graph.module.graph, graph.phase, graph.labels).nodes)
    path = new_path(graph.name, graph.phase, ".svg")
    saving.write_text(path, picture)
    print(f"jitnb drew {path}")
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.publish_display_data({"image/svg+xml": picture})
    return CompiledGraph(graph.module)


def _dump(graph: AtenGraph) -> CompiledGraph:
    graphs = {graph.phase: graph.module.graph, **({"joint": graph.joint} if graph.joint else {})}
    for phase, part in graphs.items():
        print(f"jitnb wrote {write_script(new_path(graph.name, phase, '.py'), part)}")
    return CompiledGraph(graph.module)


GRAPH_COMPILERS: dict[str, AtenCompiler] = {
    "aot_eager": _run_as_is,
    "print": _print,
    "draw": _draw,
    "check": without_contract(checked),
    "torchscript": without_contract(scripted),
    "dump": _dump,
}
