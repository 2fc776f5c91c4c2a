"""Makes a kernel write its result over an operand that nothing reads again: `b[i] = a[i] + 1` becomes `a[i] += 1`.

That saves the result's memory, and its stores go to cache lines that have just been loaded.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import fields, replace
from typing import Any

from jitnb.loops.ir import Buffer, BufferView, Kernel, Load, Step, loads_in
from jitnb.loops.merging import is_scatter
from jitnb.loops.program import LibraryCall, Program, ProgramOutput, reads, writes
from jitnb.loops.routines import Routine
from jitnb.loops.sizes import points_of
from jitnb.loops.values import Rewriter


def overwrite_dead_operands(program: Program) -> None:
    uses: dict[Buffer, list[int]] = defaultdict(list)
    fixed = (program.given - program.spare) | program.returned
    for position, step in enumerate(program.steps):
        touched = dict.fromkeys(reads(step) + writes(step))
        for buffer in touched:
            uses[buffer].append(position)
        if isinstance(step, LibraryCall):  # its result may be a view of its argument
            fixed.update(touched)

    homes: dict[Buffer, Buffer] = {}  # a result -> the buffer whose memory it takes
    for position, step in enumerate(program.steps):
        if isinstance(step, Kernel) and not is_scatter(step):
            dying = [buffer for buffer in reads(step) if uses[buffer][-1] == position and buffer not in fixed]
            born = [b for b in writes(step) if uses[b][0] == position and b not in program.given | program.pieced]
            for result in born:
                if operand := next((buffer for buffer in dying if _is_aligned(step, buffer, result)), None):
                    dying.remove(operand)
                    homes[result] = homes.get(operand, operand)

    program.overwritten = program.spare.intersection(homes.values())
    program.steps = [with_buffers(step, homes) for step in program.steps]
    program.outputs = [_moved_output(item, homes, program) for item in program.outputs]


def _is_aligned(kernel: Kernel, operand: Buffer, result: Buffer) -> bool:
    """Whether each point reads one element of `operand`, the same that it writes of `result`."""
    (store,) = (store for store in kernel.stores if store.buffer is result)
    points = points_of(kernel.axes + kernel.reduction_axes)
    if operand.dtype != result.dtype or operand.device != result.device or operand in writes(kernel):
        return False
    loads = (load for load in loads_in(kernel) if load.buffer is operand)
    return operand.length == result.length == points and all(load.index is store.index for load in loads)


def _moved_output(item: object, homes: dict[Buffer, Buffer], program: Program) -> Any:
    if not isinstance(item, ProgramOutput) or item.view.buffer not in homes:
        return item
    view = with_buffers(item.view, homes)
    return ProgramOutput(view, item.is_base and (view.buffer not in program.spare or view in program.inputs))


def with_buffers(item: Any, renamed: dict[Buffer, Buffer]) -> Any:
    """A step, or a part of one, that uses the new buffers in place of the old."""
    if not renamed or isinstance(item, Step) and renamed.keys().isdisjoint(reads(item) + writes(item)):
        return item
    match item:
        case BufferView():
            return replace(item, buffer=renamed.get(item.buffer, item.buffer))
        case Kernel():
            rename = lambda load: Load(renamed.get(load.buffer, load.buffer), load.index, load.mask)
            kernel = Rewriter({}, rename, item.reduction_axes).kernel(item, item.axes)
            return replace(
                kernel, stores=tuple(replace(s, buffer=renamed.get(s.buffer, s.buffer)) for s in kernel.stores)
            )
        case Routine() | LibraryCall():
            return replace(item, **{f.name: with_buffers(getattr(item, f.name), renamed) for f in fields(item)})
        case dict():
            return {key: with_buffers(value, renamed) for key, value in item.items()}
        case list():
            return [with_buffers(part, renamed) for part in item]
        case tuple() if type(item) is tuple:
            return tuple(with_buffers(part, renamed) for part in item)
    return item
