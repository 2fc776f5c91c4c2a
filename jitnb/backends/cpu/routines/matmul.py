"""A `Matmul` step in; its driver out: who multiplies which block, and what is copied on the way.

The result is cut into tasks: bands of rows by blocks of columns. A task is done in one of three ways.

- By dots, where there are few rows and `right` has dense columns.
- In place, where there are few rows and `right` has dense rows, or `right` is small.
- Packed: a block of `right` is laid out in panels, which stay in the L2 cache while the rows of `left` pass by. The
  copy is made anew on every call, since a weight can change without notice.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from jitnb.backends.cpu.routines import lookahead
from jitnb.backends.cpu.routines.copies import copy, pack_panels
from jitnb.backends.cpu.routines.dots import multiply_by_dots
from jitnb.backends.cpu.routines.epilogues import Epilogue
from jitnb.backends.cpu.routines.operands import (
    THREADED_WORK,
    Count,
    Matrix,
    Scratch,
    Truth,
    blocks,
    bytes_of,
    ceil_div,
    choose,
    each_task,
    element_of,
    even_block,
    is_constant,
    matrix_of,
    planned_threads,
    round_up,
    unravel,
)
from jitnb.backends.cpu.routines.tiles import STRETCH, TALL, multiply, panel_width
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import Matmul

_CHUNK_ROWS = 8 * TALL  # rows that are finished together, and then handed to the epilogue
_FEW_ROWS = 8  # so few that the time goes to reading `right`, and a copy of it would double that
_STREAMED_DEPTH = 16  # rows of `right` that are then read side by side: as many as the hardware prefetcher follows


class _Task(NamedTuple):
    batch: Count
    row: Count
    rows: Count
    column: Count
    columns: Count
    thread: Count


def emit_matmul(b: StepBuilder, step: Matmul) -> None:
    _Driver(b, step).emit()


class _Driver:
    def __init__(self, b: StepBuilder, step: Matmul) -> None:
        self.b, self.step, self.epilogue = b, step, Epilogue(b, step)
        self.element = element_of(step.out)
        self.batches, self.rows, self.columns = map(b.size, step.out.shape)
        self.depth = b.size(step.left.shape[2])
        # A single column is computed as a single row, `right.T @ left.T`, so that vectors can run along it.
        self.is_transposed = is_constant(self.columns, 1) and not is_constant(self.rows, 1)
        if self.is_transposed:
            self.rows, self.columns = self.columns, self.rows
        self.width = panel_width(b, self.element)
        # Reading an element of `right` takes about as long as multiplying it by a few rows.
        work = self.batches * (self.rows + _FEW_ROWS) * round_up(self.columns, b.lanes(self.element)) * self.depth
        self.is_threaded = work >= THREADED_WORK * 2

    def emit(self) -> None:
        left, right, _ = self._operands(0)
        size, l1_bytes = bytes_of(self.element), self.b.machine.l1_bytes
        if right.has_dense_rows:
            is_small = self.depth * right.row_stride * size <= l1_bytes
            avoids_packing, direct = is_small | (self.rows <= _FEW_ROWS), self._in_place
        elif left.has_dense_rows and right.transposed.has_dense_rows:
            # Summing a vector's lanes costs more the shorter the depth is, and transposing the fewer the rows are.
            stays_cached = self.rows * self.depth * size <= self.b.machine.l2_bytes // 2
            avoids_packing = (self.rows <= 4) | (self.rows * 8 <= self.depth) & stays_cached
            direct = self._by_dots
        else:
            avoids_packing, direct = False, self._packed
        for taken in self.b.branches(avoids_packing):
            (direct if taken else self._packed)()

    def _by_dots(self) -> None:
        with self._tasks(1024 if self.b.hint(self.step.out.shape[1]) <= _FEW_ROWS else 256, splits_rows=False) as task:
            left, right, out = self._blocks(task)
            multiply_by_dots(self.b, out, left, right, (task.rows, task.columns, self.depth))
            self._finish(task, out, 0, task.rows)

    def _in_place(self) -> None:
        b = self.b
        is_narrow = self.columns <= 4 * self.width
        depth_block = choose(is_narrow, 256, _STREAMED_DEPTH)
        with self._tasks(4096) as task:
            left, right, out = self._blocks(task)
            with blocks(b, 0, task.rows, _CHUNK_ROWS) as (row, rows):
                with blocks(b, 0, self.depth, depth_block) as (along, depth):
                    operands = out.at(row), left.at(row, along), right.at(along)
                    shape = rows, task.columns, depth
                    multiply(b, *operands, shape, accumulate=along > 0, last_width=self.columns)
                self._finish(task, out, row, rows)

    def _packed(self) -> None:
        b = self.b
        left, right, _ = self._operands(0)
        # The packed block takes a quarter of the L2 cache, which also holds the next block as it arrives.
        budget = b.machine.l2_bytes // 4 // bytes_of(self.element)
        deepest = choose(self.rows <= 2 * _CHUNK_ROWS, 256, 512)
        depth_block = even_block(self.depth, deepest, b.lanes(self.element))
        widest = b.minimum(b.maximum(budget // depth_block // self.width, 1) * self.width, 1024)
        # Tiles walk down the columns of a transposed `left`, and at some strides the lines all fall in one cache set.
        packs_left = is_constant(left.row_stride, 1) and is_constant(
            left.column_stride * bytes_of(self.element) % 2048, 0
        )
        scratch = Scratch(b, self.element, [], [depth_block * widest, depth_block * _CHUNK_ROWS * packs_left])
        with self._tasks(widest) as task:
            left, right, out = self._blocks(task)
            right_memory, left_memory = scratch.private(task.thread)
            with blocks(b, 0, self.depth, depth_block) as (along, depth):
                packed, panel_stride = pack_panels(b, right_memory, right.at(along), depth, task.columns)
                is_last = along + depth >= self.depth
                ahead = self._aim_at_next_block(task, right, along, depth, is_last)
                with blocks(b, 0, task.rows, _CHUNK_ROWS) as (row, rows):
                    chunk = left.at(row, along)
                    if packs_left:
                        dense = Matrix(left_memory, self.element, _CHUNK_ROWS)
                        copy(b, dense, chunk.transposed, depth, rows)
                        chunk = dense.transposed
                    multiply(
                        b, out.at(row), chunk, packed, (rows, task.columns, depth),
                        accumulate=along > 0, panel_stride=panel_stride, ahead=ahead, last_width=self.columns,
                    )  # fmt: skip
                    with b.when(is_last):
                        self._finish(task, out, row, rows)

    def _aim_at_next_block(self, task: _Task, right: Matrix, along: Count, depth: Count, is_last: Truth) -> Count:
        """That is further along the depth, or else the first block of the next columns."""
        b = self.b
        if not (right.has_dense_rows or right.transposed.has_dense_rows):
            return None
        start, column = choose(is_last, 0, along + depth), choose(is_last, task.columns, 0)
        columns = b.minimum(task.columns, self.columns - task.column - column)
        advances = ceil_div(task.rows, TALL) * ceil_div(task.columns, self.width) * ceil_div(depth, STRETCH)
        return lookahead.aim(b, right.at(start, column), b.minimum(depth, self.depth - start), columns, advances)

    @contextmanager
    def _tasks(self, widest: Count, splits_rows: bool = True) -> Iterator[_Task]:
        """Tasks of at most `widest` columns, a multiple of the panel width. Neighbours have neighbouring columns."""
        b, panels = self.b, ceil_div(self.columns, self.width)
        bands, sharers = self._grid(splits_rows)
        band_rows = self.rows if is_constant(bands, 1) else round_up(ceil_div(self.rows, bands), 2)
        bands = ceil_div(self.rows, band_rows) if not is_constant(bands, 1) else 1
        parts = b.minimum(round_up(ceil_div(panels, widest // self.width), sharers), panels)
        with each_task(b, self.batches * bands * parts, self.is_threaded) as (index, thread):
            batch, band, part = unravel(index, bands, parts)
            row, rows = 0, self.rows
            if not is_constant(bands, 1):
                row = band * band_rows
                rows = b.minimum(band_rows, self.rows - row)
            column, columns = 0, self.columns
            if not is_constant(parts, 1):
                column = part * panels // parts * self.width
                columns = b.minimum((part + 1) * panels // parts * self.width, self.columns) - column
            yield _Task(batch, row, rows, column, columns, thread)

    def _grid(self, splits_rows: bool) -> tuple[Count, Count]:
        """How many threads share one matrix's rows, and how many its columns, so that the busiest finishes soonest."""
        threads, panels = planned_threads(), ceil_div(self.columns, self.width)
        best: tuple[Count, ...] = ()
        grids = [(bands, threads // bands) for bands in range(1, threads + 1) if threads % bands == 0]
        for bands, sharers in [(1, 1), *(grids if splits_rows else grids[:1])]:
            rounds = ceil_div(self.batches * bands * sharers, threads)
            # Each band reads all of its columns of `right`, and each sharer all of its rows of `left`.
            columns = self.b.minimum(ceil_div(panels, sharers) * self.width, self.columns)
            cost = rounds * (ceil_div(self.rows, bands) + 12) * (columns + 8)
            is_better = self.is_threaded & (cost < best[0]) if best else True
            best = tuple(choose(is_better, new, old) for new, old in zip((cost, bands, sharers), best or (0, 0, 0)))
        return best[1], best[2]

    def _operands(self, batch: Count) -> tuple[Matrix, Matrix, Matrix]:
        left, right, out = (matrix_of(self.b, view, batch) for view in (self.step.left, self.step.right, self.step.out))
        if self.is_transposed:
            return right.transposed, left.transposed, out._replace(row_stride=1, column_stride=1)
        return left, right, out

    def _blocks(self, task: _Task) -> tuple[Matrix, Matrix, Matrix]:
        left, right, out = self._operands(task.batch)
        return left.at(task.row), right.at(0, task.column), out.at(task.row, task.column)

    def _finish(self, task: _Task, out: Matrix, row: Count, rows: Count) -> None:
        if self.is_transposed:
            self.epilogue.run(out, task.batch * self.columns + task.column, task.columns, 0, 1)
        else:
            self.epilogue.run(out.at(row), task.batch * self.rows + task.row + row, rows, task.column, task.columns)
