"""The methods of `dict`, `OrderedDict`, `defaultdict` and class namespaces."""

from __future__ import annotations

import itertools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from jitnb.capture.breaks import Break, native
from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.handlers import folding, sets
from jitnb.capture.handlers.attributes import find, special
from jitnb.capture.handlers.table import DECLINE, BuiltinMethod, Callee, handles, handles_each
from jitnb.capture.handlers.world import error, fields_of, iterate, kind_of, new_dict, new_object
from jitnb.capture.tracing.storage import Effect, Items, Table, as_members
from jitnb.capture.tracing.values import Lazy, Number, Object, Traced, View

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_VIEWS = [type(getattr(cls(), part)()) for cls in (dict, OrderedDict) for part in ("keys", "items")]


def methods(*names: str) -> list[Any]:
    classes = (dict, OrderedDict, defaultdict, MappingProxyType)
    return [vars(cls)[name] for cls in classes for name in names if name in vars(cls)]


def table_of(t: Tracer, mapping: Traced) -> Table:
    content = getattr(t.resolve(mapping), "content", None)
    if not isinstance(content, Table):
        raise Break("raises")
    return content


def _pairs(t: Tracer, source: Traced) -> Iterator[tuple[Any, Any]]:
    """The entries that `dict(source)` would take."""
    source = t.resolve(source)
    if type(source) is Object and isinstance(source.content, Table) and source.kind.__iter__ is dict.__iter__:  # type: ignore[attr-defined]
        yield from list(source.table.all().items())
    elif (keys := find(t, source, "keys")) is not EMPTY:
        for key in list(iterate(t, t.invoke(keys))):
            yield t.outside.key(key), t.invoke(operator.getitem, source, key)
    else:
        for pair in iterate(t, source):
            key, value = t.invoke(primitives.unpack, pair, 2, None)
            yield t.outside.key(key), value


# --- displays


@handles(primitives.build_dict)
def _build(t: Tracer, *operands: Traced) -> Object:
    return new_dict(t, {t.outside.key(key): value for key, value in zip(operands[::2], operands[1::2])})


@handles(primitives.build_keyed_dict)
def _build_keyed(t: Tracer, *operands: Traced) -> Object:
    return new_dict(t, dict(zip(t.concrete(operands[-1]), operands)))


@handles(primitives.add_entry)
def _add_entry(t: Tracer, key: Traced, value: Traced, target: Traced) -> None:
    _set(t, target, key, value)


@handles_each(primitives.add_entries, primitives.add_keywords)
def _add_entries(t: Tracer, primitive: Callee, target: Traced, mapping: Traced) -> None:
    table = table_of(t, target)
    if not hasattr(kind_of(t, mapping), "keys"):
        raise Break("raises")
    for key, value in _pairs(t, mapping):
        if primitive is primitives.add_keywords and table.get(key) is not EMPTY:
            raise Break("raises")
        table.set(key, value)


@handles(*methods("fromkeys"))
def _from_keys(t: Tracer, cls: Traced, keys: Traced, value: Traced = None) -> Any:
    made = t.invoke(cls)
    for key in iterate(t, keys):
        t.invoke(operator.setitem, made, key, value)
    return made


@handles(MappingProxyType)
def _read_only(t: Tracer, mapping: Traced) -> Any:
    """It shares the table of an outside dictionary, and so sees what the trace writes there."""
    mapping = t.resolve(mapping)
    if kind_of(t, mapping) is not dict or mapping.source is None:
        return DECLINE
    made, checklist = new_object(t, MappingProxyType, mapping.table), t.outside.checklist
    made.real = MappingProxyType(mapping.real)
    made.source = t.outside.read(made.real, "{1}({0})", mapping.source, checklist.constant(MappingProxyType)).source
    return made


# --- reading


def _look_up(t: Tracer, mapping: Traced, key: Traced) -> Any:
    """The entry, or EMPTY. A key that keeps changing is left to the segment, which then guards only what it finds."""
    table = table_of(t, mapping)
    if table.source and table.is_untouched and (changing := t.outside.changing_key(key)):
        if not t.concrete(_ask_for(t, table, changing)):
            return EMPTY
        return t.outside.read(table.real[changing.real], "{0}[{1}]", table.source, changing.source)
    return table.get(t.outside.key(key))


def _ask_for(t: Tracer, table: Table, key: Lazy | Number) -> Lazy:
    assert table.source
    table.is_measured = True
    return t.outside.read(key.real in table.real, "{1} in {0}", table.source, key.source)


@handles(*methods("__getitem__"))
def _get_item(t: Tracer, mapping: Traced, key: Traced) -> Any:
    if (found := _look_up(t, mapping, key)) is not EMPTY:
        return found
    if (missing := special(t, mapping, "__missing__")) is not EMPTY:
        return t.call(missing, key)
    raise error(t, KeyError, key)


@handles(defaultdict.__missing__)
def _make_default(t: Tracer, mapping: Traced, key: Traced) -> Any:
    factory = t.resolve(fields_of(t, t.resolve(mapping)).get("default_factory"))
    if factory is None:
        raise error(t, KeyError, key)
    value = t.invoke(factory)
    t.invoke(operator.setitem, mapping, key, value)
    return value


@handles(*methods("get"))
def _get(t: Tracer, mapping: Traced, key: Traced, default: Traced = None) -> Any:
    found = _look_up(t, mapping, key)
    return default if found is EMPTY else found


@handles(*methods("__contains__"))
def _contains(t: Tracer, mapping: Traced, key: Traced) -> Any:
    table = table_of(t, mapping)
    if table.is_untouched and kind_of(t, key) is int and type(number := t.resolve(key)) is Number:
        return _ask_for(t, table, number)
    return _look_up(t, mapping, key) is not EMPTY


@handles(*methods("__len__"))
def _length(t: Tracer, mapping: Traced) -> Any:
    table = table_of(t, mapping)
    if table.source and not (table.is_complete or table.writes or table.access.has):
        table.is_measured = True
        return t.outside.measure(table.real, table.source)
    return len(table.all())


@handles_each(*methods("keys", "values", "items"))
def _view(t: Tracer, method: BuiltinMethod, mapping: Traced) -> View:
    table_of(t, mapping)
    return View(t.resolve(mapping), method.__name__)


@handles_each(*methods("copy", "__copy__"))
def _copy(t: Tracer, method: BuiltinMethod, mapping: Traced) -> Any:
    mapping = t.resolve(mapping)
    if method.__objclass__ is OrderedDict:
        return t.invoke(mapping.cls, mapping)
    if method.__objclass__ is defaultdict:
        return t.invoke(mapping.cls, fields_of(t, mapping).get("default_factory"), mapping)
    return new_dict(t, dict(table_of(t, mapping).all()))


@handles_each(*methods("__eq__", "__ne__"))
def _compare(t: Tracer, method: BuiltinMethod, first: Traced, second: Traced) -> Any:
    if not issubclass(kind_of(t, second), dict):
        return NotImplemented
    ours, theirs = table_of(t, first).all(), table_of(t, second).all()
    is_ordered = method.__objclass__ is OrderedDict and issubclass(kind_of(t, second), OrderedDict)
    has_same_keys = list(ours) == list(theirs) if is_ordered else ours.keys() == theirs.keys()
    if not has_same_keys:
        return method.__name__ == "__ne__"
    return t.invoke(getattr(operator, method.__name__), tuple(ours.values()), tuple(theirs[key] for key in ours))


@handles_each(*methods("__or__", "__ror__"))
def _merge(t: Tracer, method: BuiltinMethod, first: Traced, second: Traced) -> Any:
    if not issubclass(kind_of(t, second), dict):
        return NotImplemented
    if method.__objclass__ is not dict:
        raise native("merges dictionaries of a class other than dict")
    first, second = (second, first) if method.__name__ == "__ror__" else (first, second)
    return new_dict(t, table_of(t, first).all() | table_of(t, second).all())


@handles_each(*{getattr(cls, name) for cls in _VIEWS for name in ("__and__", "__or__", "__sub__", "__xor__")})
def _combine_views(t: Tracer, method: BuiltinMethod, view: Traced, other: Traced) -> Object:
    operands = [_frozen(t, each) for each in (view, other)]
    method = getattr(type(as_members(operands[0])), method.__name__)
    result = folding.evaluate(t, method, *map(as_members, operands))
    return new_object(t, set, Items(t.outside, set, result), (method, *operands))


def _frozen(t: Tracer, part: Traced) -> Any:
    """An operand that no later step changes. A view stays a view, since that decides the order of the result."""
    part = t.resolve(part)
    if type(part) is not View or part.part == "values":
        return sets.operand(t, part)
    keys = [t.outside.key(each) for each in iterate(t, part)]
    return View(new_dict(t, dict(keys) if part.part == "items" else dict.fromkeys(keys)), part.part)


@handles_each(*{getattr(cls, name) for cls in _VIEWS for name in ("__eq__", "__ne__", "__le__", "__ge__")})
def _compare_views(t: Tracer, method: BuiltinMethod, view: Traced, other: Traced) -> Any:
    if not issubclass(kind_of(t, other), (set, frozenset, *_VIEWS)):
        return NotImplemented
    first, second = ({t.outside.key(each) for each in iterate(t, part)} for part in (view, other))
    return getattr(first, method.__name__)(second)


# --- writing


@handles(*methods("__setitem__"))
def _set(t: Tracer, mapping: Traced, key: Traced, value: Traced) -> None:
    table_of(t, mapping).set(t.outside.key(key), value)


@handles(*methods("__delitem__"))
def _delete(t: Tracer, mapping: Traced, key: Traced) -> None:
    _pop(t, mapping, key)


@handles(*methods("pop"))
def _pop(t: Tracer, mapping: Traced, key: Traced, default: Traced = EMPTY) -> Any:
    table = table_of(t, mapping)
    if (found := table.get(t.outside.key(key))) is not EMPTY:
        table.set(t.outside.key(key), EMPTY)
        return found
    if default is EMPTY:
        raise error(t, KeyError, key)
    return default


@handles(*methods("popitem"))
def _pop_item(t: Tracer, mapping: Traced, last: Traced = True) -> tuple[Any, Any]:
    if not (keys := list(table_of(t, mapping).all())):
        raise Break("raises")
    key = keys[-1 if t.concrete(last) else 0]
    return key, _pop(t, mapping, key)


@handles_each(*methods("setdefault"))
def _set_default(t: Tracer, method: BuiltinMethod, mapping: Traced, key: Traced, default: Traced = None) -> Any:
    if (found := table_of(t, mapping).get(t.outside.key(key))) is not EMPTY:
        return found
    t.invoke(operator.setitem if method.__objclass__ is OrderedDict else dict.__setitem__, mapping, key, default)
    return default


@handles(*methods("clear"))
def _clear(t: Tracer, mapping: Traced) -> None:
    table = table_of(t, mapping)
    for key in list(table.all()):
        table.set(key, EMPTY)


@handles_each(*methods("update", "__init__", "__ior__"))
def _update(t: Tracer, method: BuiltinMethod, mapping: Traced, /, *sources: Traced, **entries: Traced) -> Any:
    if method is defaultdict.__init__ and sources:
        fields_of(t, t.resolve(mapping)).set("default_factory", sources[0])
        sources = sources[1:]
    if len(sources) > 1:
        raise Break("raises")
    # An OrderedDict goes through the `__setitem__` of its subclass, and a dict does not.
    store = operator.setitem if method.__objclass__ is OrderedDict else dict.__setitem__
    for key, value in itertools.chain(_pairs(t, sources[0]) if sources else (), entries.items()):
        t.invoke(store, mapping, key, value)
    return mapping if method.__name__ == "__ior__" else None


@handles(OrderedDict.move_to_end)
def _move_to_end(t: Tracer, mapping: Traced, key: Traced, last: Traced = True) -> None:
    table, key, last = table_of(t, mapping), t.outside.key(key), bool(t.concrete(last))
    if key not in table.all():
        raise error(t, KeyError, key)
    moved = {key: table.entries.pop(key)}
    table.entries = table.entries | moved if last else moved | table.entries
    t.outside.note_write(table)
    if table.source:
        table.writes.append((key, moved[key]))
        t.outside.effects.append(Effect("OrderedDict.move_to_end({0}, {1}, {2})", (table.source, key, last)))
