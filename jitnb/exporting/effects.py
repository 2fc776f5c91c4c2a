"""Finds the assignments to buffers that a program must repeat, and refuses code that keeps any other state."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.tracing.helpers import get_field
from jitnb.capture.tracing.outside import Outside
from jitnb.capture.tracing.storage import Items, Table
from jitnb.capture.tracing.values import Number, is_tensor
from jitnb.exporting.structures import CONSTANTS
from jitnb.recording import guard_kinds as kinds
from jitnb.recording.guards import Guard
from jitnb.recording.sources import Source
from jitnb.torch_private import own_buffers


def assigned_buffers(outside: Outside, modules: list[nn.Module]) -> tuple[list[tuple[torch.Tensor, Any]], set[int]]:
    """Each buffer that is replaced by a tensor of its own shape and type, with its fake; and the ids of all stored."""
    registries = {id(own_buffers(module)) for module in modules}
    tables = [each for each in outside.storage if isinstance(each, Table) and id(each.real) in registries]
    assigned, repeated = [], set[int]()
    for table in tables:
        for key, stored in dict(table.writes).items():
            buffer, value = table.real.get(key), outside.resolve(stored)
            if buffer is not None and is_tensor(value) and _fits(value, buffer):
                repeated.update(id(each) for written, each in table.writes if written == key)
                real, _ = outside.origin_of(value) or (None, None)
                if real is not buffer:  # `self.count += 1` stores what was there
                    assigned.append((buffer, value))
    return assigned, repeated


def require_no_other_state(outside: Outside, repeated: set[int], arguments: Sequence[Source]) -> None:
    """Refuse a call that changes something that it has read, since its next call would read the new value."""
    for place in outside.storage:
        if place.source and place.writes and not _comes_from(place.source, arguments):
            if isinstance(place, Table):
                name = _changed_entry(place, outside, repeated)
            else:
                name = _changed_items(place, outside)
            if name:
                raise ValueError(
                    f"the code reads {name} and then changes it, which a program cannot do. To keep state between "
                    "calls, register a buffer, and keep its shape and dtype. If it is a cache, fill it with one call"
                )
    lost = (value for effect in outside.effects for value in effect.operands if id(value) not in repeated)
    if any(_is_computed(value, outside) for value in lost):
        warnings.warn(
            "the exported code stores a result in an attribute or container, which the program will not do. "
            "To keep state between calls, register a buffer, and keep its shape and dtype.",
            stacklevel=6,
        )


def _comes_from(source: Source, roots: Sequence[Source]) -> bool:
    while source not in roots and source.parents:
        source = source.parents[0]
    return source in roots


def _changed_entry(table: Table, outside: Outside, repeated: set[int]) -> str:
    """The name of an entry that the trace depends on, and leaves with another value; empty if there is none."""
    for key, stored in dict(table.writes).items():
        old = table.real.get(key, EMPTY) if isinstance(table.real, Mapping) else get_field(table.real, key)
        new = (outside.origin_of(stored) or (stored,))[0]
        is_same = new is old or (type(old) in CONSTANTS and type(new) is type(old) and new == old)
        if id(stored) in repeated or is_same:
            continue
        is_walked = table.is_complete or table.is_measured
        if is_walked or _is_depended_on(table, key, old, outside):
            return f"{table.source.name.removesuffix('._buffers')}[{key!r}]"  # type: ignore[union-attr]
    return ""


def _is_depended_on(table: Table, key: object, old: object, outside: Outside) -> bool:
    def is_about_entry(sources: tuple[Source, ...]) -> bool:
        if len(sources) != 2 or sources[0] is not table.source:
            return False
        return type(key) not in (str, int) or sources[1].template == outside.checklist.literal(key).template

    steps, reached = outside.checklist.steps, set[Source]()
    for step in steps:
        if isinstance(step, Source) and (is_about_entry(step.parents) or not reached.isdisjoint(step.parents)):
            reached.add(step)
    guards = [step for step in steps if isinstance(step, Guard)]
    if old is EMPTY:
        return any(guard.kind is kinds.ABSENCE and is_about_entry(guard.sources) for guard in guards)
    if type(old) in (int, float):  # a count that nothing but its own update reads does no harm
        return any(guard.kind is not kinds.TYPE and not reached.isdisjoint(guard.sources) for guard in guards)
    return bool(reached)


def _changed_items(items: Items, outside: Outside) -> str:
    """A list that is only added to is not read."""
    assert items.source
    reads = [
        step.parents if isinstance(step, Source) else step.sources
        for step in outside.checklist.steps
        if isinstance(step, Source) or step.kind not in (kinds.TYPE, kinds.IDENTITY)
    ]
    if not any(items.source in each for each in reads):
        return ""
    now = [(outside.origin_of(each) or (each,))[0] for each in items.all()]
    is_restored = len(now) == len(items.real) and all(map(operator.is_, now, items.real))
    return "" if is_restored else items.source.name


def _fits(fake: torch.Tensor, buffer: torch.Tensor) -> bool:
    is_fixed = all(isinstance(size, int) for size in fake.shape)
    return is_fixed and (fake.shape, fake.dtype, fake.device) == (buffer.shape, buffer.dtype, buffer.device)


def _is_computed(value: object, outside: Outside) -> bool:
    if type(value) is Number:
        return bool(value.inputs)
    return is_tensor(value) and outside.recorder.key_of(value) is None
