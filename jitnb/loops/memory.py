"""Plans memory: cuts the steps into runs, and places the buffers that only one run uses in its *arena*.

The arena is one block of memory that is reused from call to call. In a chain `a -> b -> c -> d` of kernels, `a` is
dead when `c` is written, so the two get the same offset.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from jitnb.deferred import sympy
from jitnb.loops import indexing, ir
from jitnb.loops.cutting import Lifetime, choose_cuts
from jitnb.loops.program import LibraryCall, Program, reads, writes
from jitnb.loops.routines import Routine
from jitnb.loops.sizes import at_least_both, exact_quotient, points_of, product, surely_at_most, tidy
from jitnb.loops.symbols import Symbols
from jitnb.loops.target import MOST_POINTS, Run
from jitnb.torch_private import sympy_functions

_ALIGNMENT = 64


def plan(program: Program) -> list[Run | LibraryCall]:
    touched = {step: list(dict.fromkeys(reads(step) + writes(step))) for step in program.steps}
    stretches = [program.steps[a:b] for a, b in itertools.pairwise([*_cuts(program, touched), len(program.steps)])]
    shared, seen = program.given | program.returned, set[ir.Buffer]()
    for steps in stretches:
        used = {buffer for step in steps for buffer in touched[step]}
        shared |= used & seen
        seen |= used
    return [
        steps[0] if isinstance(steps[0], LibraryCall) else _run(steps, touched, shared, program) for steps in stretches
    ]


def _cuts(program: Program, touched: dict[ir.Step, list[ir.Buffer]]) -> list[int]:
    """A library call stands alone, a run has one device, and memory may call for more cuts."""
    places = [step if isinstance(step, LibraryCall) else [b.device for b in used[:1]] for step, used in touched.items()]
    forced = {position for position, place in enumerate(places) if not position or place != places[position - 1]}
    if program.eager_peak is None:
        return sorted(forced)
    given, returned = program.given, program.returned
    callers = program.callers
    lifetimes = [
        Lifetime(
            program.symbols.estimate(buffer.length) * buffer.dtype.itemsize,
            -1 if buffer in given else steps.start,
            len(places) if buffer in returned else steps[-1],
        )
        for buffer, steps in _lifetimes(list(touched.values())).items()
        if buffer not in callers
    ]
    return choose_cuts(lifetimes, len(places), forced, program.eager_peak)


def _lifetimes(uses: list[list[ir.Buffer]]) -> dict[ir.Buffer, range]:
    lifetimes: dict[ir.Buffer, range] = {}
    for position, buffers in enumerate(uses):
        for buffer in buffers:
            lifetimes[buffer] = range(lifetimes[buffer].start if buffer in lifetimes else position, position + 1)
    return lifetimes


def _run(steps: list, touched: dict[ir.Step, list[ir.Buffer]], shared: set[ir.Buffer], program: Program) -> Run:
    tensors = dict.fromkeys(buffer for step in steps for buffer in touched[step] if buffer in shared)
    arena, arena_bytes = _arena([[b for b in touched[step] if b not in shared] for step in steps], program.symbols)
    sizes = [arena_bytes, *arena.values(), *(size for step in steps for size in _sizes_in(step))]
    found = {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}
    ordered = sorted(found, key=str)
    integers, floats = (tuple(s for s in ordered if bool(s.is_integer) == kind) for kind in (True, False))
    counts = dict.fromkeys(count for step in steps for count in _counts_in(step))
    doubtful = tuple(count for count in counts if not isinstance(count, int) or count >= MOST_POINTS)
    callers = program.callers
    indivisible = frozenset(step for step in steps if not callers.isdisjoint(writes(step)))
    return Run(tuple(steps), tuple(tensors), integers, floats, arena, arena_bytes, doubtful, indivisible)


def _counts_in(step: ir.Kernel | Routine) -> list[ir.Size]:
    if isinstance(step, Routine):
        return [product(view.shape) for view in step.operands + step.results]
    return [points_of(step.axes + step.reduction_axes)]


def _sizes_in(step: ir.Kernel | Routine) -> Iterator[ir.Size]:
    if isinstance(step, Routine):
        for view in step.operands + step.results:
            yield from (*view.shape, *view.strides, view.offset)
        yield from _sizes_in(step.epilogue) if step.epilogue else ()
        return
    yield from (axis.extent for axis in step.axes + step.reduction_axes)
    yield from (value.symbol for value in ir.values_in(step) if isinstance(value, ir.FloatInput))
    for index in ir.indices_in(step):
        divisions = [atom for atom in indexing.atoms_in(index) if not isinstance(atom, ir.Axis | ir.Lookup)]
        yield from (division.divisor for division in divisions)
        for part in (index, *(division.index for division in divisions)):
            yield from (part.offset, *(coefficient for _, coefficient in part.terms))


def _arena(uses: list[list[ir.Buffer]], symbols: Symbols) -> tuple[dict[ir.Buffer, ir.Size], ir.Size]:
    """Largest first, each buffer takes the lowest gap among those that are alive at the same time."""
    lifetimes = _lifetimes(uses)
    sizes = {buffer: _padded_bytes(buffer, symbols) for buffer in lifetimes}
    taken: list[list[tuple[ir.Size, ir.Size]]] = [
        [] for _ in uses
    ]  # at each step, the (start, end) of each stretch in use
    offsets: dict[ir.Buffer, ir.Size] = {}
    total: ir.Size = 0
    for buffer in sorted(sizes, key=lambda buffer: -symbols.estimate(sizes[buffer])):
        others = dict.fromkeys(stretch for position in lifetimes[buffer] for stretch in taken[position])
        start = offsets[buffer] = _lowest_gap(sorted(others, key=lambda s: symbols.estimate(s[0])), sizes[buffer])
        end = tidy(start + sizes[buffer])
        total = at_least_both(total, end)
        for position in lifetimes[buffer]:
            taken[position].append((start, end))
    return offsets, total


def _lowest_gap(stretches: list[tuple[ir.Size, ir.Size]], size: ir.Size) -> ir.Size:
    """`stretches` are sorted by the first call's sizes, but the gap must be large enough at all sizes."""
    start: ir.Size = 0
    for position, (_, end) in enumerate(stretches):
        if all(surely_at_most(start + size, later) for later, _ in stretches[position:]):
            break
        start = at_least_both(start, end)
    return start


def _padded_bytes(buffer: ir.Buffer, symbols: Symbols) -> ir.Size:
    size = tidy(buffer.length * buffer.dtype.itemsize)
    if isinstance(size, int):
        return -(-size // _ALIGNMENT) * _ALIGNMENT
    if exact_quotient(size, _ALIGNMENT) is not None:
        return size
    lines = sympy_functions.FloorDiv(size + _ALIGNMENT - 1, sympy.Integer(_ALIGNMENT))
    return tidy(symbols.polynomial(lines) * _ALIGNMENT)
