"""The driver of a `JointMatmul`. Threads share the columns of all the weights as if they lay side by side."""

from __future__ import annotations

import itertools

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.routines.dots import WIDTH, multiply_by_dots
from jitnb.backends.cpu.routines.operands import each_block, matrix_of, planned_threads, round_up
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import JointMatmul
from jitnb.loops.sizes import ceil_div


def is_worth_joining(step: JointMatmul) -> bool:
    """Whether each part would be done by dots, on several threads, and has so few rows that epilogues gain little."""
    if not all(isinstance(size, int) for view in step.operands for size in view.shape):
        return False
    left = step.parts[0].left
    is_dense = left.strides[2] == 1 and all(part.right.strides[1] == 1 for part in step.parts)
    return (
        is_dense and left.shape[0] == 1 and left.shape[1] <= tuning.DOTS_ROWS and _bytes(step) >= tuning.THREADED_WORK
    )


def _bytes(step: JointMatmul) -> int:
    return sum(part.right.shape[1] * part.right.shape[2] * part.right.buffer.dtype.itemsize for part in step.parts)


def emit_joint_matmul(b: StepBuilder, step: JointMatmul) -> None:
    _, rows, depth = step.parts[0].left.shape
    starts = [0, *itertools.accumulate(part.right.shape[2] for part in step.parts)]
    tasks = round_up(ceil_div(_bytes(step), tuning.DOTS_BYTES), planned_threads())
    with each_block(b, starts[-1], round_up(ceil_div(starts[-1], tasks), WIDTH), True) as (first, count, _):
        for part, (start, stop) in zip(step.parts, itertools.pairwise(starts)):
            column = b.maximum(first, start) - start
            columns = b.minimum(first + count, stop) - start - column
            left, right = (matrix_of(b, view, 0)._replace(half=part.half) for view in part.operands)
            with b.when(columns > 0):
                out = matrix_of(b, part.out, 0).at(0, column)
                multiply_by_dots(b, out, left, right.at(0, column), (rows, columns, depth))
