"""The methods of tuples, lists and deques. Most are the real method, run on a container of traced values."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from jitnb.capture.breaks import Break, native
from jitnb.capture.bytecode import primitives
from jitnb.capture.handlers import folding, stand_ins, tensors
from jitnb.capture.handlers.table import DECLINE, BuiltinMethod, handles, handles_each
from jitnb.capture.handlers.world import iterate, kind_of, new_list, new_object
from jitnb.capture.tracing.storage import Items, refuse_if_long
from jitnb.capture.tracing.values import Lazy, Number, Object, Traced, is_constant, is_tensor
from jitnb.recording.sources import Source

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_SHORT_TUPLE = 8  # items; reading this few at once costs less than a guard for each index that is used
ORDERINGS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


def methods_of(names: Sequence[str], *classes: type) -> list[Any]:
    return [vars(cls)[name] for cls in classes for name in names if name in vars(cls)]


def items_of(t: Tracer, container: Traced) -> Items:
    content = getattr(t.resolve(container), "content", None)
    if not isinstance(content, Items):
        raise Break("raises")
    return content


def values_of(t: Tracer, container: Traced) -> Any:
    """The traced values in a tuple, list, deque or set, whatever methods its class overrides."""
    container = t.resolve(container)
    content = t.resolve(container.content) if type(container) is Object else container
    return content if isinstance(content, (tuple, frozenset)) else items_of(t, container).all()


def index(t: Tracer, key: Traced) -> Any:
    key = t.concrete(key)
    if is_tensor(key):
        return t.concrete(tensors.record(t, int, (key,), {}))
    if not is_constant(key):
        raise native("has an index that is not an int or a slice")
    return key


def is_unopened(value: Traced, t: Tracer) -> TypeGuard[Lazy]:
    """Whether it is a long outside tuple, which can be indexed without reading all of it."""
    if type(value) is Lazy and not value.is_known and type(value.real) is tuple and len(value.real) > _SHORT_TUPLE:
        t.outside.guard_class(value.source, tuple)
        return True
    return False


def read_item(t: Tracer, real: Sequence[object], source: Source, key: Traced) -> Lazy | None:
    """An item of an outside sequence, with no guard on the length, nor on an index that comes from outside."""
    key = t.resolve(key)
    position = key.real if type(key) is Number else key
    if type(position) is not int or not -len(real) <= position < len(real):
        return None
    if type(key) is not Number:
        return t.outside.lazy(real[key], t.outside.checklist.item(source, key))
    return t.outside.read(real[position], "{0}[{1}]", source, key.source)


# --- displays


@handles(primitives.build_tuple)
def _build_tuple(t: Tracer, *values: Traced) -> tuple[Any, ...]:
    return values


@handles(primitives.build_list)
def _build_list(t: Tracer, *values: Traced) -> Object:
    return new_list(t, values)


@handles(slice)
def _build_slice(t: Tracer, *bounds: Traced) -> slice:
    return slice(*bounds)


@handles(torch.Size)
def _build_size(t: Tracer, sizes: Traced = ()) -> Any:
    operands = [t.outside.operand(each) for each in iterate(t, sizes)]
    if not all(type(each) in (int, torch.SymInt) for each in operands):
        raise native("makes a torch.Size of something other than ints")
    return torch.Size(operands)


@handles(torch.Size.numel)
def _count_elements(t: Tracer, size: Traced) -> Any:
    return t.invoke(stand_ins.product, size)


# --- reading


@handles(*methods_of(["__len__"], tuple, list, deque, set))
def _length(t: Tracer, container: Traced) -> Any:
    content = getattr(t.resolve(container), "content", None)
    if isinstance(content, Items) and content.source and content.values is None and type(content.real) is content.base:
        if not content.writes:
            return t.outside.measure(content.real, content.source)
        if content.base is list:  # it has only been added to
            added = sum(len(args[0]) if method == "extend" else 1 for method, args in content.writes)
            return t.invoke(operator.add, t.outside.measure(content.real, content.source), added)
    return len(values_of(t, container))


@handles(*methods_of(["__getitem__"], tuple, list, deque, torch.Size))
def _get_item(t: Tracer, container: Traced, key: Traced) -> Any:
    content = getattr(t.resolve(container), "content", None)
    if isinstance(content, Items) and content.source and content.values is None:
        if content.is_untouched and (found := read_item(t, content.real, content.source, key)):
            return found
        if content.writes and content.writes[-1][0] == "append" and type(key) is int and key == -1:
            return content.writes[-1][1][0]
    found = folding.evaluate(t, operator.getitem, values_of(t, container), index(t, key))
    return new_list(t, found) if type(found) is list else found


@handles(*methods_of(["__contains__"], tuple, list, deque))
def _contains(t: Tracer, container: Traced, item: Traced) -> Any:
    return t.call(primitives.contains, item, tuple(values_of(t, container)))


def _positions(t: Tracer, container: Traced, item: Traced) -> Any:
    for position, each in enumerate(tuple(values_of(t, container))):
        if t.concrete(t.invoke(primitives.contains, item, (each,))):
            yield position


def _position_of(t: Tracer, method: BuiltinMethod, container: Traced, item: Traced, within: slice) -> int:
    allowed = range(len(values_of(t, container)))[index(t, within)]
    for position in _positions(t, container, item):
        if position in allowed:
            return position
    if (real := folding.to_real(t, item)) is DECLINE:
        raise Break("raises")
    return folding.evaluate(t, method, method.__objclass__(), real)  # which raises, in Python's own words


@handles_each(*methods_of(["index"], tuple, list, deque))
def _find(
    t: Tracer, method: BuiltinMethod, container: Traced, item: Traced, start: Traced = 0, stop: Traced = None
) -> int:
    return _position_of(t, method, container, item, slice(start, stop))


@handles(*methods_of(["count"], tuple, list, deque))
def _count(t: Tracer, container: Traced, item: Traced) -> int:
    return len(list(_positions(t, container, item)))


@handles(list.copy, deque.copy)
def _copy(t: Tracer, container: Traced) -> Object:
    items = items_of(t, container)
    return new_object(t, items.base, Items(t.outside, items.base, items.all().copy()))


@handles_each(*methods_of(["__add__", "__radd__"], tuple, list, torch.Size))
def _concatenate(t: Tracer, method: BuiltinMethod, first: Traced, second: Traced) -> Any:
    base = list if method.__objclass__ is list else tuple
    if not issubclass(kind_of(t, second), base):
        return NotImplemented
    first, second = (second, first) if method.__name__ == "__radd__" else (first, second)
    values = (*values_of(t, first), *values_of(t, second))
    if method.__objclass__ is torch.Size and all(kind_of(t, each) is int for each in values):
        return _build_size(t, values)
    return new_list(t, values) if base is list else values


@handles_each(*methods_of(["__mul__", "__rmul__"], tuple, list, torch.Size))
def _repeat(t: Tracer, method: BuiltinMethod, container: Traced, times: Traced) -> Any:
    if type(times := index(t, times)) not in (int, bool):
        return NotImplemented
    refuse_if_long(range(len(values_of(t, container)) * times))
    values = values_of(t, container) * times
    return new_list(t, values) if type(values) is list else values


@handles_each(*methods_of(ORDERINGS, tuple, list, deque, torch.Size))
def _compare(t: Tracer, method: BuiltinMethod, first: Traced, second: Traced) -> Any:
    if not issubclass(kind_of(t, second), tuple if method.__objclass__ is torch.Size else method.__objclass__):
        return NotImplemented
    name, first, second = method.__name__, tuple(values_of(t, first)), tuple(values_of(t, second))
    if name in ("__eq__", "__ne__"):
        pairs = zip(first, second)
        is_equal = len(first) == len(second) and all(
            t.concrete(t.invoke(primitives.contains, a, (b,))) for a, b in pairs
        )
        return is_equal is (name == "__eq__")
    return t.invoke(stand_ins.compare_sequences, getattr(operator, name), first, second)


# --- writing


@handles_each(*methods_of(["append", "appendleft", "clear", "reverse", "popleft"], list, deque), set.clear)
def _change(t: Tracer, method: BuiltinMethod, container: Traced, *values: Traced) -> Any:
    return items_of(t, container).change(method.__name__, *values)


@handles_each(*methods_of(["pop", "insert", "rotate", "__delitem__", "__setitem__"], list, deque))
def _change_at(t: Tracer, method: BuiltinMethod, container: Traced, *args: Traced) -> Any:
    if args:
        key = index(t, args[0])
        args = (key, *([tuple(iterate(t, each)) for each in args[1:]] if type(key) is slice else args[1:]))
    return items_of(t, container).change(method.__name__, *args)


@handles_each(*methods_of(["extend", "extendleft", "__iadd__"], list, deque))
def _extend(t: Tracer, method: BuiltinMethod, container: Traced, values: Traced) -> Any:
    is_operator = method.__name__ == "__iadd__"
    items, name = items_of(t, container), "extend" if is_operator else method.__name__
    if hasattr(kind_of(t, values), "__next__"):  # it may read what it has added so far
        for each in iterate(t, values):
            items.change(name, (each,))
    else:
        items.change(name, tuple(iterate(t, values)))
    return container if is_operator else None


@handles(list.__imul__)
def _repeat_in_place(t: Tracer, container: Traced, times: Traced) -> Any:
    items_of(t, container).change("__imul__", index(t, times))
    return container


@handles_each(list.remove, deque.remove)
def _remove(t: Tracer, method: BuiltinMethod, container: Traced, item: Traced) -> None:
    items_of(t, container).change("__delitem__", _position_of(t, method, container, item, slice(None)))


@handles(list.__init__, deque.__init__)
def _fill(t: Tracer, container: Traced, iterable: Traced = (), maxlen: Traced = None) -> None:
    items = items_of(t, container)
    if items.source:
        raise native("initializes an existing container again")
    if items.base is deque:
        items.values = deque(iterate(t, iterable), t.concrete(maxlen))
    else:
        items.values = list(iterate(t, iterable))


@handles(list.sort)
def _sort(t: Tracer, container: Traced, *, key: Traced = None, reverse: Traced = False) -> None:
    values = values_of(t, container)
    keys = tuple(values) if t.resolve(key) is None else tuple(t.invoke(key, each) for each in values)
    if (real := folding.to_real(t, keys)) is DECLINE:
        has_tensors = any(is_tensor(t.resolve(each)) for each in keys)
        raise Break("tensor_value") if has_tensors else native("sorts by keys that are not constants")
    order = folding.evaluate(t, sorted, range(len(real)), key=real.__getitem__, reverse=t.concrete(reverse))
    items_of(t, container).change("__setitem__", slice(None), tuple(values[each] for each in order))


@handles(sorted)
def _sorted(t: Tracer, values: Traced, /, **options: Traced) -> Object:
    made = new_list(t, iterate(t, values))
    t.invoke(list.sort, made, **options)
    return made
