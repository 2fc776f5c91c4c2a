"""The kinds of guard that several parts of capture make or look for. Any other is defined where it is used."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class GuardKind:
    """What follows when a guard of this kind fails."""

    hides: bool = False  # the value is another thing now, so nothing more is read from it
    is_far: bool = False  # the variant is a worse match than one that differs only in numbers or tensors
    may_split: bool = False  # if it keeps failing, the operation that needs it may become a graph break
    may_be_an_edit: bool = False  # it also fails when a function or class is defined again
    explains: GuardKind | None = None  # the kind whose failure on the same value is then no news
    is_recorders: bool = False  # it is about what the graph takes, and not about the Python around the graph


VALUE = GuardKind(hides=True, may_split=True)  # a literal is equal
BRANCH = GuardKind(may_split=True)  # a test on numbers has the same outcome
LENGTH = GuardKind(hides=True, is_far=True)  # a container has the same length or keys
TYPE = GuardKind(hides=True, is_far=True, may_be_an_edit=True)
IDENTITY = GuardKind(hides=True, is_far=True, may_split=True, may_be_an_edit=True)
ABSENCE = GuardKind(is_far=True, may_split=True)  # an attribute, key or hook is still missing
CODE = GuardKind(is_far=True, may_be_an_edit=True)  # a function or class has the same content
FINALIZER = GuardKind(is_far=True)  # dropping an object runs no code
MODE = GuardKind(is_recorders=True)  # a global setting, such as autocast
TENSOR = GuardKind(hides=True, is_far=True, is_recorders=True)  # it is a dense tensor of the same class
PROPERTY = GuardKind(is_recorders=True)  # one of a tensor's, such as its dtype
RANK = GuardKind(hides=True, is_recorders=True)
STRIDE = GuardKind(is_recorders=True)
NUMBER = GuardKind(is_recorders=True)  # a number that the graph takes, or a relation between symbols
SHARING = GuardKind(is_recorders=True)  # which tensors are one, or share memory
SHAPE = GuardKind(explains=STRIDE, is_recorders=True)
SIZE = GuardKind(explains=STRIDE, is_recorders=True)  # a symbolic size is within its range
