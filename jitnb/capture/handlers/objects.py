"""Making objects, and asking about their classes: `type`, `isinstance`, `__new__` and `__init__`."""

from __future__ import annotations

import abc
import enum
import functools
import operator
import types
import typing
from collections import OrderedDict, defaultdict, deque
from typing import TYPE_CHECKING, Any

from jitnb.capture.breaks import Break, Hint, native
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.handlers import attributes, folding, stand_ins
from jitnb.capture.handlers.table import DECLINE, Args, Callee, Keywords, handles, handles_each
from jitnb.capture.handlers.world import (
    ancestors,
    as_object,
    attributes_of,
    builtin_base,
    class_of,
    fields_of,
    is_class,
    is_unread_text,
    iterate,
    kind_of,
    lookup,
    new_dict,
    new_list,
    new_object,
    real_class,
)
from jitnb.capture.tracing.storage import Items, Table
from jitnb.capture.tracing.values import Object, Traced, is_constant, is_tensor
from jitnb.recording import guard_kinds as kinds

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

# The built-in exceptions whose constructors only keep their arguments, or little more.
_EXCEPTIONS = [
    *(BaseException, Exception, ArithmeticError, AssertionError, AttributeError, FloatingPointError, GeneratorExit),
    *(ImportError, IndexError, KeyError, LookupError, NameError, NotImplementedError, OverflowError, RuntimeError),
    *(StopIteration, TypeError, UnboundLocalError, ValueError, ZeroDivisionError, ModuleNotFoundError),
]


def call_class(t: Tracer, cls: Traced, args: Args, kwargs: Keywords) -> Any:
    if isinstance(cls, enum.EnumType):
        result = folding.fold(t, cls, args, kwargs)
        if result is DECLINE:
            raise native("looks up an enumeration by something that is not a constant")
        return result
    return t.call(attributes.special(t, cls, "__call__"), *args, **kwargs)


@handles(type.__call__)
def _instantiate(t: Tracer, cls: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    cls = t.resolve(cls)
    if lookup(t, cls, "__del__") is not EMPTY:
        raise native("makes an object that has a __del__ method")
    made = t.resolve(t.invoke(attributes.find(t, cls, "__new__"), cls, *args, **kwargs))
    if not any(each is cls for each in ancestors(t, class_of(t, made))):
        return made
    initializer = t.resolve(lookup(t, class_of(t, made), "__init__"))
    if initializer is object.__init__:
        if (args or kwargs) and real_class(cls).__new__ is object.__new__:
            raise Break("raises")
        return made
    if type(initializer) is types.WrapperDescriptorType:
        t.invoke(initializer, made, *args, **kwargs)
        return made
    return t.call(stand_ins.initialize, initializer, made, *args, **kwargs)


def _made_in_c(cls: Traced) -> Break:
    base = builtin_base(real_class(cls))
    return Break("raises") if base is object else native(f"makes an object in the C code of {base.__name__}")


@handles(object.__new__)
def _new_object(t: Tracer, cls: Traced, /, *args: Traced, **kwargs: Traced) -> Object:
    cls = t.resolve(cls)
    if builtin_base(real_class(cls)) is not object or getattr(real_class(cls), "__abstractmethods__", None):
        raise _made_in_c(cls)
    return new_object(t, cls)


@handles(object.__init__)
def _init_object(t: Tracer, made: Traced) -> None:
    return None


@handles(dict.__new__, list.__new__, set.__new__, deque.__new__, types.SimpleNamespace.__new__)
def _new_container(t: Tracer, cls: Traced, /, *args: Traced, **kwargs: Traced) -> Object:
    cls = t.resolve(cls)
    base = builtin_base(real_class(cls))
    if base in (dict, OrderedDict, defaultdict):
        return new_object(t, cls, Table(t.outside), (), **({"default_factory": None} if base is defaultdict else {}))
    if base in (list, set, deque):
        return new_object(t, cls, Items(t.outside, base, base()))
    if base is types.SimpleNamespace:
        return new_object(t, cls)
    raise _made_in_c(cls)


@handles(types.SimpleNamespace.__init__)
def _init_namespace(t: Tracer, made: Traced, /, **entries: Traced) -> None:
    for name, value in entries.items():
        attributes_of(t, t.resolve(made)).set(name, value)


@handles(tuple.__new__)
def _new_tuple(t: Tracer, cls: Traced, values: Traced = ()) -> Any:
    cls, items = t.resolve(cls), tuple(iterate(t, values))
    if cls is tuple:
        return items
    if builtin_base(real_class(cls)) is not tuple:
        raise _made_in_c(cls)
    return new_object(t, cls, items, (tuple.__new__, cls, items))


@handles(*[cls.__new__ for cls in _EXCEPTIONS])
def _new_exception(t: Tracer, cls: Traced, /, *args: Traced, **kwargs: Traced) -> Object:
    cls = t.resolve(cls)
    if builtin_base(real_class(cls)) not in _EXCEPTIONS:
        raise _made_in_c(cls)
    fields = {"__cause__": None, "__context__": None, "__suppress_context__": False, "__traceback__": None}
    return new_object(t, cls, None, (), args=args, **fields)


@handles(*[cls.__init__ for cls in _EXCEPTIONS])
def _init_exception(t: Tracer, made: Traced, /, *args: Traced) -> None:
    made = t.resolve(made)
    fields_of(t, made).set("args", args)
    if issubclass(made.kind, StopIteration):
        fields_of(t, made).set("value", args[0] if args else None)


@handles(BaseException.with_traceback)
def _with_traceback(t: Tracer, exception: Traced, traceback: Traced) -> Any:
    return exception if t.resolve(traceback) is None and t.resolve(exception).source is None else DECLINE


@handles(property.__new__)
def _new_property(t: Tracer, cls: Traced, /, *args: Traced, **kwargs: Traced) -> Object:
    return new_object(t, t.resolve(cls))


@handles(property.__init__)
def _init_property(
    t: Tracer, made: Traced, fget: Traced = None, fset: Traced = None, fdel: Traced = None, doc: Traced = None
) -> Any:
    if (made := t.resolve(made)).source:
        return DECLINE
    made.recipe = stand_ins.make_property, made.cls, fget, fset, fdel, doc
    made.memo["untouched"] = {"fget": fget, "fset": fset, "fdel": fdel}
    fields_of(t, made).entries.update(made.memo["untouched"])
    return None


@handles(functools.partial)
def _partial(t: Tracer, function: Traced, /, *args: Traced, **kwargs: Traced) -> Object:
    keywords = new_dict(t, kwargs)
    made = new_object(t, functools.partial, None, (stand_ins.make_partial, function, args, keywords))
    made.memo["untouched"] = {"func": function, "args": args, "keywords": keywords}
    fields_of(t, made).entries.update(made.memo["untouched"])
    return made


@handles(functools.partial.__call__)
def _call_partial(t: Tracer, partial: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    fields = fields_of(t, t.resolve(partial))
    keywords = {**t.resolve(fields.get("keywords")).table.all(), **kwargs}
    return t.call(fields.get("func"), *t.resolve(fields.get("args")), *args, **keywords)


@handles(staticmethod.__call__)
def _call_static(t: Tracer, method: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    return t.call(fields_of(t, t.resolve(method)).get("__func__"), *args, **kwargs)


# --- questions about classes


@handles(type)
def _type(t: Tracer, *args: Traced) -> Any:
    if len(args) != 1:
        raise native("makes a class", Hint.DEFINE_OUTSIDE)
    return class_of(t, args[0])


@handles(isinstance)
def _isinstance(t: Tracer, value: Traced, classes: Traced) -> bool:
    return any(_is_instance(t, value, each) for each in _alternatives(t, classes))


@handles(issubclass)
def _issubclass(t: Tracer, cls: Traced, classes: Traced) -> bool:
    cls = t.resolve(cls)
    if not is_class(cls):
        raise Break("raises")
    return any(_is_subclass(t, cls, each) for each in _alternatives(t, classes))


_UNION = type(int | str)


@handles_each(type.__or__, type.__ror__, _UNION.__or__, _UNION.__ror__)
def _unite(t: Tracer, method: Callee, first: Traced, second: Traced) -> Any:
    operands = (second, first) if method.__name__ == "__ror__" else (first, second)
    if not all(each is None or is_class(each) or kind_of(t, each) is _UNION for each in operands):
        return NotImplemented
    made = new_object(t, _UNION, None, (operator.or_, *operands))
    made.memo["members"] = tuple(type(None) if each is None else each for each in operands)
    return made


def _alternatives(t: Tracer, classes: Traced) -> list[Any]:
    """The classes in a tuple, a union or an alias such as `typing.Sequence`."""
    classes = t.resolve(classes)
    if is_class(classes):
        return [classes]
    if type(classes) is tuple:
        return [cls for each in classes for cls in _alternatives(t, each)]
    if type(classes) is Object and "members" in classes.memo:
        return _alternatives(t, classes.memo["members"])
    origin = typing.get_origin(real_class(classes))
    is_union = origin in (types.UnionType, typing.Union)
    if origin is None or (typing.get_args(real_class(classes)) and not is_union):
        raise Break("raises")
    part, source = "__args__" if is_union else "__origin__", as_object(t, classes).source
    assert source
    return _alternatives(t, t.outside.read(getattr(real_class(classes), part), f"{{0}}.{part}", source))


def _is_instance(t: Tracer, value: Traced, cls: Traced) -> bool:
    value = value if is_unread_text(value) else t.resolve(value)
    if type(value) is Object and any("__class__" in vars(each) for each in value.kind.__mro__[:-1]):
        claimed = t.resolve(attributes.get_attribute(t, value, "__class__"))
        return _is_subclass(t, value.cls, cls) or _is_subclass(t, claimed, cls)
    check = type(real_class(cls)).__instancecheck__
    if check is type.__instancecheck__ or check is abc.ABCMeta.__instancecheck__:
        return _is_subclass(t, class_of(t, value), cls)
    if real_class(cls).__module__.partition(".")[0] == "torch":
        # torch's metaclasses answer for a tensor by its flags or its dtype, and for anything else by its class.
        if is_tensor(value) and (found := t.outside.origin_of(value)):
            if cls in type(found[0]).__mro__:
                return True
            sources = found[1], t.outside.checklist.constant(cls)
            return t.concrete(t.outside.read(isinstance(found[0], real_class(cls)), "isinstance({0}, {1})", *sources))
        if is_tensor(value) and type(cls).__name__ == "tensortype":
            return (value.dtype, value.is_cuda) == (real_class(cls).dtype, real_class(cls).is_cuda)
        return _is_subclass(t, class_of(t, value), cls, by_ancestry=True)
    if type(cls) is not Object and is_constant(value := t.resolve(value)):
        return isinstance(value, real_class(cls))
    return t.concrete(t.invoke(bool, t.invoke(attributes.special(t, cls, "__instancecheck__"), value)))


def _is_subclass(t: Tracer, cls: Traced, base: Traced, *, by_ancestry: bool = False) -> bool:
    if type(cls) is Object or type(base) is Object:
        # A class of the user's may be another object on the next call, so the relation itself is guarded.
        answer = issubclass(real_class(cls), real_class(base))
        if cls is base:
            return True
        sources: Any = tuple(
            each.source if type(each) is Object else t.outside.checklist.constant(each) for each in (cls, base)
        )
        if type(base) is not Object and type(base) is type:
            return any(each is base for each in ancestors(t, cls))
        text = f"{'is' if answer else 'is not'} a subclass of {real_class(base).__name__}"
        condition = f"{'' if answer else 'not '}issubclass({{0}}, {{1}})"
        t.outside.checklist.guard(
            kinds.TYPE, condition, sources, text, text, show=lambda _: "the opposite", is_routine=True
        )  # type: ignore[arg-type]
        return answer
    return base in ancestors(t, cls) if by_ancestry else issubclass(real_class(cls), real_class(base))


@handles(type.__subclasses__)
def _subclasses(t: Tracer, cls: Traced) -> Object:
    holder = as_object(t, t.resolve(cls))
    assert holder.source
    found = tuple(type.__subclasses__(holder.real))
    return new_list(t, iterate(t, t.outside.read(found, "tuple(type.__subclasses__({0}))", holder.source)))


@handles(callable)
def _callable(t: Tracer, value: Traced) -> bool:
    return lookup(t, class_of(t, value), "__call__") is not EMPTY


@handles_each(object.__eq__, object.__ne__)
def _compare_by_identity(t: Tracer, method: Callee, first: Traced, second: Traced) -> Any:
    if method is object.__eq__:
        return True if t.concrete(t.invoke(stand_ins.is_same, first, second)) else NotImplemented
    equal = t.resolve(t.invoke(attributes.special(t, first, "__eq__"), second))
    return equal if equal is NotImplemented else not t.concrete(t.invoke(bool, equal))


@handles(*[vars(object)[name] for name in ("__lt__", "__le__", "__gt__", "__ge__")])
def _have_no_order(t: Tracer, first: Traced, second: Traced) -> Any:
    return NotImplemented
