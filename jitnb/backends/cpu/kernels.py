"""The parts of a kernel in; the body of its `step` function out."""

from __future__ import annotations

from jitnb.backends.cpu.builder import I8, Integer, ceil_div
from jitnb.backends.cpu.nest import Nest
from jitnb.backends.cpu.parts import Parts
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.ir import Buffer


def emit_kernel(b: StepBuilder, parts: Parts) -> None:
    nests = [Nest(b, *nest) for nest in parts.nests]

    # Scratch memory holds each thread's kept values, and then the buffers that the parts hand to each other.
    keeping = [nest for nest in nests if nest.schedule.kept]
    needed: Integer = sum(b.threads * nest.kept_bytes() for nest in keeping)
    offsets: dict[Buffer, Integer] = {}
    for buffer in parts.buffers:
        offsets[buffer] = needed
        needed += ceil_div(b.size(buffer.length) * buffer.dtype.itemsize, 64) * 64
    scratch = b.scratch(needed) if parts.buffers or keeping else None
    working = {buffer: b.offset(scratch, I8, offset) for buffer, offset in offsets.items() if scratch is not None}

    for nest in nests:
        nest.emit(lambda buffer: working[buffer] if buffer in working else b.pointer(buffer), scratch)
