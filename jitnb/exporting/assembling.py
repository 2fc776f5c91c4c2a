"""Builds the exported graph from the pure one: it classifies and names the inputs, and asserts the assumptions."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from jitnb.autograd import nodes, views
from jitnb.exporting.arguments import ExampleCall
from jitnb.exporting.capturing import Capture, Placeholder
from jitnb.exporting.program import ExportedProgram
from jitnb.exporting.purifying import Pure
from jitnb.exporting.signature import INPUT_KINDS, PREFIXES, Input, NodeNames, Output, Signature
from jitnb.exporting.sizing import Sizing
from jitnb.graphs.expressions import FUNCTIONS, Expression, names_in, text_of
from jitnb.graphs.listing import operator_name, type_text
from jitnb.graphs.notes import annotate, notes, role_of
from jitnb.graphs.readings import Reading
from jitnb.recording.symbols import expression
from jitnb.recording.value_reads import place_of
from jitnb.torch_private import Arguments, non_persistent_buffers

aten = torch.ops.aten


class Tensors:
    """The tensors that the exported graph takes. State that the call does not use is left out."""

    def __init__(
        self, owner: object, arguments: ExampleCall, capture: Capture, pure: Pure, results: list[object]
    ) -> None:
        known = _state_of(owner)
        self._found: dict[int, tuple[Input, torch.Tensor]] = {}
        for spec, real in arguments.inputs:
            if id(real) in self._found or id(real) in known:
                other = self.of(real).targets[0] if id(real) in self._found else known[id(real)][1][0]
                raise ValueError(f"{spec.targets[0]} and {other} are one tensor in the example. Pass a copy of one")
            self._found[id(real)] = spec, real
        for path, module in capture.modules.items():  # such as one that a function closes over
            for key, (kind, names) in _state_of(module).items():
                known.setdefault(key, (kind, [f"{path}.{name}".removeprefix("self.") for name in names]))
        self.assigned = capture.assigned
        used = [(real, role_of(node).name) for real, node in zip(pure.inputs, nodes.placeholders(pure.graph))]
        used += [(result, "constant") for result in (*results, *itertools.chain(*self.assigned))]
        order = {key: position for position, key in enumerate(known)}
        for real, name in sorted(used, key=lambda pair: order.get(id(pair[0]), len(order))):
            if isinstance(real, torch.Tensor) and id(real) not in self._found:
                default = "parameter" if isinstance(real, nn.Parameter) else "constant"
                kind, targets = known.get(id(real), (default, [name.removeprefix("self.")]))
                name = arguments.names.new(targets[0], PREFIXES[kind])
                spec = Input(kind, name, tuple(targets), real.dtype, real.device, tuple(real.shape))
                self._found[id(real)] = spec, real

    def of(self, real: torch.Tensor) -> Input:
        return self._found[id(real)][0]

    def ordered(self) -> list[tuple[Input, torch.Tensor]]:
        return sorted(self._found.values(), key=lambda pair: INPUT_KINDS.index(pair[0].kind))


def _state_of(owner: object) -> dict[int, tuple[str, list[str]]]:
    """By the id of each parameter and buffer: its kind, and all its names."""
    if isinstance(owner, ExportedProgram):
        specs = [spec for spec in owner.signature.inputs if spec.name in owner._state]
        return {id(owner._state[spec.name]): (spec.kind, list(spec.targets)) for spec in specs}
    module = owner if isinstance(owner, nn.Module) else nn.Module()
    known: dict[int, tuple[str, list[str]]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        known.setdefault(id(parameter), ("parameter", []))[1].append(name)
    for name, buffer in module.named_buffers(remove_duplicate=False):
        path, _, last = name.rpartition(".")
        is_persistent = last not in non_persistent_buffers(module.get_submodule(path))
        known.setdefault(id(buffer), ("buffer" if is_persistent else "non_persistent_buffer", []))[1].append(name)
    return known


class _Numbers:
    """Computes each expression once, where it is first needed, and asserts each assumption as soon as it can be."""

    def __init__(self, graph: fx.Graph, names: NodeNames, sizing: Sizing, assumptions: list[Expression]) -> None:
        self.inputs: list[Input] = []
        self._graph, self._names, self._sizing, self._assumptions = graph, names, sizing, assumptions
        self._nodes: dict[str, fx.Node] = {}
        self._unread = set(sizing.from_data.values())
        self._meanings: dict[str, str] = {}

    def node(self, number: Expression) -> Any:
        if isinstance(number, str) and number in self._unread:
            return self.node(self._sizing.solved(number, self._unread))
        if not isinstance(number, str | list):
            return number
        if repr(number) not in self._nodes:
            self._nodes[repr(number)] = self._input(number) if isinstance(number, str) else self._computed(number)
        return self._nodes[repr(number)]

    def _input(self, name: str) -> fx.Node:
        self.inputs.append(Input("size", self._names.new(name, PREFIXES["size"]), (name,)))
        inputs = nodes.placeholders(self._graph)
        with self._graph.inserting_after(inputs[-1]) if inputs else self._graph.inserting_before(None):
            return self._graph.placeholder(self.inputs[-1].name)

    def _computed(self, number: list[Any]) -> fx.Node:
        return self._call(FUNCTIONS[number[0]], tuple(map(self.node, number[1:])), number[0])

    def _call(self, function: Callable[..., object], args: Arguments, name: str) -> fx.Node:
        return self._graph.create_node("call_function", function, args, name=self._names.new(name))

    def read(self, reading: Reading, source: fx.Node) -> None:
        """`source` is the number itself, or a tensor that has it as a size."""
        name = self._sizing.from_data[expression(reading.symbol)]
        if name not in self._unread:
            return
        self._unread.remove(name)
        is_size = reading.dim is not None
        self._nodes[repr(name)] = self._call(aten.sym_size.int, (source, reading.dim), name) if is_size else source
        self._meanings[name] = (
            f"{name} is the {'size found' if is_size else 'number read'} at {place_of(reading.origin)}"
        )
        for condition in self._assumptions:
            if name in (names := names_in(condition)) and names.isdisjoint(self._unread):
                meanings = " and ".join(self._meanings[each] for each in sorted(names & self._meanings.keys()))
                message = f"the program was exported with {text_of(condition)}, where {meanings}"
                self._call(aten._assert_scalar.default, (self.node(condition), message), "assertion")


def assemble(
    pure: Pure, tensors: Tensors, results: list[object], loss_index: int | None, sizing: Sizing, names: NodeNames
) -> tuple[fx.Graph, Signature]:
    """A result is a placeholder for a tensor, an input that is returned as it is, or an expression for a number."""
    written = [tensors.of(pure.inputs[position]) for position in pure.written]
    differentiated = [tensors.of(pure.inputs[position]) for position in pure.differentiated]
    _require_writable(pure, tensors)
    graph, labels = fx.Graph(), sizing.labels()
    inputs = {spec.name: graph.placeholder(spec.name) for spec, _ in tensors.ordered()}
    numbers = _Numbers(graph, names, sizing, sizing.conditions()[1])
    reals, copies = dict(zip(nodes.placeholders(pure.graph), pure.inputs)), dict[fx.Node, fx.Node]()

    def copy_of(old: fx.Node) -> Any:
        if old not in reals:
            return copies[old]
        real = reals[old]
        return inputs[tensors.of(real).name] if isinstance(real, torch.Tensor) else numbers.node(sizing.number(real))

    for old in pure.graph.nodes:
        if old.op == "call_function":
            args, kwargs = fx.map_arg((old.args, old.kwargs), copy_of)
            name = names.new(notes(old).variable or operator_name(old).rpartition(".")[2])
            copies[old] = graph.create_node("call_function", old.target, args, kwargs, name)
            annotate(copies[old], type_text=type_text(nodes.value(old), labels))
            for reading in notes(old).readings:
                numbers.read(reading, copies[old])

    computed = [copy_of(node) for node in nodes.outputs(pure.graph)]
    new_values = dict(zip((spec.name for spec in written), computed))

    def returned(result: object) -> Any:
        if isinstance(result, torch.Tensor):
            name = tensors.of(result).name
            return graph.call_function(aten.clone.default, (new_values.get(name, inputs[name]),))
        return computed[len(written) + (result.position or 0)] if type(result) is Placeholder else numbers.node(result)

    mutations = new_values | {tensors.of(buffer).name: returned(value) for buffer, value in tensors.assigned}
    graph.output((*mutations.values(), *map(returned, results), *computed[len(computed) - len(differentiated) :]))
    outputs = (
        *(Output("mutation", name) for name in mutations),
        *(Output("loss" if position == loss_index else "user") for position in range(len(results))),
        *(Output("gradient", spec.name) for spec in differentiated),
    )
    return graph, Signature((*(spec for spec, _ in tensors.ordered()), *numbers.inputs), outputs)


def _require_writable(pure: Pure, tensors: Tensors) -> None:
    """The program keeps a dense copy of each tensor, so no write may depend on how the model's lie in memory."""
    reals = dict(zip(nodes.placeholders(pure.graph), pure.inputs))
    name_of = lambda real: tensors.of(real).targets[0]
    has_strided_write = pure.graph.find_nodes(op="call_function", target=views.write_strided)
    for real in (pure.inputs[position] for position in pure.written):
        if tensors.of(real).kind == "constant":
            raise ValueError(f"{name_of(real)} is changed in place, but it is no buffer. Use register_buffer for it")
        if has_strided_write and not real.permute(real.dim_order()).is_contiguous():
            raise ValueError(f"{name_of(real)} is changed in place, and has gaps in its memory. Make it contiguous")
    kept = {id(pure.inputs[position]) for position in pure.written} - {id(buffer) for buffer, _ in tensors.assigned}
    for buffer, value in tensors.assigned:
        if id(value) in kept and tensors.of(value).kind != "user":
            raise ValueError(f"{name_of(value)} is changed in place, and assigned to {name_of(buffer)}. Assign a clone")
        if len(names := tensors.of(buffer).targets) > 1:
            raise ValueError(f"{names[0]} and {names[1]} are one buffer, which is assigned to. Change it in place")
    for node in pure.graph.find_nodes(op="call_function", target=views.write_overlap):
        seen, written = name_of(reals[node.args[0]]), name_of(reals[node.args[2]])
        raise ValueError(f"{written} is changed in place, and shares memory with {seen}. Give each memory of its own")
