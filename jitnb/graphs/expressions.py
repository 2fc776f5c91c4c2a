"""Arithmetic on named numbers, as plain data: a number, a name, or `[function, *operands]`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

Expression = Any

_INFIX = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and_": "and", "or_": "or"}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_INFIX, "neg", "abs", "not_")},
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "isfinite", "isnan", "isinf")},
    **{function.__name__: function for function in (int, float, bool, min, max, round)},
    "pow": pow,  # fx would write `operator.pow(-1, n)` as `-1 ** n`
    "float_pow": math.pow,
}
_SYNONYMS: dict[Any, str] = {
    **{getattr(operator, f"i{name}"): name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")},
    **{getattr(torch, f"sym_{name}"): name for name in ("int", "float", "min", "max", "sqrt")},
    **{torch.sym_not: "not_", abs: "abs", operator.pow: "pow", math.trunc: "int", operator.truth: "bool"},
}


def name_of(function: object) -> str | None:
    return _SYNONYMS.get(function) or next((name for name, known in FUNCTIONS.items() if known is function), None)


def evaluate(expression: Expression, sizes: Mapping[str, int]) -> Any:
    if isinstance(expression, list):
        return FUNCTIONS[expression[0]](*[evaluate(operand, sizes) for operand in expression[1:]])
    return sizes[expression] if isinstance(expression, str) else expression


def names_in(expression: Expression) -> set[str]:
    if isinstance(expression, list):
        if expression[0] not in FUNCTIONS:
            raise ValueError(f"{expression[0]!r} is not a function of sizes")
        return set().union(*map(names_in, expression[1:]))
    return {expression} if isinstance(expression, str) else set()


def text_of(expression: Expression, is_inner: bool = False) -> str:
    if not isinstance(expression, list):
        return str(expression)
    name, *operands = expression
    if name not in _INFIX:
        return f"{name.rstrip('_')}({', '.join(map(text_of, operands))})"
    text = f" {_INFIX[name]} ".join(text_of(operand, is_inner=True) for operand in operands)
    return f"({text})" if is_inner else text
