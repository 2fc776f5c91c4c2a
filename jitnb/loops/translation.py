"""Translates a pure ATen graph into a `Program` whose steps are not yet fused.

Each node becomes a formula by its rule, or else a library call. A formula is stored only when someone needs it in
memory, or when it is read several times and is not cheap to compute again.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from jitnb.errors import Unsupported
from jitnb.graphs.contracts import AtenGraph
from jitnb.graphs.notes import origin_of, set_value, value_of
from jitnb.journal.origin import Origin
from jitnb.loops import rules  # noqa: F401 (fills the table)
from jitnb.loops.builder import Builder
from jitnb.loops.demands import IGNORED, INPUT_WRITE, find_demands, is_effect, is_scalar, is_view
from jitnb.loops.formulas import Decline, Formula, read, scalar
from jitnb.loops.ir import Buffer, BufferView, Size, all_values
from jitnb.loops.layouts import is_plain, offset_within, overlaps_itself
from jitnb.loops.pairs import Complex, Form, contents, form_of, in_form
from jitnb.loops.program import Handle, LibraryCall, Program, ProgramOutput
from jitnb.loops.rules.table import Rule, is_complex, rule_for
from jitnb.loops.sizes import buffer_length, dense_strides, same_layout
from jitnb.loops.symbols import Symbols
from jitnb.loops.target import Target
from jitnb.torch_private import SYMBOLIC, OpOverload, schema_of, unset_fake_temporarily

_LARGEST_FORMULA = 200  # values. Past this a formula is stored, which bounds the time that a kernel takes to build.
_JOINS = (torch.ops.aten.cat.default, torch.ops.aten.stack.default)
_OUR_NAMES = re.compile(r"_.*|(buf|[a-z]{1,2})\d+")  # of buffers, symbols and axes: an input must not shadow one


def translate(graph: AtenGraph, target: Target) -> Program:
    return _Translator(graph, target).run()


class _Translator:
    def __init__(self, graph: AtenGraph, target: Target) -> None:
        self.module, self.contract = graph.module, graph.contract
        self.symbols = Symbols()
        self.builder = Builder(self.symbols, target)
        self.program = Program([], self.builder.steps, [], self.symbols, pieced=self.builder.pieced)
        self.program.eager_peak = graph.contract.eager_peak
        self.free_outputs = set(graph.contract.free_outputs)
        self.demands = find_demands(graph.module.graph, self.free_outputs)
        self.values: dict[fx.Node, Any] = {}  # a `Formula`, a `Handle`, a `BufferView` made by ATen, or a list of them
        self.sources: dict[fx.Node, dict[str, Origin | None]] = {}  # the nodes folded into a formula so far
        self.owners: dict[fx.Node, fx.Node] = {}  # a view -> the node whose memory it shares
        self.homes: dict[fx.Node, BufferView] = {}  # an owner -> its own memory, in eager's layout
        self.claimed: set[Buffer] = set()  # the memory of two owners must differ, even if their values do not
        self.foreign = self.builder.foreign

    def run(self) -> Program:
        nodes = list(self.module.graph.nodes)
        for position, node in enumerate(node for node in nodes if node.op == "placeholder"):
            self.symbols.bind_input(position, value_of(node))
        for node in nodes:
            if is_effect(node) and isinstance(value_of(node), SYMBOLIC):
                self.symbols.expect(value_of(node))
        for node in nodes:
            if node.op == "placeholder":
                self.program.inputs.append(self._take_input(node))
            elif node.op == "get_attr":
                self._take_constant(node)
            elif node.op == "output":
                self._give_outputs(node.args[0])
            elif node.op != "call_function":
                raise Unsupported(f"the graph has a {node.op} node, and not only calls of operators")
            elif node.target is INPUT_WRITE:
                self.values[node], self.owners[node] = self.values[node.args[0]], self._owner(node.args[0])
            elif node.target not in IGNORED and (is_effect(node) or not is_scalar(node)):
                self._take_call(node)
        self._take_over(self.contract.handed_over)
        self._write_inputs([node for node in nodes if node.target is INPUT_WRITE])
        return self.program

    # Tensors that come from outside

    def _foreign_tensor(
        self, value: Any, name: str = "", strides: tuple[Size, ...] | None = None
    ) -> BufferView | Handle:
        builder = self.builder
        if is_plain(value, self.symbols):
            builder.device = value.device
            strides = self.symbols.strides(value) if strides is None else strides
            memory = builder.allocate(self.symbols.shape(value), value.dtype.to_real(), strides, name)
            found: BufferView | Handle = in_form(memory, Form.of(value))
        else:
            found = Handle(builder.allocate((0,), torch.uint8, name=name).buffer)
        self.foreign.add(found.buffer)
        return found

    def _define(self, node: fx.Node, found: object) -> None:
        if isinstance(found, BufferView):
            self.homes[node] = found
        self.values[node] = contents(found) if isinstance(found, BufferView) else found

    def _take_input(self, node: fx.Node) -> BufferView | Handle | None:
        if is_scalar(node):
            return None
        value, name = value_of(node), f"in_{node.name}" if _OUR_NAMES.fullmatch(node.name) else node.name
        order = self.contract.input_orders.get(len(self.program.inputs))
        strides = None if order is None else dense_strides(self.symbols.shape(value), order)
        found = self._foreign_tensor(value, name, strides)
        self._define(node, found)
        if isinstance(found, BufferView) and not same_layout(found.shape, found.strides, self.symbols.strides(value)):
            del self.homes[node]
        return found

    def _take_over(self, may_overwrite: Mapping[int, bool] | None) -> None:
        if may_overwrite is not None:
            inputs = {position: item.buffer for position, item in enumerate(self.program.inputs) if item}
            self.program.handed_over = {inputs[position] for position in may_overwrite}
            self.program.spare = {inputs[position] for position, allowed in may_overwrite.items() if allowed}

    def _take_constant(self, node: fx.Node) -> None:
        constant = operator.attrgetter(node.target)(self.module)
        if value_of(node) is None:
            set_value(node, constant)
        found = self._foreign_tensor(constant)
        self.program.constants[found] = constant
        self._define(node, found)
        is_literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        if isinstance(found, BufferView) and not found.shape and is_literal:
            with unset_fake_temporarily():
                self.values[node] = scalar(constant.item(), constant.dtype)

    # Operators

    def _take_call(self, node: fx.Node) -> None:
        if node.target is operator.getitem and isinstance(self.values.get(node.args[0]), list | tuple):
            whole = node.args[0]
            self._define(node, self.values[whole][node.args[1]])
            self.sources[node] = self.sources.get(whole, {})
            if whole in self.owners:
                self.owners[node] = self.owners[whole]
        else:
            self.sources[node] = self.builder.sources = self._sources_of(node)
            rule, earlier = rule_for(node), len(self.builder.steps)
            try:
                self.values[node] = self._apply(rule, node)
            except Decline:
                self.builder.take_back_draws(earlier)
                self._call_library(node, rule)
                return
            if is_view(node):
                self.owners[node] = self._owner(node.args[0])
        if isinstance(self.values[node], Formula) and node not in self.owners and node not in self.homes:
            self._settle(node)

    def _sources_of(self, node: fx.Node) -> dict[str, Origin | None]:
        found: dict[str, Origin | None] = {}
        for operand in node.all_input_nodes:
            found.update(self.sources.get(operand, {}))
        return found | {node.name: origin_of(node)}

    def _apply(self, rule: Rule | None, node: fx.Node) -> Any:
        recorded = value_of(node)
        results = [r for r in (recorded if isinstance(recorded, list | tuple) else [recorded]) if r is not None]
        if rule is None or not results or not is_plain(results[0], self.symbols):
            raise Decline
        if is_effect(node) and not rule.draws:
            raise Decline
        builder, first = self.builder, results[0]
        if not builder.target.handles(first.device) or (not rule.is_view and overlaps_itself(first, self.symbols)):
            raise Decline
        builder.device, builder.dtype, builder.shape = first.device, first.dtype.to_real(), self._shape(first)
        builder.result_dtypes = {result.dtype.to_real() for result in results}
        builder.node, builder.will_be_stored = node, self.demands[node].memory
        given = self._with_defaults(node)
        pieces = given[0][0] if node.target in _JOINS else ()
        builder.piece_sources = [self.sources.get(piece, {}) | {node.name: origin_of(node)} for piece in pieces]
        args, kwargs = fx.node.map_aggregate(given, self._operand)
        lowered = rule.lower(builder, *args, **kwargs)
        if isinstance(recorded, list | tuple):
            return [self._conformed(formula, value) for formula, value in zip(lowered, recorded, strict=True)]
        return self._conformed(lowered, recorded)

    def _shape(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        return self.symbols.shape(tensor)[: tensor.dim()]

    def _with_defaults(self, node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list(node.args), {}
        for parameter in schema_of(node.target).arguments[len(args) :]:
            value = node.kwargs.get(parameter.name, parameter.default_value)
            if parameter.kwarg_only:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        if node.target is torch.ops.aten.cat.default:
            args[0] = [piece for piece in args[0] if 0 not in self.symbols.shape(value_of(piece))]
        return args, kwargs

    def _operand(self, argument: object) -> Any:
        if not isinstance(argument, fx.Node):
            return self.symbols.number(argument)
        if is_scalar(argument):
            return self.symbols.number(value_of(argument))
        formula = self.values[argument]
        if formula is not None and (
            not isinstance(formula, Formula) or value_of(argument).device != self.builder.device
        ):
            raise Decline
        if formula and any(not isinstance(size, int) and self.symbols.estimate(size) <= 1 for size in formula.shape):
            raise Decline  # whether this size is empty or broadcasts is not known
        return Complex.of(formula) if formula and is_complex(argument) else formula

    def _conformed(self, formula: Formula | Complex | None, recorded: torch.Tensor | None) -> Formula | Handle | None:
        if recorded is None:
            return None
        if not is_plain(recorded, self.symbols):
            return self._empty_like(recorded)
        if formula is None or (isinstance(formula, Complex) and not recorded.dtype.is_complex):
            raise Decline
        shape, dtype = self._shape(recorded), recorded.dtype.to_real()
        fitted = lambda part: (part.reshape(shape) if part.ndim > len(shape) else part.expand(shape)).to(dtype)
        if not recorded.dtype.is_complex:
            return fitted(formula)
        return (formula if isinstance(formula, Complex) else Complex(formula, scalar(0, dtype))).map(fitted).joined()

    def _empty_like(self, recorded: torch.Tensor) -> Any:
        shape, handle = self._shape(recorded), self._foreign_tensor(recorded)
        if 0 not in shape or recorded.dtype.is_complex:
            raise Decline
        options = {"dtype": recorded.dtype, "device": recorded.device}
        layout = (shape, self.symbols.strides(recorded))
        self.builder.emit(LibraryCall(torch.empty_strided, layout, options, handle, False, False))
        return handle

    def _settle(self, node: fx.Node) -> None:
        """Store the node's formula now if it will be stored anyway, so that all its readers share the work."""
        builder, demand, formula = self.builder, self.demands[node], self.values[node]
        builder.sources, builder.device = self.sources[node], value_of(node).device
        is_sum_of_products = node.target is torch.ops.aten.add.Tensor and builder.is_adding_to_product(formula)
        if demand.eager_layout:
            home = self._home(node)
            if not formula.as_view() and formula.value.axes:
                formula = contents(home)
        elif demand.memory or is_sum_of_products or len(all_values([formula.value])) > _LARGEST_FORMULA:
            formula = builder.store(formula)
        elif demand.readers > 1 and is_complex(node):  # parts that are stored apart can be passed on within a kernel
            formula = Complex.of(formula).map(builder.reusable).joined()
        elif demand.readers > 1:
            formula = builder.reusable(formula)
        self.values[node] = formula
        if formula.as_view():
            self.sources[node] = {}

    # Tensors that go outside, where layout and aliasing are eager's

    def _owner(self, node: fx.Node) -> fx.Node:
        return self.owners.get(node, node)

    def _claim(self, node: fx.Node, strides: tuple[Size, ...]) -> BufferView:
        formula, self.builder.device = Form.of(value_of(node)).signed(self.values[node]), value_of(node).device
        self.builder.sources = self.sources.get(node) or {node.name: origin_of(node)}
        view = formula.as_view()
        fits = view and view.offset == 0 and same_layout(view.shape, view.strides, strides)
        is_taken = view and (view.buffer in self.claimed or view.buffer in self.foreign)
        if view is None or not fits or is_taken or view.buffer.length != buffer_length(view.shape, strides):
            view = self.builder.copy(formula, strides)
        self.claimed.add(view.buffer)
        return in_form(replace(view, strides=strides), Form.of(value_of(node)))

    def _home(self, owner: fx.Node) -> BufferView:
        if owner not in self.homes:
            self.homes[owner] = self._claim(owner, self.symbols.strides(value_of(owner)))
        return self.homes[owner]

    def _eager_view(self, node: fx.Node) -> BufferView:
        owner, symbols = self._owner(node), self.symbols
        home, value = self._home(owner), value_of(node)
        if node is owner:
            return home
        found = self.values[node].as_view()
        offset = found.offset if found and found.buffer is home.buffer else symbols.size(offset_within(node, owner))
        return in_form(BufferView(home.buffer, symbols.shape(value), symbols.strides(value), offset), Form.of(value))

    def _exported(self, argument: object) -> Any:
        if not isinstance(argument, fx.Node) or is_scalar(argument):
            return self._operand(argument)
        value = self.values[argument]
        return self._eager_view(argument) if isinstance(value, Formula) else value

    def _call_library(self, node: fx.Node, rule: Rule | None) -> None:
        schema = schema_of(node.target) if isinstance(node.target, OpOverload) else None
        if schema and schema.is_mutable:
            raise Unsupported(f"{node.target} writes to one of its arguments")
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), self._exported)
        aliases = bool(schema and any(result.alias_info for result in schema.returns))
        if aliases and isinstance(args[0], BufferView) and self.demands[self._owner(node.args[0])].is_overwritten:
            # No later step could tell that the result is part of an input that is about to change.
            whole = self.builder.copy(read(BufferView(args[0].buffer, (args[0].buffer.length,), (1,))))
            args = (replace(args[0], buffer=whole.buffer), *args[1:])
        results = fx.node.map_aggregate(value_of(node), self._library_result)
        may_raise = rule.can_raise if rule else not aliases
        self.builder.sources, self.sources[node] = {node.name: origin_of(node)}, {}
        self.builder.emit(LibraryCall(node.target, args, dict(kwargs), results, is_effect(node), may_raise))
        self._define(node, results)

    def _library_result(self, value: object) -> object:
        if isinstance(value, SYMBOLIC):
            return self.symbols.number(value)
        return value if value is None else self._foreign_tensor(value)

    def _give_outputs(self, results: list[fx.Node]) -> None:
        views: dict[int, BufferView] = {}
        for position, node in enumerate(results):
            is_free = position in self.free_outputs and isinstance(self.values.get(node), Formula)
            is_free = is_free and not is_complex(node)  # the two parts of an element must stay side by side
            if is_free and node not in self.homes and node not in self.owners and node.op == "call_function":
                order = self.program.orders[position] = self.builder.natural_order(self.values[node])
                views[position] = self._claim(node, dense_strides(self.values[node].shape, order))
        outputs = [views.get(position) or self._exported(node) for position, node in enumerate(results)]
        bases: dict[Buffer, Any] = {}
        for node, view in sorted(zip(results, outputs), key=lambda pair: pair[0] in self.owners):
            if isinstance(view, BufferView) and (node not in self.owners or self._could_be_base(view)):
                bases.setdefault(view.buffer, node)
        for node, view in zip(results, outputs):
            self.program.outputs.append(
                ProgramOutput(view, bases.get(view.buffer) is node) if isinstance(view, BufferView) else view
            )

    def _could_be_base(self, view: BufferView) -> bool:
        covers = view.offset == 0 and buffer_length(view.shape, view.strides) == view.buffer.length
        return covers and view.buffer not in self.foreign

    def _write_inputs(self, writes: list[fx.Node]) -> None:
        """Every new value is worked out before any input changes."""
        builder, pending = self.builder, []
        for node in writes:
            if is_plain(written := value_of(node.args[0]), self.symbols) and overlaps_itself(written, self.symbols):
                raise Unsupported("an input is written to, and several of its elements share their memory")
            place, source = self._exported(node.args[0]), self.values[node.args[1]]
            builder.sources, builder.device = self._sources_of(node), value_of(node.args[1]).device
            is_generated = isinstance(place, BufferView) and place.buffer.device == builder.device
            if is_generated and isinstance(source, Formula) and builder.target.handles(builder.device):
                ready = source.as_view()
                source = source if ready and ready.buffer not in self.foreign else read(builder.copy(source))
            else:
                original, source = self._exported(node.args[1]), self._foreign_tensor(None)
                builder.emit(LibraryCall(torch.clone, (original,), {}, source, False, False))
            pending.append((builder.sources, place, source))
        for builder.sources, place, source in pending:
            if isinstance(source, Formula):
                builder.write(place, form_of(place).signed(source))
            else:
                builder.emit(LibraryCall(INPUT_WRITE, (place, source), {}, Handle(place.buffer), True, True))
