"""The fx graph under construction, and which node holds each fake tensor and symbolic number."""

from __future__ import annotations

import dataclasses
import enum
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jitnb.deferred import sympy
from jitnb.graphs.notes import Notes, Role, annotate, fill_in, origin_of, set_value, value_of
from jitnb.journal.origin import Origin
from jitnb.recording import rules
from jitnb.recording.inputs import TensorInput
from jitnb.recording.refusal import Refusal
from jitnb.recording.symbols import SymbolTable, example, expression
from jitnb.torch_private import SYMBOLIC, Arguments, FakeTensor, Keywords, rename_node

_LITERALS = frozenset(
    {
        int,
        float,
        bool,
        complex,
        str,
        type(None),
        type(...),
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
    }
)
_DTYPES: dict[Any, torch.dtype] = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.complex128}


def plain_arguments(value: Any, leaves: list[object]) -> Any:
    """`value` in the few types that a graph can hold. Its fakes and symbols are appended to `leaves`."""
    cls = type(value)
    if cls in _LITERALS:
        return value
    if cls is torch.SymBool:
        return bool(value)
    if cls is FakeTensor or cls in SYMBOLIC:
        leaves.append(value)
        return value
    if isinstance(value, tuple | list | range):
        items = [plain_arguments(item, leaves) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if cls is dict:
        return {name: plain_arguments(item, leaves) for name, item in value.items()}
    if cls is slice:
        return slice(*(plain_arguments(part, leaves) for part in (value.start, value.stop, value.step)))
    if cls is type and value in _DTYPES:
        return _DTYPES[value]
    if isinstance(value, enum.Enum) and isinstance(value, int):
        return int(value)
    if isinstance(value, torch.Generator):
        raise Refusal("generator", "a torch.Generator is passed")
    raise Refusal("unsupported_operator", f"an argument is a {cls.__name__}")


def _identifier(name: str) -> str:
    """`self.blocks[0].qkv.weight` -> `blocks_0_qkv_weight`"""
    text = re.sub(r"[^0-9a-zA-Z]+", "_", name.removeprefix("self.")).strip("_")
    return text if text[:1].isalpha() and text != "self" else f"value_{text}"


@dataclasses.dataclass(frozen=True)
class Mark:
    """The state of the graph where a region begins."""

    nodes: int
    ops: int
    tensors: dict[int, fx.Node]


class GraphBuilder:
    def __init__(self, symbols: SymbolTable) -> None:
        self._symbols = symbols
        self._graph = fx.Graph()
        self._tensors: dict[int, fx.Node] = {}  # by the id of a fake, which its node keeps alive
        self._numbers: dict[sympy.Basic, fx.Node] = {}
        self._placeholders: dict[fx.Node, Any] = {}  # -> a `TensorInput` or a symbolic number
        self._optional: set[fx.Node] = set()  # nodes that only compute a size, and go if nothing uses them
        self._retired: list[Any] = []
        self.checkpoint: int | None = None  # noted on every new node
        self.ops = 0

    def holds(self, fake: FakeTensor) -> bool:
        return id(fake) in self._tensors

    def add_input(self, source: TensorInput) -> None:
        info = Role(source.kind, source.name)
        self._tensors[id(source.fake)] = self._placeholder(source, source.fake, info, source.origin)

    def _placeholder(
        self, source: TensorInput | torch.SymInt | torch.SymFloat, value: object, info: Role, origin: Origin | None
    ) -> fx.Node:
        node = self._graph.placeholder(_identifier(info.name))
        node.target = node.name
        fill_in(node, value, Notes(origin, role=info))
        self._placeholders[node] = source
        return node

    def _number_node(self, number: torch.SymInt | torch.SymFloat) -> fx.Node:
        expr = expression(number)
        if expr not in self._numbers:
            variable = self._symbols.variables.get(expr)
            name = variable.name if variable else self._symbols.describe(number)
            info = Role("size" if variable and variable.range else "number", name)
            self._numbers[expr] = self._placeholder(number, number, info, variable.origin if variable else None)
        return self._numbers[expr]

    def _to_node(self, value: object) -> Any:
        if isinstance(value, FakeTensor):
            return self._tensors[id(value)]
        return self._number_node(value) if isinstance(value, SYMBOLIC) else value

    def add_node(
        self, function: Callable[..., object], args: Arguments, kwargs: Keywords, value: object, origin: Origin | None
    ) -> fx.Node:
        method = rules.method_name(function) if args and isinstance(args[0], FakeTensor) else None
        node_args, node_kwargs = fx.node.map_aggregate((tuple(args), kwargs), self._to_node)
        node = self._graph.create_node(
            "call_method" if method else "call_function", method or function, node_args, node_kwargs
        )
        return fill_in(node, value, Notes(origin, checkpoint=self.checkpoint))

    def add_operator(
        self, function: Callable[..., object], args: Arguments, kwargs: Keywords, result: object, origin: Origin
    ) -> fx.Node:
        self.ops += 1
        node = self.add_node(function, args, kwargs, result, origin)
        self._bind(node, result, origin)
        return node

    def add_query(
        self, function: Callable[..., object], args: Arguments, kwargs: Keywords, result: object, origin: Origin | None
    ) -> None:
        """A call that gives sizes. It gets a node only if one of them has none yet."""
        numbers = result if isinstance(result, tuple) else (result,)
        if any(isinstance(n, torch.SymInt) and expression(n) not in self._numbers for n in numbers):
            node = self.add_node(function, args, kwargs, result, origin)
            self._optional.add(node)
            self._bind(node, result, origin)

    def _bind(self, node: fx.Node, result: object, origin: Origin | None) -> None:
        if isinstance(result, FakeTensor):
            self._tensors[id(result)] = node
        elif isinstance(result, torch.SymInt | torch.SymFloat):
            self._numbers.setdefault(expression(result), node)
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                if isinstance(item, FakeTensor | torch.SymInt | tuple | list):
                    child = self.add_node(operator.getitem, (node, index), {}, item, origin)
                    self._optional.add(child)
                    self._bind(child, item, origin)

    def keep_old_value(self, fake: FakeTensor, old: FakeTensor) -> None:
        """`fake` has had its shape changed in place; the nodes made so far must go on showing the old one."""
        self._retired.append(fake)
        for node in self._graph.nodes:
            if value_of(node) is fake:
                set_value(node, old)

    def is_uninitialised(self, fake: FakeTensor) -> bool:
        node = self._tensors[id(fake)]
        name = node.target if node.op == "call_method" else rules.display_name(node.target)
        return node.op != "placeholder" and name in rules.ALLOCATIONS and self._optional.issuperset(node.users)

    def name_result(self, fake: FakeTensor, variable: str) -> None:
        node = self._tensors.get(id(fake))
        origin = node and node.op != "placeholder" and origin_of(node)
        if node and origin and not origin.variable:
            annotate(node, origin=dataclasses.replace(origin, variable=variable))
            rename_node(node, _identifier(variable))

    def add_parameter(self, fake: FakeTensor, name: str) -> fx.Node:
        """An input of a region that is to be cut out, and none of this graph."""
        node = self._tensors[id(fake)] = self._graph.placeholder(name)
        set_value(node, fake)
        return node

    def mark(self) -> Mark:
        return Mark(len(self._graph.nodes), self.ops, dict(self._tensors))

    def since(self, mark: Mark) -> tuple[list[fx.Node], list[fx.Node]]:
        """The nodes added since `mark`, and the older nodes and graph inputs that they read."""
        nodes = [node for node in list(self._graph.nodes)[mark.nodes :] if node not in self._placeholders]
        inside = set(nodes)
        return nodes, list(dict.fromkeys(arg for node in nodes for arg in node.all_input_nodes if arg not in inside))

    def cut(self, mark: Mark, outputs: Sequence[object]) -> tuple[fx.GraphModule, list[Any]]:
        """Move the nodes since `mark` to a graph of their own, and say which outer values it takes.

        It takes those first, then its parameters, and returns `outputs`.
        """
        self._graph.output(tuple(map(self._to_node, outputs)))
        nodes, free = self.since(mark)
        inner = fx.Graph()
        copies = {node: inner.placeholder(node.name) for node in free}
        for node in sorted(nodes, key=lambda node: node.op != "placeholder"):
            copies[node] = inner.node_copy(node, copies.__getitem__)
        for node in inner.find_nodes(op="placeholder"):
            node.target = node.name  # which fx has made unique
        for node in reversed(nodes):
            self._graph.erase_node(node)
        gone = set(nodes)
        inputs = {id(value_of(node)): node for node in self._placeholders}
        self._tensors = {
            key: node for key, node in {**self._tensors, **inputs, **mark.tensors}.items() if node not in gone
        }
        self._numbers = {expr: node for expr, node in self._numbers.items() if node not in gone}
        self.ops = mark.ops
        return fx.GraphModule(torch.nn.Module(), inner), [value_of(node) for node in free]

    def finish(
        self, outputs: Sequence[object], pristine: Callable[[TensorInput], FakeTensor]
    ) -> tuple[fx.GraphModule, list[Any]]:
        """The graph, and what each of its inputs is: a `TensorInput` or a symbolic number."""
        set_value(self._graph.output(tuple(map(self._to_node, outputs))), tuple(outputs))
        self._inline_specialized_numbers()
        for node in reversed(self._graph.nodes):
            if not node.users and (node in self._optional or node in self._placeholders):
                self._graph.erase_node(node)
                self._placeholders.pop(node, None)
        self._bind_every_symbol()
        for node, source in reversed(self._placeholders.items()):
            first = next(iter(self._graph.nodes))
            if first is not node:
                first.prepend(node)
            if isinstance(source, TensorInput):
                set_value(node, pristine(source))
        return fx.GraphModule(torch.nn.Module(), self._graph), list(self._placeholders.values())

    def _inline_specialized_numbers(self) -> None:
        """A symbol that some operator needed the value of is guarded to have it, and so is a constant after all."""
        for node in self._numbers.values():
            number = value_of(node)
            if not number.node.expr.free_symbols:
                replace = lambda arg, node=node, number=number: example(number) if arg is node else arg
                for user in list(node.users):
                    user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), replace)

    def _bind_every_symbol(self) -> None:
        """Later stages read each symbol from an input that is exactly that symbol, so add those that are missing."""
        numbers: list[Any] = []
        for source in self._placeholders.values():
            numbers += [*source.sizes, *source.strides] if isinstance(source, TensorInput) else [source]
        exprs = {number.node.expr for number in numbers if isinstance(number, SYMBOLIC)}
        missing = {symbol for expr in exprs for symbol in expr.free_symbols} - exprs
        for symbol in sorted(missing, key=str):
            self._numbers.pop(symbol, None)
            self._number_node(self._symbols.variables[symbol].value)
