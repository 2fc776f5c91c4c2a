"""Pointwise arithmetic, comparisons and elementary functions, with eager's rules for NaN, signs and division."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

import torch

from jitnb.loops import values
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import (
    Decline,
    Formula,
    Operand,
    Scalar,
    apply,
    copysign,
    cos,
    exp,
    expm1,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    scalar,
    sin,
    sqrt,
    trunc,
    where,
)
from jitnb.loops.rules.promotion import known, pointwise, predicate, promoted
from jitnb.loops.rules.table import rule

INF = math.inf
_LARGEST_UNROLLED_POWER = 8
_PRIMITIVE = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "atan2", "copysign")


def is_nan(x: Formula) -> Formula:
    return x.ne(x)


def is_inf(x: Formula) -> Formula:
    return abs(x).eq(INF) if x.dtype.is_floating_point else scalar(False, torch.bool)


def sign(x: Formula) -> Formula:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def sign_bit(x: Formula) -> Formula:
    if not x.dtype.is_floating_point:
        return x < 0
    return x.bits_as(torch.int64 if x.dtype == torch.float64 else torch.int32) < 0


def _if_float(op: str) -> Callable[[Formula], Formula]:
    return lambda x: apply(op, x) if x.dtype.is_floating_point else x


def _cosh(x: Formula) -> Formula:
    half = exp(abs(x) * 0.5)  # squared later, so that it overflows only where the result does
    return 0.5 * half * half + 0.5 / half / half


def _sinh(x: Formula) -> Formula:
    grown = expm1(abs(x))
    return copysign(where(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), _cosh(x)), x)


def _asinh(x: Formula) -> Formula:
    a = abs(x)
    return copysign(where(a > 1e9, log(a) + math.log(2), log1p(a + a * a / (1 + sqrt(1 + a * a)))), x)


def scaled_hypot(x: Formula, y: Formula) -> tuple[Formula, Formula]:
    """The hypotenuse times a power of 4 that keeps the squares in range, and that power."""
    large, (limit, factor) = (
        maximum(abs(x), abs(y)),
        (2.0**400, 2.0**700) if x.dtype == torch.float64 else (2.0**50, 2.0**90),
    )
    scale = where(large > limit, 1 / factor, where(large < 1 / limit, factor, scalar(1, x.dtype)))
    a, c = x * scale, y * scale
    return where(is_inf(x) | is_inf(y), INF, sqrt(a * a + c * c)), scale


def hypot(x: Formula, y: Formula) -> Formula:
    size, scale = scaled_hypot(x, y)
    return size / scale


def _logaddexp(x: Formula, y: Formula, scale: float = 1.0) -> Formula:
    return where(is_inf(x) & x.eq(y), x, maximum(x, y) + log1p(exp(-abs(x - y) * scale)) / scale)


def _times_log(x: Formula, y: Formula, logarithm: Formula) -> Formula:
    return where(x.eq(0) & ~is_nan(y), 0, x * logarithm)


def _clamp(x: Formula, low: Formula | None, high: Formula | None) -> Formula:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _lerp(start: Formula, end: Formula, weight: Formula) -> Formula:
    is_near_start = abs(weight) < 0.5
    return apply("fma", where(is_near_start, weight, weight - 1), end - start, where(is_near_start, start, end))


@pointwise("add", exact_numbers=False)
def _add(x: Formula, y: Formula, alpha: Formula) -> Formula:
    if known(alpha) == 1 or not x.dtype.is_floating_point:
        return x + alpha * y
    return apply("fma", alpha, y, x)


@pointwise("sub", exact_numbers=False)
def _subtract(x: Formula, y: Formula, alpha: Formula) -> Formula:
    return x - y if known(alpha) == 1 else _add(x, y, -alpha)


@pointwise("rsub", exact_numbers=False)
def _subtract_from(x: Formula, y: Formula, alpha: Formula) -> Formula:
    return _subtract(y, x, alpha)


def _shift(x: Formula, count: Formula, op: str) -> Formula:
    width = 8 * x.dtype.itemsize
    fits = (count >= 0) & (count < width)
    if op == "shr" and x.dtype.is_signed:
        return apply(op, x, where(fits, count, width - 1))
    return where(fits, apply(op, x, where(fits, count, 0)), 0)


def _logit(x: Formula, eps: Formula | None) -> Formula:
    if eps is not None:
        x = where(eps < 0, x, where(x < eps, eps, where(x > 1 - eps, 1 - eps, x)))
    return log(x / (1 - x))


def _sinc(x: Formula) -> Formula:
    return where(x.eq(0), 1, sin(x * math.pi) / (x * math.pi))


POINTWISE: dict[str, Callable[..., Formula]] = {
    "mul": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "sign sgn": sign,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    **{name: partial(apply, name) for name in _PRIMITIVE},
    **{name: _if_float(name) for name in ("floor", "ceil", "trunc")},
    "round.default": _if_float("round"),
    "frac": lambda x: x - trunc(x),
    "exp2": lambda x: apply("pow", 2, x),
    "tan": lambda x: sin(x) / cos(x),
    "sinc": _sinc,
    "sinh": _sinh,
    "cosh": _cosh,
    "atan": lambda x: apply("atan2", x, 1),
    "asin": lambda x: apply("atan2", x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: apply("atan2", sqrt((1 - x) * (1 + x)), x),
    "asinh": _asinh,
    "acosh": lambda x: where(x > 1e9, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))),
    "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "hypot": hypot,
    "logaddexp": _logaddexp,
    "logaddexp2": lambda x, y: _logaddexp(x, y, math.log(2)),
    "xlogy": lambda x, y: _times_log(x, y, log(y)),
    "special_xlog1py": lambda x, y: _times_log(x, y, log1p(y)),
    "special_entr": lambda x: where(x.eq(0), 0, where(x < 0, -INF, -x * log(x))),
    "logit": _logit,
    "heaviside": lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)),
    "maximum max.other": maximum,
    "minimum min.other": minimum,
    "fmax": lambda x, y: where(is_nan(y) | (x > y), x, y),
    "fmin": lambda x, y: where(is_nan(y) | (x < y), x, y),
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "lerp": _lerp,
    "addcmul": lambda x, a, c, value: x + value * a * c,
    "addcdiv": lambda x, a, c, value: x + value * a / c,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift __lshift__": partial(_shift, op="shl"),
    "bitwise_right_shift __rshift__": partial(_shift, op="shr"),
    "angle": lambda x: where(is_nan(x), x, (x < 0).to(x.dtype) * math.pi),
}
PREDICATES: dict[str, Callable[..., Formula]] = {
    "eq": Formula.eq,
    "ne": Formula.ne,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "isnan": is_nan,
    "isinf": is_inf,
    "isposinf": lambda x: is_inf(x) & (x > 0),
    "isneginf": lambda x: is_inf(x) & (x < 0),
    "signbit": sign_bit,
    "logical_not": lambda x: x.eq(0),
    "logical_and": lambda x, y: x.ne(0) & y.ne(0),
    "logical_or": lambda x, y: x.ne(0) | y.ne(0),
    "logical_xor": lambda x, y: x.ne(0) ^ y.ne(0),
}
for _names, _function in POINTWISE.items():
    pointwise(_names)(_function)
for _names, _function in PREDICATES.items():
    predicate(_names)(_function)


def _through_float64(function: Callable[..., Formula], b: Builder, *operands: Formula) -> Formula:
    """For a function that is exact enough only in a wider type, which most GPUs compute 32 or 64 times more slowly."""
    if b.dtype == torch.float64 or b.is_on_gpu:
        raise Decline
    return function(*(promoted(b, each, b.dtype, exact_numbers=True).to(torch.float64) for each in operands))


rule("log2")(partial(_through_float64, lambda x: log(x) / math.log(2)))
rule("log10")(partial(_through_float64, lambda x: log(x) / math.log(10)))


def _decline() -> Formula:
    raise Decline


def _whole_power(x: Formula, exponent: int) -> Formula:
    if exponent < 2:
        return x if exponent else scalar(1, x.dtype)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@rule("pow")
def _pow(b: Builder, x: Operand, exponent: Operand) -> Formula:
    if b.dtype == torch.bfloat16 and isinstance(exponent, float) and exponent == -0.5:
        raise Decline  # eager rounds the root in some elements and not in others
    is_stepwise = b.dtype == torch.bfloat16 and not isinstance(exponent, Formula) and exponent in (3, -2)
    x, n = promoted(b, x, b.dtype), promoted(b, exponent, b.dtype)
    if not is_stepwise:
        return power(x, n)
    rounded = (x * x).to(b.dtype).widened()  # as eager does, halfway through
    return rounded * x if exponent == 3 else 1 / rounded


def power(x: Formula, exponent: Formula) -> Formula:
    n = known(exponent)
    if not x.dtype.is_floating_point:
        return _whole_power(x, n) if n is not None and 0 <= n <= 64 and x.dtype != torch.bool else _decline()
    if n is None or not abs(n) <= _LARGEST_UNROLLED_POWER or (2 * n) % 1:
        return apply("pow", x, exponent)
    result = _whole_power(x, int(abs(n)))
    if n % 1:
        # Eager takes a square root only for +-0.5. Its general `pow` makes -inf positive.
        result = sqrt(x) if abs(n) == 0.5 else where(x.eq(-INF), INF, abs(result * sqrt(x)))
    return 1 / result if n < 0 else result


def _integer_division(b: Builder, x: Formula, y: Formula) -> tuple[Formula, Formula]:
    """The quotient and remainder as in C. The machine traps on a divisor of 0, and of -1 under the least integer."""
    b.require(y.ne(0))
    negates = y.eq(-1) if y.dtype.is_signed else scalar(False, torch.bool)
    safe = where(y.eq(0) | negates, 1, y)
    return where(negates, -x, apply("truncdiv", x, safe)), apply("rem", x, safe)


def _has_wrong_sign(rest: Formula, divisor: Formula) -> Formula:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _float_floor_division(x: Formula, y: Formula) -> Formula:
    """The floor of the exact quotient, which the rounded one can overshoot: `2 // 0.2` is 9."""
    rest = apply("fmod", x, y)
    exact = (x - rest) / y - _has_wrong_sign(rest, y).to(x.dtype)
    rounded = floor(exact) + (exact - floor(exact) > 0.5).to(x.dtype)
    return where(y.eq(0), x / y, where(exact.eq(0), copysign(0, x / y), rounded))


@rule("div.Tensor_mode div.Scalar_mode floor_divide", can_raise=True)
def divide(b: Builder, x: Operand, y: Operand, rounding_mode: str | None = "floor") -> Formula:
    if rounding_mode and b.dtype in values.HALVES:
        raise Decline  # eager rounds the intermediate quotient for some operands and not for others
    x, y = (promoted(b, operand, b.dtype, exact_numbers=True) for operand in (x, y))
    if b.dtype.is_floating_point:
        return _float_floor_division(x, y) if rounding_mode == "floor" else trunc(x / y) if rounding_mode else x / y
    quotient, rest = _integer_division(b, x, y)
    return quotient - _has_wrong_sign(rest, y).to(x.dtype) if rounding_mode == "floor" else quotient


@rule("fmod", can_raise=True)
def fmod(b: Builder, x: Operand, y: Operand) -> Formula:
    x, y = promoted(b, x, b.dtype), promoted(b, y, b.dtype)
    return apply("fmod", x, y) if b.dtype.is_floating_point else _integer_division(b, x, y)[1]


@rule("remainder", can_raise=True)
def remainder(b: Builder, x: Operand, y: Operand) -> Formula:
    rest, y = fmod(b, x, y), promoted(b, y, b.dtype)
    return where(_has_wrong_sign(rest, y), rest + y, rest)


@rule("where.self")
def select(b: Builder, condition: Formula, x: Operand, y: Operand) -> Formula:
    return where(promoted(b, condition, torch.bool), promoted(b, x, b.dtype), promoted(b, y, b.dtype))


@rule("masked_fill")
def masked_fill(b: Builder, x: Formula, mask: Formula, value: Scalar) -> Formula:
    return select(b, mask, value, x)


@rule("nan_to_num")
def nan_to_num(b: Builder, x: Formula, nan: Scalar | None, high: Scalar | None, low: Scalar | None) -> Formula:
    if not b.dtype.is_floating_point:
        return x
    x, limits = x.widened(), torch.finfo(b.dtype)
    finite = where(x.eq(-INF), limits.min if low is None else low, x)
    return where(is_nan(x), nan or 0, where(x.eq(INF), limits.max if high is None else high, finite))


@rule("round.decimals")
def round_to(b: Builder, x: Formula, decimals: int) -> Formula:
    x, scale = x.widened(), 10.0 ** abs(decimals)
    return apply("round", x / scale) * scale if decimals < 0 else apply("round", x * scale) / scale
