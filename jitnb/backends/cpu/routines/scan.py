"""The driver of a `Scan`. Lanes are independent columns, so each column is summed in eager's order."""

from __future__ import annotations

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import F64, Register, Type
from jitnb.backends.cpu.routines.operands import (
    call_leaf,
    each_task,
    element_of,
    even_block,
    matrix_of,
    planned_threads,
    unravel,
)
from jitnb.backends.cpu.routines.rows import vectors_of
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import Scan
from jitnb.loops.sizes import ceil_div

_LANES = 16
_WIDEST = 1024  # columns in one task, whose running results stay in the L1 cache


def emit_scan(b: StepBuilder, step: Scan) -> None:
    batches, rows, columns = map(b.size, step.out.shape)
    shares = ceil_div(planned_threads(), batches)
    width = even_block(columns, b.minimum(ceil_div(columns, shares), _WIDEST), _LANES)
    parts = ceil_div(columns, width)
    with each_task(b, batches * parts, batches * rows * columns >= tuning.THREADED_COPY) as (task, _):
        batch, part = unravel(task, parts)
        source, out = (matrix_of(b, view, batch).at(0, part * width).pointer for view in (step.source, step.out))
        sizes = rows, b.minimum(columns - part * width, width), columns
        call_leaf(b, _scan, (element_of(step.out), step.op), source, out, *sizes)
        b.count_leaf()


def _scan(b: StepBuilder, element: Type, op: str, *parameters: Register) -> None:
    source, out, rows, columns, stride = parameters
    wide = (F64 if element.is_float else element).vector(_LANES)  # eager's running results are float64 too
    running = b.stack(wide.scalar, _WIDEST)
    with b.loop(0, columns, _LANES) as column:
        b.store(b.constant(op == "prod", wide), running, column)
    with b.loop(0, rows) as row:
        for column, mask in vectors_of(b, columns, _LANES):
            term = b.convert("fpext", b.load(element.vector(_LANES), source, row * stride + column, mask), wide)
            earlier = b.load(wide, running, column)
            b.store(result := earlier * term if op == "prod" else earlier + term, running, column)
            b.store(b.convert("fptrunc", result, element), out, row * stride + column, mask)
