"""When the traced code drops an object whose release does something, such as closing a file.

A segment holds its live values until it ends. So the trace ends at the instruction that drops such an object, and what
follows belongs to the next segment. All of them come from outside: a trace makes no object that has a finalizer.
"""

from __future__ import annotations

import gc
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture import limits
from jitnb.capture.bytecode.decoder import RELEASES_FIRST_SLOT_FIRST
from jitnb.capture.bytecode.machine import Frame
from jitnb.capture.ownership import is_our_file, is_torch_file
from jitnb.capture.tracing.values import Generator, Lazy, Method, Object, Super, Traced, View
from jitnb.recording import guard_kinds as kinds
from jitnb.recording.sources import Source

if TYPE_CHECKING:
    from jitnb.capture.tracing.outside import Outside

_PERMANENT = (type, types.ModuleType, types.CodeType)
_ATOMS = frozenset(map(id, (int, float, bool, str, bytes, type(None))))


def has_finalizer(value: object, looked_at: dict[int, list[object] | None] | None = None) -> bool:
    """Whether releasing the value, or something near the top of what it holds, may run code.

    `looked_at` keeps each result of `_parts_of` by id, for searches of values that hold much in common.
    """
    found, looked_at = [value], {} if looked_at is None else looked_at
    for each in islice(found, limits.OBJECTS_SEARCHED):  # breadth first: the list grows meanwhile
        if id(type(each)) in _ATOMS:
            continue
        if id(each) not in looked_at:
            looked_at[id(each)] = _parts_of(each)
        if (parts := looked_at[id(each)]) is None:
            return True
        found += parts
    return False


def _parts_of(value: Any) -> list[object] | None:
    """The first of the objects that it holds, or None if its own release may run code."""
    kind = type(value)
    if issubclass(kind, _PERMANENT):
        return []
    if hasattr(kind, "__del__") or any(map(_has_users_callback, weakref.getweakrefs(value))):
        return None
    if kind is types.FunctionType:
        return list(value.__closure__ or ())
    if issubclass(kind, torch.Tensor):
        return []
    return list(islice(value if kind in (list, tuple) else gc.get_referents(value), limits.OBJECTS_SEARCHED))


def _has_users_callback(reference: weakref.ref[object]) -> bool:
    callback = reference.__callback__ if issubclass(type(reference), weakref.ref) else None
    if type(callback) is weakref.finalize:
        callback = (callback.peek() or (None, None))[1]
    file = getattr(getattr(callback, "__code__", None), "co_filename", "")
    return callback is not None and not (is_torch_file(file) or is_our_file(file))


def _learn_if_inert(value: object, inert_types: set[int]) -> bool:
    if not has_finalizer(value):
        inert_types.add(id(type(value)))
    return id(type(value)) in inert_types


class Lifetimes:
    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.is_on = False  # only where a graph may be followed by another
        self.held: dict[int, Source | None] = {}  # by id: objects with finalizers, as the frames last had them
        self._watched: set[int] = set()  # of all the objects that this segment may be the last to hold

    def watch(self, reals: Iterable[object]) -> None:
        """Live values, or those that a write takes out of an outside container."""
        looked_at: dict[int, list[object] | None] = {}
        for real in {id(each): each for each in reals}.values() if self.is_on else ():
            self._watched.add(id(real))
            if has_finalizer(real, looked_at):
                self.held.setdefault(id(real), None)

    def has_dropped_one(self, frames: Sequence[Frame]) -> bool:
        """Whether the trace should end here. It cannot while a generator is half run."""
        held: dict[int, Source | None] = {}
        can_pause = True
        for value in reachable(_values_in(frames)):
            can_pause &= type(value) is not Generator
            if (found := self.outside.origin_of(value)) and id(found[0]) in self.held:
                held.setdefault(id(found[0]), found[1])
                if len(held) == len(self.held):
                    self.held = held
                    return False
        return can_pause

    def is_dropped(self, real: object, frames: Sequence[Frame]) -> bool:
        return id(real) in self._watched and id(real) not in self._ids_in(_values_in(frames))

    def is_needed(self, value: Traced) -> bool:
        """Whether a value that is never used again must be kept all the same, for the sake of what it holds."""
        return bool(self.held) and not self._ids_in([value]).isdisjoint(self.held)

    def may_release_one(self, survivors: Iterable[Traced]) -> bool:
        """Whether a finalizer may run during the segment's effects, or just after it."""
        return bool(self.held) and not self._ids_in(survivors).issuperset(self.held)

    def dying(self, survivors: Iterable[Traced]) -> list[Source]:
        """The objects with finalizers that the segment leaves behind, in the order in which CPython releases them."""
        kept = self._ids_in(survivors) if self.held else set()
        return [source for key, source in self.held.items() if source and key not in kept]

    def guard_dropped(self, live_values: Iterable[Lazy], survivors: Iterable[Traced]) -> None:
        """A live value that was dropped unseen has no guard. In a later pass of a loop it may have a finalizer."""
        checklist, kept = self.outside.checklist, {id(each) for each in reachable(survivors)}
        for each in live_values if self.is_on else ():
            is_fixed = each.is_known or type(each.real) in (types.FunctionType, types.CellType)
            if not (is_fixed or id(each) in kept or id(each.real) in self.held):
                helpers = checklist.constant({id(type(each.real))}, "inert"), checklist.constant(_learn_if_inert)
                condition, sources = "id(type({0})) in {1} or {2}({0}, {1})", (each.source, *helpers)
                checklist.guard(
                    kinds.FINALIZER, condition, sources, "has no finalizer", "no finalizer", is_routine=True
                )

    def _ids_in(self, values: Iterable[Traced]) -> set[int]:
        return {id(found[0]) for each in reachable(values) if (found := self.outside.origin_of(each))}


def is_held(value: object, frames: Sequence[Frame], others: Iterable[Traced]) -> bool:
    return any(each is value for each in reachable([*_values_in(frames), *others]))


def objects_made_in(values: Iterable[Traced]) -> list[Object]:
    """The objects among and inside these values that the trace has made."""
    return [each for each in reachable(values) if type(each) is Object and each.source is None]


def _values_in(frames: Sequence[Frame]) -> list[Any]:
    """The bottom frame is left out: no segment hands its variables on."""
    direction = 1 if RELEASES_FIRST_SLOT_FIRST else -1
    return [value for frame in frames[1:] for value in (*frame.slots[::direction], *frame.stack)]


def reachable(values: Iterable[Traced]) -> Iterator[Any]:
    """Traced values, and all that they hold by way of objects that the trace has made.

    The nearest come first, and those of one container in the order in which it releases them.
    """
    pending, seen = deque(values), set()
    while pending:
        value = pending.popleft()
        kind = type(value)
        if id(value) in seen or (type(value) is Generator and value.is_finished):
            continue
        seen.add(id(value))
        yield value
        if type(value) is tuple:
            pending += reversed(value)
        elif type(value) is Generator:
            pending += (*value.frame.slots, *value.frame.stack)
        elif kind in (Method, Super, View):
            pending += vars(value).values()
        elif type(value) is Object and value.source is None:
            pending += value.recipe
            for part in filter(None, (value.content, value.attributes, value.fields)):
                pending += part if type(part) is tuple else part.contents()
