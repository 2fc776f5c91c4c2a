"""Mutable storage during a trace. Reads of outside storage leave guards, and writes to it go to the effect log."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jitnb.capture import limits
from jitnb.capture.breaks import Break, Hint, native
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.tracing.helpers import get_field
from jitnb.capture.tracing.sources import describe
from jitnb.capture.tracing.values import Object, Traced, View, is_constant, is_literal
from jitnb.journal.quoting import as_name
from jitnb.recording import guard_kinds as kinds
from jitnb.recording.sources import Link, Source

if TYPE_CHECKING:
    from jitnb.capture.tracing.outside import Outside


_ADDING = ("append", "appendleft", "extend", "add")
_EMPTYING = (("clear",), ("__delitem__", slice(None)))


def refuse_if_long(values: Sized) -> None:
    if len(values) > limits.ITEMS_READ:
        raise native(f"reads more than {limits.ITEMS_READ:,} items", Hint.USE_A_TENSOR)


@dataclass(frozen=True)
class Effect:
    """One statement to run after the graph: Python with "{0}" for the first operand, a value or a source."""

    template: str
    operands: tuple[Any, ...]
    is_inert: bool = False  # it runs no code that could look at what other effects have stored
    variable: tuple[Table, Traced] | None = None  # if it assigns to one, or to an attribute or entry that is as plain


def without_dead_stores(effects: list[Effect]) -> list[Effect]:
    """After `x = f(x); x = g(x)` on a global, only the last value need exist, so `f` can fuse with `g`.

    That value takes the place of the first store, which is what decides the order of a dictionary's keys.
    """
    kept: list[Effect] = []
    places: dict[tuple[Table, Traced] | None, int] = {}
    for effect in effects:
        if effect.variable and effect.variable in places:
            kept[places[effect.variable]] = effect
            continue
        if not effect.is_inert:
            places.clear()
        places[effect.variable] = len(kept)
        kept.append(effect)
    return kept


@dataclass(frozen=True, eq=False)
class Access:
    """How the segment reaches into a table ("{0}") at a key ("{1}"). An empty `has` means that `get` raises."""

    get: str
    lacks: str
    set: str
    delete: str
    has: str = ""


DICT = Access("{0}[{1}]", "{1} not in {0}", "{0}[{1}] = {2}", "del {0}[{1}]")
CLASS = Access("{0}[{1}]", "{1} not in {0}", "type.__setattr__({3}, {1}, {2})", "type.__delattr__({3}, {1})")
CELL = Access("{0}.cell_contents", "get_field({0}, {1}) is EMPTY", "{0}.cell_contents = {2}", "del {0}.cell_contents")
FUNCTION = Access("getattr({0}, {1})", "not hasattr({0}, {1})", "setattr({0}, {1}, {2})", "delattr({0}, {1})")
FIELDS = Access(
    "object.__getattribute__({0}, {1})",
    "get_field({0}, {1}) is EMPTY",
    "object.__setattr__({0}, {1}, {2})",
    "object.__delattr__({0}, {1})",
)


def _past_overrides(base: str) -> Access:
    lookup = "dict.__contains__({0}, {1})"
    writes = f"{base}.__setitem__({{0}}, {{1}}, {{2}})", f"{base}.__delitem__({{0}}, {{1}})"
    return Access("dict.__getitem__({0}, {1})", f"not {lookup}", *writes, has=lookup)


DICT_SUBCLASS, ORDERED_DICT_SUBCLASS = _past_overrides("dict"), _past_overrides("OrderedDict")


class Table:
    """A dictionary, a namespace, a cell or an object's slots. Only the keys that are used are guarded."""

    def __init__(
        self,
        outside: Outside,
        source: Source | None = None,
        real: Any = None,
        access: Access = DICT,
        label: str = "",
    ) -> None:
        self.outside = outside
        self.source = source
        self.real = real
        self.access = access
        self.label = label  # how an entry is named, with "{0}" for the table and "{key}" for the key
        self.labels: dict[Any, str] = {}  # for the keys that are named in another way
        self._lookup: Callable[..., object] = get_field if access in (CELL, FIELDS, FUNCTION) else _get_entry
        self.owner: Source | None = None  # the class, if this is its namespace
        self.entries: dict[Any, Any] = {}  # until it is complete, EMPTY marks a key that is known to be missing
        self.is_complete = source is None
        self.is_measured = False  # its length has been read
        self.writes: list[tuple[Any, Any]] = []
        self.born = outside.changes
        if source:
            outside.storage.append(self)

    @property
    def is_untouched(self) -> bool:
        """Whether the segment can put a question to the outside dictionary itself."""
        is_plain = self.source is not None and self.access is DICT and not self.outside.on_read
        return is_plain and not (self.is_complete or self.writes)

    def get(self, key: Traced) -> Any:
        """The entry, or EMPTY. `key` comes from `Outside.key`."""
        if not self.is_complete and key not in self.entries:
            self.entries[key] = self._read(key)
        if self.outside.on_read and self.source:
            self.outside.on_read(self, key)
        return self.entries.get(key, EMPTY)

    def set(self, key: Traced, value: Traced) -> None:
        """Write an entry, or with EMPTY delete one that is known to be there."""
        replaces = self.source and value is not EMPTY and self.entries.get(key, EMPTY) is not EMPTY
        if replaces and self.outside.on_overwrite and self.outside.on_overwrite(self, key):
            self.outside.changes += 1
        else:
            self.outside.note_write(self)
        if self.source:
            found = (key,) if is_constant(key) else self.outside.origin_of(key)
            self.outside.lifetimes.watch([self._lookup(self.real, found[0])] if found else ())
            self.writes.append((key, value))
            template = self.access.delete if value is EMPTY else self.access.set
            is_plain = self.access in (DICT, CELL) and value is not EMPTY and type(key) is str
            variable = (self, key) if is_plain else None
            self.outside.effects.append(Effect(template, (self.source, key, value, self.owner), is_plain, variable))
        if value is EMPTY and self.is_complete:
            del self.entries[key]
        else:
            self.entries[key] = value

    def all(self) -> dict[Any, Any]:
        """Every entry in order, which guards the keys."""
        if not self.is_complete:
            entries = {key: self._read(key) for key in self._read_keys()}
            for key, value in self.writes:
                entries[key] = value
                if value is EMPTY:
                    del entries[key]
            self.entries, self.is_complete = entries, True
        if self.outside.on_read and self.source:
            for key in self.entries:
                self.outside.on_read(self, key)
        return self.entries

    def contents(self) -> list[Any]:
        """The traced values that it is known to hold."""
        return [*self.entries, *self.entries.values()]

    def _read_keys(self) -> list[Any]:
        assert self.source
        checklist, is_ordered = self.outside.checklist, isinstance(self.real, OrderedDict)
        base: Any = OrderedDict if is_ordered else dict if isinstance(self.real, dict) else type(self.real)
        keys = tuple(base.__iter__(self.real))
        refuse_if_long(keys)
        if not keys and not self.access.has:
            show = lambda real: describe(tuple(real))
            checklist.guard(kinds.LENGTH, "not {0}", (self.source,), "is empty", "()", show=show)
            return []
        template = f"tuple({base.__name__}.__iter__({{0}}))" if self.access.has else "tuple({0})"
        source = checklist.derive(template, (self.source,), "the keys of {0}")
        if all(type(key) is str for key in keys):
            text = describe(keys)
            checklist.guard(kinds.LENGTH, "{0} == {1}", (source, checklist.constant(keys)), f"are {text}", text)
            return list(keys)
        return [self.outside.key(each) for each in self.outside.resolve(self.outside.lazy(keys, source))]

    def _read(self, key: Any) -> Any:
        assert self.source
        checklist = self.outside.checklist
        if type(key) is str or is_constant(key):
            real_key, key_source = key, checklist.literal(key)
        elif found := self.outside.origin_of(key):
            real_key, key_source = found
        elif isinstance(key, tuple):
            raise native("looks up a tuple of objects")
        else:
            return EMPTY  # an object made in the trace is in no outside table
        sources = self.source, key_source
        word = as_name(key) if type(key) is str and self.label else key_source.name
        label = self.labels.get(key) or self.label.replace("{key}", word.replace("{", "{{").replace("}", "}}"))
        label = label or "{0}[{1}]"
        real = self._lookup(self.real, real_key)
        if real is EMPTY:
            name = label.format(self.source.name, key_source.name)
            lookup, kept_key = self._lookup, key if is_constant(key) else None
            show = lambda table: "present" if kept_key is None else describe(lookup(table, kept_key))
            kind = kinds.CODE if self.access is CLASS and not self.source.is_routine else kinds.ABSENCE
            checklist.guard(
                kind, self.access.lacks, sources, "is absent", "absent", name=name, show=show, is_routine=True
            )
            return EMPTY
        if self.access.has:
            name = label.format(self.source.name, key_source.name)
            show = lambda table: "absent"
            checklist.guard(kinds.ABSENCE, self.access.has, sources, "is present", "present", name=name, show=show)
        template = f"{{0}}.{key}" if self.access is FUNCTION else self.access.get
        link, detail = Link.ATTRIBUTE if self.label else Link.ITEM, key if type(key) in (int, str) else None
        return self.outside.lazy(real, checklist.derive(template, sources, label, link, detail))


def _get_entry(table: Any, key: Traced) -> Any:
    return dict.get(table, key, EMPTY) if isinstance(table, dict) else table.get(key, EMPTY)


def as_members(operand: Traced) -> Any:
    """What Python's own set is given for an operand: the real container of a traced set, dictionary or view."""
    if type(operand) is View:
        return getattr(operand.owner.table.all(), operand.part)()
    if type(operand) is not Object or operand.kind not in (set, dict):
        return operand
    if operand.kind is dict:
        return operand.table.all()
    members = operand.items.all()
    return operand.real if operand.items.is_untouched else members


class Items:
    """A list, deque or set. An outside one can be added to, and indexed, with no guard on its length."""

    def __init__(self, outside: Outside, base: Any, values: Any = None, source: Source | None = None, real: Any = None):
        self.outside = outside
        self.base = base
        self.values = values  # a real container of traced values, or None until an outside one is read whole
        self.source = source
        self.real = real
        # The order of a set depends on all that was done to it, so one that the trace makes has its writes kept too.
        self.writes: list[tuple[str, tuple[Any, ...]]] = []
        self.before_change: list[Callable[[], None]] = []  # one for each loop that walks a copy of the values
        self.born = outside.changes
        if source:
            outside.storage.append(self)

    @property
    def is_untouched(self) -> bool:
        """Whether the outside container still holds just what this does."""
        return self.source is not None and not self.writes and type(self.real) is self.base

    def all(self) -> Any:
        if self.values is None:
            self.values = self._read()
            for method, args in self.writes:
                getattr(self.values, method)(*self._operands(args))
        return self.values

    def contents(self) -> list[Any]:
        """The traced values that it is known to hold. A list releases its last item first."""
        return list(self.values or ())[:: -1 if self.base is list else 1]

    def in_order(self) -> tuple[Any, ...]:
        """The values as a loop meets them. The order of a set depends on its history, which a copy does not share."""
        values = self.all()
        if self.base is set and len(values) > 1 and any(map(self.outside.origin_of, values)):
            raise native("walks a set of objects, whose addresses decide the order")
        if self.base is not set or self.source is None:
            return tuple(values)
        if self.writes:
            raise native("walks a set that has been changed")
        return tuple(set.__iter__(self.real))

    def change(self, method: str, *args: Traced) -> Any:
        """Call a mutating method of the container's built-in class."""
        result = None
        for check in self.before_change:
            check()
        if self.values is None and self.base is list and is_constant(args) and (method, *args) in _EMPTYING:
            self.values = []  # whatever it held
        is_insertion = method == "insert" and self.base is list and len(args) == 2 and type(args[0]) is int
        if self.values is not None or not (is_insertion or method in _ADDING):
            change, operands = getattr(self.all(), method), self._operands(args)
            try:
                result = change(*operands)
            except (LookupError, TypeError, ValueError):
                raise Break("raises") from None
        self.outside.note_write(self)
        if self.source:
            if self.base is deque or method not in _ADDING:  # a full deque drops an item for each new one
                self.outside.lifetimes.watch(self._ends())
            fields = ", ".join(f"{{{i}}}" for i in range(len(args) + 1))
            template, is_inert = f"{self.base.__name__}.{method}({fields})", self.base is list and method == "append"
            self.outside.effects.append(Effect(template, (self.source, *args), is_inert))
        if self.source or self.base is set:
            self.writes.append((method, args))
        return result

    def _operands(self, args: tuple[Traced, ...]) -> tuple[Any, ...]:
        return tuple(map(as_members, args)) if self.base is set else args

    def _ends(self) -> list[Any]:
        """The real items that a change is likely to take out."""
        items, most = list(self.base.__iter__(self.real)), limits.OBJECTS_SEARCHED // 2
        return items[:most] + items[most:][-most:]

    def _read(self) -> Any:
        assert self.source
        checklist, real, source = self.outside.checklist, self.real, self.source
        if self.base is set or type(real) is not self.base:
            real = tuple(self.base.__iter__(real))
            source = checklist.derive(f"tuple({self.base.__name__}.__iter__({{0}}))", (source,), "{0}")
        if self.base is set:
            if not is_literal(real):
                raise native("walks a set of objects, whose addresses decide the order")
            checklist.guard_value(source, real)
            return set.copy(self.real)
        values = self.outside.read_sequence(real, source)
        if self.base is list:
            return values
        checklist.guard_value(checklist.derive("{0}.maxlen", (self.source,)), self.real.maxlen)
        return deque(values, self.real.maxlen)
