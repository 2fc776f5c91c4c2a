"""Compares a back end with ATen on every graph of a function, and shrinks a graph on which it fails."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from jitnb import api, saving
from jitnb.autograd import Compilers
from jitnb.backends import registry
from jitnb.backends.debugging.minifier import Case, Judge, Minifier
from jitnb.backends.debugging.scripts import new_path, write_script
from jitnb.graphs.contracts import AtenGraph, CompiledGraph, GraphCompiler
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.quoting import screened
from jitnb.options import Options
from jitnb.toolkit.aot import graph_compilers


def minify(
    fn_or_module: Callable[..., object],
    backend: str | GraphCompiler = "auto",
    *,
    rtol: float = 1e-3,
    atol: float = 1e-4,
) -> Any:
    """A stand-in for `fn_or_module` that looks for a fault in `backend`. Run it as usual, backward pass included.

    On its first call each graph is compiled, and its results are compared with those of ATen. One that raises or
    differs is shrunk and written to a script, whose path a warning gives. The stand-in returns ATen's results.

    Args:
        backend: a back end's name, or a graph compiler as for `aot_function`.
    """
    name = None if callable(backend) else registry.resolve(backend)
    if name == registry.CAPTURE_ONLY:
        raise ValueError(f"the {name!r} back end compiles nothing, so there is nothing to minify")
    if name is None:
        (suspect,) = graph_compilers(backend)
    else:
        suspect = registry.compilers_for(Options(backend=name), GraphRecord("minified")).inference
    judge = Judge(suspect, rtol, atol)

    def watch(graph: AtenGraph) -> CompiledGraph:
        judged = False

        def run(*inputs: object) -> Any:
            nonlocal judged
            if judged:
                return graph.module(*inputs)
            minifier, judged = Minifier(graph.module, inputs), True
            if shrunk := minifier.shrink(judge):
                case, failure = shrunk
                summary = f"{failure.kind}: {' '.join(failure.message.split())[:200]}"
                path = _write(case, graph, name, judge)
                warnings.warn(f"jitnb shrank a failing graph to {path} ({screened(summary)})", stacklevel=2)
            return minifier.results

        return CompiledGraph(run)

    watchers = Compilers(forward=watch, backward=watch, inference=watch)
    return api.COMPILER.compile(fn_or_module, Options(backend=watchers))


def _write(case: Case, whole: AtenGraph, backend: str | None, judge: Judge) -> str:
    path = new_path(whole.name, f"{whole.phase}_minified", ".py")
    lines = ["print(replay())  # to see the fault, pass `lambda graph: jitnb.aot_function(graph, your_compiler)`"]
    if backend is not None:
        lines = [
            "import jitnb\n",
            f"got = replay(jitnb.compile(backend={backend!r}))",
            f"torch.testing.assert_close(got, replay(), rtol={judge.rtol!r}, atol={judge.atol!r}, equal_nan=True)",
        ]
    write_script(path, case.graph.graph, main="\n    ".join(lines))
    with saving.replacing(path.with_suffix(".pt")) as draft, open(draft, "wb") as file:
        torch.save(case.inputs, file)
    return str(path)
