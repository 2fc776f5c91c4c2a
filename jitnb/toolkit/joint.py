"""Gives the user the joint graph of one call, to edit and then compile."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jitnb import api
from jitnb.autograd import Compilers, nodes
from jitnb.autograd.joint import fake_mode_of, trace_joint
from jitnb.autograd.pipeline import compile_joint
from jitnb.autograd.plan import Decompositions, Joint
from jitnb.backends import registry
from jitnb.capture import Compiler
from jitnb.capture.breaks import KINDS
from jitnb.capture.tracing.tools import Tool
from jitnb.capture.tracing.tracer import Stop, Tracer
from jitnb.errors import Unsupported
from jitnb.graphs.contracts import CapturedGraph, GraphCompiler
from jitnb.graphs.listing import type_text
from jitnb.graphs.notes import Role, notes, role_of, set_backward, set_value
from jitnb.journal.book import Journal
from jitnb.journal.graphs import GraphRecord
from jitnb.options import Options
from jitnb.toolkit.aot import Partitioner, Replacements, decomposition_table, graph_compilers
from jitnb.torch_private import Keywords

# Past the recompile limit capture would run the original code, which lacks the edits.
_ONE_STATIC_GRAPH = Options(fullgraph=True, dynamic=False, recompile_limit=1 << 30)


class _Stop(BaseException):
    """Carries a result or an error out of capture, which would answer an `Exception` by running the code eagerly."""


def _require_whole_call(tracer: Tracer, stop: Stop) -> None:
    """Even under `fullgraph`, capture ends a graph at a boundary, and so short of the whole call."""
    if stop.cause and KINDS[stop.cause.kind].is_boundary:
        raise _Stop(ValueError(f"this call has no joint graph: {stop.cause.reason}"))


_WHOLE_CALL = Tool(inlines_regions=True, on_stop=_require_whole_call)


def joint_graph(
    fn_or_module: Callable[..., object],
    args: Sequence[object] = (),
    kwargs: Keywords | None = None,
    *,
    decompositions: Replacements | None = None,
) -> JointGraph:
    """The forward and backward of one call as a single pure ATen graph. Nothing is run, and a graph break raises."""
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of the arguments, not {type(args).__name__}")
    table = decomposition_table(decompositions)

    def stop(captured: CapturedGraph, options: Options, record: GraphRecord) -> Any:
        try:
            raise _Stop(trace_joint(captured.module, captured.inputs, table))
        except Unsupported as error:
            raise _Stop(ValueError(f"this call has no joint graph: {error}")) from None

    try:
        Compiler(stop, Journal(), tool=_WHOLE_CALL).compile(fn_or_module, _ONE_STATIC_GRAPH)(*args, **(kwargs or {}))
    except _Stop as stopped:
        if isinstance(found := stopped.args[0], Joint):
            return JointGraph(fn_or_module, found, table)
        raise found from None
    raise ValueError("this call has no joint graph: no tensor operation was captured")


class JointGraph:
    """`graph` is an `fx.GraphModule`. Edit it, keeping its inputs and the types of its outputs, then `compile`.

    `inputs` and `outputs` give each position's role, which has a `kind` and a `name`.
    """

    def __init__(self, target: Callable[..., object], joint: Joint, decompositions: Decompositions) -> None:
        self.graph = nodes.as_module(joint.graph)
        self.inputs: tuple[Role, ...] = tuple(role_of(node) for node in nodes.placeholders(joint.graph))
        self.outputs: tuple[Role, ...] = tuple(joint.output_roles)
        self._target, self._joint, self._decompositions = target, joint, decompositions
        self._original = _fingerprint(joint)
        self._fakes = [nodes.value(node) for node in nodes.placeholders(joint.graph)]
        self._types = [type_text(node and nodes.value(node)) for node in nodes.outputs(joint.graph)]

    def __repr__(self) -> str:
        return str(dataclasses.replace(self._joint, graph=self.graph.graph))

    def compile(
        self,
        fw_compiler: str | GraphCompiler | None = None,
        bw_compiler: str | GraphCompiler | None = None,
        *,
        partitioner: Partitioner = "min_cut",
        memory_budget: float = 1.0,
    ) -> Callable[..., Any]:
        """A function that is called as the original is, and runs the graph as it stands now.

        Without `fw_compiler` the graph becomes fused kernels. A call that would have another graph raises.
        """
        edited = self._checked_copy()
        backend: str | Compilers = "auto"
        if fw_compiler is not None:
            forward, backward = graph_compilers(fw_compiler, bw_compiler)
            backend = Compilers(forward, backward, forward)
        elif bw_compiler is not None:
            raise ValueError("bw_compiler needs a fw_compiler")

        def use_edited(captured: CapturedGraph, options: Options, record: GraphRecord) -> Any:
            try:
                joint = trace_joint(captured.module, captured.inputs, self._decompositions)
                if _fingerprint(joint) != self._original:
                    raise ValueError(
                        "this call does not match the joint graph: its shapes, dtypes, strides, constants, grad mode "
                        "or code differ from those given to joint_graph"
                    )
                stages = [dataclasses.replace(stage, reserves=[]) for stage in joint.stages]
                joint = dataclasses.replace(joint, graph=edited, captured=None, stages=stages)
                return _never_redone(
                    compile_joint(joint, captured, registry.compilers_for(options, record), options, record)
                )
            except Exception as error:
                raise _Stop(error) from None

        options = dataclasses.replace(
            _ONE_STATIC_GRAPH, backend=backend, partitioner=partitioner, memory_budget=memory_budget
        )
        compiled = Compiler(use_edited, api.JOURNAL, tool=_WHOLE_CALL).compile(self._target, options)

        @functools.wraps(self._target, updated=())
        def call(*args: object, **kwargs: object) -> Any:
            try:
                return compiled(*args, **kwargs)
            except _Stop as stopped:
                raise stopped.args[0] from None

        return call

    def _checked_copy(self) -> fx.Graph:
        """The edited graph, with a fake value for each node. What reads the backward part belongs to it."""
        source, graph = self.graph.graph, fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        source.lint()
        roles = [notes(node).role for node in nodes.placeholders(source)]
        if roles != list(self.inputs) or len(nodes.outputs(source)) != len(self.outputs):
            raise ValueError("an edit may not add, remove or reorder the joint graph's inputs and outputs")
        values = dict(zip(nodes.placeholders(source), self._fakes))
        for node in source.nodes:
            if node.op in ("get_attr", "call_module"):
                raise ValueError(f"{node.name} is a {node.op} node, and a joint graph holds only calls of functions")
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op == "call_method":
                copy.op, copy.target = "call_function", getattr(torch.Tensor, node.target)
            if node.op not in ("placeholder", "output"):
                with fake_mode_of(self._fakes), torch.no_grad():
                    values[node] = nodes.run_node(node, values)
                set_value(copy, values[node])
                reads_backward = any(map(nodes.is_backward, copy.all_input_nodes))
                set_backward(copy, nodes.is_backward(node) or reads_backward)
        for role, expected, node in zip(self.outputs, self._types, nodes.outputs(graph)):
            found = type_text(node and nodes.value(node))
            if found != expected and not (role.kind == "gradient" and node is None):
                raise ValueError(f"the {role} must be {expected}, but the edited graph gives {found}")
            if role.kind != "gradient" and nodes.is_backward(node):
                raise ValueError(f"the {role} reads the backward pass, which has not run by then")
        return graph


def _fingerprint(joint: Joint) -> Any:
    tensors = map(nodes.value, filter(nodes.is_tensor, nodes.placeholders(joint.graph)))
    layouts = [(fake.stride(), fake.device, fake.requires_grad) for fake in tensors]
    return [
        (n.name, str(n.target), repr(n.args), repr(n.kwargs), type_text(nodes.value(n))) for n in joint.graph.nodes
    ], layouts


def _never_redone(run: Callable[..., object]) -> Callable[..., Any]:
    """Capture would answer an error by running the original code, which lacks the edits."""

    def guarded(*inputs: object) -> Any:
        try:
            return run(*inputs)
        except Exception as error:
            raise _Stop(error) from None

    return guarded
