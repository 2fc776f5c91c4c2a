"""Guards: the conditions under which compiled code may run, and which of them fail for a new call.

A segment opens with a list of steps. A `Source` reads a value, and a `Guard` tests values that have been read:

    k = args[1]                       Source("{0}[1]", (args,))
    if not (k == 2): return MISS      Guard("value", "{0} == 2", (k,), ...)

The tracer adds those on Python values (`capture/tracing/sources.py`), and `tensor_guards.py` those on tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jitnb.journal.origin import Origin
from jitnb.recording.sources import Path, Source

Place = tuple[tuple[bytes, int], ...]  # an instruction: the code and position of each running frame


@dataclass(frozen=True)
class GuardKind:
    """What follows when a guard of this kind fails."""

    hides: bool = False  # the value is another thing now, so nothing more is read from it
    is_far: bool = False  # the variant is a worse match than one that differs only in numbers or tensors
    may_split: bool = False  # if it keeps failing, the operation that needs it may become a graph break
    may_be_an_edit: bool = False  # it also fails when a function or class is defined again
    explains: str = ""  # the kind whose failure on the same value is then no news
    is_recorders: bool = False  # it is about what the graph takes, and not about the Python around the graph


GUARD_KINDS = {
    "value": GuardKind(hides=True, may_split=True),  # a literal is equal
    "branch": GuardKind(may_split=True),  # a test on numbers has the same outcome
    "length": GuardKind(hides=True, is_far=True),  # a container has the same length or keys
    "type": GuardKind(hides=True, is_far=True, may_be_an_edit=True),
    "identity": GuardKind(hides=True, is_far=True, may_split=True, may_be_an_edit=True),
    "absence": GuardKind(is_far=True, may_split=True),  # an attribute, key or hook is still missing
    "code": GuardKind(is_far=True, may_be_an_edit=True),  # a function or class has the same content
    "finalizer": GuardKind(is_far=True),  # dropping an object runs no code
    "mode": GuardKind(is_recorders=True),  # a global setting, such as autocast
    "tensor": GuardKind(hides=True, is_far=True, is_recorders=True),  # it is a dense tensor of the same class
    "property": GuardKind(is_recorders=True),  # one of a tensor's, such as its dtype
    "rank": GuardKind(hides=True, is_recorders=True),
    "shape": GuardKind(explains="stride", is_recorders=True),
    "size": GuardKind(explains="stride", is_recorders=True),  # a symbolic size is within its range
    "stride": GuardKind(is_recorders=True),
    "number": GuardKind(is_recorders=True),  # a number that the graph takes, or a relation between symbols
    "sharing": GuardKind(is_recorders=True),  # which tensors are one, or share memory
}


@dataclass(eq=False)
class Guard:
    kind: str  # a key of GUARD_KINDS
    condition: str  # Python with "{0}" for the first source. If it raises, the guard has failed
    sources: tuple[Source, ...]
    subject: Path  # what has changed if it fails
    name: str  # the subject, in the user's words
    old: str  # what the subject was, in the words of `show`
    show: Callable[[Any], str]
    reads: str = "{0}"  # Python for the value that `show` is given
    text: str = ""  # finishes the sentence that `name` starts
    origin: Origin | None = None
    place: Place = ()  # the instruction that needed it
    is_routine: bool = False
    inputs: tuple[tuple[Source, str], ...] = ()  # of a computed subject: the outside values, and what they were

    @property
    def traits(self) -> GuardKind:
        return GUARD_KINDS[self.kind]


def failures(
    steps: Iterable[Source | Guard], variable_of: Callable[[Source], str], scope: dict[str, object]
) -> Iterator[tuple[Source | Guard, object]]:
    """Each guard that fails, with the value that it found, and each source that cannot be read.

    The steps are run one at a time in `scope`. What lies behind a failure is skipped, since reading it could run any
    of the user's code: the failed value's variable is removed, so that each step which uses it meets a NameError.
    """
    explained: set[tuple[str, Path]] = set()
    for step in steps:
        variables = [variable_of(each) for each in (step.parents if isinstance(step, Source) else step.sources)]
        try:
            if isinstance(step, Source):
                scope[variable_of(step)] = eval(step.template.format(*variables), scope)
                continue
            if eval(step.condition.format(*variables), scope):
                continue
        except NameError:
            continue
        except Exception:
            if isinstance(step, Source):
                yield step, None
                continue
        assert isinstance(step, Guard)
        try:
            found = eval(step.reads.format(*variables), scope)
        except Exception:  # the tensor has no such property any more
            found = None
        if (step.kind, step.subject.family) not in explained:
            yield step, found
        explained.add((step.traits.explains, step.subject.family))
        if step.traits.hides:
            scope.pop(variables[0], None)
