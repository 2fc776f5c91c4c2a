"""A fused program in; its steps cut into runs, and a place for each buffer that never leaves its run, out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import sympy

from jitnb.loops import indexing
from jitnb.loops.arranging import indices_in
from jitnb.loops.ir import Axis, Buffer, Kernel, Lookup, Number, Size, Step, all_values, roots_of
from jitnb.loops.program import LibraryCall, Program, reads, writes
from jitnb.loops.routines import Routine, operands_of, results_of
from jitnb.loops.sizes import exact_quotient, surely_at_most, tidy
from jitnb.loops.symbols import Symbols
from jitnb.loops.target import Run
from jitnb.torch_private import sympy_functions

_ALIGNMENT = 64


def plan(program: Program) -> list[Run | LibraryCall]:
    touched = {step: list(dict.fromkeys(reads(step) + writes(step))) for step in program.steps}
    place_of = lambda step: step if isinstance(step, LibraryCall) else touched[step] and touched[step][0].device
    stretches = [list(steps) for _, steps in itertools.groupby(program.steps, place_of)]
    shared, seen = program.given | program.returned, set[Buffer]()
    for steps in stretches:
        used = {buffer for step in steps for buffer in touched[step]}
        shared |= used & seen
        seen |= used
    return [
        steps[0] if isinstance(steps[0], LibraryCall) else _run(steps, touched, shared, program.symbols)
        for steps in stretches
    ]


def _run(steps: list, touched: dict[Step, list[Buffer]], shared: set[Buffer], symbols: Symbols) -> Run:
    tensors = dict.fromkeys(buffer for step in steps for buffer in touched[step] if buffer in shared)
    arena, arena_bytes = _arena([[b for b in touched[step] if b not in shared] for step in steps], symbols)
    sizes = [arena_bytes, *arena.values(), *(size for step in steps for size in _sizes_in(step))]
    found = {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}
    ordered = sorted(found, key=str)
    integers, floats = (tuple(s for s in ordered if bool(s.is_integer) == kind) for kind in (True, False))
    return Run(tuple(steps), tuple(tensors), integers, floats, arena, arena_bytes)


def _sizes_in(step: Kernel | Routine) -> Iterator[Size]:
    if isinstance(step, Routine):
        for view in operands_of(step) + results_of(step):
            yield from (*view.shape, *view.strides, view.offset)
        yield from _sizes_in(step.epilogue) if step.epilogue else ()
        return
    yield from (axis.extent for axis in step.axes + step.reduction_axes)
    yield from (value.symbol for value in all_values(roots_of(step)) if isinstance(value, Number))
    for index in indices_in(step):
        divisions = [atom for atom in indexing.atoms_in(index) if not isinstance(atom, Axis | Lookup)]
        yield from (division.divisor for division in divisions)
        for part in (index, *(division.index for division in divisions)):
            yield from (part.offset, *(coefficient for _, coefficient in part.terms))


@dataclass(eq=False)
class _Slot:
    """A stretch of the arena that holds one buffer after another."""

    bytes: Size


def _arena(uses: list[list[Buffer]], symbols: Symbols) -> tuple[dict[Buffer, Size], Size]:
    """Slots rather than raw offsets, since symbolic sizes can be compared only with their like."""
    last_use = {buffer: position for position, buffers in enumerate(uses) for buffer in buffers}
    slot_of: dict[Buffer, _Slot] = {}
    free: list[_Slot] = []
    for position, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in slot_of:
                slot_of[buffer] = _take_slot(free, _padded_bytes(buffer, symbols), symbols)
        free += [slot_of[buffer] for buffer in buffers if last_use[buffer] == position]
    offsets: dict[_Slot, Size] = {}
    total: Size = 0
    for slot in dict.fromkeys(slot_of.values()):
        offsets[slot], total = total, tidy(total + slot.bytes)
    return {buffer: offsets[slot] for buffer, slot in slot_of.items()}, total


def _take_slot(free: list[_Slot], needed: Size, symbols: Symbols) -> _Slot:
    """The free slot nearest in size, and of those the last freed, which is likeliest to be in cache."""
    wanted = max(1, symbols.estimate(needed))
    misfit = lambda slot: max(symbols.estimate(slot.bytes) / wanted, wanted / max(1, symbols.estimate(slot.bytes)))
    for slot in sorted(reversed(free), key=misfit):
        is_large_enough = surely_at_most(needed, slot.bytes)
        if misfit(slot) <= 8 and (is_large_enough or surely_at_most(slot.bytes, needed)):
            slot.bytes = slot.bytes if is_large_enough else needed
            free.remove(slot)
            return slot
    return _Slot(needed)


def _padded_bytes(buffer: Buffer, symbols: Symbols) -> Size:
    size = tidy(buffer.length * buffer.dtype.itemsize)
    if isinstance(size, int):
        return -(-size // _ALIGNMENT) * _ALIGNMENT
    if exact_quotient(size, _ALIGNMENT) is not None:
        return size
    lines = sympy_functions.FloorDiv(size + _ALIGNMENT - 1, sympy.Integer(_ALIGNMENT))
    return tidy(symbols.polynomial(lines) * _ALIGNMENT)
