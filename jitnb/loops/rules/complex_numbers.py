"""Operators on complex tensors, as real formulas for the two parts. See `pairs.py`.

Each gives eager's answer for infinities, NaN, overflow and signed zeros. An operator with no rule here is left to ATen.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from jitnb.loops.builder import Builder
from jitnb.loops.formulas import (
    Decline,
    Formula,
    Scalar,
    apply,
    copysign,
    cos,
    exp,
    log,
    log1p,
    maximum,
    minimum,
    read,
    scalar,
    sin,
    sqrt,
    where,
)
from jitnb.loops.ir import Size
from jitnb.loops.pairs import Complex, is_negated, negated
from jitnb.loops.rules import products, reductions
from jitnb.loops.rules.arithmetic import INF, hypot, is_inf, is_nan, scaled_hypot
from jitnb.loops.rules.promotion import number_as, promoted
from jitnb.loops.rules.table import COMPLEX_RULES, RULES, complex_rule, rule
from jitnb.loops.sizes import product, tidy

Number: TypeAlias = "Complex | Formula | complex | Scalar"
_THIN = 4  # a product over so few terms is written out, as a real one is


def lifted(b: Builder, x: Number, dtype: torch.dtype | None = None) -> Complex:
    """`x` as a complex tensor whose parts have the result's type."""
    dtype = dtype or b.dtype
    if isinstance(x, Complex):
        return x.map(lambda part: promoted(b, part, dtype))
    if isinstance(x, complex):
        return Complex(number_as(b, x.real, dtype), number_as(b, x.imag, dtype))
    real = promoted(b, x, dtype)
    return Complex(real, scalar(0, dtype).expand(real.shape))


# Operators that move or add elements do to each part what they do to a real tensor.


def _part(x: Any, name: str) -> Any:
    if isinstance(x, list | tuple):
        return [_part(each, name) for each in x]
    if isinstance(x, Complex | complex):
        return getattr(x, name)
    return x if name == "real" else scalar(0, x.dtype).expand(x.shape) if isinstance(x, Formula) else 0


def _by_parts(real_rule: Callable[..., Any], data: Sequence[int], b: Builder, *args: Any, **kwargs: Any) -> Any:
    """`data` has the positions of the arguments that hold elements."""
    data = [position % len(args) for position in data]
    if any(
        isinstance(arg, Complex | complex) for position, arg in enumerate(args) if position not in data and position
    ):
        raise Decline
    b.will_be_stored = False  # what is stored is the two parts joined
    real, imag = (
        real_rule(b, *[_part(arg, name) if position in data else arg for position, arg in enumerate(args)], **kwargs)
        for name in ("real", "imag")
    )
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


_REARRANGING = """clone _to_copy lift_fresh_copy alias_copy detach_copy cat.default stack flip roll repeat tril triu
    slice_backward select_backward diag_embed diagonal_backward index_select.default gather.default take index.Tensor
    trace cumsum.default"""
_REAL_FILLS = "zeros empty.memory_format empty_strided zeros_like new_zeros empty_like ones ones_like eye"
_DATA_POSITIONS = {
    " ".join(name for name, found in RULES.items() if found.is_view): [0],
    _REARRANGING: [0],
    "copy.default": [1],
    "slice_scatter select_scatter diagonal_scatter": [0, 1],
    "constant_pad_nd masked_fill index_put.default": [0, 2],
    "where.self": [1, 2],
    "scatter.src scatter.value scatter_add.default index_copy.default": [0, 3],
    "full.default scalar_tensor full_like new_full fill": [-1],
}
for _names, _positions in _DATA_POSITIONS.items():
    for _name in _names.split():
        _rule = RULES[_name]
        COMPLEX_RULES[_name] = replace(_rule, lower=functools.partial(_by_parts, _rule.lower, _positions))
for _name in _REAL_FILLS.split():
    COMPLEX_RULES[_name] = RULES[_name]

complex_rule("view_as_real", is_view=True)(lambda b, z: z.joined())
complex_rule("view_as_complex", is_view=True)(lambda b, x: Complex.of(x))
complex_rule("_conj", is_view=True)(lambda b, z: z.conj())
complex_rule("_conj_physical")(lambda b, z: z.conj())
complex_rule("_neg_view", is_view=True)(lambda b, z: z.map(negated))
rule("_neg_view", is_view=True)(lambda b, x: negated(x))
complex_rule("complex")(lambda b, x, y: Complex(x, y))


# Pointwise operators


def _is_finite(x: Formula) -> Formula:
    return abs(x) < INF


def _choose(condition: Formula, x: Complex, y: Complex) -> Complex:
    return Complex(where(condition, x.real, y.real), where(condition, x.imag, y.imag))


def _real(like: Complex, number: float) -> Complex:
    return Complex(scalar(number, like.real.dtype), scalar(0, like.real.dtype))


def _magnitude(z: Complex) -> Formula:
    return hypot(z.real, z.imag)


def _divide(x: Complex, y: Complex) -> Complex:
    """Smith's method, which divides through by the larger part of `y` and so does not overflow on the way."""
    is_flat = abs(y.real) >= abs(y.imag)
    large, small = where(is_flat, y.real, y.imag), where(is_flat, y.imag, y.real)
    ratio = small / large
    fused = lambda factor, term: apply("fma", factor, ratio, term)
    scale = 1 / fused(small, large)
    real = where(is_flat, fused(x.imag, x.real), fused(x.real, x.imag))
    imag = where(is_flat, fused(-x.real, x.imag), fused(x.imag, -x.real))
    return _choose(y.real.eq(0) & y.imag.eq(0), x.map(lambda part: part / 0), Complex(real * scale, imag * scale))


def _exp(z: Complex) -> Complex:
    x, y = z.real, z.imag
    # Where `exp(x)` overflows, its product with a sine need not. It is then applied as four equal factors.
    is_large = x > math.log(torch.finfo(x.dtype).max) - 1
    factor = exp(where(is_large, x * 0.25, x))
    more = where(is_large, factor, 1)
    real, imag = (part * factor * more * more * more for part in (cos(y), sin(y)))
    has_no_angle = is_inf(x) & ~_is_finite(y)
    limit = Complex(factor, where(x < 0, copysign(0, y), math.nan))
    return _choose(has_no_angle, limit, Complex(real, where(y.eq(0), y, imag)))


def _log(z: Complex) -> Complex:
    large, small = maximum(abs(z.real), abs(z.imag)), minimum(abs(z.real), abs(z.imag))
    size, scale = scaled_hypot(z.real, z.imag)
    near_zero = log1p((large - 1) * (large + 1) + small * small) * 0.5
    return Complex(where((large > 0.5) & (large < 2), near_zero, log(size) - log(scale)), _angle(z))


def _sqrt(z: Complex) -> Complex:
    x, y = z.real, z.imag
    size, scale = scaled_hypot(x, y)
    large = sqrt((size + abs(x) * scale) * 0.5) / sqrt(scale)
    small = where(large.eq(0), 0, abs(y) / (2 * large))
    root = Complex(where(x < 0, small, large), copysign(where(x < 0, large, small), y))
    return _choose(is_inf(y), Complex(scalar(INF, y.dtype), y), root)


def _angle(z: Complex) -> Formula:
    return apply("atan2", z.imag, z.real)


def _sign(z: Complex) -> Complex:
    size = _magnitude(z)
    return z.map(lambda part: where(size.eq(0), 0, part / size))


POINTWISE: dict[str, Callable[..., Complex | Formula]] = {
    "add": lambda x, y, alpha: x + alpha * y,
    "mul": Complex.__mul__,
    "div.Tensor div.Scalar": _divide,
    "reciprocal": lambda z: _divide(_real(z, 1), z),
    "neg": lambda z: z.map(lambda part: 0 - part),
    "addcmul": lambda x, y, z, value: x + value * y * z,
    "addcdiv": lambda x, y, z, value: x + _divide(value * y, z),
    "abs": _magnitude,
    "angle": _angle,
    "sgn": _sign,
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "polar": lambda size, angle: Complex(size.real * cos(angle.real), size.real * sin(angle.real)),
}
PREDICATES: dict[str, Callable[..., Formula]] = {
    "eq": lambda x, y: x.real.eq(y.real) & x.imag.eq(y.imag),
    "ne": lambda x, y: x.real.ne(y.real) | x.imag.ne(y.imag),
    "isnan": lambda z: is_nan(z.real) | is_nan(z.imag),
}


def _pointwise(function: Callable[..., Any], b: Builder, *args: Number, **kwargs: Number) -> Any:
    return function(*[lifted(b, arg) for arg in args], **{name: lifted(b, arg) for name, arg in kwargs.items()})


def _predicate(function: Callable[..., Formula], b: Builder, *args: Number) -> Formula:
    dtype = _common_part_dtype(*[arg for arg in args if isinstance(arg, Complex | Formula)])
    return function(*[lifted(b, arg, dtype) for arg in args])


def _common_part_dtype(*tensors: Complex | Formula) -> torch.dtype:
    """Tensors that are not all complex and of one precision are left to ATen, to promote or to refuse."""
    dtypes = {tensor.real.dtype if isinstance(tensor, Complex) else None for tensor in tensors}
    if len(dtypes) > 1 or (dtype := dtypes.pop()) is None:
        raise Decline
    return dtype


for _names, _function in POINTWISE.items():
    complex_rule(_names)(functools.partial(_pointwise, _function))
for _names, _function in PREDICATES.items():
    complex_rule(_names)(functools.partial(_predicate, _function))


@complex_rule("sub")
def subtract(b: Builder, x: Number, y: Number, alpha: complex) -> Complex:
    return lifted(b, x) + lifted(b, -alpha) * lifted(b, y)


@complex_rule("rsub")
def subtract_from(b: Builder, x: Number, y: Number, alpha: complex) -> Complex:
    return subtract(b, y, x, alpha)


_POWERS: dict[float, Callable[[Complex], Complex]] = {
    0: lambda z: _real(z, 1),
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    -1: lambda z: _divide(_real(z, 1), z),
    -2: lambda z: _divide(_real(z, 1), z * z),
    0.5: _sqrt,
}


@complex_rule("pow.Tensor_Scalar")
def power(b: Builder, z: Number, exponent: Number) -> Complex:
    if not isinstance(exponent, int | float) or exponent not in _POWERS:
        raise Decline  # eager goes through a logarithm
    return _POWERS[exponent](lifted(b, z))


# Reductions and products


def _cast(b: Builder, x: Complex | Formula) -> Complex:
    return Complex(*(_part(x, name).to(b.dtype) for name in ("real", "imag")))


@complex_rule("sum.default sum.dim_IntList")
def total(
    b: Builder, x: Complex | Formula, dims: reductions.Dims = None, keepdim: bool = False, **_: object
) -> Complex:
    """Both parts in one pass over memory."""
    z = _cast(b, x)
    return Complex.of(b.sum(z.joined(), reductions.dims_of(z.real, dims)))


@complex_rule("mean.default mean.dim")
def mean(b: Builder, x: Complex | Formula, dims: reductions.Dims = None, keepdim: bool = False, **_: object) -> Complex:
    real = _cast(b, x).real
    count = product(real.shape[dim] for dim in reductions.dims_of(real, dims))
    return _divide(total(b, x, dims), lifted(b, count))


@complex_rule("linalg_vector_norm")
def vector_norm(b: Builder, z: Complex, *args: Any, **kwargs: Any) -> Formula:
    _common_part_dtype(z)
    return reductions.vector_norm(b, _magnitude(z.map(lambda part: part.to(b.dtype))), *args, **kwargs)


@complex_rule("dot")
def dot(b: Builder, x: Complex, y: Complex) -> Complex:
    _common_part_dtype(x, y)
    return (x * y).map(lambda part: b.sum(part, [0]))


@complex_rule("vdot")
def conjugate_dot(b: Builder, x: Complex, y: Complex) -> Complex:
    _common_part_dtype(x, y)
    return dot(b, x.conj(), y)


def _transposed(z: Complex) -> Complex:
    return z.map(lambda part: part.transpose(-2, -1))


@complex_rule("mm.default bmm.default", needs_memory=True)
def matmul(b: Builder, left: Complex, right: Complex) -> Complex:
    """One real product with the same count of multiplications, which reads the larger operand where it lies."""
    _common_part_dtype(left, right)
    (*batch, rows, terms), columns = left.real.shape, right.real.shape[-1]
    if isinstance(terms, int) and terms <= _THIN:
        outer = left.map(lambda part: b.reusable(part).unsqueeze(-1)) * right.map(
            lambda part: b.reusable(part).unsqueeze(-3)
        )
        return outer.map(lambda part: b.sum(part, [-2]).reshape((*batch, rows, columns)))
    larger = max(left, right, key=lambda z: b.symbols.estimate(z.real.numel))
    if is_negated(larger.imag) and not is_negated(larger.real):
        return matmul(b, left.conj(), right.conj()).conj()
    order = b.natural_order(larger.real)
    is_by_rows = order.index(len(batch)) < order.index(len(batch) + 1)
    if larger is not left and not is_by_rows:
        return _transposed(matmul(b, _transposed(right), _transposed(left)))

    def matrix(x: Formula, height: Size, width: Size) -> Formula:
        shape = (*batch, tidy(height), tidy(width))
        return x.reshape(shape) if x.reshape(shape).as_view() else read(b.view(x, range(x.ndim))).reshape(shape)

    if larger is left and is_by_rows:
        # Each element on the right becomes the block [[real, imag], [-imag, real]].
        blocks = Complex(right.joined(), Complex(negated(right.imag), right.real).joined()).joined()
        blocks = matrix(blocks.transpose(-2, -1).transpose(-3, -2), 2 * terms, 2 * columns)
        result = products.matmul(b, matrix(left.joined(), rows, 2 * terms), blocks)
        return Complex.of(result.reshape((*batch, rows, columns, 2)))
    # Each part on the left times each part on the right.
    tall = matrix(_transposed(left).joined(), terms, 2 * rows).transpose(-2, -1)
    result = products.matmul(b, tall, matrix(right.joined(), terms, 2 * columns))
    both = Complex.of(result.reshape((*batch, rows, 2, columns, 2)).transpose(-3, -2))
    by_real, by_imag = Complex.of(both.real), Complex.of(both.imag)
    return Complex(by_real.real - by_imag.imag, by_real.imag + by_imag.real)


@complex_rule("mv", needs_memory=True)
def matrix_vector(b: Builder, matrix: Complex, vector: Complex) -> Complex:
    _common_part_dtype(matrix, vector)
    return matmul(b, matrix, vector.map(lambda part: part.unsqueeze(1))).map(lambda part: part.reshape(b.shape))


@complex_rule("addmm.default baddbmm.default", needs_memory=True)
def add_matmul(b: Builder, bias: Complex, left: Complex, right: Complex, beta: Number, alpha: Number) -> Complex:
    _common_part_dtype(bias, left)
    if alpha != 1 or beta != 1:
        raise Decline
    return bias + matmul(b, left, right)
