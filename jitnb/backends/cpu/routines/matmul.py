"""The matmul driver. It decides which thread multiplies which block, and what is copied first.

The usual method *packs* a block of `right` into panels, which stay in the L2 cache while the rows of `left` pass by.
The copy is made anew on every call, since a weight can change without notice. With few rows it would be a large part of
the work, so `right` is then read where it lies:

- *in place*, by the same tiles, if it has dense rows; *streamed* along those rows if there are hardly any in `left`;
- *swapped*, as `right.T @ left.T`, if it has dense columns and is so large that transposing the others costs little;
- *by dots* otherwise.

Threads share the result, in bands of rows by blocks of columns. If only the epilogue reads it, as with half types, each
thread keeps its piece in working memory. Tiles take no half types, so those are widened as they are packed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import PTR, Integer, Register, Truth
from jitnb.backends.cpu.routines import lookahead
from jitnb.backends.cpu.routines.copies import copy, pack_panels, widened
from jitnb.backends.cpu.routines.dots import multiply_by_dots
from jitnb.backends.cpu.routines.epilogues import Epilogue
from jitnb.backends.cpu.routines.operands import (
    LINE_BYTES,
    Matrix,
    Scratch,
    blocks,
    bytes_of,
    choose,
    each_block,
    each_task,
    element_of,
    even_block,
    first_that_holds,
    is_constant,
    matrix_of,
    planned_threads,
    round_up,
    share_of,
    spread,
    unravel,
)
from jitnb.backends.cpu.routines.rows import add_rows
from jitnb.backends.cpu.routines.streams import multiply_by_streams
from jitnb.backends.cpu.routines.tiles import SHORT, TALL, multiply, panel_width, stretches_in
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import Matmul
from jitnb.loops.sizes import ceil_div


class _Task(NamedTuple):
    batch: Integer
    row: Integer
    rows: Integer
    column: Integer
    columns: Integer
    out: Matrix  # from the task's first element on
    memory: list[Register]  # that it has to itself


def emit_matmul(b: StepBuilder, step: Matmul) -> None:
    _MatmulDriver(b, step).emit()


class _MatmulDriver:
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
        self.has_wide_panels = self.width * bytes_of(self.element) > LINE_BYTES
        # Reading an element of `right` takes about as long as multiplying it by a few rows.
        work = self.batches * (self.rows + tuning.FEW_ROWS) * round_up(self.columns, b.lanes(self.element)) * self.depth
        self.is_threaded = work >= tuning.THREADED_WORK * 2

    def emit(self) -> None:
        """Take the first method that suits the sizes. Where they are symbolic, that is decided on each call."""
        left, right = self._operands(0)
        rows, columns, depth, machine = self.rows, self.columns, self.depth, self.b.machine
        size, lanes = bytes_of(self.element), self.b.lanes(self.element)
        choices: list[tuple[Truth, Callable[[], None]]] = []
        is_large = isinstance(columns, int) and isinstance(depth, int) and columns * depth * size > machine.l2_bytes
        most_streamed = tuning.STREAMED_ROWS if is_large else tuning.FEW_ROWS
        if right.has_dense_rows and self.step.half:
            choices.append((rows <= most_streamed, self._streamed))
        elif right.has_dense_rows:
            # Panels one line wide, or one row's few sums, cannot hide the wait for lines that are read down a column.
            is_thin = rows < SHORT if self.has_wide_panels else rows <= most_streamed
            choices.append((is_thin & (columns > 4 * self.width), self._streamed))
            is_small = depth * right.row_stride * size <= machine.l1_bytes
            lies_well = (right.row_stride % lanes < 1) & (
                self.has_wide_panels | (right.row_stride * size % tuning.CLASHING_STRIDE > 0)
            )
            choices.append(
                (is_small | (rows <= tuning.FEW_ROWS) | lies_well & (rows <= tuning.IN_PLACE_ROWS), self._in_place)
            )
        elif left.has_dense_rows and right.transposed.has_dense_rows:
            stays_cached = rows * depth * size <= machine.l2_bytes // 2
            if is_large and depth >= 4 * lanes and is_constant(self.batches, 1):
                # A tile of one vector in narrow panels has too few sums to keep a core busy.
                fills_lanes = round_up(rows, lanes if self.has_wide_panels else self.width) * 7 <= rows * 8
                fills_lanes &= rows > (tuning.WIDENED_ROWS if right.half else 0)
                ratio = tuning.SWAPPED_RATIO if self.has_wide_panels else tuning.NARROW_SWAPPED_RATIO
                choices.append((stays_cached & fills_lanes & (rows * ratio <= columns), self._swapped))
            is_deep = rows * tuning.DOTS_RATIO <= depth
            # Summing a vector's lanes costs more the shorter the depth is, and transposing the fewer the rows are.
            choices.append(((rows <= tuning.DOTS_ROWS) | is_deep & stays_cached, self._by_dots))
        first_that_holds(self.b, choices, self._packed)

    def _by_dots(self) -> None:
        # A task's part of the result must stay in the cache too, until the epilogue has read it.
        column_bytes = self.b.maximum(self.depth * self.step.right.buffer.dtype.itemsize, self.rows * 64)
        with self._tasks(self._whole_panels(tuning.DOTS_BYTES // column_bytes), splits_rows=False) as task:
            multiply_by_dots(self.b, task.out, *self._blocks(task), (task.rows, task.columns, self.depth))
            self._finish(task, 0, task.rows)

    def _swapped(self) -> None:
        """A tile takes one of `right`'s columns from each part of the task's, so memory is read in long streams."""
        b, element, rows, depth = self.b, self.element, self.rows, self.depth
        left, right = self._operands(0)
        lanes, tasks = b.lanes(element), round_up(ceil_div(self.columns, tuning.SWAPPED_COLUMNS), planned_threads())
        width, chunk = b.minimum(round_up(rows, lanes), self.width), round_up(ceil_div(self.columns, tasks), 4 * TALL)
        private = [chunk * round_up(rows, lanes), TALL * depth if right.half else 0, chunk * rows]
        scratch = Scratch(b, element, [round_up(rows, width) * depth], private)
        packed = Matrix(scratch.shared()[0], element, width)
        with (
            each_block(b, depth, 4 * lanes, rows * depth >= tuning.THREADED_COPY) as (along, length, _),
            blocks(b, 0, rows, width) as (row, count),
        ):
            copy(b, packed.moved(row * depth).at(along), left.at(row, along).transposed, length, count)
        with each_block(b, self.columns, chunk, self.is_threaded) as (column, columns, thread):
            turned_memory, right_memory, out_memory = scratch.private(thread)
            turned, gap = Matrix(turned_memory, element, round_up(rows, lanes)), ceil_div(columns, TALL)
            with b.loop(0, gap) as first:
                count, ahead = ceil_div(columns - first, gap), None
                block, shape = right.transposed.at(column + first).every(gap), (count, rows, depth)
                if right.half or not is_constant(rows <= self.width, True):  # the streams would stand still at times
                    following = block.moved(right.column_stride)
                    ahead = lookahead.aim(b, following, count, depth, stretches_in(b, element, shape))
                block = widened(b, right_memory, block, count, depth)
                multiply(b, turned.at(first).every(gap), block, packed, shape, panel_stride=width * depth, ahead=ahead)
            out = self._out(0, 0, column, Matrix(out_memory, element, chunk))
            copy(b, out, turned.transposed, rows, columns)
            self.epilogue.run(out, 0, rows, column, columns)

    def _streamed(self) -> None:
        """Threads share the depth, since a part of each row is read at half the speed of whole rows.

        Each share has sums of its own, which are then added in order.
        """
        b, rows = self.b, self.rows
        width = even_block(self.columns, tuning.STREAMED_COLUMNS, self.width)
        parts, stride = ceil_div(self.columns, width), spread(self.element, width)
        sharers = choose(self.is_threaded, ceil_div(planned_threads(), self.batches * parts), 1)
        share_depth = round_up(share_of(b, self.depth, tuning.SHALLOWEST_SHARE, sharers), tuning.STREAMS)
        shares, count, size = ceil_div(self.depth, share_depth), self.batches * parts, rows * stride
        sums = Matrix(Scratch(b, self.element, [count * shares * size], []).shared()[0], self.element, size)

        def task_at(index: Integer, share: Integer) -> _Task:
            batch, part = unravel(index, parts)
            out = sums.at(index * shares + share)._replace(row_stride=1 if self.is_transposed else stride)
            return _Task(batch, 0, rows, part * width, b.minimum(self.columns - part * width, width), out, [])

        with each_task(b, count * shares, self.is_threaded) as (number, _):
            index, share = unravel(number, shares)
            task, along = task_at(index, share), share * share_depth
            left, right = self._blocks(task)
            shape = rows, task.columns, b.minimum(self.depth - along, share_depth)
            multiply_by_streams(b, task.out, left.at(0, along), right.at(along), shape, self.columns)
        with each_task(b, count, count * size >= tuning.THREADED_COPY) as (index, _):
            task = task_at(index, 0)
            add_rows(b, sums.at(index * shares), shares, size - stride + task.columns)
            out = self._out(task.batch, 0, task.column, task.out)
            if self.step.results:
                copy(b, out, task.out, rows, task.columns)
            self._finish(task._replace(out=out), 0, rows)

    def _in_place(self) -> None:
        self._by_blocks(tuning.SHALLOW, self.b.machine.l2_bytes // 8, packs=False)

    def _packed(self) -> None:
        """The copies take a small share of the memory that the operands and the result do."""
        b, size = self.b, bytes_of(self.element)
        elements = sum(math.prod(map(b.hint, view.shape)) for view in (self.step.left, self.step.right, self.step.out))
        block_bytes = min(elements * size // (tuning.SCRATCH_SHARE * planned_threads()), b.machine.l2_bytes // 4)
        deepest: Integer = min(max(block_bytes // (self.width * size), tuning.SHALLOW), tuning.DEEP)
        left, right = self._operands(0)
        is_read_down = is_constant(left.row_stride, 1) and not left.has_dense_rows
        packs_left = is_read_down and (bool(left.half) or self._repays_packing(left.column_stride * size))
        # `left` is packed once for each block of `right`, so those are made wide. Or else each step reads a new line of
        # it, and narrow panels come back for those lines so often that they must stay in the L1 cache.
        if packs_left or (is_read_down and not self.has_wide_panels):
            deepest = tuning.SHALLOW
        # Few rows wait for `right` to arrive, and a wider block of it is read in longer pieces.
        for_few_rows = tuning.SHALLOW if right.has_dense_rows and not self.has_wide_panels else tuning.MEDIUM
        deepest = choose(self.rows <= 2 * tuning.CHUNK_ROWS, min(deepest, for_few_rows), deepest)
        self._by_blocks(deepest, block_bytes, packs=True, packs_left=packs_left)

    def _repays_packing(self, stride: Integer) -> bool:
        """Whether to copy a `left` whose columns are dense, and so many bytes apart."""
        if not isinstance(stride, int):
            return False
        if self.has_wide_panels:
            return stride % tuning.CLASHING_STRIDE == 0
        # Narrow panels read `left` four times as often, so lesser clashes count too, unless there are few panels.
        has_few_panels = isinstance(self.columns, int) and self.columns <= 2 * self.width
        return (
            stride % (tuning.CLASHING_STRIDE // 4) == 0 and stride > tuning.CLASHING_STRIDE // 2 and not has_few_panels
        )

    def _by_blocks(self, deepest: Integer, block_bytes: int, packs: bool, packs_left: bool = False) -> None:
        """The L2 cache holds a block of `right`, the next as it arrives, and the rows that pass by."""
        b, size = self.b, bytes_of(self.element)
        depth_block = even_block(self.depth, deepest, b.lanes(self.element))
        widest, widest_task = (
            self._whole_panels(limit // size // depth_block)
            for limit in (block_bytes, b.machine.l2_bytes // 4 if packs else block_bytes)
        )
        copies = [
            depth_block * b.minimum(widest, round_up(self.columns, self.width)),
            depth_block * tuning.CHUNK_ROWS * (packs_left or bool(self.step.half)),
        ]
        with (
            self._tasks(widest_task, private=copies if packs else []) as whole,
            blocks(b, 0, whole.columns, widest) as (column, columns),
            blocks(b, 0, self.depth, depth_block) as (along, depth),
        ):
            task = whole._replace(column=whole.column + column, columns=columns, out=whole.out.at(0, column))
            left, right = self._blocks(task)
            block, panel_stride, is_last = right.at(along), None, along + depth >= self.depth
            if packs:
                right_memory, left_memory = task.memory
                block, panel_stride = pack_panels(b, right_memory, block, depth, task.columns)
            ahead = self._aim_at_next_block(task, right, along, depth, is_last)
            with blocks(b, 0, task.rows, even_block(task.rows, tuning.CHUNK_ROWS, TALL)) as (row, rows):
                chunk = left.at(row, along)
                if packs_left:
                    dense = Matrix(left_memory, self.element, tuning.CHUNK_ROWS)
                    copy(b, dense, chunk.transposed, depth, rows)
                    chunk = dense.transposed
                elif packs:
                    chunk = widened(b, left_memory, chunk, rows, depth)
                shape, chain = (rows, task.columns, depth), ahead
                advances = stretches_in(b, self.element, shape)
                if (packs_left or left.half) and (left.has_dense_rows or left.transposed.has_dense_rows):
                    next_chunk = left.at(row + rows, along), b.minimum(rows, task.rows - row - rows), depth
                    chain = lookahead.aim(b, *next_chunk, advances, chain)
                if not self.is_transposed:
                    place = self._first_row(task) + row, choose(is_last, rows, 0), task.column, task.columns
                    chain = self.epilogue.aim(*place, advances, chain)
                multiply(
                    b, task.out.at(row), chunk, block, shape,
                    accumulate=along > 0, panel_stride=panel_stride, ahead=chain, last_width=self.columns,
                )  # fmt: skip
                with b.when(is_last):
                    self._finish(task, row, rows)

    def _aim_at_next_block(
        self, task: _Task, right: Matrix, along: Integer, depth: Integer, is_last: Truth
    ) -> Register | None:
        """Prefetch the next block of `right`: further along the depth, or else the first of the next columns."""
        b = self.b
        is_small = self.columns * self.depth * bytes_of(self.element) <= b.machine.l1_bytes
        if is_small is True or not (right.has_dense_rows or right.transposed.has_dense_rows):
            return None
        start, column = choose(is_last, 0, along + depth), choose(is_last, task.columns, 0)
        columns = b.minimum(task.columns, self.columns - task.column - column)
        advances = stretches_in(b, self.element, (task.rows, task.columns, depth))
        return lookahead.aim(b, right.at(start, column), b.minimum(depth, self.depth - start), columns, advances)

    def _whole_panels(self, columns: Integer) -> Integer:
        return self.b.maximum(columns // self.width, 1) * self.width

    @contextmanager
    def _tasks(self, widest: Integer, splits_rows: bool = True, private: Sequence[Integer] = ()) -> Iterator[_Task]:
        """Tasks of at most `widest` columns, a multiple of the panel width. Neighbours have neighbouring columns."""
        b, panels = self.b, ceil_div(self.columns, self.width)
        bands, sharers = self._grid(splits_rows)
        if splits_rows and not self.step.results:
            bands *= ceil_div(self.rows, bands * tuning.TALLEST_BAND)
        band_rows = self.rows if is_constant(bands, 1) else round_up(ceil_div(self.rows, bands), 2)
        bands = ceil_div(self.rows, band_rows) if not is_constant(bands, 1) else 1
        parts = b.minimum(round_up(ceil_div(panels, widest // self.width), sharers), panels)
        stride = spread(self.element, ceil_div(panels, parts) * self.width)
        sizes = [*private, 0 if self.step.results else band_rows * stride]
        scratch = Scratch(b, self.element, [], sizes) if private or not self.step.results else None
        with each_task(b, self.batches * bands * parts, self.is_threaded) as (index, thread):
            batch, band, part = unravel(index, bands, parts)
            row, rows, column, columns = 0, self.rows, 0, self.columns
            if not is_constant(bands, 1):
                row = band * band_rows
                rows = b.minimum(band_rows, self.rows - row)
            if not is_constant(parts, 1):
                column = part * panels // parts * self.width
                columns = b.minimum((part + 1) * panels // parts * self.width, self.columns) - column
            *memory, own = scratch.private(thread) if scratch else [b.constant(0, PTR)]
            out = self._out(batch, row, column, Matrix(own, self.element, stride))
            yield _Task(batch, row, rows, column, columns, out, memory)

    def _grid(self, splits_rows: bool) -> tuple[Integer, Integer]:
        """How many threads share one matrix's rows, and how many its columns, so that the busiest finishes soonest."""
        threads, panels = planned_threads(), ceil_div(self.columns, self.width)
        best: tuple[Integer, ...] = ()
        grids = [(bands, threads // bands) for bands in range(1, threads + 1) if threads % bands == 0]
        if not is_constant(self.batches, 1):  # a few cuts in each may be enough to fill the last round
            grids += [(bands, 1) for bands, _ in grids[1:-1]]
        for bands, sharers in [(1, 1), *(grids if splits_rows else grids[:1])]:
            rounds = ceil_div(self.batches * bands * sharers, threads)
            # Each band reads all of its columns of `right`, and each sharer all of its rows of `left`.
            columns = self.b.minimum(ceil_div(panels, sharers) * self.width, self.columns)
            cost = rounds * (ceil_div(self.rows, bands) + tuning.RIGHT_COST) * (columns + tuning.LEFT_COST)
            is_better = self.is_threaded & (cost < best[0]) if best else True
            best = tuple(choose(is_better, new, old) for new, old in zip((cost, bands, sharers), best or (0, 0, 0)))
        return best[1], best[2]

    def _operands(self, batch: Integer) -> tuple[Matrix, Matrix]:
        left, right = (matrix_of(self.b, view, batch)._replace(half=self.step.half) for view in self.step.operands)
        return (right.transposed, left.transposed) if self.is_transposed else (left, right)

    def _out(self, batch: Integer, row: Integer, column: Integer, working_memory: Matrix) -> Matrix:
        """Where the result goes, from this element on."""
        out = matrix_of(self.b, self.step.out, batch) if self.step.results else working_memory
        if self.is_transposed:
            out = out._replace(row_stride=1, column_stride=1)
        return out.at(row, column) if self.step.results else out

    def _blocks(self, task: _Task) -> tuple[Matrix, Matrix]:
        left, right = self._operands(task.batch)
        return left.at(task.row), right.at(0, task.column)

    def _first_row(self, task: _Task) -> Integer:
        """The task's first row, counted over all batches as the epilogue counts."""
        return task.batch * self.rows + task.row

    def _finish(self, task: _Task, row: Integer, rows: Integer) -> None:
        if self.is_transposed:
            self.epilogue.run(task.out, task.batch * self.columns + task.column, task.columns, 0, 1)
        else:
            self.epilogue.run(task.out.at(row), self._first_row(task) + row, rows, task.column, task.columns)
