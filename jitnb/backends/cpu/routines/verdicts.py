"""Decides whether a routine is computed by our code or by ATen.

The two round differently, so the choice follows from the routine and the processor alone, and never from a clock.
"""

from __future__ import annotations

import os

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.machine import Processor
from jitnb.backends.cpu.openmp import is_outnumbered
from jitnb.backends.cpu.routines.geometry import AnyConvolution, stencil_of, tensors_of
from jitnb.backends.cpu.routines.joint import is_worth_joining
from jitnb.loops import work
from jitnb.loops.routines import Attention, JointMatmul, Matmul, Ranking, Routine, Scan
from jitnb.loops.sizes import Hints, estimate

_LEAST_EFFORT = 1 << 23  # below this, ATen could gain little more than it costs to call
_LARGE_SIDE = 512  # with three such sizes, an epilogue saves only a few hundredths of a product's time


def is_implemented(routine: Routine, hints: Hints, machine: Processor) -> bool:
    if isinstance(routine, Scan | Ranking):  # ATen takes one element at a time
        return True
    if isinstance(routine, JointMatmul):
        return is_worth_joining(routine)
    is_float = routine.results[0].buffer.dtype.is_floating_point
    if not is_float or (isinstance(routine, AnyConvolution) and not _fits(routine)):
        return False
    if is_outnumbered() or _aten_may_be_faster(routine, hints, machine):
        return _effort(routine, hints) < _LEAST_EFFORT
    return True


def _aten_may_be_faster(routine: Routine, hints: Hints, machine: Processor) -> bool:
    """Our routines are tuned on AMD's Zen. MKL is tuned for Intel's cores, and ARM's may have a matrix unit."""
    if os.environ.get("JITNB_RACE") == "0":
        return False
    if routine.half:  # without instructions for it, ATen takes several times as long as for float32
        return machine.multiplies(routine.half) and not _waits_for_memory(routine, hints)
    if machine.cpu.startswith("znver"):
        return False
    if not machine.is_x86:
        return True
    sides = (*routine.left.shape[1:], routine.out.shape[2]) if isinstance(routine, Matmul) else (0,)
    return min(estimate(side, hints) for side in sides) >= _LARGE_SIDE


def _waits_for_memory(routine: Routine, hints: Hints) -> bool:
    """As in decoding, where faster arithmetic would gain nothing."""
    rows = routine.left.shape[1] if isinstance(routine, Matmul) else routine.operands[0].shape[2]
    return isinstance(routine, Matmul | Attention) and estimate(rows, hints) <= tuning.DOTS_ROWS


def _effort(routine: Routine, hints: Hints) -> int:
    """Its time in multiply-adds. Fetching a byte from memory counts as 16 of them."""
    return max(work.flops(routine, hints) // 2, 16 * work.bytes_moved(routine, hints))


def _fits(step: AnyConvolution) -> bool:
    """Leaves are specialised to the weight's shape, and a depthwise one is 2-d and unrolls a row of taps."""
    weight = tensors_of(step)[1]
    if not all(isinstance(size, int) for size in (*weight.shape, *weight.strides)):
        return False
    stencil = stencil_of(step)
    return not (
        stencil.inputs == stencil.outputs == 1 and (len(stencil.size) > 2 or stencil.size[1] > tuning.WIDEST_DEPTHWISE)
    )
