"""The methods of sets, run on Python's own set of keys.

The order of a set depends on every operation that made it, and on whether each operand was a set, a dictionary or
anything else. So the trace makes the very calls that eager would, and a segment that needs the set makes them again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitnb.capture.breaks import native
from jitnb.capture.bytecode import primitives
from jitnb.capture.handlers import folding
from jitnb.capture.handlers.sequences import ORDERINGS, items_of, methods_of, values_of
from jitnb.capture.handlers.table import Args, Callee, handles, handles_each
from jitnb.capture.handlers.world import iterate, kind_of, new_dict, new_object, new_set
from jitnb.capture.tracing.storage import Items, as_members
from jitnb.capture.tracing.values import SYMBOLS, Object, Traced, is_constant, is_literal

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_TESTS = ["issubset", "issuperset", "isdisjoint", *ORDERINGS]
_ALGEBRA = ["copy", "union", "intersection", "difference", "symmetric_difference"]
_ALGEBRA += [f"__{side}{name}__" for side in ("", "r") for name in ("or", "and", "sub", "xor")]
_UPDATES = ["update", "intersection_update", "difference_update", "symmetric_difference_update"]


def _keys(t: Tracer, iterable: Traced) -> Any:
    if issubclass(kind_of(t, iterable), (set, frozenset)):
        return values_of(t, iterable)
    return tuple(t.outside.key(each) for each in iterate(t, iterable))


def operand(t: Tracer, iterable: Traced) -> Any:
    """A value with these members that a set treats in the same way, and that no later step changes."""
    kind, value = kind_of(t, iterable), t.resolve(iterable)
    if kind is dict:
        return new_dict(t, dict.fromkeys(value.table.all()))
    if not issubclass(kind, (set, frozenset)):
        return _keys(t, value)
    if type(value) is frozenset:
        return value
    if kind is not set or (value.source and value.items.writes):
        raise native("needs the order of a changed set, or of a subclass of set")
    if value.source:
        value.items.all()
        return value  # a segment makes its sets before it writes to any
    twin = new_object(t, set, Items(t.outside, set, _redone(value)), value.recipe)
    twin.items.writes = list(value.items.writes)
    return twin


def _redone(made: Object) -> set[Any]:
    """Another real set with the same layout, which a copy would not have."""
    function, *operands = made.recipe
    members = function(*map(as_members, operands))
    for method, args in made.items.writes:
        getattr(members, method)(*map(as_members, args))
    return members


@handles(primitives.build_set)
def _build(t: Tracer, *values: Traced) -> Object:
    return new_set(t, [t.outside.key(each) for each in values])


@handles(set.__init__)
def _fill(t: Tracer, container: Traced, iterable: Traced = ()) -> None:
    items = items_of(t, container)
    if items.source or items.values:
        raise native("initializes an existing set again")
    items.change("update", operand(t, iterable))


@handles(frozenset)
def _freeze(t: Tracer, iterable: Traced = ()) -> Any:
    made = folding.evaluate(t, frozenset, as_members(operand(t, iterable)))
    if not is_literal(made):
        raise native("makes a frozenset of objects")
    return made


@handles(set.__contains__)
def _has_member(t: Tracer, container: Traced, item: Traced) -> Any:
    items = items_of(t, container)
    if items.is_untouched and items.values is None and type(t.resolve(item)) not in SYMBOLS:
        assert items.source
        key = t.outside.key(item)
        if found := (key, t.outside.checklist.literal(key)) if is_constant(key) else t.outside.origin_of(key):
            return t.outside.read(found[0] in items.real, "{1} in {0}", items.source, found[1])
    return t.outside.key(item) in items.all()


def _suits(t: Tracer, method: Callee, others: Args) -> bool:
    return not method.__name__.startswith("__") or issubclass(kind_of(t, others[0]), (set, frozenset))


@handles_each(*methods_of(_TESTS, set, frozenset))
def _test(t: Tracer, method: Callee, container: Traced, *others: Traced) -> Any:
    if not _suits(t, method, others):
        return NotImplemented
    return folding.evaluate(t, method, values_of(t, container), *[_keys(t, each) for each in others])


@handles_each(*methods_of(_ALGEBRA, set, frozenset))
def _combine(t: Tracer, method: Callee, container: Traced, *others: Traced) -> Any:
    if not _suits(t, method, others):
        return NotImplemented
    operands = [operand(t, each) for each in (container, *others)]
    result = folding.evaluate(t, method, *map(as_members, operands))
    if type(result) is set:
        return new_object(t, set, Items(t.outside, set, result), (method, *operands))
    if not is_literal(result):
        raise native("makes a frozenset of objects")
    return result


@handles_each(*methods_of(_UPDATES, set))
def _update(t: Tracer, method: Callee, container: Traced, *others: Traced) -> None:
    items_of(t, container).change(method.__name__, *[operand(t, each) for each in others])


@handles_each(set.__ior__, set.__iand__, set.__isub__, set.__ixor__)
def _update_in_place(t: Tracer, method: Callee, container: Traced, other: Traced) -> Any:
    name = _UPDATES[("__ior__", "__iand__", "__isub__", "__ixor__").index(method.__name__)]
    if not _suits(t, method, (other,)):
        return NotImplemented
    _update(t, getattr(set, name), container, other)
    return container


@handles_each(set.add, set.discard, set.remove)
def _change(t: Tracer, method: Callee, container: Traced, item: Traced) -> None:
    items_of(t, container).change(method.__name__, t.outside.key(item))


@handles(set.pop)
def _pop(t: Tracer, container: Traced) -> Any:
    items = items_of(t, container)
    if items.source or not is_constant(tuple(items.values)):
        raise native("takes an item that depends on the order of a set")
    return items.change("pop")


@handles(set.__repr__)
def _show(t: Tracer, container: Traced) -> str:
    members = items_of(t, container).in_order()
    if kind_of(t, container) is not set or not is_literal(members):
        raise native("formats a set of objects, or a subclass of set")
    return "{" + ", ".join(map(repr, members)) + "}" if members else "set()"
