"""The checklist that opens every segment: the sources of a trace's outside values, and the guards on them.

Each source is one Python expression over earlier ones, so the checklist runs top to bottom and shares every lookup.
"""

from __future__ import annotations

import contextlib
import reprlib
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from jitnb.capture.bytecode.instructions import DONE
from jitnb.journal.origin import Origin
from jitnb.journal.quoting import is_public, quote
from jitnb.recording import guard_kinds as kinds
from jitnb.recording.guards import Guard, Place
from jitnb.recording.sources import Link, Path, Source


def parameter(index: int, label: str = "", link: Link = Link.VARIABLE) -> Source:
    """A live value, which the segment takes as an argument."""
    return Source(f"live_{index}", label=label, link=link)


class Checklist:
    def __init__(self, locate: Callable[[], tuple[Origin | None, Place]]) -> None:
        self._locate = locate
        self._steps: dict[Hashable, Source | Guard] = {}
        self._constants: dict[int, Source] = {}
        self.inspected_draw = 0  # the step of a random draw of which more than the type is guarded

    @property
    def steps(self) -> list[Source | Guard]:
        return list(self._steps.values())

    def constant(self, value: object, name: str = "") -> Source:
        if id(value) not in self._constants:
            source = self._constants[id(value)] = Source("", label=name or describe(value), constant=value)
            source.is_routine = True
        return self._constants[id(value)]

    def literal(self, value: object) -> Source:
        """A constant that is spelt out where it can be, so that equal values are one source in every trace."""
        if can_be_spelt(value):
            text = repr(value)
            return Source(f"({text})" if text[0] == "-" else text, label=text)
        source = Source("", label=describe(value), constant=value)
        with contextlib.suppress(TypeError):  # one that has no hash keeps its id
            source.key = Path.of((source.name, value))  # two values can have one name
        return source

    def derive(
        self,
        template: str,
        parents: tuple[Source, ...],
        label: str = "",
        link: Link = Link.COMPUTED,
        detail: Hashable = None,
    ) -> Source:
        """A step that computes a value. If it raises, the segment does not apply."""
        key = (template, *map(_identity, parents))
        if key not in self._steps:
            self._steps[key] = Source(template, parents, label or template, None, link, detail)
        return self._steps[key]  # type: ignore[return-value]

    def item(self, sequence: Source, index: int) -> Source:
        return self.derive(f"{{0}}[{index}]", (sequence,), link=Link.ITEM, detail=index)

    def guard(
        self,
        kind: kinds.GuardKind,
        condition: str,
        sources: tuple[Source, ...],
        text: str,
        old: str,
        *,
        name: str = "",
        show: Callable[[Any], str] | None = None,
        is_routine: bool = False,
        inputs: tuple[tuple[Source, str], ...] = (),
    ) -> None:
        if kind is not kinds.TYPE:
            self.inspected_draw = self.inspected_draw or max(each.draw for each in sources)
        key = (kind, condition, *map(_identity, sources))
        if key not in self._steps:
            first, (origin, place) = sources[0], self._locate()
            is_routine = is_routine or first.is_routine or _is_plumbing(first)
            self._steps[key] = Guard(
                kind, condition, sources, first.key, name or first.name, old, show or describe,
                text=text, origin=origin, place=place, is_routine=is_routine, inputs=inputs,
            )  # fmt: skip

    def guard_builtin_type(self, source: Source, value: object) -> None:
        self.guard(kinds.TYPE, _type_test(value), (source,), f"is {with_article(type(value))}", describe(value))

    def guard_value(self, source: Source, value: object, inputs: tuple[tuple[Source, str], ...] = ()) -> None:
        """Guard an immutable value by type and bits. This takes the place of `guard_builtin_type`."""
        condition = "{0} is {1}" if value is None or type(value) is bool else "{0} is {1} or same_value({0}, {1})"
        sources = source, self.literal(value) if value is None or type(value) is bool else self.constant(value)
        text = describe(value)
        weaker = self._steps.get((kinds.TYPE, _type_test(value), _identity(source)))
        if isinstance(weaker, Guard):
            weaker.kind, weaker.condition, weaker.sources, weaker.text = kinds.VALUE, condition, sources, f"is {text}"
            weaker.origin, weaker.place = self._locate()
            self.inspected_draw = self.inspected_draw or source.draw
        else:
            kind = kinds.BRANCH if inputs and type(value) is bool else kinds.VALUE
            self.guard(kind, condition, sources, f"is {text}", text, inputs=inputs)


def can_be_spelt(value: object) -> bool:
    """Whether generated code may give the value as a literal. That code is shown in reports."""
    if type(value) is str:
        return is_public(value)
    return value is None or type(value) is bool or (type(value) is int and abs(value) < 1 << 64)


def call_template(operands: int, keywords: Sequence[str] = ()) -> str:
    """A call of "{0}" with the sources that follow it, of which the last are passed by keyword."""
    prefixes = [""] * (operands - len(keywords)) + [f"{name}=" for name in keywords]
    return "{0}(" + ", ".join(f"{prefix}{{{place + 1}}}" for place, prefix in enumerate(prefixes)) + ")"


def _is_plumbing(source: Source) -> bool:
    """Whether the user never wrote this value down: a loop's iterator, `args`, a module's table of children."""
    path = source.key
    if path.link is Link.COMPUTED and path.parent:  # its keys, say
        path = path.parent
    return path.link is Link.ARGUMENTS or path.detail == "_modules" or source.is_of_a_loop


def _type_test(value: object) -> str:
    return f"type({{0}}) is {type(value).__name__}"


def _identity(source: Source) -> Hashable:
    return source if source.parents else source.template or source


def describe(value: Any) -> str:
    """A few words for a value, found without running any of the user's code."""
    kind = type(value)
    if kind in (str, bytes) and not is_public(value):
        return quote(value)
    if kind in (int, float, bool, str, bytes, complex, range, type(None), torch.dtype, torch.device, torch.Size):
        return reprlib.repr(value) if kind in (str, bytes, int) else repr(value)
    if kind in (tuple, list) and len(value) <= 6:
        items = ", ".join("..." if type(each) in (tuple, list) else describe(each) for each in value)
        return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    if kind in (types.FunctionType, types.BuiltinFunctionType) or issubclass(kind, (type, types.ModuleType)):
        return str(value.__name__)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return str(value.__qualname__)
    if value is DONE:
        return "no more items"
    if hasattr(kind, "__members__") and hasattr(value, "_name_"):
        return f"{kind.__name__}.{value._name_}"
    return with_article(kind)


def with_article(kind: type) -> str:
    if hasattr(kind, "__next__"):
        return "an iterator"
    return f"{'an' if kind.__name__[0] in 'AEIOUaeiou' else 'a'} {kind.__name__}"
