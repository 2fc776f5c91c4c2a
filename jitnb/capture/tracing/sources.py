"""Where each outside value comes from, and the guards on it: the checklist that opens every segment.

A source is one Python expression over earlier sources, so the checklist runs top to bottom and shares every lookup.
"""

from __future__ import annotations

import contextlib
import re
import reprlib
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from jitnb.capture.bytecode.instructions import DONE
from jitnb.journal.origin import Origin
from jitnb.journal.quoting import is_public, quote

A_LOOP = "the loop at line"  # what the iterator of a `for` statement is called

_LONGEST_NAME = 120
_ARGUMENTS = ("args", "kwargs", "the keys of kwargs")
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")  # of an nn.Module


class Source:
    """`template` is Python with "{0}" for the first parent. `label` is the same for the name that the user knows."""

    def __init__(self, template: str, parents: tuple[Source, ...] = (), label: str = "", constant: Any = None) -> None:
        self.template = template
        self.parents = parents
        self.constant = constant  # a source with no template stands for this object
        self.name: str = label.format(*[each.name for each in parents])[:_LONGEST_NAME] if parents else label
        if "._" in self.name:
            self.name = _MEMBER.sub(lambda m: f"[{m[1]}]" if m[1].isdigit() else f".{m[1]}", self.name)
        if parents and A_LOOP in parents[0].name and label.endswith("]"):
            self.name = parents[0].name.replace("the items", "an item")
        # Equal for the same path in another trace, so that a resume point can remember what it saw there.
        self.key: int = hash((template, *[each.key for each in parents])) if template else id(constant)
        # Layer sizes and a library's settings stay constants even when the user asks for dynamic numbers.
        self.is_setting: bool = any(each.is_setting for each in parents)
        self.is_routine: bool = bool(parents) and parents[0].is_routine  # of no interest to the user until it changes
        self.is_unnamed: bool = bool(parents) and parents[0].is_unnamed  # until it is stored in a variable
        self.draw: int = max([each.draw for each in parents], default=0)  # the step of a random draw that it comes from


def parameter(index: int, label: str = "") -> Source:
    """A live value, which the segment takes as an argument."""
    return Source(f"live_{index}", label=label)


@dataclass(eq=False)
class Guard:
    kind: str  # "value", "branch", "length", "type", "identity", "absence" or "code"
    condition: str  # Python over `sources`, the first of which is its subject
    sources: tuple[Source, ...]
    name: str
    text: str  # finishes the sentence that `name` starts
    old: str  # what the subject was, in the words of `show`
    show: Callable[[Any], str]
    origin: Origin | None
    place: Any  # the instruction that needed it
    is_routine: bool
    inputs: tuple[tuple[Source, str], ...] = ()  # of a computed subject: the outside values, and what they were


class Checklist:
    def __init__(self, locate: Callable[[], tuple[Origin | None, Any]]) -> None:
        self._locate = locate
        self._steps: dict[Any, Source | Guard] = {}
        self._constants: dict[int, Source] = {}
        self.inspected_draw = 0  # the step of a random draw of which more than the type is guarded

    @property
    def steps(self) -> list[Source | Guard]:
        return list(self._steps.values())

    def constant(self, value: Any, name: str = "") -> Source:
        if id(value) not in self._constants:
            source = self._constants[id(value)] = Source("", label=name or describe(value), constant=value)
            source.is_routine = True
        return self._constants[id(value)]

    def literal(self, value: Any) -> Source:
        """A constant that is spelt out where it can be, so that equal values are one source in every trace."""
        if can_be_spelt(value):
            text = repr(value)
            return Source(f"({text})" if text[0] == "-" else text, label=text)
        source = Source("", label=describe(value), constant=value)
        with contextlib.suppress(TypeError):  # one that has no hash keeps its id
            source.key = hash((source.name, value))  # two values can have one name
        return source

    def derive(self, template: str, parents: tuple[Source, ...], label: str = "") -> Source:
        """A step that computes a value. If it raises, the segment does not apply."""
        key = (template, *map(_identity, parents))
        if key not in self._steps:
            self._steps[key] = Source(template, parents, label or template)
        return self._steps[key]  # type: ignore[return-value]

    def guard(
        self,
        kind: str,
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
        if kind != "type":
            self.inspected_draw = self.inspected_draw or max(each.draw for each in sources)
        key = (kind, condition, *map(_identity, sources))
        if key not in self._steps:
            subject = sources[0]
            is_internal = "._modules" in subject.name or A_LOOP in subject.name or subject.name in _ARGUMENTS
            routine = is_routine or subject.is_routine or is_internal
            self._steps[key] = Guard(
                kind,
                condition,
                sources,
                name or subject.name,
                text,
                old,
                show or describe,
                *self._locate(),
                routine,
                inputs,
            )

    def guard_builtin_type(self, source: Source, value: Any) -> None:
        self.guard("type", _type_test(value), (source,), f"is {with_article(type(value))}", describe(value))

    def guard_value(self, source: Source, value: Any, inputs: tuple[tuple[Source, str], ...] = ()) -> None:
        """Guard an immutable value by type and bits. This takes the place of `guard_builtin_type`."""
        condition = "{0} is {1}" if value is None or type(value) is bool else "{0} is {1} or same_value({0}, {1})"
        sources = source, self.literal(value) if value is None or type(value) is bool else self.constant(value)
        text = describe(value)
        weaker = self._steps.get(("type", _type_test(value), _identity(source)))
        if isinstance(weaker, Guard):
            weaker.kind, weaker.condition, weaker.sources, weaker.text = "value", condition, sources, f"is {text}"
            weaker.origin, weaker.place = self._locate()
            self.inspected_draw = self.inspected_draw or source.draw
        else:
            kind = "branch" if inputs and type(value) is bool else "value"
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


def _type_test(value: Any) -> str:
    return f"type({{0}}) is {type(value).__name__}"


def _identity(source: Source) -> Any:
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
