"""The driver of a `Scan`. Each column is summed in eager's order, and several columns side by side."""

from __future__ import annotations

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import F64, Register, Type
from jitnb.backends.cpu.routines.formats import Format
from jitnb.backends.cpu.routines.operands import (
    call_leaf,
    each_block,
    each_task,
    even_block,
    is_constant,
    matrix_of,
    round_up,
    unravel,
)
from jitnb.backends.cpu.routines.rows import vectors_of
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import Scan
from jitnb.loops.sizes import ceil_div

_LANES = 16
_WIDEST = 1024  # columns in one task, whose running results stay in the L1 cache
_SHARED_ROW = 8 * _WIDEST  # threads that share a shorter row fetch ahead into the lines that the next one writes
_CHAINS = 4  # columns that are too few for a vector take turns, since each addition must wait for the one before


def emit_scan(b: StepBuilder, step: Scan) -> None:
    batches, rows, columns = map(b.size, step.out.shape)
    format, is_threaded = matrix_of(b, step.out).format, batches * rows * columns >= tuning.THREADED_COPY
    if b.hint(step.out.shape[2]) < _LANES // 2:
        size, chains = round_up(ceil_div(tuning.THREADED_COPY, rows), _CHAINS), batches * columns
        at_once = min(b.hint(step.out.shape[0] * step.out.shape[2]), _CHAINS) or 1
        settings = format, step.op, at_once, is_constant(columns, 1)
        with each_block(b, chains, size, is_threaded) as (first, count, _):
            places = b.pointer(step.source), b.pointer(step.out)
            call_leaf(b, _scan_chains, settings, *places, rows, columns, first, first + count)
            b.count_leaf()
        return
    width = even_block(columns, _WIDEST, _LANES)
    parts = ceil_div(columns, width)
    with each_task(b, batches * parts, is_threaded & ((batches > 1) | (columns >= _SHARED_ROW))) as (task, _):
        batch, part = unravel(task, parts)
        source, out = (matrix_of(b, view, batch).at(0, part * width).pointer for view in (step.source, step.out))
        sizes = rows, b.minimum(columns - part * width, width), columns
        call_leaf(b, _scan, (format, step.op), source, out, *sizes)
        b.count_leaf()


def _running_type(format: Format) -> Type:
    """As in eager: float32 for half types, and float64 for other floats."""
    return F64 if format.element.is_float else format.wide


def _advanced(b: StepBuilder, op: str, earlier: Register, term: Register) -> Register:
    term = b.convert("fpext", term, earlier.type)
    return earlier * term if op == "prod" else earlier + term


def _scan(b: StepBuilder, format: Format, op: str, *parameters: Register) -> None:
    source, out, rows, columns, stride = parameters
    wide = _running_type(format).vector(_LANES)
    running = b.stack(wide.scalar, _WIDEST)
    with b.loop(0, columns, _LANES) as column:
        b.store(b.constant(op == "prod", wide), running, column)
    with b.loop(0, rows) as row:
        for column, mask in vectors_of(b, columns, _LANES):
            term = format.load(_LANES, source, row * stride + column, mask)
            b.store(result := _advanced(b, op, b.load(wide, running, column), term), running, column)
            format.store(b.convert("fptrunc", result, format.wide), out, row * stride + column, mask)


def _scan_chains(
    b: StepBuilder, format: Format, op: str, count: int, is_innermost: bool, *parameters: Register
) -> None:
    """Columns are numbered through all the batches. Those past `stop` repeat the last one."""
    source, out, rows, width, start, stop = parameters
    columns = 1 if is_innermost else width  # which saves a division for each
    with b.loop(start, stop, count) as first:
        places = [unravel(b.minimum(first + chain, stop - 1), columns) for chain in range(count)]
        tops = [batch * rows * columns + column for batch, column in places]
        results = [b.variable(op == "prod", _running_type(format)) for _ in tops]
        with b.loop(0, rows * columns, columns) as offset:
            for top, result in zip(tops, results):
                term = format.load(1, b.offset(source, format.element, top), offset)
                result.value = _advanced(b, op, result.value, term)
                format.store(
                    b.convert("fptrunc", result.value, format.wide), b.offset(out, format.element, top), offset
                )
