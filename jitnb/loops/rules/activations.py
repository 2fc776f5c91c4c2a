"""Activation functions, each beside its derivative."""

from __future__ import annotations

import math
from collections.abc import Callable

from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Formula, erf, exp, expm1, log1p, maximum, minimum, tanh, where
from jitnb.loops.rules.joining import concatenate
from jitnb.loops.rules.promotion import known, pointwise
from jitnb.loops.rules.table import rule

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def sigmoid(x: Formula) -> Formula:
    return 1 / (1 + exp(-x))


def _gelu_tanh(x: Formula) -> Formula:
    return tanh(_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))


def _gelu(x: Formula, approximate: str) -> Formula:
    return 0.5 * x * (1 + (_gelu_tanh(x) if approximate == "tanh" else erf(x * math.sqrt(0.5))))


def _gelu_backward(g: Formula, x: Formula, approximate: str) -> Formula:
    if approximate == "tanh":
        t = _gelu_tanh(x)
        return g * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * (_GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x))))
    return g * (0.5 * (1 + erf(x * math.sqrt(0.5))) + x * (exp(x * x * -0.5) * (2 * math.pi) ** -0.5))


def _elu_backward(g: Formula, alpha: Formula, scale: Formula, rate: Formula, is_result: Formula, x: Formula) -> Formula:
    slope = x + alpha * scale if known(is_result) else alpha * scale * exp(x * rate)
    return g * where(x <= 0, rate * slope, scale)


def _mish_backward(g: Formula, x: Formula) -> Formula:
    t = tanh(log1p(exp(x)))
    return g * (t + x * sigmoid(x) * (1 - t * t))


def _softplus_backward(g: Formula, x: Formula, beta: Formula, threshold: Formula) -> Formula:
    return where(x * beta > threshold, g, g * exp(x * beta) / (exp(x * beta) + 1))


def _logit_backward(g: Formula, x: Formula, eps: Formula | None) -> Formula:
    if eps is None:
        return where((x < 0) | (x > 1), math.nan, g / (x * (1 - x)))
    return where((x < eps) | (x > 1 - eps), 0, g / (x * (1 - x)))


def _six_ramp(x: Formula) -> Formula:
    return minimum(maximum(x + 3, 0), 6)


SMOOTH: dict[str, Callable[..., object]] = {
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "logit_backward": _logit_backward,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "silu": lambda x: x / (1 + exp(-x)),
    "silu_backward": lambda g, x: g * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "mish": lambda x: x * tanh(log1p(exp(x))),
    "mish_backward": _mish_backward,
    "elu": lambda x, alpha, scale, rate: where(x <= 0, expm1(x * rate) * (alpha * scale), x * scale),
    "celu": lambda x, alpha: where(x <= 0, expm1(x / alpha) * alpha, x),
    "elu_backward": _elu_backward,
    "softplus": lambda x, beta, threshold: where(x * beta > threshold, x, log1p(exp(x * beta)) / beta),
    "softplus_backward": _softplus_backward,
    "log_sigmoid_forward": lambda x: (minimum(x, 0) - log1p(exp(-abs(x))), exp(-abs(x))),
    "log_sigmoid_backward": lambda g, x, _: g * sigmoid(-x),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, _: where(x > 0, g, g * slope),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "_prelu_kernel_backward": lambda g, x, slope: (where(x > 0, g, g * slope), where(x > 0, 0, x * g)),
    "hardsigmoid": lambda x: _six_ramp(x) / 6,
    "hardsigmoid_backward": lambda g, x: where((x > -3) & (x < 3), g / 6, 0),
    "hardswish": lambda x: x * _six_ramp(x) / 6,
    "hardswish_backward": lambda g, x: where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)),
    "relu": lambda x: maximum(x, 0),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "threshold_backward": lambda g, x, threshold: where(x <= threshold, 0, g),
    "hardtanh": lambda x, low, high: minimum(maximum(x, low), high),
    "hardtanh_backward": lambda g, x, low, high: where((x <= low) | (x >= high), 0, g),
    "softshrink": lambda x, width: where(x > width, x - width, where(x < -width, x + width, x * 0)),
}
# Eager rounds these operators' numbers to the tensor's type.
SHRINKING: dict[str, Callable[..., object]] = {
    "hardshrink": lambda x, width: where(abs(x) <= width, 0, x),
    "hardshrink_backward softshrink_backward": lambda g, x, width: where(abs(x) <= width, 0, g),
}
for _table in (SMOOTH, SHRINKING):
    for _names, _function in _table.items():
        pointwise(_names, exact_numbers=_table is SMOOTH)(_function)


@rule("native_dropout_backward")
def dropout_backward(b: Builder, g: Formula, mask: Formula, scale: float) -> Formula:
    return g.widened() * mask.to(g.dtype).widened() * scale


def _halves(x: Formula, dim: int, length: int) -> tuple[Formula, Formula]:
    return x.narrow(dim, 0, length).widened(), x.narrow(dim, length, length).widened()


@rule("glu")
def glu(b: Builder, x: Formula, dim: int) -> Formula:
    value, gate = _halves(x, dim, b.shape[dim])
    return value * sigmoid(gate)


@rule("glu_backward")
def glu_backward(b: Builder, g: Formula, x: Formula, dim: int) -> Formula:
    value, gate = _halves(x, dim, g.shape[dim])
    g, opening = g.widened(), sigmoid(gate)
    return concatenate(b, [g * opening, (1 - opening) * opening * value * g], dim)
