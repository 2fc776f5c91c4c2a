"""Handles a routine whose symbolic size, such as `n - 3`, is 0 at run time. Drivers assume positive sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from jitnb.backends.cpu.builder import Truth
from jitnb.backends.cpu.routines.epilogues import Epilogue
from jitnb.backends.cpu.routines.operands import Matrix, bytes_of, element_of
from jitnb.backends.cpu.routines.rows import fill
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.ir import BufferView, Size
from jitnb.loops.routines import Matmul, Routine


@contextmanager
def unless_empty(b: StepBuilder, routine: Routine) -> Iterator[None]:
    """Run the body only if every size is positive. Otherwise each element of a result is a sum of nothing."""
    results = [routine.out] if isinstance(routine, Matmul) else routine.results
    sizes = _symbolic_sizes([*routine.operands, *results])
    for is_usual in b.branches(_are_positive(b, sizes)):
        if is_usual:
            yield
            continue
        for result in results:
            own_sizes = _symbolic_sizes([result])
            if len(own_sizes) < len(sizes):  # or else it is empty too
                with b.when(_are_positive(b, own_sizes)):
                    _clear(b, routine, result)


def _symbolic_sizes(views: list[BufferView]) -> list[Size]:
    return list(dict.fromkeys(size for view in views for size in view.shape if not isinstance(size, int)))


def _are_positive(b: StepBuilder, sizes: list[Size]) -> Truth:
    return functools.reduce(operator.and_, (b.size(size) > 0 for size in sizes), True)


def _clear(b: StepBuilder, routine: Routine, result: BufferView) -> None:
    element, shape = element_of(result), [b.size(size) for size in result.shape]
    if not routine.results:  # one row of zeros serves the epilogue for all
        zeros = Matrix(b.scratch(shape[2] * bytes_of(element)), element, 0)
        fill(b, zeros, 1, shape[2])
        Epilogue(b, routine).run(zeros, 0, shape[0] * shape[1], 0, shape[2])
        return
    with ExitStack() as loops:
        indices = [loops.enter_context(b.loop(0, extent)) for extent in shape]
        position = sum(index * b.size(stride) for index, stride in zip(indices, result.strides))
        b.store(b.constant(0, element), b.pointer(result), position)
    columns = shape.pop(2 if isinstance(routine, Matmul) else 1)
    Epilogue(b, routine).run(Matrix(b.pointer(result), element, columns), 0, math.prod(shape), 0, columns)
