"""Layer, RMS, batch and group normalisation. They differ mainly in which dimensions share statistics and parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, Scalar, read, scalar, sqrt
from jitnb.loops.ir import Size
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import dense_strides, exact_quotient, product

_LONG_RUN = 32  # elements

Parameter = Formula | None
Average: TypeAlias = Callable[[Formula, Sequence[int]], Formula]  # `Builder.mean` or `Builder.centre`
Mean: TypeAlias = Callable[[Average, Formula], Formula]  # over the elements that share statistics


def _mean_over(dims: Sequence[int]) -> Mean:
    return lambda average, x: average(x, dims)


def _statistics(b: Builder, x: Formula, mean_of: Mean) -> tuple[Formula, Formula]:
    """The mean, and then the variance about it: one pass would cancel away when the mean dwarfs the spread."""
    mean = b.store(mean_of(b.centre, x))
    return mean, mean_of(b.mean, (x - mean) * (x - mean))


def _affine(x: Formula, weight: Parameter, bias: Parameter) -> Formula:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _input_gradient(b: Builder, g: Formula, unit: Formula, rstd: Formula, mean_of: Mean) -> Formula:
    """Through `unit = (x - mean) * rstd`, where the mean and rstd depend on x too."""
    return rstd * (g - b.store(mean_of(b.mean, g)) - unit * b.store(mean_of(b.mean, g * unit)))


@rule("native_layer_norm")
def layer_norm(b: Builder, x: Formula, shape: Sequence[Size], weight: Parameter, bias: Parameter, eps: float) -> Any:
    x = b.store(x).widened()
    mean, variance = _statistics(b, x, _mean_over(range(x.ndim - len(shape), x.ndim)))
    rstd = b.store(1 / sqrt(variance + eps))
    return _affine((x - mean) * rstd, weight, bias), mean, rstd


@rule("native_layer_norm_backward")
def layer_norm_backward(
    b: Builder,
    g: Formula,
    x: Formula,
    shape: Sequence[Size],
    mean: Formula,
    rstd: Formula,
    weight: Parameter,
    *_: object,
) -> Any:
    g, x, rows = b.reusable(g).widened(), b.reusable(x).widened(), x.ndim - len(shape)
    rstd = rstd.to(x.dtype)
    unit = (x - mean.to(x.dtype)) * rstd
    gradient = _input_gradient(b, _affine(g, weight, None), unit, rstd, _mean_over(range(rows, x.ndim)))
    return gradient, b.sum(g * unit, range(rows)), b.sum(g, range(rows))


@rule("_fused_rms_norm_backward")
def rms_norm_backward(
    b: Builder, g: Formula, x: Formula, shape: Sequence[Size], rstd: Formula, weight: Parameter, *_: object
) -> Any:
    """Only a GPU has this operator. Its forward needs no rule, since torch defines that by simpler operators too."""
    g, x, rows = b.reusable(g).widened(), b.reusable(x).widened(), x.ndim - len(shape)
    rstd = rstd.reshape((*x.shape[:rows], *[1] * len(shape))).to(x.dtype)
    unit, scaled = x * rstd, _affine(g, weight, None)
    return rstd * (scaled - unit * b.store(b.mean(scaled * unit, range(rows, x.ndim)))), b.sum(g * unit, range(rows))


def _by_channel(x: Formula, *parameters: Parameter) -> list[Any]:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return [parameter and parameter.reshape(shape).to(x.dtype) for parameter in parameters]


def _all_but_channels(x: Formula) -> list[int]:
    return [0, *range(2, x.ndim)]


@rule("_native_batch_norm_legit_functional")
def batch_norm(
    b: Builder,
    x: Formula,
    weight: Formula | None,
    bias: Formula | None,
    means: Formula | None,
    variances: Formula | None,
    training: bool,
    rate: Scalar,
    eps: Scalar,
) -> Any:
    """Also gives the new running statistics."""
    x = (b.reusable(x) if training else x).widened()
    weight, bias, means, variances = _by_channel(x, weight, bias, means, variances)
    mean, variance = _statistics(b, x, _mean_over(_all_but_channels(x))) if training else (means, variances)
    rstd = b.store(1 / sqrt(variance + eps))
    if training and means:
        count = scalar(product(x.shape[dim] for dim in _all_but_channels(x)), x.dtype)
        rate = scalar(rate, x.dtype)
        means = rate * mean + (1 - rate) * means
        variances = rate * (variance * count / (count - 1)) + (1 - rate) * variances
    return _affine(x - mean, b.store(_affine(rstd, weight, None)), bias), mean, rstd, means, variances


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    b: Builder,
    x: Formula,
    weight: Formula | None,
    bias: Formula | None,
    means: Formula | None,
    variances: Formula | None,
    *rest: Any,
) -> Any:
    return batch_norm(b, x, weight, bias, means, variances, False, *rest)[:3]


@rule("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(b: Builder, x: Formula, weight: Formula | None, bias: Formula | None, *rest: Any) -> Any:
    return batch_norm(b, x, weight, bias, None, None, *rest)[:3]


@rule("native_batch_norm")
def plain_batch_norm(
    b: Builder,
    x: Formula,
    weight: Formula | None,
    bias: Formula | None,
    means: Formula | None,
    variances: Formula | None,
    *rest: Any,
) -> Any:
    if means and rest[0]:
        raise Decline  # it writes to the running statistics, though its schema does not say so
    return batch_norm(b, x, weight, bias, means, variances, *rest)[:3]


@rule("native_batch_norm_backward")
def batch_norm_backward(b: Builder, g: Formula, x: Formula, *rest: Any) -> Any:
    g, x, dims = b.reusable(g).widened(), b.reusable(x).widened(), _all_but_channels(x)
    *parameters, training, eps, _ = rest
    if training:
        weight, mean, rstd = _by_channel(x, parameters[0], *parameters[3:])
    else:
        weight, mean, variance = _by_channel(x, *parameters[:3])
        rstd = b.store(1 / sqrt(variance + eps))
    unit, scale = (x - mean) * rstd, b.store(_affine(rstd, weight, None))
    gradient = _input_gradient(b, g, unit, scale, _mean_over(dims)) if training else g * scale
    return gradient, b.sum(g * unit, dims), b.sum(g, dims)


def _in_groups(x: Formula, groups: int, *parameters: Parameter) -> list[Any]:
    """The tensor as (batch, group, channel, ...), and its parameters to match."""
    channels = exact_quotient(x.shape[1], groups)
    if channels is None:
        raise Decline
    shape = (groups, channels, *[1] * (x.ndim - 2))
    grouped = x.reshape((x.shape[0], groups, channels, *x.shape[2:])).widened()
    return [grouped, *[parameter and parameter.reshape(shape) for parameter in parameters]]


def _has_short_runs(b: Builder, grouped: Formula) -> bool:
    """Whether a group's elements lie in memory a few channels at a time, as in a channels-last image."""
    channels, pixels = map(b.symbols.estimate, (grouped.shape[2], product(grouped.shape[3:])))
    return b.natural_order(grouped)[-1] == 2 and channels < _LONG_RUN <= pixels


def _for_each_channel(b: Builder, grouped: Formula, statistic: Formula) -> Formula:
    """With the statistic repeated in memory, a loop can run along all the channels as if there were no groups."""
    shape = (*grouped.shape[:3], *[1] * (grouped.ndim - 3))
    return read(b.copy(statistic.expand(shape), dense_strides(shape)))


def _mean_by_channels(b: Builder, average: Average, grouped: Formula) -> Formula:
    return _for_each_channel(b, grouped, average(average(grouped, range(3, grouped.ndim)), [2]))


def _group_mean(b: Builder, grouped: Formula) -> Mean:
    return partial(_mean_by_channels, b) if _has_short_runs(b, grouped) else _mean_over(range(2, grouped.ndim))


@rule("native_group_norm")
def group_norm(b: Builder, x: Formula, weight: Parameter, bias: Parameter, *rest: Any) -> Any:
    *_, groups, eps = rest
    grouped, weight, bias = _in_groups(b.reusable(x), groups, weight, bias)
    mean, variance = _statistics(b, grouped, _group_mean(b, grouped))
    rstd = b.store(1 / sqrt(variance + eps))
    return _affine((grouped - mean) * rstd, weight, bias).reshape(x.shape), mean.narrow(2, 0, 1), rstd.narrow(2, 0, 1)


@rule("native_group_norm_backward")
def group_norm_backward(b: Builder, g: Formula, x: Formula, mean: Formula, rstd: Formula, *rest: Any) -> Any:
    weight, *_, groups, _ = rest
    (grouped, weight), (g,) = _in_groups(b.reusable(x), groups, weight), _in_groups(b.reusable(g), groups)
    shape: tuple[Size, ...] = (*mean.shape, *[1] * (x.ndim - 1))
    mean, rstd = (statistic.reshape(shape).to(g.dtype) for statistic in (mean, rstd))
    if _has_short_runs(b, grouped):
        mean, rstd = (_for_each_channel(b, grouped, statistic) for statistic in (mean, rstd))
    unit = (grouped - mean) * rstd
    # One pass sums each channel of each image. The groups' means and the parameters' gradients follow from those sums.
    sums = [b.sum(term, range(3, g.ndim)) for term in (g * unit, g)]
    means = [
        b.store(b.sum(_affine(total, weight, None), [2]) / scalar(product(g.shape[2:]), g.dtype)) for total in sums
    ]
    if _has_short_runs(b, grouped):
        means = [_for_each_channel(b, grouped, each) for each in means]
    gradient = rstd * (_affine(g, weight, None) - means[1] - unit * means[0])
    return gradient.reshape(x.shape), *(b.sum(total, [0]) for total in sums)
