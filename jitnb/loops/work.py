"""How much memory traffic and arithmetic a step stands for: the report's GB/s and GFLOP/s come from these."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitnb.loops import routines
from jitnb.loops.ir import Apply, Kernel, Load, Reduce, Size, Step, Store, loads_in, values_in
from jitnb.loops.program import LibraryCall, reads, writes
from jitnb.loops.sizes import Hints, estimate


def _count(sizes: Sequence[Size], hints: Hints) -> int:
    return math.prod(estimate(size, hints) for size in sizes)


def bytes_moved(step: Step, hints: Hints) -> int:
    touched = {buffer: estimate(buffer.length, hints) for buffer in reads(step) + writes(step)}
    if isinstance(step, Kernel):  # which may touch only part of a buffer
        reached = dict.fromkeys(touched, 0)
        accesses: list[Load | Store] = [*loads_in(step), *step.stores]
        for access in accesses:
            reached[access.buffer] += _count([axis.extent for axis in access.index.axes], hints)
        touched = {buffer: min(length, reached[buffer]) for buffer, length in touched.items()}
    return sum(length * buffer.dtype.itemsize for buffer, length in touched.items())


def flops(step: Step, hints: Hints) -> int:
    """Each primitive counts as one, and a multiply-add as two."""
    match step:
        case Kernel():
            counted = [value for value in values_in(step) if isinstance(value, Apply | Reduce)]
            terms = (value.value if isinstance(value, Reduce) else value for value in counted)
            return sum(_count([axis.extent for axis in value.axes], hints) for value in terms)
        case routines.Matmul():
            return 2 * _count((*step.out.shape, step.left.shape[-1]), hints)
        case routines.JointMatmul():
            return sum(flops(part, hints) for part in step.parts)
        case routines.Convolution():
            return 2 * _count(step.out.shape + step.weight.shape[1:], hints)
        case routines.ConvolutionImageGradient():
            return 2 * _count(step.gradient.shape + step.weight.shape[1:], hints)
        case routines.ConvolutionWeightGradient():
            return 2 * _count(step.gradient.shape + step.out.shape[1:], hints)
        case routines.Scan():
            return _count(step.out.shape, hints)
        case routines.Ranking():
            return _count(step.keys.shape, hints)
        case routines.Attention():
            return (2 if step.is_causal else 4) * _count((*step.query.shape, step.key.shape[2]), hints)
        case routines.AttentionGradient():
            return flops(step.forward, hints) * 5 // 2
    assert isinstance(step, LibraryCall | routines.Recurrence)
    return 0
