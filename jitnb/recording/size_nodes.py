"""Answers most of PyTorch's questions about symbolic sizes without sympy's algebra.

Each `SymInt` and `SymBool` holds a *node*, which does its arithmetic. Making one fake tensor asks dozens of questions
such as `384*n*m >= 0`, nearly all of which follow from every size being at least 2. Our nodes answer those from
`polynomials.py`, and assume nothing new in doing so. Any other question goes to PyTorch's node, which may add a guard.
"""

from __future__ import annotations

import functools
import operator
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy

from jitnb.recording.polynomials import exact_quotient, range_of_difference
from jitnb.torch_private import ShapeEnv, SymNode, original_expression

_TRUTHS = {True: sympy.true, False: sympy.false}
# Gives the expression of a result from those of its operands, or None if that takes PyTorch's reasoning.
Rule = Callable[[ShapeEnv, sympy.Basic, sympy.Basic], sympy.Basic | None]


@dataclass
class _Known:
    """What has been worked out in one environment. A symbol's range only ever narrows, so all of it stays true."""

    differences: dict[tuple[sympy.Basic, sympy.Basic], tuple[float, float]] = field(default_factory=dict)
    least_values: dict[sympy.Basic, int | None] = field(default_factory=dict)


_KNOWN: weakref.WeakKeyDictionary[ShapeEnv, _Known] = weakref.WeakKeyDictionary()


def _difference(env: ShapeEnv, first: sympy.Basic, second: sympy.Basic) -> tuple[float, float]:
    """Bounds on `first - second`."""
    known = _KNOWN.get(env) or _KNOWN.setdefault(env, _Known())

    def least(atom: sympy.Basic) -> int | None:
        if atom not in known.least_values:
            span = env.var_to_range.get(atom) if atom.is_Symbol else env.bound_sympy(atom)
            known.least_values[atom] = int(span.lower) if span is not None and span.lower.is_Integer else None
        return known.least_values[atom]

    if (bounds := known.differences.get((first, second))) is None:
        bounds = known.differences[first, second] = range_of_difference(first, second, least)
    return bounds


def _arithmetic(function: Callable[[sympy.Basic, sympy.Basic], sympy.Basic]) -> Rule:
    remembered = functools.lru_cache(maxsize=4096)(function)
    return lambda _, first, second: remembered(first, second)


def _comparison(compare: Callable[[float, int], bool]) -> Rule:
    def rule(env: ShapeEnv, first: sympy.Basic, second: sympy.Basic) -> sympy.Basic | None:
        low, high = _difference(env, first, second)
        answer = compare(low, 0)
        return _TRUTHS[answer] if answer == compare(high, 0) == compare(min(max(low, 0), high), 0) else None

    return rule


def _larger(env: ShapeEnv, first: sympy.Basic, second: sympy.Basic) -> sympy.Basic | None:
    low, high = _difference(env, first, second)
    return first if low >= 0 else second if high <= 0 else None


def _smaller(env: ShapeEnv, first: sympy.Basic, second: sympy.Basic) -> sympy.Basic | None:
    low, high = _difference(env, first, second)
    return second if low >= 0 else first if high <= 0 else None


def _quotient(env: ShapeEnv, above: sympy.Basic, below: sympy.Basic) -> sympy.Basic | None:
    is_plain = _difference(env, below, sympy.S.Zero)[0] > 0 and _difference(env, above, sympy.S.Zero)[0] >= 0
    return exact_quotient(above, below) if is_plain else None


def _remainder(env: ShapeEnv, above: sympy.Basic, below: sympy.Basic) -> sympy.Basic | None:
    return None if _quotient(env, above, below) is None else sympy.S.Zero


def _connective(neutral: sympy.Basic) -> Rule:
    def rule(_: ShapeEnv, first: sympy.Basic, second: sympy.Basic) -> sympy.Basic | None:
        for one, other in ((first, second), (second, first)):
            if one is sympy.true or one is sympy.false:
                return other if one is neutral else one
        return None

    return rule


def _binary(name: str, function: Callable[[Any, Any], Any], rule: Rule, kind: type = int) -> Callable[..., SymNode]:
    """A node's method for two operands of this kind."""
    inherited = getattr(SymNode, name)

    def method(first: SymNode, second: SymNode) -> SymNode:
        env, a, b = first.shape_env, first.hint, second.hint
        is_plain = type(a) is kind and type(b) is kind and second.shape_env is env and not _is_traced_by_torch()
        if is_plain and (expr := rule(env, first.expr, second.expr)) is not None:
            return SizeNode(expr, env, type(hint := function(a, b)), hint)
        return adopted(inherited(first, second))

    return method


def _question(name: str) -> Callable[..., bool]:
    inherited = getattr(SymNode, name)

    def method(node: SymNode, file: str, line: int) -> bool:
        expr = original_expression(node)
        return expr is sympy.true if expr is sympy.true or expr is sympy.false else inherited(node, file, line)

    return method


def _is_traced_by_torch() -> bool:
    """A user's back end may give our fakes to `make_fx`, which must see all arithmetic on their sizes."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(proxies and proxies.get_proxy_mode())


def adopted(node: SymNode) -> SymNode:
    """The same node, made one of ours. So is each result of arithmetic on it."""
    if type(node) is SymNode:
        node.__class__ = SizeNode
    return node


class SizeNode(SymNode):
    add = _binary("add", operator.add, _arithmetic(operator.add))
    sub = _binary("sub", operator.sub, _arithmetic(operator.sub))
    mul = _binary("mul", operator.mul, _arithmetic(operator.mul))
    int_floordiv = _binary("int_floordiv", operator.floordiv, _quotient)
    mod = _binary("mod", operator.mod, _remainder)
    sym_max = _binary("sym_max", max, _larger)
    sym_min = _binary("sym_min", min, _smaller)
    eq = _binary("eq", operator.eq, _comparison(operator.eq))
    ne = _binary("ne", operator.ne, _comparison(operator.ne))
    lt = _binary("lt", operator.lt, _comparison(operator.lt))
    le = _binary("le", operator.le, _comparison(operator.le))
    gt = _binary("gt", operator.gt, _comparison(operator.gt))
    ge = _binary("ge", operator.ge, _comparison(operator.ge))
    and_ = _binary("and_", operator.and_, _connective(sympy.true), bool)
    or_ = _binary("or_", operator.or_, _connective(sympy.false), bool)

    guard_bool = _question("guard_bool")
    guard_or_false = _question("guard_or_false")
    guard_or_true = _question("guard_or_true")
    expect_true = _question("expect_true")
    statically_known_true = _question("statically_known_true")

    @property
    def expr(self) -> sympy.Basic:
        return super().expr if self.shape_env.replacements else original_expression(self)

    def maybe_as_int(self) -> int | None:
        expr = self.expr
        return int(expr) if expr.is_Integer else None if expr.is_Symbol else super().maybe_as_int()

    def wrap_int(self, number: int) -> SymNode:
        return SizeNode(sympy.Integer(number), self.shape_env, int, number, constant=number)

    def wrap_bool(self, truth: bool) -> SymNode:
        return SizeNode(_TRUTHS[truth], self.shape_env, bool, truth, constant=truth)
