"""Making strings. One that holds an outside value or a symbolic size becomes a `Text`, which guards neither."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture.breaks import Break, native
from jitnb.capture.bytecode import primitives
from jitnb.capture.handlers import attributes, folding, stand_ins
from jitnb.capture.handlers.table import DECLINE, handles, handles_each
from jitnb.capture.handlers.world import class_of, fields_of, is_unread_text, iterate
from jitnb.capture.tracing.values import Lazy, Number, Object, Text, Traced, is_constant, is_tensor

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_WHOLE_NUMBER_FIELD = re.compile(r"%[^a-zA-Z%]*[diu]")  # which raises for NaN and the infinities
# Whether these raise depends on more than their operands' types: "%c", "%*d"; and "{:c}", "{0[1]}", "{:{}}".
_FUSSY_PERCENT_FIELD = re.compile(r"%(\(\w*\))?[^a-zA-Z%]*[c*]")
_FUSSY_BRACE_FIELD = re.compile(r"\{[^{}]*([{\[]|:[^{}]*c\})")


def _operand(t: Tracer, value: Traced) -> Any:
    """The value with guards on its types alone, or DECLINE if turning it into text could run any code."""
    if is_unread_text(value):
        class_of(t, value)
        return value
    value = t.resolve(value)
    if type(value) is tuple:
        items = tuple(_operand(t, each) for each in value)
        return DECLINE if any(each is DECLINE for each in items) else items
    return value if folding.is_numeric(value) or type(value) is torch.Size else folding.to_real(t, value)


def _example(t: Tracer, operand: Traced) -> Any:
    if isinstance(operand, tuple) and type(operand) in (tuple, torch.Size):
        return type(operand)([_example(t, each) for each in operand])
    return operand.real if isinstance(operand, (Text, Lazy, Number)) else t.recorder.example(operand)


def _compose(t: Tracer, function: Callable[..., str], *args: Traced) -> Any:
    """The string that a pure function makes, which must raise either for all values of these types or for none."""
    operands = tuple(_operand(t, each) for each in args)
    if any(each is DECLINE for each in operands):
        return DECLINE
    examples = _example(t, operands)
    try:
        real = function(*examples)
    except Exception:
        return folding.evaluate(t, function, *t.concrete(operands))
    return real if is_constant(operands) else Text(function, operands, real)


def combine(t: Tracer, function: Callable[..., str], first: Traced, second: Traced) -> Any:
    """`+`, `*` or `%` with a string on the left; otherwise DECLINE."""
    if not (type(first) is str or is_unread_text(first)):
        return DECLINE
    if function is operator.mod:
        first = t.resolve(first)
        second = t.concrete(second) if _FUSSY_PERCENT_FIELD.search(first) else second
        values = _operand(t, second)
        for each in values if type(values) is tuple else (values,):
            if type(_example(t, each)) is float and _WHOLE_NUMBER_FIELD.search(first):
                t.concrete(t.invoke(math.isfinite, each))
    return _compose(t, function, first, second)


@handles(primitives.build_string)
def _build(t: Tracer, *parts: Traced) -> Any:
    return _compose(t, primitives.build_string, *parts)


@handles(str.join)
def _join(t: Tracer, separator: Traced, parts: Traced) -> Any:
    if (made := _compose(t, str.join, separator, tuple(iterate(t, parts)))) is DECLINE:
        raise native("joins something other than strings")
    return made


@handles_each(str.ljust, str.rjust, str.center, str.zfill, str.upper, str.lower, str.strip, str.lstrip, str.rstrip)
def _adjust(t: Tracer, method: Callable[..., str], text: Traced, *options: Traced) -> Any:
    return _compose(t, method, text, *t.concrete(options))


@handles(str.format)
def _fill_in(t: Tracer, template: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    template, fields = t.resolve(template), (args, tuple(kwargs.items()))
    is_fussy = type(template) is str and _FUSSY_BRACE_FIELD.search(template)
    made = _compose(t, stand_ins.fill_in, template, *(t.concrete(fields) if is_fussy else fields))
    if made is DECLINE:
        _refuse_tensors(t, *args, *kwargs.values())
        raise native("formats an object that is not a constant")
    return made


def _refuse_tensors(t: Tracer, *values: Traced) -> None:
    if any(is_tensor(t.resolve(each)) for each in values):
        raise Break("tensor_value", "formatting")


@handles_each(format, str, repr, ascii)
def _show(t: Tracer, function: Callable[..., str], /, *args: Traced, **kwargs: Traced) -> Any:
    if kwargs or not args:
        return DECLINE
    options = t.concrete(args[1:])
    is_fussy = any(type(each) is str and each.endswith("c") for each in options)
    if (made := _compose(t, function, t.concrete(args[0]) if is_fussy else args[0], *options)) is not DECLINE:
        return made
    _refuse_tensors(t, args[0])
    value = t.resolve(args[0])
    if type(value) is not Object or function is ascii or options not in ((), ("",)):
        raise native("formats an object that is not a constant")
    for name in {format: ("__format__", "__str__"), str: ("__str__",), repr: ()}[function]:
        method = attributes.special(t, value, name)
        if t.resolve(method.function) is not getattr(object, name):
            return t.call(method, *([""] if name == "__format__" else []))
    return t.call(attributes.special(t, value, "__repr__"))


@handles(BaseException.__str__, AttributeError.__str__, NameError.__str__)
def _exception_text(t: Tracer, exception: Traced) -> Any:
    args = t.resolve(fields_of(t, t.resolve(exception)).get("args"))
    return t.invoke(str, args[0] if len(args) == 1 else args or "")


@handles(KeyError.__str__)
def _key_error_text(t: Tracer, exception: Traced) -> Any:
    args = t.resolve(fields_of(t, t.resolve(exception)).get("args"))
    return t.invoke(repr, args[0]) if len(args) == 1 else _exception_text(t, exception)


@handles(type.__repr__)
def _class_text(t: Tracer, cls: Traced) -> Any:
    module, name = (t.concrete(attributes.find(t, t.resolve(cls), part)) for part in ("__module__", "__qualname__"))
    return f"<class '{module}.{name}'>"
