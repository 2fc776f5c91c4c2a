"""Members of an enumeration are constants of a segment. When its cell is run again, the segment takes the new ones."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from types import FunctionType, MappingProxyType
from typing import Any

from jitnb.capture.bytecode.instructions import content_key
from jitnb.capture.running.misses import explain
from jitnb.capture.running.segments import Segment
from jitnb.capture.tracing.helpers import same_value
from jitnb.capture.tracing.values import is_literal


def adopt_enumerations(segment: Segment, state: Sequence[object]) -> bool:
    """Whether the segment applies once they are swapped. It is all or nothing, since old and new must stay unequal."""
    namespace = segment.names.namespace
    before = dict(namespace)
    miss = explain(segment, state)
    while miss.replacements and _is_same_definition(*(pair := tuple(map(_class_of, miss.replacements[0])))):
        if any(_class_of(each) is pair[1] for each in (*before.values(), *namespace.values())):
            break  # both definitions are in use
        namespace.update({name: _swapped(each, *pair) for name, each in namespace.items()})
        miss = explain(segment, state)
        if not miss.differences:
            return True
    namespace.update(before)
    return False


def _class_of(value: object) -> Any:
    return value if issubclass(type(value), enum.EnumType) else type(value)


def _is_same_definition(old: object, new: object) -> bool:
    if old is new or type(old) is not enum.EnumType or type(new) is not enum.EnumType or old.__bases__ != new.__bases__:
        return False
    first, second = (_content(each) for each in (old, new))
    return is_literal(first) and same_value(first, second)


def _content(cls: Any) -> tuple[Any, ...]:
    members = tuple((name, each.value) for name, each in cls.__members__.items())
    methods = tuple(
        (name, content_key(each.__code__)) for name, each in vars(cls).items() if type(each) is FunctionType
    )
    return cls.__qualname__, members, methods


def _swapped(value: Any, old: type[enum.Enum], new: type[enum.Enum]) -> Any:
    kind = type(value)
    if value is old or kind is old:
        return new if value is old else new(value.value)
    if kind in (tuple, frozenset, set, list):
        items = [_swapped(each, old, new) for each in value]
        return value if all(a is b for a, b in zip(items, value)) else kind(items)
    if kind is MappingProxyType and value.get("_member_map_") is old._member_map_:
        return vars(new)
    return next((vars(new(each.value)) for each in old if vars(each) is value), value)
