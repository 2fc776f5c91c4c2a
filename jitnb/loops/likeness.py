"""Tells which steps differ only in their buffers, as those of a model's layers do, so that code is made for one."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from jitnb.loops import indexing, ir
from jitnb.loops.routines import Matmul, Routine
from jitnb.loops.values import Rewriter, load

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


def rebased(step: ir.Kernel | Routine) -> tuple[ir.Kernel | Routine, dict[ir.Buffer, int]]:
    """The step for buffers that start so many elements further on, where it first touches them.

    Steps that take different slices are then alike, as in the passes of an unrolled loop or the pieces of a `cat`.
    """
    if not isinstance(step, ir.Kernel | Matmul):
        return step, {}
    kernel = step if isinstance(step, ir.Kernel) else step.epilogue
    views = {name: view for name, view in vars(step).items() if isinstance(view, ir.BufferView)}
    accesses: list[ir.Load | ir.Store] = [*ir.loads_in(kernel), *kernel.stores] if kernel else []
    places = [(each.buffer, each.index.offset) for each in accesses] + [(x.buffer, x.offset) for x in views.values()]
    # A target may go over the whole buffer that a scatter adds to.
    starts = {store.buffer: 0 for store in (kernel.stores if kernel else ()) if store.collides}
    for buffer, offset in places:
        first = offset if isinstance(offset, int) else 0
        starts[buffer] = min(starts.get(buffer, first), first)
    starts = {buffer: start for buffer, start in starts.items() if start > 0}
    if not starts:
        return step, {}

    def index_of(access: ir.Load | ir.Store) -> ir.Index:
        return indexing.shifted(access.index, -starts.get(access.buffer, 0))

    if kernel:
        rewriter = Rewriter({}, lambda each: load(each.buffer, index_of(each), each.mask), kernel.reduction_axes)
        kernel = rewriter.kernel(kernel, kernel.axes)
        kernel.stores = tuple(dataclasses.replace(store, index=index_of(store)) for store in kernel.stores)
        if isinstance(step, ir.Kernel):
            return kernel, starts
    moved = {name: dataclasses.replace(x, offset=x.offset - starts.get(x.buffer, 0)) for name, x in views.items()}
    return dataclasses.replace(step, epilogue=kernel, **moved), starts  # type: ignore[arg-type]
