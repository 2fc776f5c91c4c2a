"""Pure functions on immutable values, which Python itself computes during the trace."""

from __future__ import annotations

import math
import operator
import re
import types
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture.breaks import Break, native
from jitnb.capture.bytecode.machine import Raised
from jitnb.capture.handlers.table import DECLINE, Args, BuiltinMethod, Callee, Keywords
from jitnb.capture.handlers.world import error, iterate, new_dict, new_list
from jitnb.capture.ownership import is_builtin_class, is_permanent
from jitnb.capture.tracing.sources import call_template
from jitnb.capture.tracing.values import (
    SYMBOLS,
    Generator,
    Lazy,
    Number,
    Object,
    Traced,
    View,
    is_constant,
    is_literal,
    is_tensor,
)

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_PURE: set[Any] = {abs, ascii, bin, chr, divmod, format, hash, hex, max, min, oct, ord, pow, repr, round}
_PURE |= {
    operator.index,
    bool,
    bytes,
    complex,
    float,
    int,
    range,
    str,
    torch.device,
    torch.Size,
    str.maketrans,
}
_PURE_CLASSES = (
    int,
    float,
    complex,
    str,
    bytes,
    range,
    frozenset,
    slice,
    re.Pattern,
    re.Match,
    torch.device,
    torch.dtype,
)


def is_pure(function: object) -> bool:
    if isinstance(function, BuiltinMethod):
        return function.__objclass__ in _PURE_CLASSES
    is_builtin = type(function) is types.BuiltinFunctionType
    return (is_builtin and function.__module__ in ("math", "cmath")) or function in _PURE


def is_numeric(value: Traced) -> bool:
    """Whether a resolved value is a number of any kind, or a range."""
    return type(value) in (int, float, bool, range, Number) or type(value) in SYMBOLS


def fold(t: Tracer, function: Callee, args: Args, kwargs: Keywords) -> Any:
    values = [t.resolve(each) for each in args]
    keeps_numbers = function in (abs, float, int, max, min, round) or getattr(function, "__module__", "") == "math"
    if keeps_numbers and not kwargs and values and all(map(is_numeric, values)):
        return compute(t, function, values)
    if keeps_numbers and any(map(is_tensor, values)):
        raise Break("tensor_value", f"{function.__module__}.{function.__name__}()".removeprefix("builtins."))
    if function in (torch.Size, math.prod, math.fsum) and values:
        values[-1] = tuple(iterate(t, values[-1]))
    real_args = to_real(t, tuple(values))
    real_kwargs = to_real(t, tuple(kwargs.values()))
    if real_args is DECLINE or real_kwargs is DECLINE:
        return DECLINE
    return from_real(t, evaluate(t, function, *real_args, **dict(zip(kwargs, real_kwargs))))


def evaluate(t: Tracer, function: Callee, /, *args: Traced, **kwargs: Traced) -> Any:
    """Call a function for real. An exception becomes one of the traced program."""
    try:
        return function(*args, **kwargs)
    except Exception as caught:
        raise _as_raised(t, caught) from None


def _as_raised(t: Tracer, caught: Exception) -> Raised | Break:
    if is_builtin_class(type(caught)) and is_literal(caught.args):
        return error(t, type(caught), *caught.args)
    return Break("raises")


def compute(t: Tracer, function: Callee, values: list[Traced], template: str = "") -> Any:
    """Arithmetic on resolved numbers. If one comes from outside, the segment does it again, and nothing is guarded."""
    if any(type(each) in SYMBOLS for each in values):
        operands = [t.outside.operand(each) for each in values]
        if any(type(each) is range for each in operands):
            return evaluate(t, function, *[t.concrete(each) for each in operands])
        if (result := t.recorder.compute_on_findings(function, tuple(operands))) is not None:
            return result
        evaluate(t, function, *[t.recorder.example(each) for each in operands])
        return t.recorder.compute(function, *operands)
    if all(type(each) not in (Number, Lazy) for each in values):
        return evaluate(t, function, *values)
    reals = [each.real if isinstance(each, (Number, Lazy)) else each for each in values]
    try:
        real = function(*reals)
    except Exception as caught:
        for each in values:
            t.concrete(each)
        raise _as_raised(t, caught) from None
    if template:
        result = t.outside.compute(real, template, values, f"({template})" if " " in template else template)
    else:
        result = t.outside.compute(real, call_template(len(values)), [function, *values])
    if function in (operator.pow, operator.ipow, max, min) and type(result) is Number:
        t.resolve(t.outside.lazy(real, result.source))  # the type of the result depends on the operands' values
    return result


def to_real(t: Tracer, value: Traced) -> Any:
    """A guarded real copy of a value that holds only constants, or DECLINE."""
    value = t.concrete(value)
    if type(value) is tuple or (type(value) is Object and value.kind in (list, set)):
        items = [to_real(t, each) for each in iterate(t, value)]
        if any(each is DECLINE for each in items):
            return DECLINE
        copy = getattr(value, "kind", tuple)(items)
        return copy if type(copy) is not set or list(copy) == items else DECLINE  # a set's order can be printed
    if type(value) is Object and value.kind is dict:
        pairs = to_real(t, tuple(value.table.all().items()))
        return DECLINE if pairs is DECLINE else dict(pairs)
    if type(value) in (View, Generator) or not is_constant(value):
        return DECLINE
    return value


def from_real(t: Tracer, real: object) -> Any:
    """A value for an object that a pure function has just made."""
    if is_literal(real) or is_permanent(real):
        return real
    kind = type(real)
    if type(real) is tuple:
        return tuple(from_real(t, each) for each in real)
    if type(real) is list:
        return new_list(t, [from_real(t, each) for each in real])
    if type(real) is dict and is_literal(tuple(real)):
        return new_dict(t, {key: from_real(t, each) for key, each in real.items()})
    if kind in (re.Match, types.UnionType, types.GenericAlias) or kind.__module__ == "typing":
        return real
    raise native(f"returns a {kind.__name__}, which cannot be made during a trace")


def assume_constant(t: Tracer, function: Callee, args: Args, kwargs: Keywords) -> Any:
    """Call a function once, now, because its author has promised that the result does not change."""

    def real(value: Traced) -> Any:
        if (found := t.outside.origin_of(t.resolve(value))) and type(t.resolve(value)) is not Number:
            return found[0]
        if (copy := to_real(t, value)) is DECLINE:
            raise native("is assumed to be constant, but is given a value that the trace computes")
        return copy

    result = evaluate(t, function, *map(real, args), **{name: real(each) for name, each in kwargs.items()})
    return t.outside.constant(result, f"{function.__name__}()")
