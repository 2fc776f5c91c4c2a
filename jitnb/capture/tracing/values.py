"""What a frame holds during a trace.

Besides the classes here, it may hold fake tensors and symbolic numbers, which are the recorder's; tuples and slices of
any of these; and constants, which stand for themselves: literals, and the permanent objects of libraries.
"""

from __future__ import annotations

import enum
import re
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast

import torch

from jitnb.capture.bytecode.instructions import Sentinel
from jitnb.recording.sources import Source
from jitnb.torch_private import FakeTensor

if TYPE_CHECKING:
    from jitnb.capture.tracing.storage import Items, Table

SYMBOLS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}

_LITERALS = {
    *(int, float, bool, complex, str, bytes, range, type(None), type(...), type(NotImplemented), Sentinel),
    *(types.CodeType, re.Pattern, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
    *(torch.finfo, torch.iinfo),
}


class Value:
    """A stand-in for a value that is not a constant."""


Immutable: TypeAlias = (
    int | float | complex | str | bytes | range | frozenset[object] | types.CodeType | Sentinel | None
)
Permanent: TypeAlias = type | Callable[..., object] | types.ModuleType | enum.Enum
Recorded: TypeAlias = FakeTensor | torch.SymInt | torch.SymFloat | torch.SymBool
# A value during a trace. Code must find out which of these it has before it uses an attribute of one.
Traced: TypeAlias = Value | Immutable | Permanent | Recorded | slice | tuple["Traced", ...]


@dataclass(eq=False, repr=False)
class Lazy(Value):
    """A value from outside that has only been moved about, and so has no guard yet."""

    real: Any
    source: Source
    inputs: tuple[Number, ...] = ()  # if the segment computes it: the outside numbers that it depends on
    known: Any = None  # what it stands for, once `is_known`
    is_known: bool = False


@dataclass(eq=False, repr=False)
class Number(Value):
    """An int, float or range of which only the type is guarded. Arithmetic on it is done again by the segment."""

    real: Any
    source: Source
    varies: bool  # it has been seen to change, so a graph takes it as an input
    inputs: tuple[Number, ...] = ()


@dataclass(eq=False, repr=False)
class Text(Value):
    """A string that the segment makes after its graph. Its operands are guarded only if the trace looks at it."""

    function: Any
    operands: tuple[Any, ...]
    real: str


@dataclass(eq=False, repr=False)
class Object(Value):
    """Any other object, classes and functions included. One that was made in the trace has no source."""

    cls: Any  # its class, as a value
    kind: type  # its class at the time of the trace
    source: Source | None = None
    real: Any = None
    recipe: tuple[Any, ...] = ()  # a function and its arguments, which make the empty object
    content: Any = None  # of a built-in container or its subclass: a `Table`, `Items` or a tuple
    attributes: Table | None = None  # its `__dict__`
    fields: Table | None = None  # its slots
    born: int = 0  # how many writes the trace had made before this object
    memo: dict[str, Any] = field(default_factory=dict)  # what handlers have worked out about it

    @property
    def table(self) -> Table:
        return self.content

    @property
    def items(self) -> Items:
        return self.content


@dataclass(eq=False, repr=False)
class Method(Value):
    function: Any
    owner: Any


@dataclass(eq=False, repr=False)
class Super(Value):
    cls: Any
    owner: Any


@dataclass(eq=False, repr=False)
class View(Value):
    """The keys, values or items of a dictionary."""

    owner: Object
    part: str


@dataclass(eq=False, repr=False)
class Generator(Value):
    """A generator made in the trace. It cannot be handed to CPython half run, so it must not outlive the trace."""

    frame: Any
    born: int
    call: tuple[Any, tuple[Any, ...], dict[str, Any]]  # that made it
    is_started: bool = False
    is_finished: bool = False

    @property
    def is_fresh(self) -> bool:
        return not (self.is_started or self.is_finished)


def is_tensor(value: object) -> TypeGuard[FakeTensor]:
    return type(value) is FakeTensor


def is_literal(value: object) -> bool:
    """Whether `value` is immutable all the way down, so that Python may compute with it during the trace."""
    kind = type(value)
    if kind in _LITERALS:
        return True
    if kind is tuple or kind is frozenset or kind is torch.Size:
        return all(map(is_literal, cast("tuple[object, ...]", value)))
    if type(value) is slice:
        return is_literal((value.start, value.stop, value.step))
    return issubclass(kind, enum.Enum)


def is_constant(value: object) -> bool:
    """Whether a value in a frame stands for itself."""
    kind = type(value)
    if issubclass(kind, tuple):  # `isinstance` could run a `__class__` of the user's
        return all(map(is_constant, cast("tuple[object, ...]", value)))
    if type(value) is slice:
        return is_constant((value.start, value.stop, value.step))
    return not (issubclass(kind, Value) or kind is FakeTensor or kind in SYMBOLS)
