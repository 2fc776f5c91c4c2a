"""The remaining builtins: `sum`, `min` and `max`, conversions, and text."""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Any

from jitnb.capture.breaks import Break
from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.handlers import attributes, folding, stand_ins, tensors
from jitnb.capture.handlers.table import DECLINE, handles, handles_each, stands_in
from jitnb.capture.handlers.world import fields_of, iterate, kind_of
from jitnb.capture.tracing.values import Lazy, Number, Object, is_constant, is_tensor

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

stands_in(any, stand_ins.any_true)
stands_in(all, stand_ins.all_true)
stands_in(math.prod, stand_ins.product)
stands_in(functools.reduce, stand_ins.reduce)


@handles(sum)
def _sum(t: Tracer, iterable: Any, /, start: Any = 0) -> Any:
    values = [t.resolve(each) for each in (start, *iterate(t, iterable))]
    if all(map(folding.is_numeric, values)) and any(kind_of(t, each) is float for each in values):
        return folding.compute(t, _sum_of_floats, values)
    return t.invoke(stand_ins.total, tuple(values[1:]), start)


def _sum_of_floats(start: float, *values: float) -> float:
    return sum(values, start)  # from Python 3.12 this is more exact than adding them one by one


@handles_each(min, max)
def _extreme(t: Tracer, function: Any, /, *args: Any, key: Any = None, default: Any = EMPTY) -> Any:
    items = args if len(args) != 1 else tuple(iterate(t, args[0]))
    if not items:
        if default is EMPTY:
            raise Break("raises")
        return default
    values = [t.resolve(each) for each in items]
    if t.resolve(key) is None and all(map(folding.is_numeric, values)):
        return folding.compute(t, function, values) if len(values) > 1 else values[0]
    return t.invoke(stand_ins.extreme, operator.lt if function is min else operator.gt, items, key)


@handles_each(int, float, complex, round, operator.index, math.floor, math.ceil, hash)
def _convert(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    value = t.resolve(args[0]) if args else None
    if is_tensor(value):
        if function in (int, float):
            return tensors.record(t, function, args, kwargs)
        raise Break("tensor_value")
    if type(value) is Object and function is not hash:
        method = attributes.special(t, value, f"__{function.__name__}__")
        if method is not EMPTY:
            return t.call(method, *args[1:], **kwargs)
    return value if function is operator.index and kind_of(t, value) is int else DECLINE


@handles(divmod)
def _divmod(t: Tracer, first: Any, second: Any) -> Any:
    if not all(folding.is_numeric(t.resolve(each)) for each in (first, second)):
        return DECLINE
    return t.invoke(operator.floordiv, first, second), t.invoke(operator.mod, first, second)


@handles(pow)
def _power(t: Tracer, *args: Any) -> Any:
    return t.call(operator.pow, *args) if len(args) == 2 else DECLINE


@handles(id)
def _id(t: Tracer, value: Any) -> Any:
    value = t.resolve(value)
    if found := t.outside.origin_of(value):
        return t.outside.read(id(found[0]), "id({0})", found[1])
    return id(value) if is_constant(value) and not isinstance(value, tuple) else DECLINE


# --- text. What depends on an outside number or string is put together by the segment, so it needs no guard.


def _text_operand(t: Tracer, value: Any) -> Any:
    if type(value) is Lazy and not value.is_known and type(value.real) is str:
        t.outside.guard_class(value.source, str)
        return value
    value = t.resolve(value)
    return value if type(value) is Number else folding.to_real(t, value)


@handles_each(format, str, repr, ascii, primitives.build_string, str.format)
def _make_text(t: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = [_text_operand(t, each) for each in args]
    if not kwargs and all(each is not DECLINE for each in operands):
        return folding.compute(t, function, operands)
    if any(is_tensor(t.resolve(each)) for each in args):
        raise Break("tensor_value", "formatting")
    if kwargs or function is str.format:
        return DECLINE
    value = t.resolve(args[0])
    if type(value) is not Object or (function is format and t.concrete(args[1:]) not in ((), ("",))):
        raise Break("native_call")
    names = {format: ("__format__", "__str__", "__repr__"), str: ("__str__", "__repr__")}.get(function, ("__repr__",))
    for name in names:
        method = attributes.special(t, value, name)
        if t.resolve(method.function) is not getattr(object, name) or name == "__repr__":
            return t.call(method, *([""] if name == "__format__" else []))
    return DECLINE


@handles(BaseException.__str__, AttributeError.__str__, NameError.__str__)
def _exception_text(t: Tracer, exception: Any) -> Any:
    exception = t.resolve(exception)
    args = t.resolve(fields_of(t, exception).get("args"))
    return t.invoke(str, args[0] if len(args) == 1 else args or "")


@handles(KeyError.__str__)
def _key_error_text(t: Tracer, exception: Any) -> Any:
    args = t.resolve(fields_of(t, t.resolve(exception)).get("args"))
    return t.invoke(repr, args[0]) if len(args) == 1 else _exception_text(t, exception)


@handles(type.__repr__)
def _class_text(t: Tracer, cls: Any) -> Any:
    module, name = (t.concrete(attributes.find(t, t.resolve(cls), part)) for part in ("__module__", "__qualname__"))
    return f"<class '{module}.{name}'>"
