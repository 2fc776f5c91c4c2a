"""Reductions. Those with several stages (variance, arg max, softmax) are written as several; fusion makes them one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from jitnb.loops import indexing, values
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import (
    Decline,
    Formula,
    Scalar,
    exp,
    indices_for,
    log,
    maximum,
    positions,
    resized,
    scalar,
    sqrt,
    where,
)
from jitnb.loops.ir import Apply
from jitnb.loops.rules.arithmetic import is_inf, is_nan, power
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import product

Dims = int | Sequence[int] | None


def dims_of(x: Formula, dims: Dims) -> list[int]:
    """No dimensions given means all of them."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim for dim in chosen) if x.ndim else []


def _accumulate(op: str, b: Builder, x: Formula, dims: Dims = None, keepdim: bool = False, **_: object) -> Formula:
    if b.dtype == torch.bool:
        op = {"sum": "max", "prod": "min"}.get(op, op)
    return b.reduce(op, x.to(b.dtype), dims_of(x, dims))


rule("sum.default sum.dim_IntList")(partial(_accumulate, "sum"))
rule("prod.default prod.dim_int")(partial(_accumulate, "prod"))
rule("amax max.default")(partial(_accumulate, "max"))
rule("amin min.default")(partial(_accumulate, "min"))


def _truth(op: str, b: Builder, x: Formula, dims: Dims = None, keepdim: bool = False) -> Formula:
    return b.reduce(op, x.to(torch.bool), [] if dims == [] else dims_of(x, dims))


rule("any.default any.dim any.dims")(partial(_truth, "max"))
rule("all.default all.dim all.dims")(partial(_truth, "min"))


@rule("mean.default mean.dim")
def mean(b: Builder, x: Formula, dims: Dims = None, keepdim: bool = False, **_: object) -> Formula:
    return b.mean(x.to(b.dtype), dims_of(x, dims))


@rule("nansum")
def nansum(b: Builder, x: Formula, dims: Dims, keepdim: bool, **_: object) -> Formula:
    return _accumulate("sum", b, where(is_nan(x.widened()), 0, x), dims)


@rule("count_nonzero")
def count_nonzero(b: Builder, x: Formula, dims: Dims) -> Formula:
    return _accumulate("sum", b, x.to(torch.bool), dims)


@rule("aminmax")
def aminmax(b: Builder, x: Formula, dim: int | None, keepdim: bool) -> tuple[Formula, Formula]:
    return _accumulate("min", b, x, dim), _accumulate("max", b, x, dim)


@rule("trace")
def trace(b: Builder, x: Formula) -> Formula:
    if not isinstance(x.numel, int):
        raise Decline
    shape = (min(x.shape),)
    return _accumulate("sum", b, Formula(shape, x.at(indices_for(shape) * 2)))


def extreme(op: str, b: Builder, x: Formula, dim: int | None, keepdim: bool) -> tuple[Formula, Formula]:
    """The extreme, and the first place that holds it. A NaN beats every number."""
    dims, x = dims_of(x, dim), b.reusable(x).widened()
    best = b.reduce(op, x, dims)
    indices = indices_for(x.shape)
    place = values.position(indexing.flatten([indices[d] for d in dims], [x.shape[d] for d in dims]))
    beyond = torch.iinfo(torch.int64).max
    return best, b.reduce("min", where(x.eq(best) | is_nan(x), Formula(x.shape, place), beyond), dims)


rule("max.dim")(partial(extreme, "max"))
rule("min.dim")(partial(extreme, "min"))
rule("argmax")(lambda *args: extreme("max", *args)[1])
rule("argmin")(lambda *args: extreme("min", *args)[1])


def _variance(b: Builder, x: Formula, dims: Dims, correction: Scalar | None, keepdim: bool) -> tuple[Formula, Formula]:
    """In eager's type: float64 on a CPU, since the square of a float32 need not be one, and float32 on a GPU."""
    average = b.centre if x.dtype == torch.float64 or b.is_on_gpu else b.mean  # equal narrow numbers sum exactly
    dims, x = dims_of(x, dims), b.reusable(x).widened() if b.is_on_gpu else b.reusable(x).to(torch.float64)
    count, correction = product(x.shape[dim] for dim in dims), 1 if correction is None else correction
    if not b.symbols.estimate(count) > correction:
        raise Decline  # eager warns
    centre = b.store(average(x, dims))
    freedom = maximum(scalar(count, x.dtype) - correction, 0)
    return b.sum((x - centre) * (x - centre), dims) / freedom, centre


def _deviation(*args: Any, **kwargs: Any) -> tuple[Formula, Formula]:
    variance, centre = _variance(*args, **kwargs)
    return sqrt(variance), centre


rule("var_mean.correction")(_variance)
rule("std_mean.correction")(_deviation)
rule("var.correction")(lambda *args, **kwargs: _variance(*args, **kwargs)[0])
rule("std.correction")(lambda *args, **kwargs: _deviation(*args, **kwargs)[0])


@rule("linalg_vector_norm")
def vector_norm(b: Builder, x: Formula, order: Scalar, dims: Dims, keepdim: bool, **_: object) -> Formula:
    dims, size = dims_of(x, dims), abs(x.to(b.dtype).widened())
    if not isinstance(order, int | float):
        raise Decline
    if order == 0:
        return b.sum(size.ne(0).to(size.dtype), dims)
    if math.isinf(order) or product(x.shape[dim] for dim in dims) == 1:
        return b.reduce("max" if order > 0 else "min", size, dims)
    return power(b.sum(power(size, scalar(order, size.dtype)), dims), scalar(1 / order, size.dtype))


@rule("norm.Scalar norm.ScalarOpt_dim")
def norm(b: Builder, x: Formula, order: Scalar | None, dims: Dims = None, keepdim: bool = False) -> Formula:
    return vector_norm(b, x, 2 if order is None else order, dims, keepdim)


@rule("dist")
def distance(b: Builder, x: Formula, y: Formula, order: Scalar) -> Formula:
    return vector_norm(b, x.to(b.dtype).widened() - y.to(b.dtype).widened(), order, None, False)


@rule("_cdist_forward")
def pairwise_distances(b: Builder, x: Formula, y: Formula, order: Scalar, mode: object) -> Formula:
    if order == 2 or x.dtype not in (torch.float32, torch.float64):  # eager may expand the squares, and round otherwise
        raise Decline
    return vector_norm(b, b.store(x).unsqueeze(-2) - b.store(y).unsqueeze(-3), order, [-1], False).reshape(b.shape)


@rule("logsumexp.default")
def logsumexp(b: Builder, x: Formula, dims: Dims, keepdim: bool) -> Formula:
    dims, x = dims_of(x, dims), b.reusable(x).to(b.dtype).widened()
    top = b.reduce("max", x, dims)
    top = where(is_inf(top), 0, top)
    return log(b.sum(exp(x - top), dims)) + top


def _shifted(b: Builder, x: Formula, dim: int) -> tuple[Formula, Formula]:
    x = b.reusable(x).widened()
    top = b.reduce("max", x, [dim])
    return x - top, top


def _normalised(b: Builder, shifted: Formula, dim: int) -> Formula:
    weights = b.store(exp(shifted))
    return weights * b.store(1 / b.sum(weights, [dim]))


@rule("_softmax")
def softmax(b: Builder, x: Formula, dim: int, half_to_float: bool) -> Formula:
    return _normalised(b, _shifted(b, x, dim)[0], dim)


@rule("_safe_softmax")
def safe_softmax(b: Builder, x: Formula, dim: int, dtype: object) -> Formula:
    shifted, top = _shifted(b, x.to(b.dtype), dim)
    return where(top.eq(-math.inf), 0, _normalised(b, shifted, dim))


@rule("_log_softmax")
def log_softmax(b: Builder, x: Formula, dim: int, half_to_float: bool) -> Formula:
    shifted, _ = _shifted(b, x, dim)
    return shifted - b.store(log(b.sum(exp(shifted), [dim])))


@rule("_softmax_backward_data")
def softmax_backward(b: Builder, g: Formula, y: Formula, dim: int, dtype: object) -> Formula:
    g, y = b.reusable(g).widened(), b.reusable(y).widened()
    return y * (g - b.sum(g * y, [dim]))


@rule("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, g: Formula, y: Formula, dim: int, dtype: object) -> Formula:
    g = b.reusable(g).widened()
    return g - exp(y.widened()) * (_one_hot_total(g, dim) or b.sum(g, [dim]))


def _one_hot_total(g: Formula, dim: int) -> Formula | None:
    """The sum along `dim` of `where(position == label, slope, 0)`, which is how cross entropy's gradient comes."""
    if not g.ndim or not isinstance(g.value, Apply) or g.value.op != "where":
        return None
    (test, slope, otherwise), place = g.value.args, positions(g.shape, dim).value
    if not isinstance(test, Apply) or test.op != "eq" or test.args[0] is not place or not place.axes:
        return None
    if otherwise is not values.constant(0, g.dtype) or place.axes <= test.args[1].axes | slope.axes:
        return None
    shape = resized(g.shape, dim, 1)
    label = Formula(shape, test.args[1])
    return where((label >= 0) & (label < g.shape[dim]), Formula(shape, slope), 0)
