"""Rewrites the tracer's symbols in the user's `Dim` names, and as `u0`, `u1`, ... where they depend on data."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection

from jitnb.autograd.sizes import OPERATORS
from jitnb.deferred import sympy
from jitnb.exporting.arguments import ExampleCall
from jitnb.exporting.capturing import Capture
from jitnb.exporting.dimensions import NamedSize
from jitnb.graphs.expressions import Expression, name_of, names_in
from jitnb.recording.symbols import Scalar, expression


class Sizing:
    def __init__(self, capture: Capture, arguments: ExampleCall) -> None:
        self._symbols, self._sizes = capture.symbols, {size.name for size in arguments.sizes}
        self._named = {expression(symbol): self.term(size) for symbol, size in capture.ints}
        unused = (name for n in itertools.count() if (name := f"u{n}") not in arguments.ranges)
        read = dict.fromkeys(expression(reading.symbol) for reading in capture.readings)
        self.from_data = dict(zip(read, unused))  # the name of each symbol that is read from a tensor
        self._named |= {symbol: sympy.Symbol(name, **symbol.assumptions0) for symbol, name in self.from_data.items()}
        shapes = {id(tensor): spec.shape for spec, tensor in arguments.inputs}
        for symbol, variable in self._symbols.variables.items():
            if not variable.function and symbol not in self._named:
                shape = shapes.get(id(capture.tensor_of.get(variable.key)))
                size = shape and variable.accessor.startswith(".size(") and shape[int(variable.accessor[6:-1])]
                if not isinstance(size, str):
                    raise ValueError(f"{variable.name} is marked as varying, but dynamic_shapes does not name it")
                self._named[symbol] = self.term(NamedSize.parse(size))
        self._assumed = list(dict.fromkeys(each.xreplace(self._named) for each in self._symbols.conditions()))

    def term(self, size: NamedSize) -> sympy.Expr:
        return size.at(sympy.Symbol(size.name, integer=True, positive=size.name in self._sizes or None))

    def labels(self) -> dict[str, str]:
        return {str(symbol): str(size).replace(" ", "") for symbol, size in self._named.items()}

    def number(self, number: Scalar) -> Expression:
        return self.expression(expression(number).xreplace(self._named))

    def conditions(self) -> tuple[list[Expression], list[Expression]]:
        """What has been assumed: that which can be checked before a call, and that which depends on data."""
        before, during = [], []
        for condition in self._assumed:
            if condition is not sympy.true:
                found = self.expression(condition)
                if names_in(found).isdisjoint(self.from_data.values()):
                    self._refuse_if_pinned(condition)
                    before.append(found)
                else:
                    during.append(found)
        return before, during

    def solved(self, name: str, unread: Collection[str]) -> Expression:
        """A name that is yet to be read, from an equality. Having learnt `n == u0`, the tracer may say either."""
        for condition in self._assumed:
            missing = [symbol for symbol in condition.free_symbols if symbol.name in unread]
            if isinstance(condition, sympy.Eq) and [symbol.name for symbol in missing] == [name]:
                for solution in sympy.solve(condition, missing[0]):
                    return ["floordiv", *map(self.expression, solution.as_numer_denom())]
        raise ValueError("cannot export this call: a size is needed before the data that decides it has been read")

    def expression(self, term: sympy.Basic) -> Expression:
        if not term.free_symbols:
            return int(term) if term.is_Integer else float(term) if term.is_number else bool(term)
        if variable := self._symbols.variables.get(term):
            operands = [each if type(each) in (int, float, bool) else self.number(each) for each in variable.operands]
            return [_known(variable.function, variable.name), *operands]
        if term.is_Symbol:
            return term.name
        name, operands = _known(OPERATORS.get(type(term).__name__), term), [*map(self.expression, term.args)]
        return [name, *operands] if len(operands) == 1 else functools.reduce(lambda a, b: [name, a, b], operands)

    def _refuse_if_pinned(self, condition: sympy.Basic) -> None:
        if isinstance(condition, sympy.Eq) and len(condition.free_symbols) == 1:
            (name,), difference = condition.free_symbols, sympy.expand(condition.lhs - condition.rhs)
            if name not in self._symbols.variables and difference.is_polynomial() and sympy.degree(difference) == 1:
                raise ValueError(f"the code works only where {name} = {sympy.solve(difference)[0]}, so it cannot vary")


def _known(function: object, what: object) -> str:
    if (name := name_of(function)) is None:
        raise ValueError(f"cannot export the arithmetic in {what}")
    return name
