"""Removes unused steps and needless copies from a program, before fusion."""

from __future__ import annotations

from jitnb.loops.ir import Buffer, Kernel, Load, Step
from jitnb.loops.program import LibraryCall, Program, reads, writes
from jitnb.loops.reuse import with_buffers
from jitnb.loops.sizes import points_of


def drop_dead_steps(program: Program) -> None:
    needed = program.returned | program.given
    kept = []
    for step in reversed(program.steps):
        if _must_run(step) or needed.intersection(writes(step)):
            kept.append(step)
            needed.update(reads(step))
    program.steps = kept[::-1]


def _must_run(step: Step) -> bool:
    if isinstance(step, LibraryCall):
        return step.is_ordered or step.is_needed
    return isinstance(step, Kernel) and bool(step.checks)


def copy_in_place(program: Program) -> None:
    """Where a tensor is copied only to have part of the copy overwritten, and is never read again, overwrite it.

    Without this, filling a tensor row by row would copy all of it for each row.
    """
    last_use: dict[Buffer, int] = {}
    writers: dict[Buffer, list[int]] = {}
    fixed = program.returned | program.given | program.pieced
    for position, step in enumerate(program.steps):
        for buffer in (*reads(step), *writes(step)):
            last_use[buffer] = position
            if not isinstance(step, Kernel):
                fixed.add(buffer)
        for buffer in writes(step):
            writers.setdefault(buffer, []).append(position)
    # The older buffer takes the name of the newer, which may be an output.
    renamed: dict[Buffer, Buffer] = {}
    kept = []
    for position, step in reversed(list(enumerate(program.steps))):
        old, new = _whole_copy(step) or (None, None)
        is_overwritten = new is not None and writers[new][0] == position and len(writers[new]) > 1
        if old and new and is_overwritten and last_use[old] == position and old not in fixed:
            renamed[old] = renamed.get(new, new)
        else:
            kept.append(with_buffers(step, renamed) if isinstance(step, Kernel) else step)
    program.steps = kept[::-1]


def write_back_changes_only(program: Program) -> None:
    """Where an input's new value is a copy of it with parts overwritten, overwrite those parts of the input itself.

    Without this, setting one row of a large cache would copy all of it, twice.
    """
    given, steps = program.given, program.steps
    writers: dict[Buffer, list[int]] = {}
    for position, step in enumerate(steps):
        for buffer in writes(step):
            writers.setdefault(buffer, []).append(position)

    def can_wait(position: int) -> bool:
        """Whether all that the step reads is the same at the end of the program."""
        sources = set(reads(steps[position])).difference(writes(steps[position]))
        return all(writers.get(buffer, [0])[-1] <= position for buffer in sources)

    program.steps = []
    for step in steps:
        new, place = _whole_copy(step) or (None, None)
        history = writers.get(new, []) if new and place in given else []
        if (
            new
            and place
            and history
            and _whole_copy(steps[history[0]]) == (place, new)
            and all(map(can_wait, history[1:]))
        ):
            changes = (steps[position] for position in history[1:])
            program.steps += [with_buffers(change, {new: place}) for change in changes if isinstance(change, Kernel)]
        else:
            program.steps.append(step)


def _whole_copy(step: Step) -> tuple[Buffer, Buffer] | None:
    if not isinstance(step, Kernel) or len(step.stores) != 1:
        return None
    store, source = step.stores[0], step.stores[0].value
    if not isinstance(source, Load) or source.index is not store.index or source.mask or store.mask or store.accumulate:
        return None
    is_whole = source.buffer.length == store.buffer.length == points_of(step.axes)
    return (source.buffer, store.buffer) if is_whole else None
