"""Turns objects into a table of JSON rows, which `unpacking.py` turns back. It has no code for any one stage's classes.

A row is a number, a string, a bool, None, or `[kind, *parts]`, where each part is the position of an earlier row. So
`Role("user", "x")` becomes:

    0: "jitnb.graphs.notes"    2: ["named", 0, 1]    4: "user"    6: "x"
    1: "Role"                  3: "kind"             5: "name"    7: ["object", 2, 3, 4, 5, 6]

Equal rows are one row, unless they stand for objects that have an identity.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
import enum
import functools
import math
import struct
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import fx

from jitnb.deferred import sympy
from jitnb.graphs.later import Later
from jitnb.graphs.notes import is_backward, notes, value_of
from jitnb.loops.ir import Kernel, values_in
from jitnb.torch_private import (
    SYMBOLIC,
    FakeTensor,
    OpOverload,
    OpOverloadPacket,
    original_expression,
    qualified_name_of,
    storage_id,
)

# A class or a function from one of these is written as its name. The key has their versions.
PACKAGES = frozenset({"jitnb", "torch", "sympy", "builtins", "math", "operator", "_operator", "time"})


AnyPacker = TypeVar("AnyPacker", bound="Packer")


class Unpackable(Exception):
    """The object means something in this process alone."""


class Packer:
    def __init__(self) -> None:
        self.rows: list[Any] = []
        self.objects: list[Any] = []  # what each row stands for
        self._by_content: dict[object, int] = {}
        self._by_identity: dict[int, int] = {}
        self._storages: dict[int, int] = {}

    def continued(self, other: AnyPacker) -> AnyPacker:
        """Make `other` add its rows after these, and refer to these in place of whatever they stand for."""
        for name in vars(other):
            setattr(other, name, copy.copy(getattr(self, name)))
        return other

    def pack(self, thing: Any) -> int:
        """The position of its row."""
        cls: type = type(thing)
        if cls is str or cls is int or thing is None:
            position = self._by_content.get(thing)
            return self._add(thing, thing, thing) if position is None else position
        position = self._by_identity.get(id(thing))
        return getattr(self, _method_for(cls))(thing) if position is None else position

    def _add(self, thing: object, row: object, content: object) -> int:
        self._by_content[content] = len(self.rows)
        self.rows.append(row)
        self.objects.append(thing)
        return len(self.rows) - 1

    def _value(self, thing: object, kind: str, parts: Iterable[object], *packed: int) -> int:
        """For something that anything equal can stand for."""
        row = (kind, *packed, *map(self.pack, parts))
        position = self._by_content.get(row)
        return self._add(thing, row, row) if position is None else position

    def _object(self, thing: object, kind: str, parts: Iterable[object], *packed: int) -> int:
        row = (kind, *packed, *map(self.pack, parts))
        self.rows.append(row)
        self.objects.append(thing)
        position = self._by_identity[id(thing)] = len(self.rows) - 1
        return position

    def _unknown(self, thing: object) -> int:
        raise Unpackable(getattr(thing, "__qualname__", f"a {type(thing).__name__}"))

    # --- Python's values

    def _scalar(self, number: bool | float) -> int:
        if not math.isfinite(number):
            return self._value(number, "float", [struct.pack(">d", number).hex()])
        content = type(number), repr(number)  # True, 1 and 1.0 are equal to Python, and so are 0.0 and -0.0
        position = self._by_content.get(content)
        return self._add(number, number, content) if position is None else position

    def _complex(self, number: complex) -> int:
        return self._value(number, "call", (complex, number.real, number.imag))

    def _slice(self, span: slice | range) -> int:
        return self._value(span, "call", (type(span), span.start, span.stop, span.step))

    def _ellipsis(self, dots: object) -> int:
        return self._value(dots, "named", ("builtins", "Ellipsis"))

    def _tuple(self, items: tuple[object, ...]) -> int:
        return self._value(items, "tuple", items)

    def _named_tuple(self, items: tuple[object, ...]) -> int:
        return self._value(items, "call", (type(items), *items))

    def _sequence(self, items: Iterable[object]) -> int:
        return self._value(items, "call", (type(items), tuple(items)))

    def _list(self, items: list[object]) -> int:
        return (self._object if type(items) is list else self._value)(items, "list", items)  # fx's are immutable

    def _dict(self, table: dict[object, object]) -> int:
        parts = [part for pair in table.items() for part in pair]
        return (self._object if type(table) is dict else self._value)(table, "dict", parts)

    def _set(self, items: set[Any] | frozenset[Any]) -> int:
        ordered = sorted(items) if all(type(item) is str for item in items) else items  # their hashes vary
        return (self._object if type(items) is set else self._value)(items, "call", (type(items), tuple(ordered)))

    def _member(self, member: enum.Enum) -> int:
        return self._value(member, "attribute", (type(member), member.name))

    def _partial(self, call: functools.partial[object]) -> int:
        return self._object(call, "partial", (call.func, call.args, call.keywords))

    def _named(self, thing: Any) -> int:
        if isinstance(thing, types.MethodType) or type(getattr(thing, "__self__", None)) is torch.Tensor:
            return self._object(thing, "attribute", (thing.__self__, thing.__name__))
        name = _name_of(thing)
        return self._unknown(thing) if name is None else self._object(thing, "named", name)

    def _dataclass(self, thing: Any) -> int:
        cls, fields = type(thing), [field.name for field in dataclasses.fields(thing)]
        if type(cls) not in (type, abc.ABCMeta):  # its metaclass has a say in making it, as in the loop IR
            return self._object(thing, "call", [cls, *(getattr(thing, name) for name in fields)])
        if isinstance(thing, Kernel):
            for value in values_in(thing):  # operands first, since a chain can be too deep for recursion
                self.pack(value)
        state = {name: getattr(thing, name) for name in fields} | getattr(thing, "__dict__", {})
        return self._object(thing, "object", [cls, *(part for pair in state.items() for part in pair)])

    def _later(self, later: Later[object]) -> int:
        return self._object(later, "later", [later.get()])

    # --- torch's values

    def _torch_constant(self, constant: object) -> int:
        return self._object(constant, "named", ("torch", str(constant).removeprefix("torch.")))

    def _device(self, device: torch.device) -> int:
        if device.type not in ("cpu", "meta"):  # what is traced for it would depend on the model of accelerator
            raise Unpackable(f"a tensor on {device}")
        return self._value(device, "call", (torch.device, str(device)))

    def _operator(self, op: OpOverload | OpOverloadPacket) -> int:
        name = str(op) if isinstance(op, OpOverload) else qualified_name_of(op).replace("::", ".")
        return self._object(op, "named", ("torch", f"ops.{name}"))

    def _tensor(self, tensor: torch.Tensor) -> int:
        """No data is ever written. A tensor is made again from the list that an earlier row stands for."""
        if tensor.shape == (0,):
            return self._object(tensor, "tensor", ((), tensor.dtype, tensor.device))
        for items in self.objects if tensor.dim() and tensor.is_cpu and tensor.is_contiguous() else ():
            if isinstance(items, list | tuple) and len(items) == len(tensor) and _is_made_of(tensor, items):
                return self._object(tensor, "tensor", (items, tensor.dtype, tensor.device))
        return self._unknown(tensor)

    def _fake(self, fake: FakeTensor) -> int:
        if fake.layout is not torch.strided or fake.is_nested or fake.is_quantized:
            raise Unpackable("a tensor that is not strided")
        if (storage := self._storages.get(address := storage_id(fake))) is None:
            storage = self._storages[address] = self._object([fake], "storage", [fake.fake_device])
        layout = tuple(fake.shape), fake.stride(), fake.storage_offset()
        return self._value(
            fake, "fake", (fake.dtype, *layout, fake.is_conj(), fake.is_neg(), fake.requires_grad), storage
        )

    def _symbolic(self, number: torch.SymInt | torch.SymFloat | torch.SymBool) -> int:
        node = number.node
        if node.hint is None:
            raise Unpackable("a size that has no example")
        return self._value(number, "symbolic", (type(number), original_expression(node), node.pytype(node.hint)))

    def _expression(self, term: sympy.Basic) -> int:
        parts: Iterable[object]
        if type(term) is sympy.Symbol:
            kind, parts = "symbol", (term.name, tuple(sorted(term.assumptions0.items())))
        elif term.is_Rational:
            kind, parts = "call", (sympy.Rational, term.p, term.q)
        elif term.is_Float and sympy.Float(float(term)) == term:
            kind, parts = "call", (sympy.Float, float(term))
        elif term.args or isinstance(type(term), sympy.core.singleton.Singleton):
            kind, parts = "call", (type(term), *term.args)
        else:
            raise Unpackable(f"the size {term}")
        position = self._value(term, kind, parts)
        if self.objects[position] is term:  # or else nothing keeps its id from being used again
            self._by_identity[id(term)] = position
        return position

    # --- graphs

    def _module(self, module: fx.GraphModule) -> int:
        return self._object(module, "module", [module.graph])

    def _graph(self, graph: fx.Graph) -> int:
        """Each node's row refers to the one before it, so the graph is made again in order."""
        last = self._object(graph, "blank graph", ())
        for node in graph.nodes:
            last = self._node_after(last, node, node.args, node.kwargs)
        return self._object(graph, "graph", (), last)

    def _node(self, node: fx.Node) -> int:
        if id(node.graph) not in self._by_identity:
            self.pack(node.graph)
        if id(node) in self._by_identity:
            return self._by_identity[id(node)]
        if node.users or node.next.prev is node:
            raise Unpackable("a node that an earlier one refers to")
        return self._node_after(self._object(fx.Graph(), "blank graph", ()), node, (), {})  # it has been erased

    def _node_after(self, last: int, node: fx.Node, args: object, kwargs: object) -> int:
        if node.op in ("get_attr", "call_module"):
            raise Unpackable("a graph that reads its module")
        parts = node.op, node.target, args, kwargs, node.name, notes(node), is_backward(node)
        return self._object(node, "node", parts, last, self._value_of(node))

    def _value_of(self, node: fx.Node) -> int:
        return self.pack(value_of(node))


# The first entry that a class is a subclass of names the method that packs it.
_METHODS: list[tuple[Any, str]] = [
    (enum.Enum, "_member"),
    (FakeTensor, "_fake"),
    (SYMBOLIC, "_symbolic"),
    (sympy.Basic, "_expression"),
    (fx.Node, "_node"),
    (fx.Graph, "_graph"),
    (fx.GraphModule, "_module"),
    ((OpOverload, OpOverloadPacket), "_operator"),
    ((torch.dtype, torch.layout, torch.memory_format), "_torch_constant"),
    ((type, types.ModuleType), "_named"),
]
_EXACT_METHODS: dict[type, str] = {
    **dict.fromkeys((bool, float), "_scalar"),
    **dict.fromkeys((slice, range), "_slice"),
    **dict.fromkeys((set, frozenset), "_set"),
    **dict.fromkeys((list, fx.immutable_collections.immutable_list), "_list"),
    **dict.fromkeys((dict, fx.immutable_collections.immutable_dict), "_dict"),
    **dict.fromkeys((types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType), "_named"),
    **dict.fromkeys((types.MethodType, types.WrapperDescriptorType, type(functools.cache(len))), "_named"),
    complex: "_complex",
    tuple: "_tuple",
    type(...): "_ellipsis",
    functools.partial: "_partial",
    torch.Size: "_sequence",
    torch.device: "_device",
    torch.Tensor: "_tensor",
    Later: "_later",
}


@functools.lru_cache(maxsize=512)
def _method_for(cls: type) -> str:
    if method := _EXACT_METHODS.get(cls) or next((name for base, name in _METHODS if issubclass(cls, base)), None):
        return method
    if cls.__module__.startswith("torch.return_types"):
        return "_sequence"
    if package_of(cls.__module__) != "jitnb":
        return "_unknown"
    return "_named_tuple" if hasattr(cls, "_fields") else "_dataclass" if dataclasses.is_dataclass(cls) else "_unknown"


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _name_of(thing: Callable[..., object] | types.ModuleType) -> tuple[str, str] | None:
    """The module and the path by which any process finds this very thing."""
    if isinstance(thing, types.ModuleType):
        return (thing.__name__, "") if package_of(thing.__name__) in PACKAGES else None
    module = getattr(thing, "__objclass__", thing).__module__
    home = getattr(thing, "__globals__", {}).get("__name__", module)  # `functools.wraps` cannot hide this one
    if package_of(module) in PACKAGES and package_of(home) in PACKAGES:
        for path in (thing.__qualname__, thing.__name__):
            found: object = sys.modules.get(module)
            for name in path.split("."):
                found = getattr(found, name, None)
            if found is thing:
                return module, path
    return None


def _is_made_of(tensor: torch.Tensor, items: Any) -> bool:
    def holds_numbers(item: object) -> bool:
        return all(map(holds_numbers, item)) if isinstance(item, list | tuple) else type(item) in (bool, int, float)

    if not holds_numbers(items):
        return False
    try:
        made = torch.tensor(items, dtype=tensor.dtype, device="cpu")
    except (ValueError, TypeError, RuntimeError, OverflowError):
        return False
    return made.shape == tensor.shape and torch.equal(*(x.view(-1).view(torch.uint8) for x in (made, tensor)))
