"""Segments and the values that they refused in; what changed, old -> new, out. This runs only after a miss."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jitnb.capture.bytecode.instructions import DONE, content_key
from jitnb.capture.running.segments import Segment
from jitnb.capture.tracing.sources import A_LOOP, Guard, Source, describe
from jitnb.capture.tracing.tracer import Place
from jitnb.journal.origin import Origin
from jitnb.journal.units import Change, VariantRecord

_SEGMENTS_COMPARED = 8
_IN_PLAIN_WORDS = {
    "len(args)": "the number of arguments",
    "kwargs": "the keywords",
    "the keys of kwargs": "the keywords",
}


@dataclass
class Miss:
    changes: list[Change] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)  # those that failed, the recorder's aside
    cause: str = "input"  # or "mode", or "edit"
    origin: Origin | None = None
    variant: VariantRecord | None = None  # the one that has missed
    pin: Place = ()  # the step that serves only one value of the first size, length or number that changed
    replacements: list[tuple[Any, Any]] = field(default_factory=list)  # a constant, and what stands in its place now

    @property
    def culprit(self) -> str:
        return self.changes[0].name if self.changes else ""

    @property
    def is_only_of_values(self) -> bool:
        """So far. Another compile can make a value an input, so a length that has changed too is the real culprit."""
        return all(each.kind == "value" for each in self.guards)

    def blame(self, change: int, pin: Place) -> None:
        self.changes.insert(0, self.changes.pop(change))
        self.pin = pin

    @property
    def is_a_turn_of_a_loop(self) -> bool:
        """Whether it only goes on where an earlier pass ended, or the reverse. That code is new, not compiled again."""
        if not (self.guards and self.changes) or self.cause != "input":
            return False
        first = self.changes[0]
        is_counted = self.guards[0].kind == "branch" and first.name.startswith(f"the position in {A_LOOP}")
        return is_counted or self.guards[0].kind == "finalizer" or describe(DONE) in (first.old, first.new)

    @property
    def distance(self) -> tuple[bool, bool, int, int, bool]:
        """Other code is furthest, and then another path through the same code.

        In a tie, `requires_grad` is the worse reason: a region has a version for each value, and that is no change.
        """
        is_another_path = bool(self.guards) and self.guards[0].kind == "branch" and not self.pin
        is_of_grad = self.culprit.endswith(".requires_grad")
        return self.cause == "edit", is_another_path, len(self.guards), len(self.changes), is_of_grad


def nearest_miss(segments: Sequence[Segment], state: Sequence[Any]) -> Miss:
    """The difference from the segment that comes closest."""
    best = None
    for segment in segments[:_SEGMENTS_COMPARED]:
        miss = explain(segment, state)
        if best is None or miss.distance < best.distance:
            best = miss
        if best.distance <= (False, False, 0, 1, False):
            break
    return best or Miss()


def explain(segment: Segment, state: Sequence[Any]) -> Miss:
    """Go down the checklist one step at a time, skipping whatever lies behind a step that has failed."""
    names, miss = segment.names, Miss(variant=segment.record)
    scope = {**names.namespace, **dict(zip(segment.parameters, state))}
    scope["adopt"] = lambda name, code: content_key(names.namespace[name]) == content_key(code)
    value_of = lambda source: eval(names.of(source), scope)
    blocked: set[Source] = set()
    for step in segment.steps:
        if isinstance(step, Source):
            if not blocked.isdisjoint(step.parents):
                blocked.add(step)
                continue
            try:
                scope[names.of(step)] = eval(names.fill(step.template, step.parents), scope)
            except Exception:
                blocked.add(step)
                if not miss.guards:  # or else it lies on a path that is no longer taken
                    miss.changes.append(Change(step.name, "present", "absent"))
        elif blocked.isdisjoint(step.sources) and not _holds(names.fill(step.condition, step.sources), scope):
            is_length = step.kind == "length" or (step.kind == "branch" and step.place in segment.unrolled)
            known, may_pin = len(miss.changes), miss.is_only_of_values
            _note(miss, step, value_of)
            if is_length and may_pin:
                miss.blame(known, step.place)
            if step.kind in ("type", "length", "identity", "value"):
                blocked.add(step.sources[0])
            if step.kind == "code":
                break
    if blocked.isdisjoint(segment.inputs.values()) and all(names.of(each) in scope for each in segment.inputs.values()):
        differences = segment.tensor_guards.differences(lambda key: value_of(segment.inputs[key]))  # type: ignore[index]
        if differences and not miss.changes and all(key is None for key, _ in differences):
            miss.cause = "mode"
        known = len(miss.changes)
        miss.changes += [change for _, change in differences]
        if differences and miss.is_only_of_values and (pin := segment.pins.get(miss.changes[known].name)):
            miss.blame(known, pin)
    miss.changes = list(dict.fromkeys(replace(each, name=_in_plain_words(each.name)) for each in miss.changes))
    return miss


def outcome_of(miss: Miss, segment: Segment) -> str:
    """What the segment that was made after a miss will do about such changes."""
    if any(name.startswith(each.name) for name in segment.pins for each in miss.changes):
        return "An operation needs its exact value."
    feeding = set(segment.inputs.values())
    for step in reversed(segment.steps):  # with the numbers that the inputs are computed from
        if step in feeding:
            feeding.update(step.parents)  # type: ignore[union-attr]
    free = {source.name for source in feeding}
    free -= {step.name for step in segment.steps if isinstance(step, Guard) and step.kind == "value"}
    if miss.guards and (names := [each.name for each in miss.changes if each.name in free and _is_number(each.new)]):
        verb = "is now an input" if len(names) == 1 else "are now inputs"
        return f"{', '.join(names)} {verb}, so other values reuse this."
    sizes = [each.new for each in miss.changes if "shape" in each.name]
    if sizes and all(each in ("0", "1") for each in sizes):
        return "Sizes 0 and 1 get code of their own."
    is_symbolic = sizes and "symbol_" in segment.record.source
    return "Sizes that changed are now symbolic where they can be." if is_symbolic else ""


def _is_number(description: str) -> bool:
    return description.removeprefix("-")[:1].isdigit()


def _in_plain_words(name: str) -> str:
    if match := re.fullmatch(r"len\((the .*)\)", name):
        return f"the length of {match[1]}"
    if match := re.fullmatch(r"(the .* line \d+)([.[].*)", name):
        return f"{'the ' + match[2][1:] if match[2][0] == '.' else 'item ' + match[2]} of {match[1]}"
    return _IN_PLAIN_WORDS.get(name, name)


def _holds(condition: str, scope: dict[str, Any]) -> bool:
    try:
        return bool(eval(condition, scope))
    except Exception:
        return False


def _note(miss: Miss, guard: Guard, value_of: Any) -> None:
    subject = value_of(guard.sources[0])
    try:
        new = guard.show(subject)
    except (AttributeError, TypeError):  # it is now of a type that `show` was not written for
        new = describe(subject)
    inputs = [Change(source.name, old, describe(value_of(source))) for source, old in guard.inputs]
    changes = [each for each in inputs if each.old != each.new]
    # The same name for another thing: a function, class or enumeration has been defined again.
    if guard.kind in ("code", "identity", "type") and guard.old.partition(" (")[0] == new.partition(" (")[0]:
        miss.cause, new = "edit", new if new != guard.old else f"{new} (defined again)"
    elif guard.kind == "code" and "__mro__" in guard.condition:
        miss.cause = "edit"
    if guard.kind == "value" and new == guard.old:  # as of two strings that are not shown
        new = f"another {new.removeprefix('a ').removeprefix('an ')}"
    miss.changes += changes or [Change(guard.name, guard.old, new)]
    if guard.condition == "{0} is {1}" and not guard.sources[1].template:
        miss.replacements.append((value_of(guard.sources[1]), value_of(guard.sources[0])))
    miss.guards.append(guard)
    miss.origin = miss.origin or guard.origin
