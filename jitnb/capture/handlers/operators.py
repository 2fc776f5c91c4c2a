"""Arithmetic, comparison, truth, identity and indexing: on numbers, on tensors, and through special methods."""

from __future__ import annotations

import itertools
import operator
from typing import TYPE_CHECKING, Any

from jitnb.capture.breaks import Break, native
from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY, Sentinel
from jitnb.capture.handlers import folding, sequences, subclasses, tensors, text
from jitnb.capture.handlers.attributes import special
from jitnb.capture.handlers.table import DECLINE, Callee, handles, handles_each
from jitnb.capture.handlers.world import is_class, iterate, kind_of, new_list
from jitnb.capture.ownership import is_permanent
from jitnb.capture.tracing.sources import describe
from jitnb.capture.tracing.values import (
    SYMBOLS,
    Lazy,
    Number,
    Object,
    Text,
    Traced,
    Value,
    View,
    is_constant,
    is_literal,
    is_tensor,
)
from jitnb.recording import guard_kinds as kinds

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_ARITHMETIC |= {"matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_COMPARISONS = {"eq": ("==", "eq"), "ne": ("!=", "ne"), "lt": ("<", "gt"), "le": ("<=", "ge")}
_COMPARISONS |= {"gt": (">", "lt"), "ge": (">=", "le")}

# For each operator: its symbol, and the special methods to try: in place, plain, and reflected.
_BINARY: dict[Any, tuple[str, str, str, str]] = {
    **{getattr(operator, f"__{n}__"): (s, "", f"__{n}__", f"__r{n}__") for n, s in _ARITHMETIC.items()},
    **{getattr(operator, f"__i{n}__"): (s, f"__i{n}__", f"__{n}__", f"__r{n}__") for n, s in _ARITHMETIC.items()},
    **{getattr(operator, n): (s, "", f"__{n}__", f"__{mirror}__") for n, (s, mirror) in _COMPARISONS.items()},
}
_UNARY: dict[Callee, str] = {
    operator.neg: "-{0}",
    operator.pos: "+{0}",
    operator.invert: "~{0}",
    abs: "abs({0})",
    operator.abs: "abs({0})",
}
_SCALARS = (int, float, complex, str, bytes)
_KNOWN_BY_CONTENT = (*_SCALARS, tuple, frozenset, range, slice)  # their stand-ins forget which object they were


@handles_each(*_BINARY)
def binary(t: Tracer, function: Callee, first: Traced, second: Traced) -> Any:
    symbol, in_place, plain, reflected = _BINARY[function]
    if symbol in ("+", "*", "%") and (made := text.combine(t, getattr(operator, plain), first, second)) is not DECLINE:
        return made
    first, second = t.resolve(first), t.resolve(second)
    if folding.is_numeric(first) and folding.is_numeric(second):
        return folding.compute(t, getattr(operator, plain), [first, second], f"{{0}} {symbol} {{1}}")
    if is_tensor(first) or is_tensor(second):
        if _suits_a_tensor(first) and _suits_a_tensor(second):
            return tensors.record(t, function if is_tensor(first) else getattr(operator, plain), (first, second), {})
    elif not (isinstance(first, tuple) and isinstance(second, tuple)):
        if type(first) is str and symbol == "%":
            return _required(folding.fold(t, function, (first, second), {}))
        if all(is_constant(each) or folding.is_numeric(each) for each in (first, second)):
            if symbol in ("==", "!=") and (folding.is_numeric(first) or folding.is_numeric(second)):
                other = second if folding.is_numeric(first) else first
                if other is None or type(other) in (str, tuple):
                    return symbol == "!="
            return folding.from_real(t, folding.evaluate(t, function, t.concrete(first), t.concrete(second)))
    attempts = [(first, in_place, second), (first, plain, second), (second, reflected, first)]
    first_kind, second_kind = kind_of(t, first), kind_of(t, second)
    if second_kind is not first_kind and issubclass(second_kind, first_kind):
        is_comparison = not reflected.startswith("__r")
        if is_comparison or getattr(second_kind, reflected, None) is not getattr(first_kind, reflected, None):
            attempts[1:] = reversed(attempts[1:])
    for owner, name, other in attempts:
        if name and (result := _try_method(t, owner, name, other)) is not NotImplemented:
            return result
    if symbol in ("==", "!="):
        return is_identical(t, first, second) is (symbol == "==")
    raise Break("raises")


def _suits_a_tensor(value: Traced) -> bool:
    return type(value) is not Object or value.kind is list or value.kind.__module__ == "numpy"


def _required(result: object) -> Any:
    if result is DECLINE:
        raise native("has an operand that is not a constant")
    return result


def _try_method(t: Tracer, owner: Traced, name: str, other: Traced) -> Any:
    if is_tensor(owner) and subclasses.overrides(other) and hasattr(kind_of(t, owner), name):
        return t.invoke(getattr(kind_of(t, owner), name), owner, other)
    is_scalar = folding.is_numeric(owner) or (is_literal(owner) and not isinstance(owner, (tuple, frozenset)))
    if (is_scalar or is_tensor(owner)) and not issubclass(kind_of(t, other), _SCALARS):
        if kind_of(t, other).__module__ == "numpy" or (is_tensor(other) and "mul" in name):
            raise native("combines a tensor or a number with a sequence or a NumPy value")
        return NotImplemented
    if (method := special(t, owner, name)) is EMPTY:
        return NotImplemented
    result = t.invoke(method, other)
    return t.resolve(result) if type(result) is Lazy and result.real is NotImplemented else result


@handles_each(*_UNARY)
def _unary(t: Tracer, function: Callee, value: Traced) -> Any:
    value = t.resolve(value)
    if is_tensor(value):
        return tensors.record(t, function, (value,), {})
    if folding.is_numeric(value) or is_literal(value):
        return folding.compute(t, function, [value], _UNARY[function])
    return call_special(t, value, f"__{function.__name__}__")


def call_special(t: Tracer, owner: Traced, name: str, *args: Traced) -> Any:
    if (method := special(t, owner, name)) is EMPTY:
        raise Break("raises")
    return t.call(method, *args)


# --- truth and identity


@handles(bool, operator.truth)
def _truth(t: Tracer, value: Traced = False) -> Any:
    value = t.resolve(value)
    kind = type(value)
    if kind is bool or (kind in SYMBOLS and SYMBOLS[kind] is bool):
        return value
    if is_tensor(value):
        return tensors.test(t, value)
    if kind is Number:
        return folding.compute(t, bool, [value], "bool({0})")
    if kind in SYMBOLS:
        return t.recorder.compute(operator.ne, value, 0)
    if kind is not Object and kind is not View:
        return isinstance(value, Value) or bool(value)
    if (method := special(t, value, "__bool__")) is not EMPTY:
        return t.invoke(method)
    method = special(t, value, "__len__")
    return method is EMPTY or _truth(t, t.invoke(method))


def is_true(t: Tracer, value: Traced) -> bool:
    return t.concrete(_truth(t, value))


@handles(operator.not_)
def _not(t: Tracer, value: Traced) -> bool:
    return not is_true(t, value)


@handles(operator.is_not)
def _is_not(t: Tracer, first: Traced, second: Traced) -> bool:
    return not is_identical(t, first, second)


@handles(operator.is_)
def is_identical(t: Tracer, first: Traced, second: Traced) -> bool:
    if first is second:
        return True
    checklist = t.outside.checklist
    if type(first) is type(second) is Lazy and type(first.real) is type(second.real) in _KNOWN_BY_CONTENT:
        return t.concrete(t.outside.read(first.real is second.real, "{0} is {1}", first.source, second.source))
    for value, other in ((first, second), (second, first)):
        is_unique = other is None or type(other) in (bool, Sentinel) or is_permanent(other)
        if is_unique and type(value) is Text:
            return False
        if is_unique and type(value) is Lazy and not value.is_known and value.real is not other:
            # Only a native call can have given one of our sentinels.
            if type(other) is not Sentinel or not value.source.parents:
                sources = value.source, checklist.literal(other) if other is None else checklist.constant(other)
                checklist.guard(
                    kinds.IDENTITY, "{0} is not {1}", sources, f"is not {describe(other)}", describe(value.real)
                )
            return False
    first, second = t.resolve(first), t.resolve(second)
    if first is second:
        return True
    if folding.is_numeric(first) and folding.is_numeric(second):
        first, second = t.concrete(first), t.concrete(second)
    if is_literal(first) and is_literal(second):
        return type(first) is type(second) and first == second
    sources = [each.source if type(each) is Object else None for each in (first, second)]  # type: ignore[assignment]
    if any(sources) and kind_of(t, first) is kind_of(t, second):
        pair: Any = [
            source or (is_constant(each) and checklist.constant(each)) for source, each in zip(sources, (first, second))
        ]
        if all(pair):
            text = f"is not {pair[1].name}"
            checklist.guard(
                kinds.IDENTITY, "{0} is not {1}", tuple(pair), text, "another object", show=lambda _: pair[1].name
            )
    return False


def are_equal(t: Tracer, first: Traced, second: Traced) -> bool:
    """As containers compare their items: identity first."""
    first, second = t.resolve(first), t.resolve(second)
    return first is second or is_true(t, binary(t, operator.eq, first, second))


# --- containers


@handles(len)
def _length(t: Tracer, value: Traced) -> Any:
    if sequences.is_unopened(value, t):
        return t.outside.measure(value.real, value.source)
    value = t.resolve(value)
    if is_tensor(value):
        return tensors.record(t, len, (value,), {})
    if type(value) is Number:
        return folding.compute(t, len, [value], "len({0})")
    if isinstance(value, tuple):
        return len(value)
    if type(value) is View:
        return len(value.owner.table.all())
    return folding.evaluate(t, len, value) if is_literal(value) else call_special(t, value, "__len__")


@handles(operator.getitem)
def _get_item(t: Tracer, container: Traced, key: Traced) -> Any:
    if sequences.is_unopened(container, t) and (found := sequences.read_item(t, container.real, container.source, key)):
        return found
    container = t.resolve(container)
    if is_tensor(container):
        return tensors.record(t, operator.getitem, (container, key), {})
    if isinstance(container, tuple):
        return folding.evaluate(t, operator.getitem, container, sequences.index(t, key))
    if type(container) in (Number, range) and type(t.resolve(key)) in (Number, int):
        return folding.compute(t, operator.getitem, [container, t.resolve(key)], "{0}[{1}]")
    if type(container) is Number or is_literal(container) or (is_class(container) and is_constant(container)):
        return _required(folding.fold(t, operator.getitem, (container, key), {}))
    if is_class(container):
        raise native("subscripts a class")
    return call_special(t, container, "__getitem__", key)


@handles(primitives.store_item)
def _store_item(t: Tracer, value: Traced, container: Traced, key: Traced) -> Any:
    return _set_item(t, container, key, value)


@handles(operator.setitem)
def _set_item(t: Tracer, container: Traced, key: Traced, value: Traced) -> Any:
    if is_tensor(t.resolve(container)):
        return tensors.record(t, operator.setitem, (container, key, value), {})
    return call_special(t, container, "__setitem__", key, value)


@handles(operator.delitem)
def _delete_item(t: Tracer, container: Traced, key: Traced) -> Any:
    return call_special(t, container, "__delitem__", key)


@handles(operator.contains)
def _has_item(t: Tracer, container: Traced, item: Traced) -> Any:
    return _contains(t, item, container)


@handles(primitives.contains)
def _contains(t: Tracer, item: Traced, container: Traced) -> Any:
    container = t.resolve(container)
    if is_tensor(container):
        raise Break("tensor_value", "`in`")
    if type(container) is frozenset:
        return t.outside.key(item) in container
    if is_literal(container) and type(t.resolve(item)) is Number and type(container) is not str:
        return folding.compute(t, primitives.contains, [t.resolve(item), container], "{0} in {1}")
    if type(container) in (str, bytes, range, Number):
        return _required(folding.fold(t, primitives.contains, (item, container), {}))
    if type(container) is View and container.part == "keys":
        return container.owner.table.get(t.outside.key(item)) is not EMPTY
    if type(container) is Object and (method := special(t, container, "__contains__")) is not EMPTY:
        return _truth(t, t.invoke(method, item))
    return any(are_equal(t, each, item) for each in iterate(t, container))


@handles(primitives.unpack)
def _unpack(t: Tracer, values: Traced, before: int, after: int | None) -> tuple[Any, ...]:
    is_sized = kind_of(t, values) in (tuple, list, dict)  # the error then says how many there are
    items = list(itertools.islice(iterate(t, values), None if is_sized or after is not None else before + 1))
    targets = folding.evaluate(t, primitives.unpack, items if is_sized else iter(items), before, after)
    return tuple(new_list(t, each) if type(each) is list else each for each in targets)
