"""Picks the steps of a program that LLVM need not optimise, which then compile four times as fast.

In a model whose time goes to matmuls, that is most of them. A routine's leaves are always optimised.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.costs import access_cost, operation_cost
from jitnb.backends.cpu.machine import Processor
from jitnb.loops import work
from jitnb.loops.ir import Kernel, Load, Reduce, Store, values_in
from jitnb.loops.routines import Matmul, Routine
from jitnb.loops.sizes import Hints, estimate, product


def not_worth_optimising(steps: Sequence[Kernel | Routine], machine: Processor, hints: Hints) -> set[Kernel | Routine]:
    """The cheapest steps, whose own code together takes a tiny share of the time, now and at much larger sizes."""
    if not machine.is_x86 or machine.has_avx512:  # unoptimised code has only been run with SSE and AVX2
        return set()
    shares, lanes = dict.fromkeys(steps, 0.0), machine.vector_bytes // 4
    for sizes in (hints, {symbol: size * tuning.GROWTH for symbol, size in hints.items()}) if hints else (hints,):
        costs = {step: _own_cost(step, lanes, sizes) + tuning.STEP_START for step in steps}
        whole = sum(_least_cost(step, lanes, sizes) if isinstance(step, Routine) else costs[step] for step in steps)
        for step in steps:
            shares[step] = max(shares[step], costs[step] / max(whole, 1))
    chosen, total = set(), 0.0
    for step in sorted(steps, key=shares.__getitem__):
        if (total := total + shares[step]) <= tuning.UNOPTIMISED_SHARE:
            chosen.add(step)
    return chosen


def makes_long_calls(step: Kernel | Routine, hints: Hints) -> bool:
    """Whether it is a routine whose driver takes next to none of its time."""
    return isinstance(step, Matmul) and estimate(product(step.right.shape[1:]), hints) >= tuning.LONG_CALLS


def _least_cost(routine: Routine, lanes: int, sizes: Hints) -> float:
    """No routine is faster than its multiply-adds, or than reading its operands."""
    return max(
        work.flops(routine, sizes) / (2 * lanes), work.bytes_moved(routine, sizes) / tuning.BYTES_PER_INSTRUCTION
    )


def _own_cost(step: Kernel | Routine, lanes: int, sizes: Hints) -> float:
    """The instructions that run in the step's own module, and not in leaves."""
    if isinstance(step, Routine):
        if not makes_long_calls(step, sizes):
            return math.inf
        return _own_cost(step.epilogue, lanes, sizes) if step.epilogue else 0.0
    extents = {axis: max(estimate(axis.extent, sizes), 1) for axis in (*step.axes, *step.reduction_axes)}
    values = values_in(step)
    accesses: list[Load | Store] = [*(value for value in values if isinstance(value, Load)), *step.stores]
    arithmetic = sum(map(operation_cost, values)) + tuning.LOOP_TURN * (1 + any(type(x) is Reduce for x in values))
    colliding = frozenset().union(*(store.collides for store in step.stores))
    per_point: list[float] = [arithmetic + tuning.PLAIN_ACCESS * len(accesses)]
    per_point += [
        (arithmetic + sum(access_cost(access, axis, lanes, sizes) for access in accesses)) / min(extent, lanes)
        for axis, extent in extents.items()
        if axis not in colliding
    ]
    return min(per_point) * math.prod(extents.values())
