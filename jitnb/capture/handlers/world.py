"""What every handler needs: the class and the namespaces of a value, new objects, and exceptions."""

from __future__ import annotations

import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from jitnb.capture import limits
from jitnb.capture.breaks import Hint, native
from jitnb.capture.bytecode.instructions import DONE, EMPTY
from jitnb.capture.bytecode.machine import Raised
from jitnb.capture.handlers import stand_ins
from jitnb.capture.handlers.table import Args
from jitnb.capture.ownership import count_own_ancestors, is_builtin_class
from jitnb.capture.tracing import storage
from jitnb.capture.tracing.storage import Items, Table, refuse_if_long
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
    is_tensor,
)

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

Key = TypeVar("Key")

_PARTS_OF_AN_ITERATOR = {"sequence": "the items of {0}", **dict.fromkeys(("index", "count"), "the position in {0}")}

# --- classes


def is_unread_text(value: Traced) -> bool:
    """Whether it is a string whose characters have no guard yet."""
    return type(value) is Text or (type(value) is Lazy and not value.is_known and type(value.real) is str)


def class_of(t: Tracer, value: Traced) -> Any:
    """`type(value)`, as a value."""
    if is_unread_text(value):  # such as a file name in a batch, which is other in each call
        if type(value) is Lazy:
            t.outside.checklist.guard_builtin_type(value.source, value.real)
        return str
    value = t.resolve(value)
    kind = type(value)
    if kind is Object:
        return value.cls
    if is_tensor(value):
        return t.recorder.type_of(value)
    if kind is Number:
        return type(value.real)
    if kind is Method:
        function = t.resolve(value.function)
        is_builtin = type(function) in (types.MethodDescriptorType, types.ClassMethodDescriptorType)
        return types.BuiltinMethodType if is_builtin else types.MethodType
    if kind is View:
        return type(getattr(OrderedDict() if issubclass(value.owner.kind, OrderedDict) else {}, value.part)())
    return SYMBOLS.get(kind) or {Generator: types.GeneratorType, Super: super}.get(kind, kind)


def real_class(cls: Traced) -> Any:
    return cls.real if type(cls) is Object else cls


def kind_of(t: Tracer, value: Traced) -> type:
    return real_class(class_of(t, value))


def is_class(value: Traced) -> bool:
    return issubclass(value.kind if type(value) is Object else type(value), type)


def builtin_base(cls: type) -> Any:
    """The class written in C that gives instances their layout."""
    while not is_builtin_class(cls):
        cls = cls.__base__  # type: ignore[assignment]
    return cls


def ancestors(t: Tracer, cls: Traced) -> tuple[Any, ...]:
    """The method resolution order, as values."""
    if type(cls) is not Object:
        return real_class(cls).__mro__
    if "mro" not in cls.memo:
        assert cls.source
        mro, own = cls.real.__mro__, count_own_ancestors(cls.real)
        middle = [
            t.outside.read(mro[i], f"{{0}}.__mro__[{i}]", cls.source, label=mro[i].__name__) for i in range(1, own)
        ]
        cls.memo["mro"] = (cls, *map(t.resolve, middle), *mro[max(own, 1) :])
    return cls.memo["mro"]


def lookup(t: Tracer, cls: Traced, name: str, after: Traced = None) -> Any:
    """An attribute of a class or its ancestors (those beyond `after`), unbound; or EMPTY."""
    classes = ancestors(t, cls)
    if after is not None:
        classes = classes[[each is after for each in classes].index(True) + 1 :]
    # Nobody swaps the special methods of a library's class, `__call__` aside, between two calls.
    is_special = name.startswith("__") and name != "__call__"
    for each in classes:
        if type(each) is Object or not (is_special or is_builtin_class(each) or each.__module__.startswith("jitnb.")):
            found = attributes_of(t, as_object(t, each)).get(name)
        elif (found := each.__dict__.get(name, EMPTY)) is not EMPTY:
            found = t.outside.constant(found, f"{each.__name__}.{name}")
        if found is not EMPTY:
            return found
    return EMPTY


# --- namespaces


def as_object(t: Tracer, value: Traced) -> Object:
    """A resolved value as an `Object`, through which the state of a library's class, module or function is read."""
    if type(value) is Object:
        return value
    if id(value) not in t.memo:
        name = getattr(value, "__name__", "") if isinstance(value, (type, types.ModuleType)) else ""
        t.memo[id(value)] = Object(type(value), type(value), t.outside.checklist.constant(value, name), value)
    return t.memo[id(value)]


def has_attributes(kind: type) -> bool:
    return kind.__dictoffset__ != 0


def attributes_of(t: Tracer, owner: Object) -> Table:
    """The object's `__dict__`."""
    if owner.attributes is None:
        checklist, source = t.outside.checklist, owner.source
        if source is None:
            owner.attributes = Table(t.outside)
            owner.attributes.born = owner.born
            return owner.attributes
        is_plain = type(owner.kind.__getattribute__) is types.WrapperDescriptorType
        real = owner.real.__dict__ if is_plain else object.__getattribute__(owner.real, "__dict__")
        if source.template:
            template = "{0}.__dict__" if is_plain else "object.__getattribute__({0}, '__dict__')"
            namespace = checklist.derive(template, (source,), owner.real.__name__ if is_class(owner) else "{0}")
        else:
            namespace = checklist.constant(real, source.name)
        if is_class(owner):
            owner.attributes = Table(t.outside, namespace, real, storage.CLASS, "{0}.{key}")
            owner.attributes.owner = source
        else:
            owner.attributes = t.outside.namespace(real, namespace, "{0}.{key}")
        if issubclass(owner.kind, stand_ins.Iterator):
            owner.attributes.label, owner.attributes.labels = "{0}", _PARTS_OF_AN_ITERATOR
    return owner.attributes


def fields_of(t: Tracer, owner: Object) -> Table:
    """What the object holds outside its `__dict__`: slots, and the members of a class written in C."""
    if owner.fields is None:
        access, label = storage.FIELDS, "{0}.{key}"
        if owner.kind is types.CellType:
            access, label = storage.CELL, "{0}"
        elif owner.kind is types.FunctionType:
            access = storage.FUNCTION
        owner.fields = Table(t.outside, owner.source, owner.real, access, label)
        owner.fields.born = owner.born
    return owner.fields


def code_of(t: Tracer, function: Traced) -> types.CodeType:
    """The code of a Python function. The user's is guarded by what it does, and not by which object it is."""
    if type(function) is not Object:
        assert isinstance(function, types.FunctionType)
        return function.__code__
    code = fields_of(t, function).get("__code__")
    if type(code) is not Lazy:
        return code
    t.outside.guard_code(code.source, code.real, function.source)
    return code.real


def closure_of(t: Tracer, function: Traced, code: types.CodeType) -> list[Any]:
    if not code.co_freevars:
        return []
    closure = fields_of(t, as_object(t, function)).get("__closure__")
    if type(closure) is not Lazy:
        return list(closure)
    # The code fixes the length of the closure, and the type of what is in it.
    return [
        t.outside.read(cell, f"{{0}}[{index}]", closure.source, label=name)
        for index, (name, cell) in enumerate(zip(code.co_freevars, closure.real))
    ]


# --- new objects


def new_object(t: Tracer, cls: Traced, content: Traced = None, recipe: Args = (), **fields: Traced) -> Object:
    kind = real_class(cls)
    made = Object(
        cls, kind, recipe=recipe or (builtin_base(kind).__new__, cls), content=content, born=t.outside.changes
    )
    if fields:
        fields_of(t, made).entries.update(fields)
    return made


def new_list(t: Tracer, values: Iterable[Traced]) -> Object:
    return new_object(t, list, Items(t.outside, list, list(values)))


def new_set(t: Tracer, keys: Iterable[Traced]) -> Object:
    """The set that adding these one by one gives."""
    members = tuple(keys)
    return new_object(t, set, Items(t.outside, set, set(members)), (set, members))


def new_dict(t: Tracer, entries: dict[Key, Traced], cls: Traced = dict) -> Object:
    table = Table(t.outside)
    table.entries = entries
    return new_object(t, cls, table)


# --- exceptions and iteration


def error(t: Tracer, cls: type[BaseException], *args: Traced) -> Raised:
    """An exception of the traced program. If nothing catches it, Python raises the real one in its own words."""
    return Raised(t.invoke(cls, *args))


def is_error(t: Tracer, raised: Raised, cls: Traced) -> bool:
    return any(each is cls for each in ancestors(t, class_of(t, raised.error)))


def iterate(t: Tracer, iterable: Traced) -> Iterator[Any]:
    """The items of an iterable, each made only when it is asked for."""
    value = t.resolve(iterable)
    if isinstance(value, tuple):
        yield from value
    elif type(value) is Object and value.kind in (list, set) and value.content:
        yield from value.items.in_order()
    elif type(value) is Object and value.kind in (dict, OrderedDict):
        yield from list(value.table.all())
    elif type(value) in (range, str):
        refuse_if_long(value)
        yield from value
    elif type(value) is View and _has_numbers_as_keys(table := value.owner.table):
        assert table.source
        table.is_measured, parts = True, tuple(getattr(table.real, value.part)())
        yield from t.resolve(t.outside.read(parts, f"tuple({{0}}.{value.part}())", table.source))
    elif type(value) is View:
        entries = value.owner.table.all()
        yield from list(getattr(entries, value.part)())
    else:
        iterator = t.invoke(iter, value)
        for _ in range(limits.ITEMS_READ):
            if (item := t.invoke(next, iterator, DONE)) is DONE:
                return
            yield item
        raise native(f"reads more than {limits.ITEMS_READ:,} items", Hint.USE_A_TENSOR)


def _has_numbers_as_keys(table: Table) -> bool:
    """Such keys are often serial numbers, as those of hooks are, and so are better left without guards."""
    return table.is_untouched and bool(table.real) and all(type(key) is int for key in table.real)
