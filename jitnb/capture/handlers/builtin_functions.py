"""The remaining builtins: `sum`, `min` and `max`, and conversions."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import TYPE_CHECKING, Any

from jitnb.capture.breaks import Break
from jitnb.capture.bytecode.instructions import EMPTY, MISSING
from jitnb.capture.handlers import attributes, folding, stand_ins, tensors
from jitnb.capture.handlers.table import DECLINE, Callee, handles, handles_each
from jitnb.capture.handlers.world import iterate, kind_of
from jitnb.capture.tracing.values import Object, Traced, is_constant, is_tensor

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


@handles(sum)
def _sum(t: Tracer, iterable: Traced, /, start: Traced = 0) -> Any:
    # Each item is added before the next is made, since making it may write to the last. Numbers alone can wait.
    items, values = iterate(t, iterable), [t.resolve(start)]
    while folding.is_numeric(values[-1]) and (item := next(items, EMPTY)) is not EMPTY:
        values.append(t.resolve(item))
    if folding.is_numeric(values[-1]) and any(kind_of(t, each) is float for each in values):
        return folding.compute(t, _sum_of_floats, values)
    return functools.reduce(functools.partial(t.invoke, operator.add), itertools.chain(values, items))


def _sum_of_floats(start: float, *values: float) -> float:
    return sum(values, start)  # from Python 3.12 this is more exact than adding them one by one


@handles_each(min, max)
def _extreme(t: Tracer, function: Callee, /, *args: Traced, key: Traced = None, default: Traced = EMPTY) -> Any:
    items = args[0] if len(args) == 1 else args
    if t.resolve(key) is None:
        items = tuple(iterate(t, items))
        values = [t.resolve(each) for each in items]
        if len(values) > 1 and all(map(folding.is_numeric, values)):
            return folding.compute(t, function, values)
    best = t.invoke(stand_ins.extreme, operator.lt if function is min else operator.gt, items, key)
    if best is MISSING and default is EMPTY:
        raise Break("raises")
    return default if best is MISSING else best


@handles_each(int, float, complex, round, operator.index, math.floor, math.ceil, hash)
def _convert(t: Tracer, function: Callee, /, *args: Traced, **kwargs: Traced) -> Any:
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
def _divmod(t: Tracer, first: Traced, second: Traced) -> Any:
    if not all(folding.is_numeric(t.resolve(each)) for each in (first, second)):
        return DECLINE
    return t.invoke(operator.floordiv, first, second), t.invoke(operator.mod, first, second)


@handles(pow)
def _power(t: Tracer, *args: Traced) -> Any:
    return t.call(operator.pow, *args) if len(args) == 2 else DECLINE


@handles(id)
def _id(t: Tracer, value: Traced) -> Any:
    value = t.resolve(value)
    if found := t.outside.origin_of(value):
        return t.outside.read(id(found[0]), "id({0})", found[1])
    return id(value) if is_constant(value) and not isinstance(value, tuple) else DECLINE
