"""Writes the Python statements that turn traced values into real ones. They run after the graph."""

from __future__ import annotations

import re
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import torch

from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.tracing.helpers import NAMESPACE
from jitnb.capture.tracing.sources import can_be_spelt
from jitnb.capture.tracing.storage import Items, Table
from jitnb.capture.tracing.tracer import Call, Tracer
from jitnb.capture.tracing.values import (
    SYMBOLS,
    Generator,
    Lazy,
    Method,
    Number,
    Object,
    Super,
    Text,
    Traced,
    View,
    is_constant,
    is_tensor,
)
from jitnb.recording.sources import Source


class Names:
    """The variables of one generated segment, and the globals that hold its constants."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = dict(NAMESPACE)
        self._bound: dict[int, str] = {}
        self._variables: dict[Source, str] = {}
        self._count = 0

    def fresh(self, hint: str) -> str:
        self._count += 1
        words = re.findall(r"[A-Za-z][A-Za-z0-9]*", hint)
        return f"{words[-1] if words else 'v'}__{self._count}"

    def bind(self, value: object, hint: str = "") -> str:
        if id(value) not in self._bound:
            name = self._bound[id(value)] = self.fresh(hint or "constant").upper()
            self.namespace[name] = value
        return self._bound[id(value)]

    def of(self, source: Source) -> str:
        if not source.parents:
            return source.template or self.bind(source.constant, source.name)
        if source not in self._variables:
            self._variables[source] = self.fresh(source.name).lower()
        return self._variables[source]

    def fill(self, template: str, sources: tuple[Source, ...]) -> str:
        return template.format(*map(self.of, sources))


class Rebuilder:
    def __init__(self, tracer: Tracer, names: Names, freezes_numbers: bool = False) -> None:
        self.tracer = tracer
        self.freezes_numbers = freezes_numbers  # outside numbers and formatted text become constants, as in an export
        self.names = names
        self.lines: list[str] = []
        self.outputs: dict[str, Any] = {}  # variable -> fake tensor that the graph must return
        self.symbols: dict[str, Any] = {}  # variable -> symbolic number
        self._handed_over: list[Generator] = []
        self._made: dict[int, tuple[str, Any]] = {}

    def hand_over_generators(self, call: Call) -> None:
        """A generator that has not started can be made anew for the native call that is to run it."""
        _, args, kwargs = call
        operands = (*args, *kwargs.values())
        self._handed_over = [each for each in operands if type(each) is Generator and each.is_fresh]

    def has_made(self, value: Traced) -> bool:
        return id(value) in self._made

    def spell(self, value: Traced) -> str:
        """An expression for the real value. One object is made once, in the state that the trace left it in."""
        if self.freezes_numbers:
            value = self._frozen(value)
        if type(value) is Source:
            return self.names.of(value)
        if found := self.tracer.outside.origin_of(value):
            return self.names.of(found[1])
        if can_be_spelt(value):
            return repr(value)
        if is_constant(value):
            return self.names.bind(value, getattr(value, "__name__", "") if callable(value) else "")
        if id(value) not in self._made:
            if type(value) is Object:
                self._make_object(value)
            elif is_tensor(value) or type(value) in SYMBOLS:
                name = self._name(value, "tensor" if is_tensor(value) else "number")
                (self.outputs if is_tensor(value) else self.symbols)[name] = value
            else:
                self._assign(value, self._expression(value))
        return self._made[id(value)][0]

    def _frozen(self, value: object) -> object:
        if isinstance(value, torch.Size):  # which cannot hold what stands for a symbol
            return tuple(value)
        if type(value) is Text or (isinstance(value, Lazy | Number) and type(value.real) in (int, float)):
            return self.tracer.concrete(value)
        return value

    def spell_tuple(self, values: Iterable[Traced]) -> str:
        return f"({''.join(self.spell(each) + ', ' for each in values)})".replace(", )", ",)")

    def spell_dict(self, values: dict[str, Traced] | dict[Traced, Traced]) -> str:
        return "{" + ", ".join(f"{self.spell(key)}: {self.spell(value)}" for key, value in values.items()) + "}"

    def _name(self, value: Traced, hint: str) -> str:
        self._made[id(value)] = self.names.fresh(hint), value
        return self._made[id(value)][0]

    def _assign(self, value: Traced, expression: str) -> bool:
        """False if a cycle has made the value while its parts were being spelt."""
        if id(value) in self._made:
            return False
        self.lines.append(f"{self._name(value, getattr(value, 'kind', type(value)).__name__.lower())} = {expression}")
        return True

    def _call(self, function: Traced, *args: Traced) -> str:
        return f"{self.spell(function)}({', '.join(map(self.spell, args))})"

    def _expression(self, value: Traced) -> str:
        kind = type(value)
        if type(value) is tuple:
            return self.spell_tuple(value)
        if type(value) is slice:
            return self._call(slice, value.start, value.stop, value.step)
        if type(value) is Method:
            if type(value.function) is types.ClassMethodDescriptorType:
                return f"{self.spell(value.function)}.__get__(None, {self.spell(value.owner)})"
            if type(value.function) in (types.MethodDescriptorType, types.WrapperDescriptorType):
                return f"{self.spell(value.function)}.__get__({self.spell(value.owner)})"
            return self._call(types.MethodType, value.function, value.owner)
        if type(value) is Text:
            return self._call(value.function, *value.operands)
        if type(value) is Super:
            return self._call(super, value.cls, value.owner)
        if type(value) is View:
            base = next(cls for cls in (OrderedDict, dict, types.MappingProxyType) if issubclass(value.owner.kind, cls))
            return self._call(getattr(base, value.part), value.owner)
        if type(value) is Generator and value in self._handed_over:
            function, args, kwargs = value.call
            return f"{self.spell(function)}(*{self.spell_tuple(args)}, **{self.spell_dict(kwargs)})"
        if type(value) is Generator:
            raise self.tracer.restart_for(value)
        assert isinstance(value, tuple), kind
        return f"{self.spell(kind)}({self.spell_tuple(value)})"  # torch.Size, or one of torch's named results

    def _make_object(self, made: Object) -> None:
        """Make it empty and then fill it, since what it holds may refer back to it."""
        fields = dict(made.fields.entries) if made.fields else {}
        if made.kind is types.FunctionType:
            expression = self._call(primitives.make_function, fields.pop("__code__"), made.memo["parent"])
            if closure := fields.pop("__closure__"):
                expression = (
                    f"{self.spell(primitives.with_attribute)}({self.spell(closure)}, {expression}, '__closure__')"
                )
        elif made.kind in (list, dict) and made.recipe[0] is not vars:
            expression = repr(made.kind())
        else:
            expression = self._call(*made.recipe)
        if not self._assign(made, expression) or made.recipe[0] is vars:
            return
        name = self._made[id(made)][0]
        self._fill(name, made)
        if made.attributes and made.attributes.entries:
            self.lines.append(
                f"object.__getattribute__({name}, '__dict__').update({self.spell_dict(made.attributes.entries)})"
            )
        untouched = made.memo.get("untouched", {})
        for key, value in fields.items():
            if untouched.get(key, EMPTY) is not value:
                self.lines.append(f"object.__setattr__({name}, {self.spell(key)}, {self.spell(value)})")

    def _fill(self, name: str, made: Object) -> None:
        content = made.content
        if isinstance(content, Table) and issubclass(made.kind, OrderedDict):
            for key, value in content.entries.items():
                self.lines.append(f"OrderedDict.__setitem__({name}, {self.spell(key)}, {self.spell(value)})")
        elif isinstance(content, Table) and content.entries:
            self.lines.append(f"dict.update({name}, {self.spell_dict(content.entries)})")
        elif isinstance(content, Items) and content.base is deque:
            self.lines.append(f"deque.__init__({name}, {self.spell_tuple(content.values)}, {content.values.maxlen})")
        elif isinstance(content, Items) and content.base is set:
            for method, args in content.writes:  # only the same history gives the same order
                self.lines.append(f"set.{method}({', '.join([name, *map(self.spell, args)])})")
        elif isinstance(content, Items) and content.values:
            self.lines.append(f"list.extend({name}, {self.spell_tuple(content.values)})")
