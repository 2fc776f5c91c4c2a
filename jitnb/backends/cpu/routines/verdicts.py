"""A routine and a machine in; whether it is ours to compute or ATen's, out.

The verdict comes from rules, not from a race: the same program then gives the same bits on every run, and a busy
machine cannot mislead it. Rules suffice because the tiles run near the limit of the vector units. A library is ahead
only where it has units that we do not use, or where our lanes would be mostly idle.
"""

from __future__ import annotations

import math

import torch

from jitnb.backends.cpu.machine import Machine
from jitnb.backends.cpu.routines.geometry import AnyConvolution, stencil_of, tensors_of
from jitnb.backends.cpu.step import hint
from jitnb.loops.routines import Matmul, Routine, results_of
from jitnb.loops.target import Hints


def accepts(routine: Routine, hints: Hints, machine: Machine) -> bool:
    if results_of(routine)[0].buffer.dtype not in (torch.float32, torch.float64):
        return False
    if isinstance(routine, Matmul):
        sizes = [hint(size, hints) for size in (*routine.left.shape[1:], routine.out.shape[2])]
        return min(sizes) < 16 or math.prod(sizes) < _work_that_repays_a_library(machine)
    return not isinstance(routine, AnyConvolution) or _fills_lanes(routine, hints)


def _work_that_repays_a_library(machine: Machine) -> float:
    """In multiply-adds. Below this, a fused epilogue and a cheap call outweigh what the library gains."""
    has_matrix_unit = "apple" in machine.triple and not machine.is_x86  # which only Accelerate can use
    has_wider_vectors = "avx" in machine.features and machine.vector_bytes == 16
    if has_matrix_unit or has_wider_vectors:
        return 1 << 19
    # MKL is tuned for the caches of each Intel processor, and is far below the limit on AMD's.
    return math.inf if machine.cpu.startswith("znver") else 1 << 31


def _fills_lanes(step: AnyConvolution, hints: Hints) -> bool:
    """Lanes are channels, of which one group may have too few."""
    _, weight, result = tensors_of(step)
    if not all(isinstance(size, int) for size in (*weight.shape, *weight.strides)):
        return False
    stencil = stencil_of(step)
    groups, length = stencil.window.groups, stencil.taps * stencil.inputs
    is_small = math.prod(hint(size, hints) for size in result.shape) * length < 1 << 15
    is_depthwise = stencil.inputs == stencil.outputs == 1
    if is_depthwise and stencil.size[1] > 32:  # a row of taps is unrolled
        return False
    if is_small or stencil.element.bits == 64:  # ATen has no tuned convolution in float64
        return True
    if is_depthwise:
        return groups >= 8
    if groups > 1:
        return stencil.outputs >= 16
    return stencil.outputs >= 6 or stencil.taps == 1
