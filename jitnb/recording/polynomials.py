"""Compares and divides symbolic sizes as polynomials, which takes microseconds where sympy takes milliseconds.

To see that `384*n*m > 384*m` for sizes of at least 2, write `n` as `2 + a` and `m` as `2 + b`. The difference is then
`768 + 768*a + 384*b + 384*a*b`. No coefficient is negative, so it is at least 768.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

import sympy

# A product of *atoms*, each with its power. An atom is a symbol, or anything else that is no sum or product: `n // 2`.
Term = frozenset[tuple[sympy.Expr, int]]
Polynomial = dict[Term, int]  # the coefficients, none of which is 0

_CONSTANT: Term = frozenset()
_MOST_TERMS = 256


class _TooLarge(Exception):
    """Multiplying out would take longer than sympy does."""


@functools.lru_cache(maxsize=4096)
def polynomial_of(expr: sympy.Expr) -> Polynomial:
    if expr.is_Integer:
        return _constant(int(expr))
    if expr.is_Add and not _has_fraction(expr):
        return _sum(pair for part in expr.args for pair in polynomial_of(part).items())
    with suppress(_TooLarge):
        if expr.is_Mul and not _has_fraction(expr):
            return _product(map(polynomial_of, expr.args))
        if expr.is_Pow and expr.exp.is_Integer and 0 < expr.exp < _MOST_TERMS:
            return _product([polynomial_of(expr.base)] * int(expr.exp))
    return {frozenset({(expr, 1)}): 1}


def _has_fraction(expr: sympy.Expr) -> bool:
    return any(part.is_Number and not part.is_Integer for part in expr.args)


def _constant(number: int) -> Polynomial:
    return {_CONSTANT: number} if number else {}


def _sum(terms: Iterable[tuple[Term, int]]) -> Polynomial:
    total: Polynomial = {}
    for term, coefficient in terms:
        total[term] = total.get(term, 0) + coefficient
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def _product(factors: Iterable[Polynomial]) -> Polynomial:
    total = _constant(1)
    for factor in factors:
        if len(total) * len(factor) > _MOST_TERMS:
            raise _TooLarge
        total = _sum((_times(one, other), a * b) for one, a in total.items() for other, b in factor.items())
    return total


def _times(one: Term, other: Term) -> Term:
    return frozenset((Counter(dict(one)) + Counter(dict(other))).items()) if one and other else one or other


def range_of_difference(
    first: sympy.Expr, second: sympy.Expr, least: Callable[[sympy.Expr], int | None]
) -> tuple[float, float]:
    """Bounds on `first - second`. `least` gives the least value of an atom, if it has one."""
    negated = ((term, -coefficient) for term, coefficient in polynomial_of(second).items())
    shifted: list[tuple[Term, int]] = []
    for term, coefficient in _sum((*polynomial_of(first).items(), *negated)).items():
        factors = [_constant(coefficient)]
        for atom, power in term:
            if (start := least(atom)) is None:
                return -math.inf, math.inf
            factors += [polynomial_of(atom) | _constant(start)] * power
        try:
            shifted += _product(factors).items()
        except _TooLarge:
            return -math.inf, math.inf
    rest = _sum(shifted)
    start = rest.pop(_CONSTANT, 0)
    can_fall, can_rise = any(each < 0 for each in rest.values()), any(each > 0 for each in rest.values())
    return -math.inf if can_fall else start, math.inf if can_rise else start


def exact_quotient(above: sympy.Expr, below: sympy.Expr) -> sympy.Expr | None:
    """`above / below`, if both are products of symbols and a number, and the one has all the factors of the other."""
    if len(top := polynomial_of(above)) != 1 or len(bottom := polynomial_of(below)) != 1:
        return None
    (term, coefficient), (divisor, number) = *top.items(), *bottom.items()
    powers = Counter(dict(term))
    powers.subtract(dict(divisor))
    if coefficient % number or not all(atom.is_Symbol and power >= 0 for atom, power in powers.items()):
        return None
    return sympy.Mul(coefficient // number, *(atom**power for atom, power in powers.items()))
