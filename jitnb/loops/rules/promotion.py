"""Type promotion for pointwise operators, and the decorator that applies it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitnb.deferred import sympy
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, Operand, Scalar, scalar
from jitnb.loops.ir import Constant
from jitnb.loops.rules.table import Function, rule
from jitnb.loops.values import HALVES, INTEGERS


def known(formula: Formula) -> Any:
    """The Python number that every element equals, or None."""
    return formula.value.value if isinstance(formula.value, Constant) else None


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def _dtype_of_number(number: Scalar) -> torch.dtype:
    if isinstance(number, bool):
        return torch.bool
    is_integer = isinstance(number, int) or (isinstance(number, sympy.Expr) and number.is_integer)
    return torch.int64 if is_integer else torch.get_default_dtype()


def common_dtype(operands: Sequence[Operand]) -> torch.dtype:
    """Tensors with dimensions decide. Those without, and then numbers, count only if they are of a higher category."""
    tensors = [operand for operand in operands if isinstance(operand, Formula)]
    ranks = [
        [tensor.dtype for tensor in tensors if tensor.ndim],
        [tensor.dtype for tensor in tensors if not tensor.ndim],
        [_dtype_of_number(operand) for operand in operands if not isinstance(operand, Formula)],
    ]
    candidates = [functools.reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes]
    return max(candidates, key=_category)


def number_as(b: Builder, number: Scalar, dtype: torch.dtype) -> Formula:
    """A number in `dtype`. One that does not fit is left to eager, which may wrap it or raise."""
    if dtype != torch.bool and dtype != torch.float64:
        limits = torch.iinfo(dtype) if dtype in INTEGERS else torch.finfo(dtype)
        if isinstance(number, int | float):
            is_special = dtype.is_floating_point and (number != number or abs(number) == float("inf"))
            if not is_special and not limits.min <= number <= limits.max:
                raise Decline
        elif isinstance(number, sympy.Expr) and dtype in INTEGERS and dtype != torch.int64:
            wide = scalar(number, torch.int64)
            b.require((wide >= limits.min) & (wide <= limits.max))
    return scalar(number, dtype)


def promoted(b: Builder, operand: Operand | str | None, dtype: torch.dtype, exact_numbers: bool = False) -> Any:
    """`operand` as eager's kernel sees it: rounded to `dtype`, and then widened for arithmetic."""
    if isinstance(operand, Formula):
        operand = b.broadcastable(operand, b.shape)
        return operand.to(torch.float32 if exact_numbers and not operand.ndim and dtype in HALVES else dtype).widened()
    if operand is None or isinstance(operand, str):
        return operand
    return number_as(b, operand, torch.float32 if exact_numbers and dtype in HALVES else dtype).widened()


def pointwise(names: str, exact_numbers: bool = True) -> Callable[[Function], Function]:
    """Register a function of formulas that all have the result's type. Numbers and flags become formulas too.

    With half types, most of eager's kernels use a number at float32 precision; the others round it first.
    """

    def register(function: Function) -> Function:
        @rule(names)
        def lower(b: Builder, *args: Any, **kwargs: Any) -> Any:
            convert = lambda operand: promoted(b, operand, b.dtype, exact_numbers)
            return function(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})

        return function

    return register


def predicate(names: str) -> Callable[[Function], Function]:
    """Register a function of formulas that have been promoted to their common type."""

    def register(function: Function) -> Function:
        @rule(names)
        def lower(b: Builder, *args: Operand) -> Any:
            return function(*[promoted(b, operand, common_dtype(args)) for operand in args])

        return function

    return register
