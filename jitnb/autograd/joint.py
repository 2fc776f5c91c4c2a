"""Traces the joint graph: runs the captured graph once on fake tensors, and then torch's own backward pass."""

from __future__ import annotations

import contextlib
import graphlib
import inspect
import re
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd.function import FunctionCtx

from jitnb.ambient import AutocastState, close_dual_level, is_autocast_on
from jitnb.autograd import nodes
from jitnb.autograd.escapes import Escapes
from jitnb.autograd.plan import (
    Decompositions,
    Detached,
    InputBefore,
    InputNow,
    Joint,
    Result,
    RetakenView,
    Spent,
    Stage,
    StandIn,
    Value,
    Write,
)
from jitnb.autograd.stages import Edge, Group, differentiate, edge_of, find_groups, savers_of
from jitnb.autograd.tracer import AtenTracer
from jitnb.errors import Unsupported
from jitnb.graphs.histories import split_sum
from jitnb.graphs.notes import RUN_INNER_GRAPH, Notes, Role, annotate, notes, origin_of, role_of, set_backward
from jitnb.graphs.operators import backward_follows
from jitnb.graphs.readings import is_mask
from jitnb.torch_private import (
    SYMBOLIC,
    BelowAutograd,
    DataDependentOutputException,
    DisableAutocast,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    GuardOnDataDependentSymNode,
    OpOverload,
    UnsupportedOperatorException,
    autograd_history,
    base_of,
    enable_python_dispatcher,
    expected_gradients,
    fake_log,
    force_view_replay,
    has_symbolic_sizes,
    is_freed,
    is_view_tensor,
    pause_saved_tensor_hooks,
    pytree,
    read_under_create_graph,
    rename_node,
    saved_values,
    storage_id,
    version_of,
)

_GRAD = inspect.signature(torch.autograd.grad)
NEEDS_DATA = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
    UnsupportedOperatorException,
)


def trace_joint(
    captured: fx.GraphModule,
    example_inputs: Sequence[object],
    decompositions: Decompositions | None = None,
    tracer: AtenTracer | None = None,
) -> Joint:
    """Trace in the current grad and autocast modes. Without a differentiable result there is no backward.

    A `tracer` brings its own decompositions. Those that it keeps whole, such as `aten.linear`, stay so wherever
    autograd has no part in the call.
    """
    grad_enabled, autocast = torch.is_grad_enabled(), is_autocast_on()
    with tracing_state(fake_mode_of([*example_inputs, *map(nodes.value, captured.graph.nodes)])):
        trace = Trace(captured, example_inputs, tracer or AtenTracer(decompositions or {}))
        try:
            trace.forward()
        except RuntimeError as error:
            if not isinstance(error, NEEDS_DATA):
                raise
            raise Unsupported(f"an operator needs real data: {_first_line(error)}") from error
        trace.backward()
        return trace.finish(grad_enabled, autocast)


def fake_mode_of(values: Sequence[object]) -> FakeTensorMode:
    fakes = (item for item in values if isinstance(item, FakeTensor))
    if (fake := next(fakes, None)) is not None:
        return fake.fake_mode
    environments = (item.node.shape_env for item in values if isinstance(item, SYMBOLIC))
    return FakeTensorMode(shape_env=next(environments, None))


@contextlib.contextmanager
def tracing_state(mode: FakeTensorMode) -> Iterator[None]:
    grad_enabled = torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mode)
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(force_view_replay(True))  # gradients of written views use slices, not `as_strided`
        stack.callback(pause_saved_tensor_hooks, pause_saved_tensor_hooks(True))
        stack.callback(AutocastState.save().restore)
        stack.callback(close_dual_level)
        stack.callback(setattr, fake_log, "disabled", fake_log.disabled)
        fake_log.disabled = True  # it would print a traceback for an error that becomes one line of the report
        yield


def _is_our_bug(error: Exception) -> bool:
    """The tracer runs underneath torch's calls, so what comes out of one is told apart by where it was raised."""
    if type(error).__module__.startswith("jitnb."):  # raised on purpose
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("jitnb.") and frame.f_code is not edge_of.__code__


def _is_symbolic(item: object) -> bool:
    return has_symbolic_sizes(item) if isinstance(item, FakeTensor) else isinstance(item, torch.SymInt)


def _python_dispatcher(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """Many composite operators take symbolic sizes only in their Python versions."""
    return enable_python_dispatcher() if wanted else contextlib.nullcontext()


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


class _NotALeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()


def _twin(example: object) -> Any:
    """A fake like `example`, whose autograd history (its `grad_fn`) the trace is free to change."""
    if not isinstance(example, torch.Tensor):
        return example
    if type(example) is not FakeTensor or example.layout != torch.strided:
        raise Unsupported("an input is sparse, or of a tensor subclass")
    if example.requires_grad and not (example.is_floating_point() or example.is_complex()):
        raise Unsupported("an integer tensor requires grad, since a differentiable value was written to a view of it")
    if example.is_inference():
        twin = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)
    else:
        twin = example.detach()
    twin.requires_grad_(example.requires_grad)
    with torch.enable_grad():
        return twin if example.is_leaf else _NotALeaf.apply(twin)


class Trace:
    def __init__(self, captured: fx.GraphModule, examples: Sequence[object], tracer: AtenTracer) -> None:
        self.captured, self.examples, self.tracer = captured, examples, tracer
        self.fakes = [_twin(example) for example in examples]
        self.inputs = [self._add_input(*pair) for pair in zip(nodes.placeholders(captured.graph), self.fakes)]
        tracer.sizes.bind(self.inputs)
        self.tensors = {index: fake for index, fake in enumerate(self.fakes) if isinstance(fake, torch.Tensor)}
        self.overlapping = self._link_overlapping(examples)
        self.versions = {index: version_of(fake) for index, fake in self.tensors.items()}
        self.edges = {index: edge_of(fake) for index, fake in self.tensors.items()}
        self.places: dict[Edge, fx.Node] = {}
        self.writes: list[Write] = []
        self.unchecked: list[InputNow | Result] = []
        self.frees_history = False  # whether the forward calls `autograd.grad` without `create_graph=True`
        self.promises = captured.graph.find_nodes(op="call_function", target=backward_follows)
        self.stages: list[Stage] = []
        self.gradients: list[tuple[Any, Role]] = []
        self.tangents: list[list[fx.Node]] = []

    def _add_input(self, placeholder: fx.Node, fake: object) -> fx.Node:
        node = self.tracer.add_input(placeholder.name, fake)
        annotate(node, role=role_of(placeholder), origin=origin_of(placeholder))
        return node

    def _link_overlapping(self, examples: Sequence[torch.Tensor]) -> frozenset[int]:
        by_storage = defaultdict(list)
        for index in self.tensors:
            by_storage[storage_id(examples[index])].append(index)
        shared = [indices for indices in by_storage.values() if len(indices) > 1]
        for indices in shared:
            aliases = [self.tracer.alias(self.fakes[index]) for index in indices]
            for alias in aliases:
                alias.buffer.neighbours = aliases
        return frozenset(index for indices in shared for index in indices)

    # --- the forward

    def forward(self) -> None:
        values = dict(zip(nodes.placeholders(self.captured.graph), self.fakes))
        with self.tracer, contextlib.ExitStack() as stack:
            stack.callback(RUN_INNER_GRAPH.reset, RUN_INNER_GRAPH.set(self._run_inner_graph))
            self._note_places(list(values), values)
            for step in self.captured.graph.nodes:
                if step.op != "placeholder":
                    self._note_places(step.all_input_nodes, values)
                if step.op not in ("placeholder", "output"):
                    values[step] = self._run(step, values)
                    if torch.is_grad_enabled():
                        self._note_places([step, *step.all_input_nodes], values)
        self.tracer.notes = Notes(self.tracer.notes.origin)
        self.returned = list(fx.node.map_arg(nodes.outputs(self.captured.graph), values.__getitem__))

    def _run(self, step: fx.Node, values: Mapping[fx.Node, object]) -> Any:
        about, origin = notes(step), origin_of(step)
        self.tracer.notes = Notes(origin, checkpoint=about.checkpoint)
        if about.readings and about.readings[0].op is step.target and not isinstance(step.target, OpOverload):
            return self.tracer.read_data(about.readings[0], fx.node.map_arg(step.args, values.__getitem__), {})
        self.tracer.readings.extend(about.readings)
        if step.target is torch.autograd.grad:
            self.frees_history |= not _GRAD.bind(*step.args, **step.kwargs).arguments.get("create_graph")
        count = len(self.tracer.graph.nodes)
        is_symbolic = any(_is_symbolic(values[source]) for source in step.all_input_nodes)
        self.tracer.in_python = is_symbolic if about.python_dispatcher is None else about.python_dispatcher
        with _python_dispatcher(self.tracer.in_python), self._without_autograd(step, values):
            result = nodes.run_node(step, values)
        if isinstance(result, FakeTensor) and origin and origin.variable and len(self.tracer.graph.nodes) > count:
            node = self.tracer.alias(result).node
            if node.op != "placeholder" and origin_of(node) is origin:
                rename_node(node, re.sub(r"\W+", "_", origin.variable))
                annotate(node, variable=origin.variable)
        return result

    def _run_inner_graph(self, graph: fx.Graph, inputs: Sequence[object]) -> Any:
        """Run the function that a transform is given, so that each operator gets its own line of that function."""
        values, outer = dict(zip(nodes.placeholders(graph), inputs)), self.tracer.notes
        for step in graph.nodes:
            if step.op not in ("placeholder", "output"):
                self.tracer.notes = Notes(origin_of(step) or outer.origin)
                values[step] = nodes.run_node(step, values)
        self.tracer.notes = outer
        return fx.node.map_arg(nodes.outputs(graph), values.__getitem__)

    def _without_autograd(
        self, step: fx.Node, values: Mapping[fx.Node, object]
    ) -> contextlib.AbstractContextManager[Any]:
        """Skip autograd's dispatch key, which would expand a composite operator before the tracer sees it."""
        operands = pytree.tree_leaves([values[source] for source in step.all_input_nodes]) if self.tracer.kept else []
        if not operands or (torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands)):
            return contextlib.nullcontext()
        return BelowAutograd()

    def _note_places(self, sources: list[fx.Node], values: Mapping[fx.Node, object]) -> None:
        """Note where each edge of the autograd graph first appears, to name its gradient after that."""
        for source in sources:
            if isinstance(tensor := values[source], torch.Tensor) and tensor.requires_grad:
                try:
                    self.places.setdefault(edge_of(tensor), source)
                except RuntimeError as error:  # some views lose their history when their base is written
                    if _is_our_bug(error):
                        raise
                if is_view_tensor(tensor):
                    self.places.setdefault(edge_of(base_of(tensor)), source)

    # --- the backward

    def backward(self) -> None:
        """Decide what the wrapper must rebuild, split autograd's graph into stages, and trace them."""
        self._refresh_returned_views()
        spent = self._detach_spent_results()
        self.escapes = Escapes(self.tracer, self.inputs, self.returned)
        for position, history in spent.items():
            self.escapes.outputs[position] = Spent(self.escapes.outputs[position], *history)
        outside, heads = self._boundaries()
        groups = find_groups(list(heads), outside)
        if not groups:
            return
        self.layouts = {edge: tensor for edge, (_, tensor) in heads.items()}
        made = {edge: value for edge, (value, _) in heads.items()}
        for edge in (edge for group in groups for edge in group.entries if edge not in made):
            expected = expected_gradients(edge[0])[edge[1]]
            made[edge] = StandIn(self.escapes.sizes(tuple(expected.shape)), expected.dtype, expected.device)
            self.layouts[edge] = torch.empty(expected.shape, dtype=expected.dtype, device=expected.device)
        # The stages that read an input's new value are linked to the input itself, once it is written.
        rewritten = {write.new: InputNow(write.index) for write in self.writes if write.tracked}
        links = {edge: rewritten.get(value, value) for edge, value in made.items()} | outside
        kept = self._kept_on_contexts(groups)
        self.trace_stages(_in_forward_order(groups, made, links, rewritten), made, links)
        self._find_unchecked(kept)

    def _detach_spent_results(self) -> dict[int, tuple[str, tuple[int, ...], tuple[int, ...]]]:
        """Recording has seen to it that a freed history is good for nothing but eager's error."""
        spent, promised = {}, [result for node in self.promises for result in node.args[1:]]
        for position, (node, item) in enumerate(zip(nodes.outputs(self.captured.graph), self.returned)):
            may_be_freed = self.frees_history and isinstance(item, torch.Tensor)
            if node in promised or may_be_freed and any(map(is_freed, autograd_history([item.grad_fn]))):
                added, others = split_sum(item)
                behind = autograd_history(others)
                leaves = {edge_of(each.variable) for each in behind if hasattr(each, "variable")}
                inputs = tuple(i for i, edge in self.edges.items() if edge[0] in behind or edge in leaves)
                addends = tuple(i for leaf in added for i, edge in self.edges.items() if edge == edge_of(leaf))
                spent[position] = type(item.grad_fn).__name__, inputs, addends
                with self.tracer:
                    self.returned[position] = item.detach()
        return spent

    def _kept_on_contexts(self, groups: list[Group]) -> set[fx.Node]:
        """The memory that custom functions keep as attributes of their `ctx`, and do not also save."""
        contexts = [node for group in groups for node in group.nodes if hasattr(node, "attribute_values")]
        kept = [self.tracer.alias(x) for ctx in contexts for x in ctx.attribute_values if isinstance(x, FakeTensor)]
        if any(alias.buffer.input is not None and alias.buffer.written for alias in kept):
            raise Unsupported("a custom function keeps on its ctx an input that is written to")
        if not kept:
            return set()
        with self.tracer:
            saved = [self.tracer.alias(x) for ctx in contexts for x in ctx.saved_tensors if isinstance(x, FakeTensor)]
        owner = lambda alias: nodes.storage_owner(alias.chain()[-1].node)
        return set(map(owner, kept)) - set(map(owner, saved))

    def _find_unchecked(self, kept: set[fx.Node]) -> None:
        if kept:
            others = filter(nodes.is_backward, set(self.tracer.graph.nodes) - self.tracer.in_custom_backward)
            kept -= {nodes.storage_owner(source) for node in others for source in node.all_input_nodes}
            self.unchecked += [InputNow(i) for i, node in enumerate(self.inputs) if node in kept]
            results = enumerate(self.escapes.results)
            self.unchecked += [Result(i) for i, node in results if nodes.storage_owner(node) in kept]

    def _refresh_returned_views(self) -> None:
        """A view whose base has been written to gets a new history when asked for it, by taking the view again."""
        returned = [self.tracer.alias(item) for item in self.returned if isinstance(item, torch.Tensor)]
        try:
            with self.tracer:
                for link in (each for alias in returned for each in alias.chain()):
                    edge_of(link.tensor)
        except RuntimeError as error:
            if _is_our_bug(error):
                raise
            raise Unsupported(f"a returned view has no valid history: {_first_line(error)}") from error

    def _boundaries(self) -> tuple[dict[Edge, Value], dict[Edge, tuple[Value, torch.Tensor]]]:
        """The autograd edges at which the stages stop (inputs and views), and those at which they start (results)."""
        outside: dict[Edge, Value] = {}
        heads: dict[Edge, tuple[Value, torch.Tensor]] = {}
        for index, fake in self.tensors.items():
            alias, tracked = self.tracer.alias(fake), edge_of(fake) != self.edges[index]
            outside[self.edges[index]] = InputBefore(index) if tracked else InputNow(index)
            if tracked and alias.overlapping():
                raise Unsupported("a differentiable write to an input that shares memory with another input")
            if fake.is_leaf and version_of(fake) != self.versions[index] and self._has_stale_view(index):
                raise Unsupported("a leaf is written to between the taking of a view of it and that view's use")
            if alias.buffer.written or tracked:
                role = Role("mutation", role_of(self.inputs[index]).name)
                node = self.tracer.read(alias)
                if node.op == "placeholder":
                    raise Unsupported("the history of an input is changed in place")
                new: Value = self.escapes.result(node, role)
                if tracked:
                    new = Detached(new)
                    heads[edge_of(fake)] = (new, fake)
                self.writes.append(Write(index, new, tracked, counted=version_of(fake) != self.versions[index]))
        for alias, value in self.escapes.views.items():
            if alias.tensor.requires_grad:
                outside[edge_of(alias.tensor)] = value
        for alias, value in self.escapes.anchors.items():
            if alias.tensor.grad_fn is not None:
                heads[edge_of(alias.tensor)] = (value, alias.tensor)
            elif alias.tensor.requires_grad:
                outside[edge_of(alias.tensor)] = value
        return outside, heads

    def _has_stale_view(self, index: int) -> bool:
        """Eager gives such a view a new history from the input's base, and cannot be followed if that is outside."""
        if not self.fakes[index].requires_grad or role_of(self.inputs[index]).kind == "parameter":  # never a view
            return False
        views = (alias for alias in self.tracer.aliases.values() if alias.parent and alias.tensor.requires_grad)
        return any(view.buffer.input is self.inputs[index] and view.version > view.first_version for view in views)

    def trace_stages(self, groups: list[Group], made: dict[Edge, Value], links: dict[Edge, Value]) -> None:
        tracer = self.tracer
        tracer.notes, tracer.in_backward = Notes(), True
        tangents: dict[Edge, fx.Node] = {}
        for edge in (edge for group in groups for edge in group.entries):
            name = self._name(made[edge], edge)
            tangents[edge] = tracer.add_input(_gradient_name(name), torch.empty_like(self.layouts[edge]))
            annotate(tangents[edge], role=Role("tangent", name))
        try:
            is_symbolic = any(_is_symbolic(nodes.value(node)) for node in tracer.graph.nodes)  # data can give sizes
            with DisableAutocast(), _python_dispatcher(is_symbolic), tracer:
                gradients = differentiate(groups, lambda edge: nodes.value(tangents[edge]))
        except Exception as error:  # eager fails only if the user does call `backward()`
            if _is_our_bug(error):
                raise
            raise Unsupported(f"the backward cannot be traced: {_first_line(error)}") from error
        for group, found in zip(groups, gradients):
            stage = Stage(type(group.nodes[0]).__name__, zero_fills=group.zero_fills)
            stage.savers, stage.reserves = savers_of(group), self._reserves(group, found.values())
            stage.outputs = [made[edge] for edge in group.entries]
            for edge in group.exits:
                stage.inputs.append(links[edge])
                stage.gradients.append(len(self.escapes.results) + len(self.gradients))
                self._add_gradient(tracer.argument(found.get(edge)), self._name(links[edge], edge))
            for node, running in tracer.backward_effects.items():
                if running in group.nodes:
                    annotate(node, stage=len(self.stages))
            self.tangents.append([tangents[edge] for edge in group.entries])
            self.stages.append(stage)

    def _reserves(self, group: Group, gradients: Iterable[torch.Tensor]) -> list[fx.Node]:
        """What eager saves, and the ordinary pass may not read."""
        named = lambda *kinds: [node for node in group.nodes if type(node).__name__.startswith(kinds)]
        reserves = self._nodes_of(fake for node in group.nodes for fake in read_under_create_graph(node))
        # The pass reads a mask's positions. The mask is saved too, so that overwriting it raises as in eager.
        saved = self._nodes_of(fake for node in named("Index", "MaskedSelect") for fake in saved_values(node))
        visible = {*self.inputs, *map(nodes.storage_owner, filter(nodes.is_tensor, self.escapes.results))}
        reserves += [each for each in saved if is_mask(nodes.value(each)) and nodes.storage_owner(each) in visible]
        if named("CopySlices"):  # it may drop a whole gradient, whose history a pass with `create_graph=True` keeps
            sources = lambda node: node.all_input_nodes if nodes.is_backward(node) else ()
            read = set(map(nodes.storage_owner, nodes.ancestors(self._nodes_of(gradients), sources)))
            saved = self._nodes_of(fake for node in group.nodes for fake in saved_values(node))
            reserves += [each for each in saved if nodes.storage_owner(each) not in read]
        return reserves

    def _nodes_of(self, values: Iterable[object]) -> list[fx.Node]:
        with self.tracer:
            return [self.tracer.argument(each) for each in values if isinstance(each, FakeTensor)]

    def _add_gradient(self, node: fx.Node | None, name: str) -> None:
        self.gradients.append((node, Role("gradient", name)))
        if node is not None and nodes.is_backward(node) and node.op != "placeholder" and not notes(node).variable:
            rename_node(node, _gradient_name(name))
            annotate(node, variable=name)

    def _name(self, value: Value, edge: Edge) -> str:
        if isinstance(value, (InputNow, InputBefore)):
            return role_of(self.inputs[value.index]).name
        if (place := self.places.get(edge)) is None:
            return "intermediate"
        variable = getattr(origin_of(place), "variable", "")
        is_reused = any(role_of(each).name == variable for each in self.inputs)  # `grad_x` is for the input `x`
        return variable if variable and not is_reused else place.name

    # --- the result

    def finish(self, grad_enabled: bool, autocast: bool) -> Joint:
        graph = self.tracer.graph
        graph.output((*self.escapes.results, *(node for node, _ in self.gradients)))
        _drop_harmless_dead_nodes(graph, {node for stage in self.stages for node in stage.reserves})
        positions = {node: position for position, node in enumerate(nodes.placeholders(graph))}
        for stage, tangents in zip(self.stages, self.tangents):
            stage.tangents = [positions[node] for node in tangents]
        for node in self.tracer.constants:
            annotate(node, role=Role("constant", node.name))
            set_backward(node, False)
        return Joint(
            self.captured,
            self.examples,
            graph,
            self.tracer.forward_nodes,
            output_roles=self.escapes.roles + [role for _, role in self.gradients],
            result_count=len(self.escapes.results),
            constants={positions[node]: tensor for node, tensor in self.tracer.constants.items()},
            outputs=self.escapes.outputs,
            writes=self.writes,
            stages=self.stages,
            overlapping=self.overlapping,
            unchecked=self.unchecked,
            grad_enabled=grad_enabled,
            autocast=autocast,
            decompositions=self.tracer.decompositions,
            is_backward_next=bool(self.promises),
        )


def _gradient_name(name: str) -> str:
    return "grad_" + re.sub(r"\W+", "_", name.removeprefix("self.")).strip("_")


def _in_forward_order(
    groups: list[Group], made: dict[Edge, Value], links: dict[Edge, Value], rewritten: dict[Value, InputNow]
) -> list[Group]:
    makers: dict[Value, Group] = {made[edge]: group for group in groups for edge in group.entries}
    makers |= {written: makers[new] for new, written in rewritten.items()}

    def feeders(group: Group) -> Iterator[Group]:
        for edge in group.exits:
            value = links[edge]
            while value not in makers and isinstance(value, RetakenView):
                value = value.parent
            if value in makers:
                yield makers[value]

    return list(graphlib.TopologicalSorter({group: list(feeders(group)) for group in groups}).static_order())


def _drop_harmless_dead_nodes(graph: fx.Graph, reserves: set[fx.Node]) -> None:
    """Other dead nodes stay, since a bad index or a zero divisor raises in eager even if its result goes unused."""
    for node in reversed(graph.nodes):
        unused = node.op == "call_function" and not (node.users or notes(node).is_symbol or node in reserves)
        if unused and not nodes.has_effect(node) and (nodes.is_backward(node) or nodes.cannot_raise(node)):
            graph.erase_node(node)
