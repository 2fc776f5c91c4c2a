"""Python's attribute protocol on traced values: descriptors, instance dictionaries, `__getattr__` and `super()`."""

from __future__ import annotations

import collections
import enum
import functools
import types
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture.breaks import Break, native
from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.bytecode.machine import Raised
from jitnb.capture.handlers import stand_ins, subclasses, tensors
from jitnb.capture.handlers.table import Callee, handles, handles_each
from jitnb.capture.handlers.world import (
    ancestors,
    as_object,
    attributes_of,
    class_of,
    error,
    fields_of,
    has_attributes,
    is_class,
    is_error,
    is_unread_text,
    kind_of,
    lookup,
    new_object,
    real_class,
)
from jitnb.capture.tracing.values import (
    Method,
    Object,
    Super,
    Text,
    Traced,
    Value,
    is_constant,
    is_literal,
    is_tensor,
)
from jitnb.journal.quoting import as_name
from jitnb.recording import guard_kinds as kinds
from jitnb.torch_private import TensorBase

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_METHODS = (
    types.FunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    type(functools.cache(len)),
)
_STEPPERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]

# Classes written in C that have no attribute protocol of their own.
_ORDINARY = (object, dict, list, tuple, set, BaseException, types.SimpleNamespace, functools.partial, property)
_ORDINARY += (collections.deque, collections.defaultdict, types.FunctionType, staticmethod, classmethod, AttributeError)  # type: ignore[assignment]
_ORDINARY_GETTERS = {cls.__getattribute__ for cls in _ORDINARY}
_ORDINARY_SETTERS = {cls.__setattr__ for cls in _ORDINARY}
_ORDINARY_DELETERS = {cls.__delattr__ for cls in _ORDINARY}


def _name(t: Tracer, name: Traced) -> str:
    name = t.concrete(name)
    if not isinstance(name, str):
        raise Break("raises")
    return str.__str__(name)


def _missing(t: Tracer, owner: Traced, name: str) -> Raised:
    owner = t.resolve(owner)
    subject = f"{kind_of(t, owner).__name__!r} object"
    if is_class(owner) or type(owner) is types.ModuleType:
        subject = f"{'type object' if is_class(owner) else 'module'} {real_class(owner).__name__!r}"
    return error(t, AttributeError, f"{subject} has no attribute {name!r}")


# --- reading


@handles(getattr)
def get_attribute(t: Tracer, owner: Traced, name: Traced, *default: Traced) -> Any:
    name = _name(t, name)
    if type(owner) is Text and type(method := vars(str).get(name)) is types.MethodDescriptorType:
        return Method(method, owner)
    if default and is_unread_text(owner) and not hasattr(kind_of(t, owner), name):
        return default[0]
    try:
        found = find(t, t.resolve(owner), name)
    except Raised as raised:
        if not (default and is_error(t, raised, AttributeError)):
            raise
        found = EMPTY
    if found is not EMPTY:
        return found
    if default:
        return default[0]
    raise _missing(t, owner, name)


@handles(hasattr)
def _has_attribute(t: Tracer, owner: Traced, name: Traced) -> bool:
    return get_attribute(t, owner, name, EMPTY) is not EMPTY


def find(t: Tracer, owner: Traced, name: str) -> Any:
    """An attribute of a resolved value, or EMPTY."""
    kind = type(owner)
    if is_tensor(owner):
        return tensors.find_attribute(t, owner, name)
    if is_class(owner):
        return _find_in_class(t, owner, name)
    if type(owner) is Object:
        return _find_in_instance(t, owner, name)
    if issubclass(kind, types.ModuleType):
        is_plain = kind is types.ModuleType and "__getattr__" not in vars(owner) and not hasattr(kind, name)
        if is_plain or name in vars(owner):
            return attributes_of(t, as_object(t, owner)).get(name)
        return _read_natively(t, owner, name)
    if type(owner) is Super:
        cls = owner.owner if is_class(owner.owner) and _derives(t, owner.owner, owner.cls) else class_of(t, owner.owner)
        found = lookup(t, cls, name, after=owner.cls)
        return found if found is EMPTY else bind(t, found, EMPTY if cls is owner.owner else owner.owner, cls, name)
    if type(owner) is Method:
        if name in ("__self__", "__func__"):
            return owner.owner if name == "__self__" else owner.function
        return class_of(t, owner) if name == "__class__" else find(t, t.resolve(owner.function), name)
    if kind is types.FunctionType or (isinstance(owner, enum.Enum) and name not in ("name", "value", "_value_")):
        return _find_ordinarily(t, owner, name)
    return _find_in_builtin(t, owner, name)


def _derives(t: Tracer, cls: Traced, base: Traced) -> bool:
    return any(each is base for each in ancestors(t, cls))


def _find_in_builtin(t: Tracer, owner: Traced, name: str) -> Any:
    """An attribute of a number, string, tuple, generator or other value that has no `Object`."""
    kind = kind_of(t, owner)
    if name == "__class__":
        return kind
    member = getattr(kind, name, EMPTY)
    if type(member) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return Method(member, owner)
    if isinstance(owner, (tuple, slice)) and type(member) is types.MemberDescriptorType:
        return getattr(owner, name)
    if member is EMPTY and not is_constant(owner):
        return EMPTY
    owner = t.concrete(owner)
    if not is_constant(owner):
        raise native(f"reads an attribute that C code works out for {kind.__name__}")
    if is_literal(owner) and is_literal(found := getattr(owner, name, EMPTY)):
        return found
    return _read_natively(t, owner, name)


def _read_natively(t: Tracer, owner: Traced, name: str) -> Any:
    """An attribute of a constant that works its attributes out. The segment asks for it again on every call."""
    source = as_object(t, owner).source
    assert source
    try:
        found = getattr(owner, name, EMPTY)
    except Exception:
        raise Break("raises") from None
    key, word = t.outside.checklist.literal(name), as_name(name)
    if found is EMPTY:
        t.outside.checklist.guard(kinds.ABSENCE, "not hasattr({0}, {1})", (source, key), f"has no {word}", "absent")
        return EMPTY
    return t.outside.read(found, "getattr({0}, {1})", source, key, label=f"{{0}}.{word}" if name.isidentifier() else "")


def _find_in_instance(t: Tracer, owner: Object, name: str) -> Any:
    if name in ("step", "zero_grad") and issubclass(owner.kind, _STEPPERS) and hasattr(owner.kind, name):
        return Method(getattr(stand_ins, name), owner)  # one native call, however the method has been wrapped
    getter = t.resolve(lookup(t, owner.cls, "__getattribute__"))
    try:
        if type(getter) is not types.WrapperDescriptorType:
            return t.invoke(getter, owner, name)
        if getter not in _ORDINARY_GETTERS and not hasattr(owner.kind, name):
            if hasattr(owner.kind, "__get__") or owner.kind.__module__ in ("builtins", "numpy", "types", "_io"):
                return _find_ordinarily(t, owner, name)
            raise native(f"reads an attribute that C code works out for {owner.kind.__name__}")
        if (found := _find_ordinarily(t, owner, name)) is not EMPTY:
            return found
    except Raised as raised:
        if not is_error(t, raised, AttributeError) or lookup(t, owner.cls, "__getattr__") is EMPTY:
            raise
    fallback = lookup(t, owner.cls, "__getattr__")
    return EMPTY if fallback is EMPTY else t.invoke(fallback, owner, name)


@handles(*_ORDINARY_GETTERS)
def _get_ordinarily(t: Tracer, owner: Traced, name: Traced) -> Any:
    owner, name = t.resolve(owner), _name(t, name)
    found = _find_ordinarily(t, owner, name) if type(owner) is Object else find(t, owner, name)
    if found is EMPTY:
        raise _missing(t, owner, name)
    return found


def _find_ordinarily(t: Tracer, owner: Traced, name: str) -> Any:
    """What `object.__getattribute__` does."""
    holder = as_object(t, owner)
    if name == "__class__" and not any(name in vars(each) for each in holder.kind.__mro__[:-1]):
        return holder.cls
    if name == "__dict__" and has_attributes(holder.kind):
        return dictionary_of(t, holder)
    member = lookup(t, holder.cls, name)
    if member is not EMPTY and _intercepts_reads(t, member):
        return bind(t, member, owner, holder.cls, name)
    if has_attributes(holder.kind) and (found := attributes_of(t, holder).get(name)) is not EMPTY:
        return found
    return member if member is EMPTY else bind(t, member, owner, holder.cls, name)


def dictionary_of(t: Tracer, holder: Object) -> Object:
    """`vars(holder)`."""
    if "__dict__" not in holder.memo:
        table = attributes_of(t, holder)
        kind = types.MappingProxyType if is_class(holder) else dict
        made = holder.memo["__dict__"] = new_object(t, kind, table, (vars, holder))
        made.source, made.real = table.source, table.real
    return holder.memo["__dict__"]


def _is_data_descriptor(t: Tracer, member: Traced) -> bool:
    return any(lookup(t, class_of(t, member), name) is not EMPTY for name in ("__set__", "__delete__"))


def _intercepts_reads(t: Tracer, member: Traced) -> bool:
    """A descriptor with `__set__` alone leaves reading to the instance's dictionary."""
    return _is_data_descriptor(t, member) and lookup(t, class_of(t, member), "__get__") is not EMPTY


def _find_in_class(t: Tracer, cls: Traced, name: str) -> Any:
    holder = as_object(t, cls)
    if name == "__dict__":
        return dictionary_of(t, holder)
    if name == "__mro__":
        return ancestors(t, cls)
    if name == "__class__":
        return holder.cls
    meta = lookup(t, holder.cls, name)
    if meta is not EMPTY and _intercepts_reads(t, meta):
        if type(cls) is not Object and kind_of(t, meta) in _FIELDS:
            return t.outside.constant(getattr(cls, name, EMPTY), name)
        return bind(t, meta, cls, holder.cls, name)
    if (found := lookup(t, cls, name)) is not EMPTY:
        return bind(t, found, EMPTY, cls, name)
    if meta is not EMPTY:
        return bind(t, meta, cls, holder.cls, name)
    fallback = lookup(t, holder.cls, "__getattr__")
    return EMPTY if fallback is EMPTY else t.invoke(fallback, cls, name)


def bind(t: Tracer, member: Traced, owner: Traced, cls: Traced, name: str) -> Any:
    """Apply a class attribute's `__get__`. `owner` is EMPTY if it was reached through the class."""
    kind, resolved = kind_of(t, member), t.resolve(member)
    if lookup(t, class_of(t, member), "__get__") is EMPTY or kind is types.MethodType:
        return member
    if kind is staticmethod:
        return fields_of(t, resolved).get("__func__")
    if kind is classmethod:
        return Method(fields_of(t, resolved).get("__func__"), cls)
    if kind is types.ClassMethodDescriptorType:
        return Method(resolved, cls)
    getter = kind.__get__  # type: ignore[attr-defined]
    if type(getter) is types.FunctionType:
        return t.invoke(special(t, resolved, "__get__"), None if owner is EMPTY else owner, cls)
    if owner is EMPTY:
        return member
    if kind in _METHODS or kind.__name__ == "instancemethod":
        return Method(resolved, owner)
    if getter is property.__get__:
        return t.invoke(fields_of(t, resolved).get("fget"), owner)
    if kind is _TUPLE_FIELD and type(owner) is Object:
        index = t.outside.read(resolved.real.__reduce__()[1][0], "{0}.__reduce__()[1][0]", resolved.source, label="{0}")
        return t.resolve(owner.content)[t.concrete(index)]
    if kind in _FIELDS and subclasses.is_instance(owner) and resolved.__objclass__ is TensorBase:
        return subclasses.read_attribute(t, owner, resolved)
    if kind in _FIELDS and not is_tensor(owner):
        holder = as_object(t, owner)
        found = fields_of(t, holder).get(name)
        if found is EMPTY and holder.source is None and issubclass(holder.kind, (BaseException, types.FunctionType)):
            raise native("reads a member that C code fills in")
        return found
    raise native(f"goes through a descriptor written in C, {kind.__name__}")


def special(t: Tracer, owner: Traced, name: str) -> Any:
    """A special method, looked up on the class as operators do, and bound; or EMPTY."""
    cls = class_of(t, owner)
    member = lookup(t, cls, name)
    return member if member is EMPTY else bind(t, member, t.resolve(owner), cls, name)


@handles(primitives.special_method)
def _special_method(t: Tracer, owner: Traced, name: str) -> Any:
    if (method := special(t, owner, name)) is EMPTY:
        raise Break("raises")
    return method


@handles(super)
def _super(t: Tracer, cls: Traced, owner: Traced) -> Super:
    cls, owner = t.resolve(cls), t.resolve(owner)
    if not (_derives(t, class_of(t, owner), cls) or (is_class(owner) and _derives(t, owner, cls))):
        raise Break("raises")
    return Super(cls, owner)


@handles(vars)
def _vars(t: Tracer, owner: Traced) -> Any:
    return get_attribute(t, owner, "__dict__")


# --- writing. EMPTY as the value deletes.


@handles(primitives.store_attribute)
def _store_attribute(t: Tracer, value: Traced, owner: Traced, name: str) -> Any:
    return _set_attribute(t, owner, name, value)


@handles(delattr)
def _delete_attribute(t: Tracer, owner: Traced, name: Traced) -> Any:
    return _set_attribute(t, owner, name, EMPTY)


@handles(setattr)
def _set_attribute(t: Tracer, owner: Traced, name: Traced, value: Traced) -> None:
    owner, name = t.resolve(owner), _name(t, name)
    if is_tensor(owner):
        return tensors.set_attribute(t, owner, name, value)
    if type(owner) is not Object and type(owner) is not types.ModuleType:
        raise native(f"sets an attribute of a built-in {kind_of(t, owner).__name__}")
    method = special(t, owner, "__delattr__" if value is EMPTY else "__setattr__")
    t.invoke(method, name, *([] if value is EMPTY else [value]))


@handles_each(*_ORDINARY_DELETERS, type.__delattr__, types.ModuleType.__delattr__)
def _delete_ordinarily(t: Tracer, deleter: Callee, owner: Traced, name: Traced) -> None:
    _set_ordinarily(t, owner, name, EMPTY)


@handles(*_ORDINARY_SETTERS, type.__setattr__, types.ModuleType.__setattr__)
def _set_ordinarily(t: Tracer, owner: Traced, name: Traced, value: Traced) -> None:
    owner, name = t.resolve(owner), _name(t, name)
    if (
        is_tensor(owner)
        or (isinstance(owner, Value) and type(owner) is not Object)
        or name in ("__class__", "__dict__")
    ):
        raise native("replaces an object's class or __dict__, or bypasses its __setattr__")
    holder = as_object(t, owner)
    member = lookup(t, holder.cls, name)
    if member is not EMPTY and _is_data_descriptor(t, member):
        kind, operands = kind_of(t, member), [] if value is EMPTY else [value]
        setter = getattr(kind, "__delete__" if value is EMPTY else "__set__", None)
        if setter in (property.__set__, property.__delete__):
            t.invoke(fields_of(t, t.resolve(member)).get("fdel" if value is EMPTY else "fset"), owner, *operands)
            return
        if type(setter) is types.FunctionType:
            t.invoke(special(t, member, setter.__name__), owner, *operands)
            return
        if not _is_writable(holder, kind, name):
            raise native("sets an attribute that C code checks")
        table = fields_of(t, holder)
    elif has_attributes(holder.kind) and not (is_class(owner) and type(owner) is not Object):
        table = attributes_of(t, holder)
    else:
        raise Break("raises")
    if value is EMPTY and table.get(name) is EMPTY:
        raise _missing(t, owner, name)
    table.set(name, value)


def _is_writable(holder: Object, descriptor: type, name: str) -> bool:
    """Whether a slot takes any value, with no check by C code."""
    if holder.source is None and issubclass(holder.kind, (BaseException, types.FunctionType)):
        return name not in ("__code__", "__globals__", "__closure__")
    declared = (vars(each).get("__slots__", ()) for each in real_class(holder.cls).__mro__)
    return descriptor is types.MemberDescriptorType and any(name in slots for slots in declared)
