"""A kernel of the loop IR in; the body of its `step` function out."""

from __future__ import annotations

from jitnb.backends.cpu.builder import I8, Integer
from jitnb.backends.cpu.nest import Nest
from jitnb.backends.cpu.schedule import Schedule
from jitnb.backends.cpu.splitting import split_reduction
from jitnb.backends.cpu.step import StepBuilder
from jitnb.backends.cpu.sweeps import ceil_divide
from jitnb.loops.ir import Buffer, Kernel


def emit_kernel(b: StepBuilder, kernel: Kernel, schedule: Schedule) -> None:
    parts, buffers = (
        split_reduction(kernel, schedule, b.machine, b.hints) if schedule.chunks else ([(kernel, schedule)], [])
    )
    nests = [Nest(b, *part) for part in parts]

    # Scratch memory holds the buffers of a split reduction, or else each thread's kept values.
    offsets: dict[Buffer, Integer] = {}
    needed: Integer = b.threads * nests[0].kept_bytes() if nests[0].schedule.kept else 0
    for buffer in buffers:
        offsets[buffer] = needed
        needed += ceil_divide(b.size(buffer.length) * buffer.dtype.itemsize, 64) * 64
    scratch = b.scratch(needed) if buffers or nests[0].schedule.kept else None
    working = {buffer: b.offset(scratch, I8, offset) for buffer, offset in offsets.items() if scratch is not None}

    for nest in nests:
        nest.emit(lambda buffer: working[buffer] if buffer in working else b.pointer(buffer), scratch)
