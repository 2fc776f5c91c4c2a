"""An `AtenGraph` as JSON data, and the key that identifies it.

The data holds all that lowering reads: operators, arguments, effects, the contract, and each value's type, layout,
memory and symbolic sizes. It holds no names, source lines or tensor contents. So `(x * 2).sin()` has one key wherever
it is written and whatever `x` is called, and another key if `x` is transposed. The key says nothing of the compiler:
a cache must add the versions, the target and its options.
"""

from __future__ import annotations

import hashlib
import json

import sympy
import torch

from jitnb.autograd import nodes
from jitnb.autograd.encoding import Json, decode_graph, decode_value, encode_graph, encode_value, require
from jitnb.graphs.contracts import AtenGraph, Contract
from jitnb.graphs.notes import Notes, fill_in, is_pinned_low, notes
from jitnb.torch_private import (
    SYMBOLIC,
    DimDynamic,
    FakeTensorMode,
    NamedSource,
    ShapeEnv,
    negated_view,
    storage_id,
    sympy_functions,
)

_UNORDERED = {"Add", "Mul", "Max", "Min", "And", "Or"}  # sympy sorts their operands by the names of the symbols


def key_of(graph: AtenGraph) -> str:
    """Graphs with the same key lower to the same program, names aside. Raises as `encode_aten` does."""
    return hashlib.sha256(json.dumps(encode_aten(graph)).encode()).hexdigest()


def encode_aten(graph: AtenGraph) -> Json:
    """Raises `ValueError` if the graph calls something that has a meaning only in this process."""
    body, contract = graph.module.graph, graph.contract
    names = {node: f"v{position}" for position, node in enumerate(body.nodes) if node.op != "output"}
    writer = _ValueWriter(graph.inputs)
    handed_over = contract.handed_over
    return {
        "phase": graph.phase,
        "inputs": [names[node] for node in nodes.placeholders(body)],
        **encode_graph(body, names),
        "values": {name: writer.value(nodes.value(node)) for node, name in names.items()},
        "effects": [name for node, name in names.items() if notes(node).is_effect],
        "symbols": [_encode_symbol(symbol, writer.hints.get(symbol, 2)) for symbol in writer.symbols],
        "free_outputs": sorted(contract.free_outputs),
        "input_orders": [[position, list(order)] for position, order in sorted(contract.input_orders.items())],
        "handed_over": None if handed_over is None else [list(pair) for pair in sorted(handed_over.items())],
        "eager_peak": contract.eager_peak,
    }


def decode_aten(data: Json) -> AtenGraph:
    graph, reader, effects = decode_graph(data, data["inputs"]), _ValueReader(data["symbols"]), set(data["effects"])
    with reader.mode, reader.env.suppress_guards():
        for node in graph.nodes:
            if node.op != "output":
                fill_in(node, reader.value(data["values"][node.name]), Notes(is_effect=node.name in effects))
    orders = {position: tuple(order) for position, order in data["input_orders"]}
    handed_over = None if data["handed_over"] is None else dict(data["handed_over"])
    contract = Contract(tuple(data["free_outputs"]), orders, handed_over, data["eager_peak"])
    return AtenGraph(nodes.as_module(graph), data["phase"], contract)


def _encode_symbol(symbol: sympy.Symbol, hint: int | None) -> list[object]:
    """Lowering tunes for an integer's hint, which is its value in the first call. It never looks at a float's."""
    if not symbol.is_integer:
        return ["float", 1.0]
    return ["size" if symbol.is_positive else "int", hint]


class _ValueWriter:
    """Numbers the symbols and the storages in the order in which they appear."""

    def __init__(self, inputs: list[object]) -> None:
        self.symbols: dict[sympy.Symbol, int] = {}
        self.hints: dict[sympy.Basic, int | None] = {}
        self._storages: dict[int, int] = {}
        for item in inputs:  # first those that stand alone, whose order owes nothing to sympy
            for number in (*item.shape, *item.stride()) if isinstance(item, torch.Tensor) else (item,):
                if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol:
                    self.value(number)

    def value(self, fake: object) -> object:
        if isinstance(fake, list | tuple):
            return [self.value(part) for part in fake]
        if isinstance(fake, torch.Tensor):
            return self._tensor(fake)
        if not isinstance(fake, SYMBOLIC):
            return encode_value(fake)
        kind, expression = fake.node.pytype, fake.node.expr
        if not expression.free_symbols:
            return encode_value(kind(expression))
        require(kind is not int or fake.node.hint is not None, f"the size {expression} depends on a tensor's data")
        hint = self.hints[expression] = int(fake.node.hint) if kind is int else None
        return {"symbolic": kind.__name__, "expression": self._expression(expression), "hint": hint}

    def _tensor(self, fake: torch.Tensor) -> Json:
        require(fake.layout == torch.strided and not fake.is_nested, "a sparse or nested tensor cannot be stored")
        return {
            "dtype": encode_value(fake.dtype),
            "device": encode_value(fake.device),
            "shape": [int(size.node.hint) if is_pinned_low(size) else self.value(size) for size in fake.shape],
            "strides": self.value(fake.stride()),
            "offset": self.value(fake.storage_offset()),
            "storage": self._storages.setdefault(storage_id(fake), len(self._storages)),
            "is_conj": fake.is_conj(),
            "is_neg": fake.is_neg(),
        }

    def _expression(self, expression: sympy.Basic) -> object:
        """A number, or `[the name of a sympy class, *operands]`."""
        if expression.is_Symbol:
            return ["Symbol", self.symbols.setdefault(expression, len(self.symbols))]
        if expression.is_Rational:
            return expression.p if expression.is_Integer else ["Rational", expression.p, expression.q]
        if not expression.args:
            return encode_value(float(expression) if expression.is_number else bool(expression))
        name, operands = type(expression).__name__, [self._expression(each) for each in expression.args]
        return [name, *(sorted(operands, key=repr) if name in _UNORDERED else operands)]


class _ValueReader:
    def __init__(self, symbols: list[tuple[str, float]]) -> None:
        self.env = env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=env)
        self._storages: dict[int, torch.Tensor] = {}
        self._symbols = []
        for number, (kind, hint) in enumerate(symbols):
            create = env.create_symbol if kind == "size" else env.create_unspecified_symbol
            self._symbols.append(create(hint, NamedSource(f"symbol{number}"), DimDynamic.DYNAMIC))

    def value(self, data: object) -> object:
        if isinstance(data, list):
            return [self.value(part) for part in data]
        if isinstance(data, dict) and "storage" in data:
            return self._tensor(data)
        if not (isinstance(data, dict) and "symbolic" in data):
            return decode_value(data, {})
        expression = self._expression(data["expression"])
        if data["symbolic"] == "int":
            return self.env.create_symintnode(expression, hint=data["hint"])
        if data["symbolic"] == "float":
            return self.env.create_symfloatnode(expression, hint=1.0)
        return self.env.create_symboolnode(expression)

    def _tensor(self, data: Json) -> torch.Tensor:
        dtype, device = decode_value(data["dtype"], {}), decode_value(data["device"], {})
        layout = [self.value(data[key]) for key in ("shape", "strides", "offset")]
        if data["storage"] not in self._storages:
            self._storages[data["storage"]] = nodes.ample_storage(device)
        fake = self._storages[data["storage"]].view(dtype).as_strided(*layout)
        fake = fake.conj() if data["is_conj"] else fake
        return negated_view(fake) if data["is_neg"] else fake

    def _expression(self, data: object) -> sympy.Basic:
        if not isinstance(data, list):
            require(not isinstance(data, str), f"{data!r:.80} is not a number")  # which sympy would run as code
            return sympy.sympify(decode_value(data, {}), strict=True)
        name, *operands = data
        if name == "Symbol":
            return self._symbols[operands[0]]
        function = getattr(sympy_functions, name, None) or getattr(sympy, name, None)
        require(isinstance(function, type) and issubclass(function, sympy.Basic), f"{name!r:.80} is no sympy function")
        return function(*map(self._expression, operands))  # type: ignore[misc]
