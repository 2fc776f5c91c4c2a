"""The leaves of attention between its products. Each works on a block of scores with a row for each key and a lane for
each query, so that a softmax runs down the rows and never across the lanes of a vector.
"""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import torch

from jitnb.backends.cpu import maths
from jitnb.backends.cpu.builder import I32, Register, Type
from jitnb.backends.cpu.routines.formats import Format, rounded
from jitnb.backends.cpu.routines.rows import vectors_of
from jitnb.backends.cpu.step import StepBuilder


class ScoreLayout(NamedTuple):
    element: Type
    queries: int  # the length of a row: a whole number of vectors
    has_bias: bool
    is_causal: bool
    half: torch.dtype | None  # which ATen rounds the operands of each product to


class _Scores:
    """`diagonal` is the position of the first query less that of the first key."""

    def __init__(self, b: StepBuilder, layout: ScoreLayout, *parameters: Register) -> None:
        self._builder, self._layout = b, layout
        self.products, self._bias, self._scale, self._diagonal = parameters
        self.vector = layout.element.vector(b.lanes(layout.element))
        self.parts = range(0, layout.queries, self.vector.lanes)

    def at(self, key: Register, part: int) -> Register:
        b, index = self._builder, key * self._layout.queries + part
        score = b.load(self.vector, self.products, index) * self._scale
        if self._layout.is_causal:
            queries = b.constant(range(part, part + self.vector.lanes), I32.vector(self.vector.lanes))
            score = b.select(queries >= b.convert("trunc", key - self._diagonal, I32), score, -math.inf)
        return score + b.load(self.vector, self._bias, index) if self._layout.has_bias else score


def count_unpadded(b: StepBuilder, layout: ScoreLayout, *parameters: Register) -> None:
    """How many keys are left, at least 1, without those at the end that the bias hides from every query.

    A key stays if its value or one of its scores might not be finite, since that makes results NaN.
    """
    result, bias, keys, queries, features, query_lanes, key_rows, key_stride, value_rows, value_stride = parameters
    vector, count = layout.element.vector(b.lanes(layout.element)), b.variable(keys)
    with b.repeat() as until:
        last = count.value - 1
        until(last < 1)
        is_seen = b.compare("ne", b.load(vector.vector(layout.queries), bias, last * layout.queries), -math.inf)
        until(b.any(is_seen & b.first_lanes(queries, layout.queries)))
        total = b.variable(0, vector)
        for feature, mask in vectors_of(b, features, vector.lanes):
            key = b.load(vector, key_rows, last * key_stride + feature, mask)
            total.value += b.fma(key, key, b.load(vector, value_rows, last * value_stride + feature, mask))
        until(~b.all_finite(total.value))
        count.value = last
    with b.when(count.value < keys):
        squares = b.variable(0, vector.vector(layout.queries))
        with b.loop(0, features) as feature:
            lanes = b.load(squares.value.type, query_lanes, feature * layout.queries)
            squares.value = b.fma(lanes, lanes, squares.value)
        count.value = b.select(b.all_finite(squares.value), count.value, keys)
    b.store(count.value, result)


def exponentiate(b: StepBuilder, layout: ScoreLayout, *parameters: Register) -> None:
    """Turn products into `exp(score - maximum)`, and bring each query's running maximum and sum up to date.

    `factors` gets what earlier blocks' results must be multiplied by, now that the maximum has changed.
    """
    *places, keys, maxima, sums, factors = parameters
    scores = _Scores(b, layout, *places)
    vector, parts = scores.vector, scores.parts
    highest = [b.variable(b.load(vector, maxima, part)) for part in parts]
    with b.loop(0, keys) as key:
        for part, maximum in zip(parts, highest):
            score = scores.at(key, part)
            b.store(score, scores.products, key * layout.queries + part)
            maximum.value = b.maximum(score, maximum.value)  # a NaN is passed over here, and spoils the sum below
    shifts = [_finite_shift(b, maximum.value) for maximum in highest]
    totals = [b.variable(0, vector) for _ in parts]
    with b.loop(0, keys) as key:
        row = b.offset(scores.products, layout.element, key * layout.queries)
        for part, shift, total in zip(parts, shifts, totals):
            weight = maths.exp_of_negative(b.load(vector, row, part) - shift)
            b.store(rounded(weight, layout.half), row, part)
            total.value += weight
    for part, maximum, shift, total in zip(parts, highest, shifts, totals):
        factor = maths.exp_of_negative(b.load(vector, maxima, part) - shift)
        b.store(factor, factors, part)
        b.store(maximum.value, maxima, part)
        b.store(b.fma(b.load(vector, sums, part), factor, total.value), sums, part)


def conclude(b: StepBuilder, element: Type, *parameters: Register) -> None:
    """Replace each maximum by the logsumexp, and each sum by its reciprocal."""
    queries, maxima, sums = parameters
    vector = element.vector(b.lanes(element))
    with b.loop(0, queries, vector.lanes) as query:
        logsumexp, reciprocal = _conclusions(b, b.load(vector, maxima, query), b.load(vector, sums, query))
        b.store(logsumexp, maxima, query)
        b.store(reciprocal, sums, query)


def exponentiate_row(b: StepBuilder, format: Format, has_bias: bool, *parameters: Register) -> None:
    """`exponentiate` and `conclude` for all the keys of a single query, which lie along the lanes."""
    products, bias, scale, keys, *results = parameters
    vector = format.wide.vector(b.lanes(format.wide))
    highest, total = b.variable(-math.inf, vector), b.variable(0, vector)
    with b.loop(0, keys, vector.lanes) as key:
        score = b.load(vector, products, key) * scale
        score = score + b.load(vector, bias, key) if has_bias else score
        score = b.select(b.first_lanes(keys - key, vector.lanes), score, -math.inf)
        b.store(score, products, key)
        highest.value = b.maximum(score, highest.value)
    maximum = b.fold(highest.value, b.maximum)
    with b.loop(0, keys, vector.lanes) as key:
        weight = maths.exp(b.load(vector, products, key) - _finite_shift(b, maximum))
        b.store(rounded(weight, format.half), products, key)
        total.value += weight
    for value, address in zip(_conclusions(b, maximum, b.fold(total.value, operator.add)), results):
        b.store(value, address)


def differentiate(b: StepBuilder, layout: ScoreLayout, *parameters: Register) -> None:
    """Turn products into probabilities, and the probabilities' gradients into the products'.

    `means` has each query's mean of those gradients, weighted by the probabilities.
    """
    *places, keys, gradients, logsumexps, means = parameters
    scores, scale = _Scores(b, layout, *places), places[2]
    vector = scores.vector
    statistics = [(b.load(vector, logsumexps, part), b.load(vector, means, part)) for part in scores.parts]
    with b.loop(0, keys) as key:
        for part, (logsumexp, mean) in zip(scores.parts, statistics):
            index = key * layout.queries + part
            probability = maths.exp(scores.at(key, part) - logsumexp)
            b.store(rounded(probability, layout.half), scores.products, index)
            gradient = (b.load(vector, gradients, index) - mean) * probability
            b.store(rounded(gradient, layout.half) * scale, gradients, index)


def _conclusions(b: StepBuilder, maximum: Register, total: Register) -> tuple[Register, Register]:
    """As in ATen, a query that sees no key gets a logsumexp and a result of 0."""
    total = b.select(b.compare("eq", total, 0), 1, total)
    return _finite_shift(b, maximum) + maths.log(total), 1 / total


def _finite_shift(b: StepBuilder, maximum: Register) -> Register:
    """While every score is -inf, subtracting their maximum would give NaN."""
    return b.select(b.compare("eq", maximum, -math.inf), 0, maximum)
