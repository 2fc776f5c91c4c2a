"""Why a call found no segment: every difference between its values and those of the nearest segment.

After a segment for a float32 `x` of shape (8, 16), a float64 one of shape (2, 16) gives

    x.dtype: float32 -> float64      x.shape: (8, 16) -> (2, 16)

All decisions are made on paths and kinds of guard. The words are only for the report. This runs only after a miss.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from jitnb.capture.bytecode.instructions import DONE, content_key
from jitnb.capture.running.segments import Segment
from jitnb.capture.tracing.sources import describe
from jitnb.journal.origin import Origin
from jitnb.journal.units import Change, VariantRecord
from jitnb.recording import guard_kinds as kinds
from jitnb.recording.guards import Guard, Place, failures
from jitnb.recording.sources import Link, Path, Source

_IN_PLAIN_WORDS = {
    "len(args)": "the number of arguments",
    "kwargs": "the keywords",
    "the keys of kwargs": "the keywords",
}


@dataclass(frozen=True)
class Difference:
    subject: Path
    change: Change
    value: Hashable = None  # the new one if it is a plain number, or a hash if it is a string

    @property
    def is_of_a_size(self) -> bool:
        return self.subject.link is Link.SIZE


@dataclass
class Miss:
    differences: list[Difference] = field(default_factory=list)  # the first is the culprit
    guards: list[Guard] = field(default_factory=list)  # those that failed
    is_edit: bool = False
    variant: VariantRecord | None = None  # the one that has missed
    pin: Place = ()  # the step that serves only one value of the first size, length or number that changed
    replacements: list[tuple[object, object]] = field(default_factory=list)  # a constant, and what is in its place now
    is_about_an_end: bool = False  # the first guard that failed asks whether an iterator has run out

    @property
    def changes(self) -> list[Change]:
        return list(dict.fromkeys(each.change for each in self.differences))

    @property
    def culprit(self) -> str:
        return self.differences[0].change.name if self.differences else ""

    @property
    def python_guards(self) -> list[Guard]:
        return [each for each in self.guards if not each.kind.is_recorders]

    @property
    def origin(self) -> Origin | None:
        return next((each.origin for each in self.guards if each.origin), None)

    @property
    def cause(self) -> str:
        if self.is_edit:
            return "edit"
        return "mode" if self.guards and all(each.kind is kinds.MODE for each in self.guards) else "input"

    @property
    def is_a_turn_of_a_loop(self) -> bool:
        """Whether it only goes on where an earlier pass ended, or the reverse. That code is new, not compiled again."""
        if not self.python_guards or self.is_edit:
            return False
        kind, subject = self.guards[0].kind, self.differences[0].subject
        is_counted = kind is kinds.BRANCH and subject.detail in ("index", "count") and subject.root.link is Link.LOOP
        return is_counted or kind is kinds.FINALIZER or self.is_about_an_end

    @property
    def distance(self) -> tuple[bool, bool, int, int, bool]:
        """Other code is furthest, then another path through the same code, then values of another structure.

        In a tie, `requires_grad` is the worse reason: a region has a version for each value, and that is no change.
        """
        is_another_path = bool(self.guards) and self.guards[0].kind is kinds.BRANCH and not self.pin
        is_of_grad = any(each.subject.detail == "requires_grad" for each in self.differences[:1])
        far = sum(each.kind.is_far for each in self.guards)
        return self.is_edit, is_another_path, far, len(self.changes), is_of_grad


def nearest_miss(segments: Sequence[Segment], state: Sequence[object]) -> Miss:
    best = None
    for segment in segments:
        miss = explain(segment, state)
        if best is None or miss.distance < best.distance:
            best = miss
        if best.distance <= (False, False, 0, 1, False):  # none can be nearer
            break
    return best or Miss()


def explain(segment: Segment, state: Sequence[object]) -> Miss:
    names, miss = segment.names, Miss(variant=segment.record)
    scope = {**names.namespace, **dict(zip(segment.parameters, state))}
    scope["adopt"] = lambda name, code: content_key(names.namespace[name]) == content_key(code)
    for step, found in failures(segment.steps, names.of, scope):
        if isinstance(step, Source):
            if not miss.guards:  # or else it lies on a path that is no longer taken
                miss.differences.append(_difference(step.key, step.name, "present", "absent"))
            continue
        inputs = [(source, old, scope[names.of(source)]) for source, old in step.inputs if names.of(source) in scope]
        changed = [
            _difference(s.key, s.name, old, describe(now), now) for s, old, now in inputs if old != describe(now)
        ]
        differences = changed or [_difference(step.subject, step.name, step.old, _new_text(miss, step, found), found)]
        # Another compile can make a value an input, so a length or pinned size that has changed too is the culprit.
        pin = _pin_of(step, segment) if all(each.kind is kinds.VALUE for each in miss.guards) else ()
        miss.differences = differences + miss.differences if pin else miss.differences + differences
        miss.pin = pin or miss.pin
        if not miss.guards:
            miss.is_about_an_end = found is DONE or any(each.constant is DONE for each in step.sources)
        if step.condition == "{0} is {1}" and not step.sources[1].template:
            miss.replacements.append((scope.get(names.of(step.sources[1])), found))
        miss.guards.append(step)
        if step.kind is kinds.CODE:
            break
    return miss


def _pin_of(guard: Guard, segment: Segment) -> Place:
    if guard.kind is kinds.LENGTH or (guard.kind is kinds.BRANCH and guard.place in segment.unrolled):
        return guard.place
    return segment.pins.get(guard.subject, ()) if guard.kind.is_recorders else ()


def _new_text(miss: Miss, guard: Guard, found: object) -> str:
    """What a guard has found, in words. It also tells the miss if that is an edit."""
    try:
        new = guard.show(found)
    except (AttributeError, TypeError):  # it is now of a type that `show` was not written for
        new = describe(found)
    # The same name for another thing: a function, class or enumeration has been defined again.
    if guard.kind.may_be_an_edit and guard.old.partition(" (")[0] == new.partition(" (")[0]:
        miss.is_edit = True
        return new if new != guard.old else f"{new} (defined again)"
    miss.is_edit |= guard.kind is kinds.CODE and "__mro__" in guard.condition
    if guard.kind is kinds.VALUE and new == guard.old:  # as of two strings that are not shown
        return f"another {new.removeprefix('a ').removeprefix('an ')}"
    return new


def _difference(subject: Path, name: str, old: str, new: str, value: object = None) -> Difference:
    kept = value if type(value) in (int, float) else (hash(value),) if type(value) in (str, bytes) else None
    return Difference(subject, Change(_in_plain_words(name), old, new), kept)


def outcome_of(miss: Miss, segment: Segment) -> str:
    """What the segment that was made after a miss will do about such changes."""
    if not {pin.family for pin in segment.pins}.isdisjoint(each.subject.family for each in miss.differences):
        return "An operation needs its exact value."
    feeding = set(segment.inputs)
    for step in reversed(segment.steps):  # with the numbers that the inputs are computed from
        if isinstance(step, Source) and step in feeding:
            feeding.update(step.parents)
    guards = [step for step in segment.steps if isinstance(step, Guard)]
    free = {source.key for source in feeding} - {each.subject for each in guards if each.kind is kinds.VALUE}
    freed = [each for each in miss.differences if each.subject in free and type(each.value) in (int, float)]
    if miss.python_guards and (names := list(dict.fromkeys(each.change.name for each in freed))):
        verb = "is now an input" if len(names) == 1 else "are now inputs"
        return f"{', '.join(names)} {verb}, so other values reuse this."
    sizes = [each.value for each in miss.differences if each.is_of_a_size]
    if sizes and all(each in (0, 1) for each in sizes):
        return "Sizes 0 and 1 get code of their own."
    is_symbolic = sizes and any(each.kind is kinds.SIZE for each in guards)
    return "Sizes that changed are now symbolic where they can be." if is_symbolic else ""


def _in_plain_words(name: str) -> str:
    if match := re.fullmatch(r"len\((the .*)\)", name):
        return f"the length of {match[1]}"
    if match := re.fullmatch(r"(the .* line \d+)([.[].*)", name):
        return f"{'the ' + match[2][1:] if match[2][0] == '.' else 'item ' + match[2]} of {match[1]}"
    return _IN_PLAIN_WORDS.get(name, name)
