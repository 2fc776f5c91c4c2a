"""Loss functions, each beside its derivative."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jitnb.loops.builder import Builder
from jitnb.loops.formulas import (
    Formula,
    Scalar,
    exp,
    indices_for,
    log,
    log1p,
    maximum,
    minimum,
    positions,
    scalar,
    where,
)
from jitnb.loops.rules.activations import sigmoid
from jitnb.loops.rules.gathering import checked
from jitnb.loops.rules.table import rule
from jitnb.loops.values import lookup

NONE, MEAN, SUM = range(3)  # ATen's codes for `reduction`


def _reduced(b: Builder, losses: Formula, reduction: int) -> Formula:
    return losses if reduction == NONE else (b.mean if reduction == MEAN else b.sum)(losses, range(losses.ndim))


def _spread(g: Formula, slopes: Formula, reduction: int) -> Formula:
    g = g.to(slopes.dtype)
    return slopes * (g / slopes.numel if reduction == MEAN else g)


def _pairwise_loss(name: str, loss: Callable[..., Formula], slope: Callable[..., Formula]) -> None:
    @rule(name)
    def forward(b: Builder, x: Formula, target: Formula, reduction: int, *rest: Any) -> Formula:
        return _reduced(b, loss(x.to(b.dtype).widened(), target.to(b.dtype).widened(), *rest), reduction)

    @rule(f"{name}_backward")
    def backward(b: Builder, g: Formula, x: Formula, target: Formula, reduction: int, *rest: Any) -> Formula:
        return _spread(g, slope(x.to(b.dtype).widened(), target.to(b.dtype).widened(), *rest), reduction)


def _smooth_l1(x: Formula, y: Formula, beta: Scalar) -> Formula:
    gap = abs(x - y)
    return where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * scalar(beta, x.dtype))


def _smooth_l1_slope(x: Formula, y: Formula, beta: Scalar) -> Formula:
    return where(y - x >= beta, -1, where(x - y >= beta, 1, (x - y) / beta))


def _huber(x: Formula, y: Formula, delta: Scalar) -> Formula:
    gap = abs(x - y)
    return where(gap < delta, 0.5 * gap * gap, (gap - 0.5 * scalar(delta, x.dtype)) * delta)


_pairwise_loss("mse_loss", lambda x, y: (x - y) * (x - y), lambda x, y: 2 * (x - y))
_pairwise_loss("smooth_l1_loss", _smooth_l1, _smooth_l1_slope)
_pairwise_loss("huber_loss", _huber, lambda x, y, delta: minimum(maximum(x - y, -delta), delta))
_pairwise_loss("soft_margin_loss", lambda x, y: log1p(exp(-x * y)), lambda x, y: -y * sigmoid(-x * y))


def _weighted(x: Formula, weight: Formula | None) -> Formula:
    return x if weight is None else x * weight.to(x.dtype)


@rule("binary_cross_entropy", can_raise=True)
def binary_cross_entropy(b: Builder, x: Formula, y: Formula, weight: Formula | None, reduction: int) -> Formula:
    x, y = b.reusable(x).widened(), y.widened().reshape(x.shape)
    b.require((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1), gpu_asserts=True)
    return _reduced(b, _weighted((y - 1) * maximum(log1p(-x), -100) - y * maximum(log(x), -100), weight), reduction)


@rule("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    b: Builder, g: Formula, x: Formula, y: Formula, weight: Formula | None, reduction: int
) -> Any:
    x, y = x.widened(), y.widened().reshape(x.shape)
    return _spread(g, _weighted((x - y) / maximum((1 - x) * x, 1e-12), weight), reduction)


@rule("binary_cross_entropy_with_logits")
def logistic_loss(
    b: Builder, x: Formula, y: Formula, weight: Formula | None, positive: Formula | None, reduction: int
) -> Formula:
    x = b.reusable(x).widened()
    y, log_chance = y.to(x.dtype), minimum(x, 0) - log1p(exp(-abs(x)))
    if positive is not None:
        log_chance = log_chance * ((positive.to(x.dtype) - 1) * y + 1)
    return _reduced(b, _weighted((1 - y) * x - log_chance, weight), reduction)


def _labels(b: Builder, x: Formula, target: Formula, weight: Formula | None, ignored: Scalar) -> tuple[Formula, ...]:
    """Whether each label counts, its class and its weight, with a dimension of size 1 where `x` has its classes."""
    dim = min(1, x.ndim - 1)
    target = target.reshape((*x.shape[:dim], 1, *x.shape[dim + 1 :])).to(torch.int64)
    counts = target.ne(ignored)
    classes = checked(b, where(counts, target, 0), x.shape[dim])
    weights = scalar(1, x.dtype) if weight is None else Formula(target.shape, weight.at([lookup(classes.value)]))
    return counts, classes, weights.widened()


@rule("nll_loss_forward nll_loss2d_forward", can_raise=True)
def nll_loss(b: Builder, x: Formula, target: Formula, weight: Formula | None, reduction: int, ignored: Scalar) -> Any:
    counts, classes, weights = _labels(b, x, target, weight, ignored)
    indices = indices_for(classes.shape)
    indices[min(1, x.ndim - 1)] = lookup(classes.value)
    losses = where(counts, -Formula(classes.shape, x.at(indices)).widened() * weights, 0)
    if reduction == NONE and x.ndim > 1:
        return losses, scalar(0, x.dtype)
    total, total_weight = (b.sum(part, range(x.ndim)) for part in (losses, where(counts, weights, 0)))
    return total / total_weight if reduction == MEAN else total, total_weight


@rule("nll_loss_backward nll_loss2d_backward", unread=1)
def nll_loss_backward(
    b: Builder,
    g: Formula,
    x: Formula,
    target: Formula,
    weight: Formula | None,
    reduction: int,
    ignored: Scalar,
    total: Formula,
) -> Formula:
    counts, classes, weights = _labels(b, x, target, weight, ignored)
    g = (g.reshape(classes.shape) if g.ndim else g).widened()
    slopes = where(counts, -weights * (g / total.widened() if reduction == MEAN else g), 0)
    is_label = positions(x.shape, min(1, x.ndim - 1)).eq(b.store(classes))
    return where(is_label, b.store(slopes), 0)
