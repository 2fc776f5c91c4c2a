"""Guards: the conditions under which compiled code may run, and which of them fail for a new call.

A segment opens with a list of steps. A `Source` reads a value, and a `Guard` tests values that have been read:

    k = args[1]                       Source("{0}[1]", (args,))
    if not (k == 2): return MISS      Guard(kinds.VALUE, "{0} == 2", (k,), ...)

The tracer adds those on Python values (`capture/tracing/sources.py`), and `tensor_guards.py` those on tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jitnb.journal.origin import Origin
from jitnb.recording.guard_kinds import GuardKind
from jitnb.recording.sources import Path, Source

Place = tuple[tuple[bytes, int], ...]  # an instruction: the code and position of each running frame


@dataclass(eq=False)
class Guard:
    kind: GuardKind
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


def failures(
    steps: Iterable[Source | Guard], variable_of: Callable[[Source], str], scope: dict[str, object]
) -> Iterator[tuple[Source | Guard, object]]:
    """Each guard that fails, with the value that it found, and each source that cannot be read.

    The steps are run one at a time in `scope`. What lies behind a failure is skipped, since reading it could run any
    of the user's code: the failed value's variable is removed, so that each step which uses it meets a NameError.
    """
    explained: set[tuple[GuardKind | None, Path]] = set()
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
        explained.add((step.kind.explains, step.subject.family))
        if step.kind.hides:
            scope.pop(variables[0], None)
