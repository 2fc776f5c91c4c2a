"""Checks that a program keeps the loop IR's rules. A broken rule is a bug in an earlier pass, caught before it can
become machine code that reads or writes the wrong memory.
"""

from __future__ import annotations

import torch

from jitnb.loops import indexing
from jitnb.loops.ir import Apply, Buffer, Index, Kernel, Load, Reduce, values_in
from jitnb.loops.program import Program, reads, writes
from jitnb.loops.routines import Routine
from jitnb.loops.sizes import surely_at_most
from jitnb.loops.values import is_well_typed


class InvalidProgram(AssertionError):
    pass


def verify(program: Program) -> None:
    ready = set(program.given)
    for step in program.steps:
        if missing := [buffer.name for buffer in reads(step) if buffer not in ready]:
            raise InvalidProgram(f"{step.name} reads {', '.join(missing)} before anything writes it")
        ready.update(writes(step))
        kernel = step.epilogue if isinstance(step, Routine) else step
        if isinstance(kernel, Kernel) and (fault := _fault_in(kernel)):
            raise InvalidProgram(f"{step.name} {fault}")
    if missing := [buffer.name for buffer in program.returned - ready]:
        raise InvalidProgram(f"nothing writes the results {', '.join(missing)}")


def _fault_in(kernel: Kernel) -> str | None:
    axes = frozenset(kernel.axes + kernel.reduction_axes)
    for value in values_in(kernel):
        if not value.axes <= axes or (isinstance(value, Reduce) and value.over != kernel.reduction_axes):
            return "uses an axis that it does not have"
        if isinstance(value, Apply) and not is_well_typed(value):
            return f"applies {value.op} to {[arg.dtype for arg in value.args]}"
        if isinstance(value, Load) and value.mask is None and _leaves(value.index, value.buffer):
            return f"reads outside {value.buffer.name}"
    for store in kernel.stores:
        if store.value.dtype != store.buffer.dtype or not store.index.axes <= axes:
            return f"stores the wrong type, or along the wrong axes, to {store.buffer.name}"
        if store.mask is None and _leaves(store.index, store.buffer):
            return f"writes outside {store.buffer.name}"
    return "checks something that is not a bool" if any(c.dtype != torch.bool for c in kernel.checks) else None


def _leaves(index: Index, buffer: Buffer) -> bool:
    """Whether a strided access certainly goes outside the buffer."""
    if indexing.strides_of(index) is None:
        return False
    low, high = indexing.lower_bound(index), indexing.upper_bound(index)
    return (isinstance(low, int) and low < 0) or (high is not None and surely_at_most(buffer.length, high))
