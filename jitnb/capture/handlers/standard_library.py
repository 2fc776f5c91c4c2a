"""The corners of the standard library that models use, and that are written in C or are too slow to interpret."""

from __future__ import annotations

import contextvars
import copy
import functools
import inspect
import logging
import operator
import re
import types
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from jitnb.capture.breaks import Break, native
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.handlers import folding, stand_ins
from jitnb.capture.handlers.table import DECLINE, Callee, handles, handles_each
from jitnb.capture.handlers.world import (
    as_object,
    attributes_of,
    builtin_base,
    code_of,
    fields_of,
    has_attributes,
    is_class,
    lookup,
    new_dict,
    new_list,
    new_object,
    new_set,
)
from jitnb.capture.tracing.values import Method, Object, Traced, is_constant
from jitnb.capture.twins import is_twin

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

# --- callables

_GETTERS: dict[Callee, Callee] = {
    operator.itemgetter: stand_ins.get_items,
    operator.attrgetter: stand_ins.get_attributes,
}


@handles(operator.itemgetter.__call__, operator.attrgetter.__call__)
def _call_getter(t: Tracer, getter: Traced, owner: Traced) -> Any:
    getter = t.resolve(getter)
    keys = t.resolve(t.outside.read(getter.real.__reduce__()[1], "{0}.__reduce__()[1]", getter.source, label="{0}"))
    return t.call(_GETTERS[getter.kind], keys, owner)


@handles_each(*_GETTERS)
def _make_getter(t: Tracer, kind: Callee, *keys: Traced) -> Any:
    return t.call(functools.partial, _GETTERS[kind], keys)


@handles(types.MethodType)
def _make_method(t: Tracer, function: Traced, owner: Traced) -> Method:
    return Method(function, owner)


@handles(types.FunctionType.__get__)
def _bind_function(t: Tracer, function: Traced, owner: Traced, cls: Traced = None) -> Any:
    return function if t.resolve(owner) is None else Method(function, owner)


@handles("functools.singledispatch.<locals>.wrapper")
def _call_by_class(t: Tracer, generic: Object, /, *args: Traced, **kwargs: Traced) -> Any:
    """The segment asks for the implementation on every call, so it sees those that are registered later."""
    if not args or generic.source is None:
        raise Break("raises")
    cls = as_object(t, t.resolve(t.invoke(getattr, args[0], "__class__")))
    assert cls.source
    chosen = t.outside.read(generic.real.dispatch(cls.real), "{0}.dispatch({1})", generic.source, cls.source)
    return t.call(chosen, *args, **kwargs)


@handles(inspect.signature)
def _signature(t: Tracer, callee: Traced, **options: Traced) -> Any:
    function = t.resolve(callee)
    is_bound = type(function) is Method
    function = t.resolve(function.function) if is_bound else function
    holder = as_object(t, function) if type(function) in (Object, types.FunctionType) else None
    if holder and not options and is_twin(holder.real) and isinstance(holder.real, types.FunctionType):
        original = t.invoke(getattr, function, "__wrapped__")
        return _signature(t, Method(original, None) if is_bound else original)
    if options or holder is None or holder.kind is not types.FunctionType or holder.source is None:
        return DECLINE
    if (wrapped := attributes_of(t, holder).get("__wrapped__")) is not EMPTY and "__signature__" not in vars(
        holder.real
    ):
        return _signature(t, Method(wrapped, None) if is_bound else wrapped)
    key = "signature", id(holder), is_bound
    if key not in t.memo:
        code_of(t, function)
        if type(function) is Object:
            folding.to_real(t, tuple(fields_of(t, holder).get(each) for each in ("__defaults__", "__kwdefaults__")))
        real = types.MethodType(holder.real, object()) if is_bound else holder.real
        t.memo[key] = t.outside.constant(folding.evaluate(t, inspect.signature, real), "the signature")
    return t.memo[key]


@handles(weakref.ref.__call__)
def _follow_reference(t: Tracer, reference: Traced) -> Any:
    reference = t.resolve(reference)
    referent = weakref.ref.__call__(reference.real)
    if referent is not None and t.outside.lifetimes.is_dropped(referent, t.frames):
        raise native("follows a weak reference to an object that may have been dropped")
    return t.outside.read(referent, "{0}()", reference.source)


@handles(contextvars.ContextVar.get)
def _read_context(t: Tracer, variable: Traced, *default: Traced) -> Any:
    variable, default = t.resolve(variable), folding.to_real(t, default)
    if default is DECLINE:
        return DECLINE
    found = folding.evaluate(t, variable.real.get, *default)
    return t.outside.read(
        found, "{0}.get(*{1})", variable.source, t.outside.checklist.literal(default), label="{0}.get()"
    )


@handles(logging.Logger.isEnabledFor)
def _is_logged(t: Tracer, logger: Traced, level: Traced) -> Any:
    logger, level = t.resolve(logger), t.concrete(level)
    operands = logger.source, t.outside.checklist.literal(level)
    return t.outside.read(logger.real.isEnabledFor(level), "{0}.isEnabledFor({1})", *operands)


@handles_each(re.compile, re.match, re.fullmatch, re.search, re.sub, re.split, re.findall, re.escape)
def _use_pattern(t: Tracer, function: Callee, /, *args: Traced, **kwargs: Traced) -> Any:
    return folding.fold(t, function, args, kwargs)


# --- copies of objects that have no opinion on how they are copied

_COPY_PROTOCOL = ("__copy__", "__deepcopy__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
_COPY_PROTOCOL += ("__getnewargs__", "__getnewargs_ex__", "__new__", "__slots__", "__del__")  # type: ignore[assignment]


@handles(copy.copy)
def _copy(t: Tracer, value: Traced) -> Any:
    return _duplicate(t, value, None)


@handles(copy.deepcopy)
def _deep_copy(t: Tracer, value: Traced, *memo: Traced) -> Any:
    if memo:
        raise native("is given a memo")
    return _duplicate(t, value, {})


def _duplicate(t: Tracer, value: Traced, copies: dict[Object, Object] | None) -> Any:
    """`copies` is None for a shallow copy."""
    value = t.resolve(value)
    part = (lambda each: each) if copies is None else lambda each: _duplicate(t, each, copies)
    if is_constant(value) or folding.is_numeric(value) or is_class(value):
        return value
    if type(value) is tuple:
        return tuple(map(part, value))
    if type(value) is not Object:
        raise native("copies a tensor, a method or a generator")
    if value.kind is types.FunctionType:
        return value
    if copies and value in copies:
        return copies[value]
    if value.kind in (dict, OrderedDict):
        made = new_dict(t, {}, value.kind)
    elif value.kind is list:
        made = new_list(t, [])
    elif value.kind is set:
        made = t.invoke(set.copy, value) if copies is None else new_set(t, map(part, value.items.in_order()))
    elif _is_plain(t, value):
        made = new_object(t, value.cls)
    else:
        raise native(f"copies a {value.kind.__name__}, which has its own way of being copied")
    if copies is not None:
        t.outside.note_compared(value)
        copies[value] = made
    if value.kind is list:
        made.items.values = list(map(part, value.items.all()))
    elif value.kind is not set:
        old, new = (each.content or attributes_of(t, each) for each in (value, made))
        new.entries.update({part(key): part(each) for key, each in list(old.all().items())})
    return made


def _is_plain(t: Tracer, value: Object) -> bool:
    if builtin_base(value.kind) is not object or not has_attributes(value.kind):
        return False
    found = {name: t.resolve(lookup(t, value.cls, name)) for name in _COPY_PROTOCOL}
    return all(each is vars(object).get(name, EMPTY) or each == () for name, each in found.items())
