"""Tells which steps differ only in their buffers, as those of a model's layers do, so that code is made for one."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from jitnb.loops import ir

_FOR_REPORTS = {field.name for field in dataclasses.fields(ir.Step)}


class Likeness(NamedTuple):
    pattern: Hashable  # equal for like steps
    buffers: list[ir.Buffer]  # those of like steps correspond


def likeness(step: ir.Step) -> Likeness:
    buffers: dict[ir.Buffer, int] = {}
    # Values are numbered, since written out as trees they could be huge.
    numbers: dict[ir.Value, int] = {}
    values: list[Hashable] = []

    def pattern(part: object) -> Hashable:
        if isinstance(part, ir.Value):
            for value in ir.all_values([part], numbers) if part not in numbers else ():
                values.append(of_fields(value) if value.operands or isinstance(value, ir.Load) else value)
                numbers[value] = len(numbers)
            return numbers[part]
        if isinstance(part, ir.Buffer):
            return buffers.setdefault(part, len(buffers)), part.dtype, part.length
        if isinstance(part, tuple):
            return tuple([pattern(item) for item in part])
        if isinstance(part, ir.Axis) or (isinstance(part, ir.Index) and not ir.lookups_in(part)):
            return part  # equal ones are one object
        return of_fields(part) if dataclasses.is_dataclass(part) else repr(part) if type(part) is float else part

    def of_fields(part: object) -> Hashable:
        names = part.__dataclass_fields__  # type: ignore[attr-defined]
        return type(part), *[pattern(getattr(part, name)) for name in names if name not in _FOR_REPORTS]

    return Likeness((pattern(step), tuple(values)), list(buffers))
