"""The drivers of attention and of its gradient.

Scores exist only a block at a time: some keys by a panel of queries. The forward pass keeps a running maximum and sum
for each query, and the backward pass makes the block again from the saved logsumexp. With a causal mask, keys after a
panel's last query are skipped. Half types are widened a block at a time, and results are summed in working memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import I64, Integer, Register
from jitnb.backends.cpu.routines import lookahead, softmax
from jitnb.backends.cpu.routines.copies import copy, widened
from jitnb.backends.cpu.routines.dots import multiply_by_dots
from jitnb.backends.cpu.routines.operands import (
    Matrix,
    Scratch,
    blocks,
    call_leaf,
    choose,
    each_task,
    element_of,
    even_block,
    is_constant,
    matrix_of,
    planned_threads,
    round_up,
    spread,
    unravel,
)
from jitnb.backends.cpu.routines.rows import dot_rows, fill, scale_rows
from jitnb.backends.cpu.routines.streams import multiply_by_streams
from jitnb.backends.cpu.routines.tiles import multiply, panel_width, stretches_in
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.ir import BufferView
from jitnb.loops.routines import Attention, AttentionGradient
from jitnb.loops.sizes import ceil_div

_Place = tuple[Integer, Integer, Integer, Integer]  # of a panel: batch, head, first query, number of queries


class _Heads:
    """The sizes of one attention, and the parts that its two passes have in common."""

    def __init__(self, b: StepBuilder, step: Attention) -> None:
        self.b, self.step, self.element = b, step, element_of(step.logsumexp)
        self.batches, self.heads, self.queries, self.features = map(b.size, step.query.shape)
        self.key_heads, self.keys = map(b.size, step.key.shape[1:3])
        self.group = 1 if step.key.shape[1] == step.query.shape[1] else self.heads // self.key_heads
        self.panel = self._panel()
        self.layout = softmax.ScoreLayout(self.element, self.panel, step.bias is not None, step.is_causal, step.half)
        self.block_size = tuning.KEY_BLOCK * self.panel
        widened_size = tuning.KEY_BLOCK * self.features if step.half else 0
        self.block_sizes = [self.block_size, self.block_size if step.bias else 0, widened_size, widened_size]
        work = (
            self.batches
            * self.heads
            * round_up(self.queries, self.panel)
            * self.keys
            * (self.features + tuning.SCORE_OVERHEAD)
        )
        self.is_threaded = work >= tuning.THREADED_WORK

    def _panel(self) -> int:
        lanes, width = self.b.lanes(self.element), panel_width(self.b, self.element)
        if not isinstance(self.queries, int):
            return 2 * lanes
        if self.step.is_causal:
            width = 2 * lanes  # a narrower panel has less of the diagonal to waste
        return even_block(self.queries, width, lanes)

    def dense(self, memory: Register) -> Matrix:
        """A matrix with a lane for each query."""
        return Matrix(memory, self.element, self.panel)

    def by_lanes(self, memory: Register, source: Matrix, rows: Integer, queries: Integer) -> Matrix:
        """A transposed copy of `source`, which has a row for each query."""
        target = self.dense(memory)
        if not is_constant(queries, self.panel):
            with self.b.when(queries < self.panel):  # stale denormals in the idle lanes could be slow
                fill(self.b, target, rows, self.panel)
        copy(self.b, target, source.transposed, rows, queries)
        return target

    def logsumexps(self, batch: Integer, head: Integer, query: Integer) -> Matrix:
        """A column, from this query on."""
        view = self.step.logsumexp
        column = BufferView(view.buffer, (*view.shape, 1), (*view.strides, 1), view.offset)
        return matrix_of(self.b, column, batch, head).at(query)

    def aim_past(self, place: _Place, of_queries: list[BufferView]) -> Register | None:
        """Lookaheads for the next panel's rows of these views, and for the next head's first keys and values.

        A head's rows are short and far apart, so no processor sees them coming.
        """
        b, (batch, head, query, queries), chain = self.b, place, None
        is_last, wraps = query + queries >= self.queries, head + 1 >= self.heads
        following = batch + choose(wraps, 1, 0), choose(wraps, 0, head + 1)
        keys = b.minimum(self.keys, tuning.KEY_BLOCK)
        advances = 2 * stretches_in(b, self.element, (keys, self.panel, self.features))
        for view in of_queries:
            rows = matrix_of(b, view, *map(partial(choose, is_last), following, (batch, head)))
            chain = lookahead.aim(
                b, rows.at(choose(is_last, 0, query + queries)), queries, self.features, advances, chain
            )
        share = ceil_div(keys, ceil_div(self.queries, self.panel))  # one panel has too few advances for them all
        for view in (self.step.key, self.step.value):
            rows = matrix_of(b, view, following[0], following[1] // self.group).at(query // self.panel * share)
            chain = lookahead.aim(b, rows, share, self.features, advances, chain)
        return chain

    @contextmanager
    def score_blocks(
        self,
        place: _Place,
        query_lanes: Matrix,
        memory: Sequence[Register],
        ahead: Register | None,
        skips_padding: bool = False,
    ) -> Iterator[tuple[Integer, Integer, Matrix, Matrix, list[Integer]]]:
        """For each block of keys that a panel sees: the first, their number, their rows and their values' rows, and a
        softmax leaf's arguments. `memory` is for the products, the bias, and the widened keys and values.
        """
        b, step, (batch, head, query, queries) = self.b, self.step, place
        products, bias, *copies = memory
        visible = b.minimum(self.keys, query + queries) if step.is_causal else self.keys
        with blocks(b, 0, visible, tuning.KEY_BLOCK) as (key, keys):
            key_rows, value_rows = (
                widened(b, part, matrix_of(b, view, batch, head // self.group).at(key), keys, self.features)
                for part, view in zip(copies, (step.key, step.value))
            )
            if step.bias:
                self.by_lanes(bias, matrix_of(b, step.bias, batch, head).at(query, key), keys, queries)
            if step.bias and skips_padding:
                count, rows = b.stack(I64, 1), (x for m in (key_rows, value_rows) for x in (m.pointer, m.row_stride))
                sizes = keys, queries, self.features
                call_leaf(b, softmax.count_unpadded, (self.layout,), count, bias, *sizes, query_lanes.pointer, *rows)
                keys = b.load(I64, count)
            multiply(b, self.dense(products), key_rows, query_lanes, (keys, self.panel, self.features), ahead=ahead)
            yield (
                key,
                keys,
                key_rows,
                value_rows,
                [products, bias, b.constant(step.scale, self.element), query - key, keys],
            )


def emit_attention(b: StepBuilder, step: Attention) -> None:
    heads = _Heads(b, step)
    if is_constant(heads.queries, 1) and not step.is_causal:
        _attend_with_one_query(heads)
        return
    element, panel, features = heads.element, heads.panel, heads.features
    scratch = Scratch(b, element, [], [features * panel, features * panel, panel, panel, panel, *heads.block_sizes])
    panels = ceil_div(heads.queries, panel)
    with each_task(b, heads.batches * heads.heads * panels, heads.is_threaded) as (task, thread):
        query_memory, total_memory, maxima, sums, factors, *memory = scratch.private(thread)
        batch, head, index = unravel(task, heads.heads, panels)
        query = index * panel
        is_even = is_constant(heads.queries % panel, 0)
        queries = panel if is_even else b.minimum(heads.queries - query, panel)
        query_lanes = heads.by_lanes(query_memory, matrix_of(b, step.query, batch, head).at(query), features, queries)
        fill(b, heads.dense(maxima), 1, panel, -math.inf)
        fill(b, heads.dense(sums), 1, panel)
        totals, weights = Matrix(total_memory, element, features), heads.dense(memory[0]).transposed
        place = batch, head, query, queries
        ahead = heads.aim_past(place, [step.query, step.out])
        with heads.score_blocks(place, query_lanes, memory, ahead, skips_padding=True) as block:
            key, keys, _, values, scores = block
            call_leaf(b, softmax.exponentiate, (heads.layout,), *scores, maxima, sums, factors)
            with b.when(key > 0):
                scale_rows(b, totals, totals, queries, features, factors)
            multiply(b, totals, weights, values, (queries, features, keys), accumulate=key > 0, ahead=ahead)
        call_leaf(b, softmax.conclude, (element,), panel, maxima, sums)
        scale_rows(b, matrix_of(b, step.out, batch, head).at(query), totals, queries, features, sums)
        logsumexps = heads.logsumexps(batch, head, query)
        with b.loop(0, queries) as lane:
            b.store(b.load(element, maxima, lane), logsumexps.at(lane).pointer)


def _attend_with_one_query(heads: _Heads) -> None:
    """As when a model writes a token at a time. Here lanes are keys, since as queries most would be idle.

    Heads that share keys and values are the rows of one product, if that leaves enough tasks for the threads.
    """
    b, step, element, keys, features = heads.b, heads.step, heads.element, heads.keys, heads.features
    rows = 1
    if isinstance(heads.group, int):
        most = min(tuning.FEW_ROWS, b.hint(step.query.shape[0] * step.query.shape[1]) // planned_threads())
        rows = max((count for count in range(1, most + 1) if heads.group % count == 0), default=1)
    stride = spread(element, keys)
    scratch = Scratch(b, element, [], [rows * stride, keys if step.bias else 0, rows * features, rows])
    with each_task(b, heads.batches * heads.heads // rows, heads.is_threaded) as (task, thread):
        batch, head = unravel(task * rows, heads.heads)
        weight_memory, bias, total_memory, reciprocals = scratch.private(thread)
        weights, totals = Matrix(weight_memory, element, stride), Matrix(total_memory, element, features)
        query, out = (
            matrix_of(b, view, batch, head)._replace(row_stride=b.size(view.strides[1]))
            for view in (step.query, step.out)
        )
        key_rows, values = (matrix_of(b, view, batch, head // heads.group) for view in (step.key, step.value))
        multiply_by_dots(b, weights, query, key_rows.transposed, (rows, keys, features))
        with blocks(b, 0, rows, 1) as (row, _):
            if step.bias:
                copy(b, Matrix(bias, element, keys), matrix_of(b, step.bias, batch, head + row), 1, keys)
            results = heads.logsumexps(batch, head + row, 0).pointer, b.offset(reciprocals, element, row)
            scores = weights.at(row).pointer, bias, b.constant(step.scale, element), keys
            call_leaf(b, softmax.exponentiate_row, (out.format, step.bias is not None), *scores, *results)
        multiply_by_streams(b, totals, weights, values, (rows, features, keys), features)
        scale_rows(b, out, totals, rows, features, reciprocals)


def emit_attention_gradient(b: StepBuilder, step: AttentionGradient) -> None:
    """A task owns the gradients of one head of keys and values, to which every panel of its queries adds."""
    heads = _Heads(b, step.forward)
    sizes = [heads.keys * heads.features] * 2 + [heads.features * heads.panel] * 5 + [heads.panel] * 2
    scratch = Scratch(b, heads.element, [], [*sizes, heads.block_size, *heads.block_sizes])
    with each_task(b, heads.batches * heads.key_heads, heads.is_threaded) as (task, thread):
        batch, key_head = unravel(task, heads.key_heads)
        memory = scratch.private(thread)
        totals = [Matrix(part, heads.element, heads.features) for part in memory[:2]]
        for total in totals:
            fill(b, total, heads.keys, heads.features)
        with b.loop(0, heads.group) as member, blocks(b, 0, heads.queries, heads.panel) as (query, queries):
            place = batch, key_head * heads.group + member, query, queries
            _differentiate_panel(heads, step, place, totals, memory[2:])
        for view, total in zip((step.key_gradient, step.value_gradient), totals):
            copy(b, matrix_of(b, view, batch, key_head), total, heads.keys, heads.features)


def _differentiate_panel(
    heads: _Heads, step: AttentionGradient, place: _Place, totals: list[Matrix], memory: list[Register]
) -> None:
    b, forward, element, features = heads.b, step.forward, heads.element, heads.features
    batch, head, query, queries = place
    copies, (logsumexps, means, gradients, probabilities) = memory[:5], memory[5:9]

    def of_queries(view: BufferView) -> Matrix:
        return matrix_of(b, view, batch, head).at(query)

    query_rows, gradient_rows, query_gradient = (Matrix(part, element, features) for part in copies[:3])
    copy(b, query_rows, of_queries(forward.query), queries, features)
    copy(b, gradient_rows, of_queries(step.gradient), queries, features)
    query_lanes = heads.by_lanes(copies[3], query_rows, features, queries)
    gradient_lanes = heads.by_lanes(copies[4], gradient_rows, features, queries)
    heads.by_lanes(logsumexps, heads.logsumexps(batch, head, query), 1, queries)
    fill(b, heads.dense(means), 1, heads.panel)
    dot_rows(b, means, gradient_rows, of_queries(forward.out), queries, features)
    ahead = heads.aim_past(place, [forward.query, forward.out, step.gradient])
    with heads.score_blocks(place, query_lanes, memory[8:], ahead) as (key, keys, key_rows, value_rows, scores):
        key_gradient, value_gradient = (total.at(key) for total in totals)
        multiply(b, heads.dense(gradients), value_rows, gradient_lanes, (keys, heads.panel, features), ahead=ahead)
        call_leaf(b, softmax.differentiate, (heads.layout,), *scores, gradients, logsumexps, means)
        shape = keys, features, queries
        multiply(b, value_gradient, heads.dense(probabilities), gradient_rows, shape, accumulate=True, ahead=ahead)
        multiply(b, key_gradient, heads.dense(gradients), query_rows, shape, accumulate=True, ahead=ahead)
        by_query, shape = heads.dense(gradients).transposed, (queries, features, keys)
        multiply(b, query_gradient, by_query, key_rows, shape, accumulate=key > 0)
    copy(b, of_queries(step.query_gradient), query_gradient, queries, features)
