"""Chooses a kernel's axes: splits them to remove divisions, sorts them by stride, and merges neighbours.

For example, `a[i // 4] + b[i % 4]` for `i < 12` becomes `a[j] + b[k]` for `j < 3` and `k < 4`.
"""

from __future__ import annotations

from dataclasses import replace

from jitnb.loops import indexing, ir
from jitnb.loops.sizes import Hints, estimate, exact_quotient, points_of, surely_at_most, tidy
from jitnb.loops.values import Rewriter


def divisions_in(kernel: ir.Kernel) -> list[ir.Quotient | ir.Remainder]:
    atoms = (atom for index in ir.indices_in(kernel) for atom in indexing.atoms_in(index))
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, ir.Quotient | ir.Remainder)))


def without_divisions(kernel: ir.Kernel) -> ir.Kernel:
    """Turn an axis `i` that is used as `i // d` and `i % d` into two axes."""
    while cut := next(filter(None, map(_cut_for, divisions_in(kernel))), None):
        axis, outer_extent, inner_extent = cut
        parts = ir.Axis(f"{axis.name}o", outer_extent), ir.Axis(f"{axis.name}i", inner_extent)
        axes, reduction_axes = (
            tuple(part for old in group for part in (parts if old is axis else [old]))
            for group in (kernel.axes, kernel.reduction_axes)
        )
        whole = indexing.flatten(parts, [outer_extent, inner_extent])
        kernel = Rewriter({axis: whole}, None, reduction_axes).kernel(kernel, axes)
    return kernel


def _cut_for(division: ir.Quotient | ir.Remainder) -> tuple[ir.Axis, ir.Size, ir.Size] | None:
    for axis, coefficient in division.index.terms:
        if isinstance(axis, ir.Axis):
            inner = exact_quotient(division.divisor, coefficient if surely_at_most(0, coefficient) else -coefficient)
            outer = None if inner is None else exact_quotient(axis.extent, inner)
            if outer not in (None, 1) and inner != 1:
                return axis, outer, inner
    return None


def memory_steps(kernel: ir.Kernel, hints: Hints) -> dict[ir.Axis, int]:
    """How far each axis moves in the kernel's largest access."""
    loads = [load.index for load in ir.loads_in(kernel)]
    accesses = [*(store.index for store in kernel.stores), *loads]
    steps: dict[ir.Axis, int] = {}
    for atom, coefficient in max(accesses, key=lambda index: len(index.axes), default=indexing.ZERO).terms:
        for axis in ir.axes_of(atom):
            if atom is axis or axis not in steps:
                steps[axis] = abs(estimate(coefficient, hints))
    return steps


def in_memory_order(kernel: ir.Kernel, hints: Hints) -> ir.Kernel:
    if len(kernel.axes) < 2 and len(kernel.reduction_axes) < 2:
        return kernel
    steps = memory_steps(kernel, hints)
    axes, reduction_axes = (
        tuple(sorted(group, key=lambda axis: -steps.get(axis, 1 << 62)))
        for group in (kernel.axes, kernel.reduction_axes)
    )
    if reduction_axes == kernel.reduction_axes:
        return replace(kernel, axes=axes)
    return Rewriter({}, None, reduction_axes).kernel(kernel, axes)


def with_final_axes(kernel: ir.Kernel) -> ir.Kernel:
    """Merge neighbouring axes that every index walks as one, and name the axes `i0, i1, ...` and `r0, r1, ...`."""
    indices = ir.indices_in(kernel) + [division.index for division in divisions_in(kernel)]
    tables = [dict(index.terms) for index in indices]

    def run_together(outer: ir.Axis, inner: ir.Axis) -> bool:
        collide_alike = all((outer in store.collides) == (inner in store.collides) for store in kernel.stores)
        return collide_alike and all(t.get(outer, 0) == tidy(t.get(inner, 0) * inner.extent) for t in tables)

    moves: dict[ir.Axis, ir.Index] = {}
    renamed = []
    for letter, group in (("i", kernel.axes), ("r", kernel.reduction_axes)):
        runs: list[list[ir.Axis]] = []
        for axis in group:
            if runs and run_together(runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        renamed.append(tuple(ir.Axis(f"{letter}{n}", points_of(run)) for n, run in enumerate(runs)))
        for run, merged in zip(runs, renamed[-1]):
            # Each index is a multiple of the run's flat position, so its last axis can stand for all of it.
            moves |= dict.fromkeys(run[:-1], indexing.ZERO) | {run[-1]: indexing.index_of(merged)}
    return Rewriter(moves, None, renamed[1]).kernel(kernel, renamed[0])
