"""Converts torch's symbolic numbers to polynomials, and records how the host computes each symbol from the inputs.

For example, `2 * (n // 3)` becomes `2*q0`, and the host computes `q0 = n // 3`. Nothing here may add a guard, since a
backward graph is lowered after its guards have been written.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from jitnb.deferred import sympy
from jitnb.errors import Unsupported
from jitnb.graphs.notes import is_pinned_low
from jitnb.loops.ir import Size
from jitnb.loops.sizes import estimate, tidy
from jitnb.torch_private import SYMBOLIC


@dataclass(frozen=True)
class Binding:
    """`symbol = (reading - offset) // factor`, where the reading is an input, or one of its sizes or strides."""

    position: int
    reading: str  # "", ".size(1)" or ".stride(0)"
    factor: int = 1
    offset: int = 0


@dataclass
class Symbols:
    bound: dict[sympy.Symbol, Binding] = field(default_factory=dict)
    derived: dict[sympy.Expr, sympy.Symbol] = field(default_factory=dict)  # each after those that it needs
    hints: dict[sympy.Symbol, int] = field(default_factory=dict)
    found: set[sympy.Symbol] = field(default_factory=set)  # see `expect`

    def expect(self, number: torch.SymInt | torch.SymFloat) -> None:
        """A library call will give this symbol its value, such as the length of the result of `nonzero`."""
        self.found.add(number.node.expr)
        if isinstance(number, torch.SymInt):
            self.hints[number.node.expr] = int(number.node.hint)

    def bind_input(self, position: int, example: object) -> None:
        readings = {"": example}
        if isinstance(example, torch.Tensor):
            readings = {f".size({dim})": size for dim, size in enumerate(example.shape)}
            if example.layout == torch.strided:
                readings |= {f".stride({dim})": stride for dim, stride in enumerate(example.stride())}
                readings[".storage_offset()"] = example.storage_offset()
        for reading, number in readings.items():
            if isinstance(number, torch.SymInt | torch.SymFloat):
                self._bind(position, reading, number)

    def _bind(self, position: int, reading: str, number: torch.SymInt | torch.SymFloat) -> None:
        offset, rest = number.node.expr.as_coeff_Add()
        factor, symbol = rest.as_coeff_Mul()
        if symbol.is_Symbol and symbol not in self.bound and factor.is_Integer and offset.is_Integer:
            self.bound[symbol] = Binding(position, reading, int(factor), int(offset))
            if isinstance(number, torch.SymInt):
                hint = number.node.hint
                self.hints[symbol] = 64 if hint is None else (int(hint) - int(offset)) // int(factor)

    def size(self, number: int | torch.SymInt) -> Size:
        return self.polynomial(number.node.expr) if isinstance(number, torch.SymInt) else number

    def shape(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        """In real numbers, as `strides` is: a complex tensor has one more dimension, for its two parts."""
        shape = tuple(int(size.node.hint) if is_pinned_low(size) else self.size(size) for size in tensor.shape)
        return (*shape, 2) if tensor.dtype.is_complex else shape

    def strides(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        strides = tuple(self._stride(stride) for stride in tensor.stride())
        return (*(tidy(2 * stride) for stride in strides), 1) if tensor.dtype.is_complex else strides

    def _stride(self, stride: int | torch.SymInt) -> Size:
        if not isinstance(stride, torch.SymInt):
            return stride
        # torch writes a stride with `max(1, size)`, which matters only to tensors that have no elements.
        is_clamp = lambda e: type(e).__name__ == "Max" and len(e.args) == 2 and 1 in e.args
        return self.polynomial(stride.node.expr.replace(is_clamp, lambda e: e.args[e.args[0] == 1]))

    def number(self, number: object) -> Any:
        """A graph's scalar: a Python number, a `Size`, or the symbol of a run-time float or bool."""
        if not isinstance(number, SYMBOLIC):
            return number
        if isinstance(number, torch.SymInt):
            return self.size(number)
        expression = number.node.expr
        if not expression.free_symbols:
            return float(expression) if isinstance(number, torch.SymFloat) else bool(expression)
        if expression in self.bound or expression in self.found:
            return expression
        self._require_bound(expression)
        return self.derived.setdefault(expression, sympy.Symbol(f"f{len(self.derived)}", real=True))

    def polynomial(self, expression: int | sympy.Expr) -> Size:
        """`expression`, with each part that is not a sum or a product replaced by a symbol of its own."""
        return expression if isinstance(expression, int) else tidy(self._polynomial(expression))

    def _polynomial(self, expression: sympy.Expr) -> sympy.Expr:
        if expression.is_Integer or expression in self.hints:
            return expression
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return self._polynomial(expression.base) ** expression.exp
        if (expression.is_Add or expression.is_Mul) and all(arg.is_integer for arg in expression.args):
            return expression.func(*map(self._polynomial, expression.args))
        if expression not in self.derived:
            self._require_bound(expression)
            sign = {"nonnegative": True} if expression.is_nonnegative else {}
            symbol = self.derived[expression] = sympy.Symbol(f"q{len(self.derived)}", integer=True, **sign)
            value = expression.xreplace({s: sympy.Integer(hint) for s, hint in self.hints.items()})
            self.hints[symbol] = int(value) if value.is_number else 64
        return self.derived[expression]

    def _require_bound(self, expression: sympy.Expr) -> None:
        if any(
            symbol not in self.bound and symbol not in self.hints for symbol in expression.free_symbols - self.found
        ):
            raise Unsupported(f"the size {expression} cannot be worked out from the graph's inputs")

    def estimate(self, size: Size) -> int:
        return estimate(size, self.hints)
