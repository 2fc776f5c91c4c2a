"""Gives the trace a stand-in for each real value that it reads from outside, and guards what it learns of it.

Whatever reveals something about an outside value also records the guard that keeps it true, so none can be forgotten.
"""

from __future__ import annotations

import builtins
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch

from jitnb.capture.breaks import Break, native
from jitnb.capture.bytecode.instructions import Sentinel, content_key
from jitnb.capture.ownership import count_own_ancestors, is_our_file, is_permanent
from jitnb.capture.tracing import storage
from jitnb.capture.tracing.lifetimes import Lifetimes
from jitnb.capture.tracing.sources import Checklist, describe, with_article
from jitnb.capture.tracing.storage import Effect, Items, Table, refuse_if_long
from jitnb.capture.tracing.tools import Tool
from jitnb.capture.tracing.values import (
    SYMBOLS,
    Lazy,
    Method,
    Number,
    Object,
    Super,
    Text,
    Traced,
    Value,
    is_literal,
    is_tensor,
)
from jitnb.fixed_sizes import unhooked
from jitnb.journal.origin import Origin
from jitnb.journal.quoting import publish
from jitnb.recording import InputHistory, Recorder, Refusal, is_handled, is_traceable
from jitnb.recording import guard_kinds as kinds
from jitnb.recording.guards import Place
from jitnb.recording.sources import Path, Source

_NUMBERS = (int, float, range)
_PLAIN_DICTS = (dict, OrderedDict, types.MappingProxyType)


class Outside:
    def __init__(
        self,
        history: InputHistory,
        dynamic: bool | None,
        locate: Callable[[], tuple[Origin | None, Place]],
        tool: Tool | None,
    ) -> None:
        self.history = history
        self.dynamic = dynamic
        self.locate = locate
        self.checklist = Checklist(locate)
        self.tool = tool or Tool()
        self.recorder = Recorder(history, dynamic, self.tool.export)
        self.lifetimes = Lifetimes(self)
        self.effects: list[Effect] = []
        self.early_effects: list[Effect] = []  # take place before the graph, and again if that is redone
        self.storage: list[Table | Items] = []  # all that is outside
        self.draws = 0  # from Python's random generators
        self.changes = 0  # counts writes to any storage
        self.written: list[Table | Items] = []  # once for each write, in order
        self.oldest_write = 0  # the least `born` of the storage written since this was last set; -1 for outside storage
        self.inputs: dict[Path, Lazy | Number] = {}  # by the key under which the recorder knows them
        self.compared: dict[int, Object] = {}  # outside objects whose identity mattered
        self.on_read: Callable[[Table, Any], None] | None = None  # if set, told of each key read from outside
        # If set, told before an outside entry is replaced. True means that it answers for that write.
        self.on_overwrite: Callable[[Table, Any], bool] | None = None
        self._lazies: dict[Source, Lazy] = {}
        self._objects: dict[int, Object] = {}
        self._namespaces: dict[int, Table] = {}

    @property
    def objects(self) -> list[Object]:
        """All the outside objects that the trace has met."""
        return list(self._objects.values())

    def note_write(self, target: Table | Items) -> None:
        self.changes += 1
        self.written.append(target)
        self.oldest_write = min(self.oldest_write, -1 if target.source else target.born)
        if target.source:
            self.recorder.note_effect()

    def add_effect(self, template: str, *operands: Traced) -> None:
        """A write to something outside that is not storage."""
        self.changes, self.oldest_write = self.changes + 1, -1
        self.effects.append(Effect(template, operands))
        self.recorder.note_effect()

    def release(self) -> None:
        """Let go of the user's objects now. A trace is full of cycles, and would hold them until a collection."""
        for each in (*self._lazies.values(), *self._objects.values(), *self.storage):
            each.real = None

    def lazy(self, real: builtins.object, source: Source) -> Lazy:
        if source not in self._lazies:
            self._lazies[source] = Lazy(unhooked(real), source)
        return self._lazies[source]

    def constant(self, real: builtins.object, name: str = "") -> Any:
        """An object that a library holds for good, such as a default argument."""
        if is_literal(real) or is_permanent(real):
            return real
        return self.lazy(real, self.checklist.constant(real, name))

    def read(self, real: builtins.object, template: str, *parents: Source, label: str = "") -> Lazy:
        return self.lazy(real, self.checklist.derive(template, parents, label))

    def read_sequence(self, real: Sequence[builtins.object], source: Source) -> list[Lazy]:
        refuse_if_long(real)
        size, show = len(real), lambda now: str(len(now))
        name = f"len({source.name})"
        self.checklist.guard(
            kinds.LENGTH, f"len({{0}}) == {size}", (source,), f"is {size}", str(size), name=name, show=show
        )
        return [self.lazy(each, self.checklist.item(source, index)) for index, each in enumerate(real)]

    # --- from an unguarded value to a guarded one

    def resolve(self, value: Traced) -> Any:
        """What a value stands for, with enough guards to know its type. The result is not `Lazy` or `Text`."""
        if type(value) is Text:
            self.concrete(value.operands)
            return value.real
        if type(value) is not Lazy:
            return value
        if not value.is_known:
            value.known, value.is_known = self._classify(value), True
        return value.known

    def _classify(self, lazy: Lazy) -> Any:
        real, source = lazy.real, lazy.source
        kind = type(real)
        if kind in _NUMBERS:
            self.checklist.guard_builtin_type(source, real)
            return Number(real, source, self._varies(real, source))
        if kind is self.tool.varying_int:
            self.inputs[source.key] = lazy
            return self.recorder.add_free_int(int(real), source.key, source.name)
        if issubclass(kind, torch.Tensor) and is_traceable(real):
            return self._tensor(lazy)
        if kind is Sentinel or is_permanent(real) or (callable(real) and is_handled(real)):
            self.guard_identity(source, real)
            return real
        if is_literal(real) and (kind not in (tuple, torch.Size, slice) or source.is_setting):
            self.checklist.guard_value(source, real, _recorded(lazy.inputs))
            return real
        if kind in (tuple, torch.Size) or kind.__module__ == "torch.return_types":
            self.guard_class(source, kind)
            items = self.read_sequence(real, source)
            return tuple(items) if kind is tuple else kind([self.operand(each) for each in items])
        if kind is slice:
            self.guard_class(source, kind)
            return slice(
                *(self.read(getattr(real, part), f"{{0}}.{part}", source) for part in ("start", "stop", "step"))
            )
        if kind is types.MethodType:
            self.guard_class(source, kind)
            owner = self.read(real.__self__, "{0}.__self__", source, label="self")
            return Method(self.read(real.__func__, "{0}.__func__", source, label="{0}"), owner)
        if kind is super and real.__self__ is not None:
            self.guard_class(source, kind)
            parts = (self.read(getattr(real, part), f"{{0}}.{part}", source) for part in ("__thisclass__", "__self__"))
            return Super(*map(self.resolve, parts))
        if kind in weakref.ProxyTypes:
            raise native("uses a weak proxy")
        if kind in (types.BuiltinMethodType, types.MethodWrapperType) and (
            method := self._builtin_method(real, source)
        ):
            return method
        return self.object(real, source)

    def expect_change(self, source: Source) -> None:
        """Take the number at `source` as an input from the first, with no need to see it change."""
        self.history.expect_change(source.key)

    def is_varying(self, value: Traced) -> bool:
        if type(value) is Lazy:
            return self.history.has_changed(value.source.key)
        return type(value) is torch.SymInt or (type(value) is Number and value.varies)

    def _varies(self, real: builtins.object, source: Source) -> bool:
        if self.dynamic is False:
            return False
        key = source.key
        # By text, which tells 0.0 from -0.0 and takes NaN for itself. An int may be too long to have any.
        bits = type(real), real if type(real) in (int, str) else repr(real)
        is_foreseen = type(real) is int and (key.detail, real) in self.history.forecast.counters
        if not self.history.has_changed(key) and (len(self.history.note(key, bits)) > 1 or is_foreseen):
            self.history.expect_change(key)
        return self.history.has_changed(key) or bool(self.dynamic and not source.is_setting and not source.is_routine)

    def _tensor(self, lazy: Lazy) -> Any:
        source = lazy.source
        kind = "parameter" if isinstance(lazy.real, torch.nn.Parameter) else "buffer" if source.is_setting else "user"
        try:
            fake = self.recorder.add_tensor(lazy.real, source.key, source.name, kind, self.locate()[0])
        except Refusal as refusal:
            raise Break(refusal.kind) from None
        self.inputs[source.key] = lazy
        return fake

    def _builtin_method(self, real: Any, source: Source) -> Method | None:
        bound: tuple[Any, ...] = (real.__self__,)
        binding = "{0} == {1}.__get__({2})"
        function = getattr(type(real.__self__), real.__name__, None)
        if isinstance(real.__self__, type) and function is None:  # a class method in C, such as `Function.apply`
            function = next(filter(None, (vars(each).get(real.__name__) for each in real.__self__.__mro__)), None)
            bound, binding = (None, real.__self__), "{0} == {1}.__get__(None, {2})"
        methods = types.MethodDescriptorType, types.WrapperDescriptorType
        if not isinstance(function, methods if len(bound) == 1 else types.ClassMethodDescriptorType):
            return None
        if function.__get__(*bound) != real:
            return None
        self.guard_class(source, type(real))
        owner = self.read(real.__self__, "{0}.__self__", source, label="{0}")
        sources = source, self.checklist.constant(function), owner.source
        self.checklist.guard(kinds.IDENTITY, binding, sources, f"is {real.__name__}", real.__name__)
        return Method(function, owner)

    def guard_identity(self, source: Source, real: builtins.object) -> None:
        text, is_code = describe(real), callable(real) or isinstance(real, types.ModuleType)
        sources = source, self.checklist.constant(real)
        self.checklist.guard(kinds.IDENTITY, "{0} is {1}", sources, f"is {text}", text, is_routine=is_code)

    def guard_code(self, source: Source, code: types.CodeType, function: Source | None) -> None:
        """`adopt` accepts other code with the same content, and makes it the one that the segment expects."""
        assert function
        sources, show = (source, self.checklist.constant(code, "code")), _version
        condition, old = "{0} is {1} or adopt('{1}', {0})", _version(code)
        self.checklist.guard(
            kinds.CODE, condition, sources, "is unchanged", old, name=function.name, show=show, is_routine=True
        )

    def guard_class(self, source: Source, cls: type | Object) -> None:
        other: Any
        kind: Any
        other, kind = (cls.source, cls.real) if type(cls) is Object else (self.checklist.constant(cls), cls)
        routine = kind in (types.FunctionType, types.MethodType) or issubclass(kind, type)
        self.checklist.guard(
            kinds.TYPE,
            "type({0}) is {1}",
            (source, other),
            f"is {with_article(kind)}",
            with_article(kind),
            is_routine=routine,
        )

    def object(self, real: Any, source: Source, *, is_type_known: bool = False) -> Object:
        """One object is one stand-in, however many sources reach it."""
        if (found := self._objects.get(id(real))) is not None:
            self._guard_same(source, found.source)
            return found
        kind = type(real)
        if is_permanent(kind):
            cls: Any = kind
        elif id(kind) in self._objects:
            cls = self._objects[id(kind)]
        else:
            cls, is_type_known = self.object(kind, self.checklist.derive("type({0})", (source,))), True
        if not is_type_known:
            self.guard_class(source, cls)
        if issubclass(kind, type):
            self._guard_users_class(source, real)
        if issubclass(kind, torch.nn.Module):
            source.is_setting = True
            own = object.__getattribute__(real, "__dict__")  # the names of a model's parts are no secret
            publish(
                [*own, *(name for part in ("_modules", "_parameters", "_buffers") for name in _keys(own.get(part)))]
            )
        made = self._objects[id(real)] = Object(cls, kind, source, real)
        made.content = self._content(real, source)
        return made

    def _guard_users_class(self, source: Source, cls: type) -> None:
        """It may be defined again, so it is known by its name and by the library's classes that it derives from."""
        name = self.checklist.literal(cls.__qualname__), self.checklist.literal(cls.__module__)
        condition = "{0}.__qualname__ == {1} and {0}.__module__ == {2}"
        self.checklist.guard(
            kinds.TYPE, condition, (source, *name), f"is {cls.__name__}", cls.__name__, is_routine=True
        )
        own = count_own_ancestors(cls)
        sources = source, self.checklist.constant(cls.__mro__[own:], "bases")
        show = lambda now: ", ".join(each.__name__ for each in now.__mro__[1:])
        condition, text = f"{{0}}.__mro__[{own}:] == {{1}}", f"derives from {show(cls)}"
        self.checklist.guard(kinds.CODE, condition, sources, text, show(cls), show=show, is_routine=True)

    def _guard_same(self, source: Source, other: Source | None) -> None:
        if other and source is not other:
            text, show = f"is {other.name}", lambda _: "another object"
            self.checklist.guard(
                kinds.IDENTITY, "{0} is {1}", (source, other), text, other.name, show=show, is_routine=True
            )

    def _content(self, real: Any, source: Source) -> Any:
        kind = type(real)
        if kind in _PLAIN_DICTS:
            return self.namespace(real, source, "")
        if issubclass(kind, dict):
            access = storage.ORDERED_DICT_SUBCLASS if issubclass(kind, OrderedDict) else storage.DICT_SUBCLASS
            return Table(self, source, real, access)
        for base in (list, deque, set):
            if issubclass(kind, base):
                return Items(self, base, None, source, real)
        if issubclass(kind, tuple):
            items = tuple(tuple.__iter__(real))
            return self.read(items, "tuple(tuple.__iter__({0}))", source, label="{0}")
        return None

    def namespace(self, real: builtins.object, source: Source, label: str) -> Table:
        """The table of a plain dictionary, which may also be reached as globals or as an object's `__dict__`."""
        if (found := self._namespaces.get(id(real))) is not None:
            self._guard_same(source, found.source)
            return found
        table = self._namespaces[id(real)] = Table(self, source, real, label=label)
        return table

    # --- numbers

    def concrete(self, value: Traced) -> Any:
        """Like `resolve`, but a number is guarded by value, and so are those in a tuple or slice."""
        value = self.resolve(value)
        kind = type(value)
        if type(value) is Number:
            # Guard what the user would name, unless that is known to change: `i % 2` outlasts `i`.
            for each in value.inputs if value.inputs and not value.varies else (value,):
                self.checklist.guard_value(each.source, each.real, _recorded(each.inputs))
            return value.real
        if kind in SYMBOLS:
            return self.recorder.specialize(value)
        if type(value) is tuple or type(value) is torch.Size:
            return kind([self.concrete(each) for each in value])
        if type(value) is slice:
            return slice(*self.concrete((value.start, value.stop, value.step)))
        return value

    def operand(self, value: Traced) -> Any:
        """Like `resolve`, but a number becomes one that the recorder takes: a symbol if it varies, else a constant."""
        value = self.resolve(value)
        if type(value) is not Number:
            return value
        if not value.varies or type(value.real) is range:
            return self.concrete(value)
        source = value.source
        self.inputs[source.key] = value
        return self.recorder.add_number(value.real, source.key, source.name, self.locate()[0], varies=True)

    def compute(self, real: builtins.object, template: str, operands: list[Traced], label: str = "") -> Any:
        """A result that the segment works out again from outside values. Each operand is one, or a constant."""
        sources = [each.source if isinstance(each, Value) else self.checklist.literal(each) for each in operands]  # type: ignore[attr-defined]
        source = self.checklist.derive(template, tuple(sources), label)
        inputs: dict[Number, None] = {}
        for each in operands:
            if type(each) is Number:
                inputs.update(dict.fromkeys(each.inputs or (each,)))
        if type(real) in _NUMBERS:
            return Number(real, source, any(each.varies for each in inputs), tuple(inputs))
        result = self.lazy(real, source)
        result.inputs = tuple(inputs)
        return result

    def measure(self, real: Sized, source: Source) -> Number:
        """The length of an outside container, as a number that may change."""
        length = self.checklist.derive("len({0})", (source,))
        return Number(len(real), length, self._varies(len(real), length))

    # --- identity

    def key(self, value: Traced) -> Any:
        """A stand-in that hashes and compares as the real value would, for use in a dictionary or set."""
        value = self.concrete(value)
        if type(value) is tuple:
            return tuple(map(self.key, value))
        if type(value) is Object:
            if value.kind.__eq__ is not object.__eq__ or value.kind.__hash__ is None:
                raise native(f"hashes {with_article(value.kind)}, which has its own __eq__")
            self.note_compared(value)
        elif isinstance(value, Value):
            raise native("hashes a method, a view or a generator")
        elif self.tool.on_key and is_tensor(value):
            self.tool.on_key(value)
        return value

    def changing_key(self, value: Traced) -> Lazy | Number | None:
        """The value with its type guarded, if it is an outside int or string that has been seen to change."""
        if type(value) is Lazy and not value.is_known and type(value.real) is str:
            self.checklist.guard_builtin_type(value.source, value.real)
            return value if self._varies(value.real, value.source) else None
        value = self.resolve(value)
        return value if type(value) is Number and type(value.real) is int and value.varies else None

    def note_compared(self, value: Traced) -> None:
        if type(value) is Object and value.source:
            self.compared[id(value)] = value

    def origin_of(self, value: Traced) -> tuple[Any, Source] | None:
        """The real object and the source of a resolved value that came from outside."""
        if is_tensor(value) and (key := self.recorder.key_of(value)) is not None:
            value = self.inputs[key]  # type: ignore[index]
        if (type(value) is Lazy or type(value) is Number or type(value) is Object) and value.source:
            return value.real, value.source
        return None

    def guard_distinctness(self) -> None:
        """Objects that were taken to be different must stay so, where one was written or identity was asked."""
        groups = [[each.source for each in self.compared.values()]]
        tables = [each for each in self.storage if isinstance(each, Table)]
        written: dict[Any, list[Table]] = defaultdict(list)
        for table in tables:
            for key in {key for key, _ in table.writes}:
                written[key].append(table)
        if written:
            shared = [
                each
                for each in tables
                if each.is_complete or each.is_measured or not written.keys().isdisjoint(each.entries)
            ]
            groups.append([each.owner or each.source for each in shared])
        sequences = [each for each in self.storage if isinstance(each, Items)]
        if any(each.writes for each in sequences):
            groups.append([each.source for each in sequences])
        for group in groups:
            sources: tuple[Any, ...] = tuple(dict.fromkeys(group))
            if len(sources) > 1:
                ids = ", ".join(f"id({{{index}}})" for index in range(len(sources)))
                condition = "{0} is not {1}" if len(sources) == 2 else f"len({{{{{ids}}}}}) == {len(sources)}"
                name, show = ", ".join(each.name for each in sources[:4]), lambda _: "one object twice"
                self.checklist.guard(
                    kinds.IDENTITY,
                    condition,
                    sources,
                    "are different",
                    "different",
                    name=name,
                    show=show,
                    is_routine=True,
                )


def _keys(table: object) -> list[object]:
    return list(dict.keys(table)) if isinstance(table, dict) else []


def _recorded(numbers: tuple[Number, ...]) -> tuple[tuple[Source, str], ...]:
    return tuple((each.source, describe(each.real)) for each in numbers)


def _version(code: types.CodeType) -> str:
    if code.co_name == "compiled" and is_our_file(code.co_filename):
        return "a compiled function"
    return f"{'the cell' if code.co_name == '<module>' else code.co_name} (version {content_key(code).hex()[:4]})"
