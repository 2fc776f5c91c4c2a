"""Which sizes and numbers that depend on data may stay in a graph of `jitnb.compile`.

Such a value, a *finding*, is a symbol that the graph itself computes, so no guard can test it. It stays only if the
trace would be the same for any value. Otherwise its *site*, the place in the code that read it, is reported to capture,
which traces again with a graph break there:

    kept = x[x > 0]             # stays: u0 = len(kept)
    y = kept.sum() / len(kept)  # stays: the graph does the arithmetic
    if len(kept) > 3: ...       # Python needs the value, so the first line becomes a break

The exceptions are two assumptions that the graph checks as it runs: a size is at least 2, and two sizes are equal
where an operator needs that. If a check fails, Python runs the segment again.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import torch

from jitnb.deferred import sympy
from jitnb.journal.origin import Origin
from jitnb.recording.symbols import Scalar, SymbolTable, example, expression
from jitnb.torch_private import SYMBOLIC

# Stand-ins for the values, by which shape rules choose a case. A rule that depends on one adds a condition.
INT_HINT, FLOAT_HINT = 3, 1.375


@dataclass(frozen=True)
class DataSite:
    key: Hashable  # capture's name for the place
    failure: str  # the message of the error if a check of its size fails


def real_power(base: float, exponent: float) -> float:
    if type(result := base**exponent) is not float:
        raise RuntimeError("a power of a negative number is complex")
    return result


# Python's arithmetic -> what the graph calls for it. If one gives a float for the hints, it does for any values.
_FLOAT_ARITHMETIC: dict[object, Callable[..., object]] = {
    **{
        getattr(operator, prefix + name): getattr(operator, name)
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")
        for prefix in ("", "i")
    },
    **{each: each for each in (operator.neg, abs, float, math.sqrt, math.exp, math.log, math.log2, math.log10)},
    **{each: each for each in (math.log1p, math.sin, math.cos, math.tanh, math.fabs, math.pow)},
    **dict.fromkeys((operator.pow, operator.ipow, pow), real_power),
    operator.abs: abs,
}


def float_arithmetic(function: object, operands: tuple[Scalar, ...]) -> Callable[..., object] | None:
    kinds = {type(example(operand)) for operand in operands}
    if function is min or function is max:  # which return one of the operands, whatever its type
        return function if kinds == {float} else None
    if _FLOAT_ARITHMETIC.get(function) is real_power and kinds == {int}:  # the exponent's sign decides the type
        return None
    return _FLOAT_ARITHMETIC.get(function) if kinds <= {int, float} else None


class Findings:
    def __init__(self, symbols: SymbolTable) -> None:
        self._symbols = symbols
        self._sites: dict[sympy.Symbol, set[Hashable]] = {}
        self._unused: set[Hashable] = set()  # the sites of numbers that no operator has taken yet
        self._needed: set[Hashable] = set()
        self._conditions_seen = 0

    def __bool__(self) -> bool:
        return bool(self._sites)

    def new_size(self, site: DataSite, hint: int, origin: Origin | None) -> torch.SymInt:
        return self._note(self._symbols.new_finding(max(hint, 2), origin, is_size=True), {site.key})

    def new_number(self, site: DataSite, is_float: bool, origin: Origin | None) -> Scalar:
        self._unused.add(site.key)
        return self._note(self._symbols.new_finding(FLOAT_HINT if is_float else INT_HINT, origin), {site.key})

    def new_result(self, hint: float, operands: Iterable[Scalar], origin: Origin | None) -> Scalar:
        return self._note(self._symbols.new_finding(hint, origin), self.sites_of(operands))

    def _note(self, symbol: Scalar, sites: set[Hashable]) -> Scalar:
        self._sites[expression(symbol)] = sites
        return symbol

    def sites_of(self, values: Iterable[object]) -> set[Hashable]:
        """The sites that these numbers, or the sizes of these tensors, depend on."""
        if not self._sites:
            return set()
        numbers = (n for each in values for n in (each.shape if isinstance(each, torch.Tensor) else (each,)))
        terms = (expression(each) for each in numbers if isinstance(each, (*SYMBOLIC, sympy.Basic)))
        return {site for term in terms for symbol in term.free_symbols for site in self._sites.get(symbol, ())}

    def note_use(self, operands: Iterable[object]) -> None:
        self._unused -= self.sites_of(each for each in operands if not isinstance(each, torch.Tensor))

    def note_need(self, values: Iterable[object]) -> None:
        """Python needs these values."""
        self._needed |= self.sites_of(values)

    def note_conditions(self, of_an_operator: bool = False) -> None:
        """Look at what has been assumed since the last look."""
        guards = self._symbols.env.guards
        for condition in (guard.expr for guard in guards[self._conditions_seen :]):
            equates = isinstance(condition, sympy.Eq) and all(
                x in self._sites and x.is_positive for x in condition.args
            )
            if not (equates and of_an_operator):
                self.note_need([condition])
        self._conditions_seen = len(guards)

    def needed_in_python(self, with_unused: bool = False) -> set[Hashable]:
        """The sites that must be breaks. A number that no operator takes gains nothing from the graph."""
        self.note_conditions()
        return self._needed | self._unused if with_unused else self._needed
