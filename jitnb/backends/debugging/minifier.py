"""Shrinks a graph on which a compiler fails, to the fewest operators on which it still fails."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from jitnb.autograd import nodes
from jitnb.graphs.contracts import AtenCompiler, AtenGraph
from jitnb.graphs.notes import Notes, fill_in, notes, origin_of, set_value
from jitnb.torch_private import FakeTensorMode, ShapeEnv


@dataclass(frozen=True)
class Case:
    graph: fx.GraphModule
    inputs: list[torch.Tensor]


@dataclass(frozen=True)
class Failure:
    kind: str  # the name of the exception, or "inaccuracy"
    message: str


@dataclass(frozen=True)
class Judge:
    compiler: AtenCompiler
    rtol: float | None
    atol: float | None

    def failure(self, case: Case) -> Failure | None:
        """How the compiler's results differ from those of the operators run one by one."""
        with torch.random.fork_rng():
            wanted = case.graph(*case.inputs)
        try:
            with torch.random.fork_rng():
                got = self.compiler(AtenGraph(case.graph)).run(*case.inputs)
        except Exception as error:
            return Failure(type(error).__name__, str(error))
        try:
            torch.testing.assert_close(tuple(got), tuple(wanted), rtol=self.rtol, atol=self.atol, equal_nan=True)
        except (AssertionError, TypeError, ValueError) as error:
            return Failure("inaccuracy", str(error))
        return None


class Minifier:
    """Any part of a graph can run alone, once the values that it reads from the rest are made its inputs."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[object]) -> None:
        self._graph = graph
        self._values = dict(zip(nodes.placeholders(graph.graph), inputs))
        calls = [node for node in graph.graph.nodes if node.op == "call_function"]
        for node in calls:
            self._values[node] = nodes.run_node(node, self._values)
        # Numbers become constants, and a `getitem` goes wherever its tuple goes.
        self._operators = [n for n in calls if not nodes.is_number(n) and n.target is not operator.getitem]
        self.results = fx.node.map_arg(graph.graph.output_node().args[0], self._values.__getitem__)

    def shrink(self, judge: Judge) -> tuple[Case, Failure] | None:
        """Drop ever shorter runs of operators for as long as the same kind of failure remains."""
        kept = self._operators
        case = self._part(kept)
        if (failure := judge.failure(case)) is None:
            return None
        length = len(kept)
        while length:
            length, start, count = (length + 1) // 2, 0, len(kept)
            while start < len(kept):
                fewer = kept[:start] + kept[start + length :]
                found = judge.failure(candidate := self._part(fewer)) if fewer else None
                if found and found.kind == failure.kind:
                    kept, case, failure = fewer, candidate, found
                else:
                    start += length
            if length == 1 and len(kept) == count:
                break
        return case, failure

    def _part(self, operators: Collection[fx.Node]) -> Case:
        mode, graph, inputs = FakeTensorMode(shape_env=ShapeEnv()), fx.Graph(), []
        inside = set(operators)
        for node in self._graph.graph.nodes:
            if node.target is operator.getitem and node.args[0] in inside:
                inside.add(node)
        order = [node for node in self._graph.graph.nodes if node in inside]
        copies: dict[fx.Node, Any] = {}
        for source in (source for node in order for source in node.all_input_nodes if source not in inside):
            if not isinstance(real := self._values[source], torch.Tensor):
                copies[source] = real
            elif source not in copies:
                inputs.append(real.detach())
                copies[source] = graph.placeholder(source.name)
                set_value(copies[source], mode.from_tensor(inputs[-1], static_shapes=True))
        for node in order:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            copy = copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
            fake = fx.node.map_aggregate(self._values[node], lambda real: _fake_like(real, mode))
            fill_in(copy, fake, Notes(origin_of(node), is_effect=notes(node).is_effect))
        leaving = [node for node in order if not node.users or not inside.issuperset(node.users)]
        graph.output(tuple(copies[node] for node in leaving if nodes.is_tensor(node) and not _is_unset(node)))
        return Case(nodes.as_module(graph), inputs)


def _fake_like(real: object, mode: FakeTensorMode) -> Any:
    return mode.from_tensor(real.detach(), static_shapes=True) if isinstance(real, torch.Tensor) else real


def _is_unset(node: fx.Node) -> bool:
    return "empty" in node.target.__name__
