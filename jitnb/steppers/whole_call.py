"""Compiles a call as exactly one graph, for the steppers that show one graph. A call that needs more is refused."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jitnb import api
from jitnb.capture import Compiler
from jitnb.capture.breaks import KINDS
from jitnb.capture.tracing.tools import Tool
from jitnb.capture.tracing.tracer import Stop, Tracer
from jitnb.journal.book import Journal
from jitnb.options import Options
from jitnb.steppers.losses import BACKWARD_INSIDE


class _Refusal(BaseException):
    """Capture would answer an `Exception` by running the code eagerly."""


def _require_one_graph(tracer: Tracer, stop: Stop) -> None:
    """Even under `fullgraph`, capture starts a new graph after `backward()` and the like."""
    if stop.cause and stop.cause.kind == "backward":
        raise _Refusal(BACKWARD_INSIDE)
    if stop.cause and KINDS[stop.cause.kind].is_boundary:
        raise _Refusal(f"this call is not one graph: {stop.cause.reason}")


def compile_whole(target: Any, options: Options, journal: Journal) -> Callable[..., Any]:
    compiler = Compiler(api.compile_graph, journal, tool=Tool(inlines_regions=True, on_stop=_require_one_graph))
    compiled = compiler.compile(target, replace(options, fullgraph=True, dynamic=False))

    def call(*args: object, **kwargs: object) -> Any:
        try:
            return compiled(*args, **kwargs)
        except _Refusal as refusal:
            raise ValueError(str(refusal)) from None

    return call


def why_not_compiled(journal: Journal) -> str:
    reasons = [each.reason for unit in journal.units for each in unit.fallbacks]
    return reasons[0] if reasons else "it has no tensor operation"
