"""The tracer's symbolic numbers in, expressions in the user's named sizes out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from jitnb.autograd.sizes import OPERATORS
from jitnb.exporting.capturing import Capture
from jitnb.exporting.expressions import Expression, name_of
from jitnb.exporting.signature import Input
from jitnb.recording.symbols import SYMBOLIC, expression


class Sizing:
    def __init__(self, capture: Capture, inputs: Sequence[tuple[Input, torch.Tensor]]) -> None:
        self._symbols = capture.symbols
        shapes = {id(tensor): spec.shape for spec, tensor in inputs}
        self._named: dict[sympy.Symbol, sympy.Expr] = {}
        for symbol, variable in self._symbols.variables.items():
            if not variable.function:
                shape = shapes.get(id(capture.tensor_of.get(variable.key)))
                size = shape and variable.accessor.startswith(".size(") and shape[int(variable.accessor[6:-1])]
                if not isinstance(size, tuple):
                    raise ValueError(f"{variable.name} is marked as varying, but dynamic_shapes does not name it")
                self._named[symbol] = sympy.Symbol(size[0], integer=True, positive=True) * size[1] + size[2]

    def labels(self) -> dict[str, str]:
        return {str(symbol): str(size).replace(" ", "") for symbol, size in self._named.items()}

    def number(self, number: Any) -> Expression:
        return self._expression(expression(number).xreplace(self._named)) if isinstance(number, SYMBOLIC) else number

    def conditions(self) -> tuple[Expression, ...]:
        found = []
        for condition in dict.fromkeys(each.xreplace(self._named) for each in self._symbols.conditions()):
            names = condition.free_symbols - self._symbols.variables.keys()
            if isinstance(condition, sympy.Eq) and names == condition.free_symbols:
                _refuse_if_pinned(sympy.expand(condition.lhs - condition.rhs))
            if condition is not sympy.true:
                found.append(self._expression(condition))
        return tuple(found)

    def _expression(self, term: sympy.Basic) -> Expression:
        if not term.free_symbols:
            return int(term) if term.is_Integer else float(term) if term.is_number else bool(term)
        if variable := self._symbols.variables.get(term):
            return [_known(variable.function, variable.name), *map(self.number, variable.operands)]
        if term.is_Symbol:
            return term.name
        name, operands = _known(OPERATORS.get(type(term).__name__), term), [*map(self._expression, term.args)]
        return [name, *operands] if len(operands) == 1 else functools.reduce(lambda a, b: [name, a, b], operands)


def _known(function: Any, what: Any) -> str:
    if (name := name_of(function)) is None:
        raise ValueError(f"cannot export the arithmetic on sizes in {what}")
    return name


def _refuse_if_pinned(difference: sympy.Expr) -> None:
    if len(difference.free_symbols) == 1 and difference.is_polynomial() and sympy.degree(difference) == 1:
        (name,) = difference.free_symbols
        raise ValueError(f"the code works only where {name} = {sympy.solve(difference)[0]}, so that size cannot vary")
