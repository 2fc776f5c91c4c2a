"""Sizes and numbers that vary from call to call: where each comes from, and arithmetic on them.

Integer arithmetic that sympy does exactly stays symbolic, so that sizes can be compared. Any other arithmetic makes
a new symbol, whose value the segment computes in Python: sympy would reorder float operations and change their bits.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from jitnb.deferred import sympy
from jitnb.journal.origin import Origin
from jitnb.recording.policy import Range, can_be_symbol
from jitnb.recording.refusal import Refusal
from jitnb.torch_private import SYMBOLIC, DimDynamic, NamedSource, PythonPrinter, ShapeEnv, original_expression

Scalar: TypeAlias = int | float | torch.SymInt | torch.SymFloat | torch.SymBool
Size: TypeAlias = int | torch.SymInt

_SIZE_LETTERS = "nmkpqr"

_EXACT_ON_INTS: dict[Any, Any] = {
    **{getattr(operator, name): getattr(operator, name) for name in ("neg", "eq", "ne", "lt", "le", "gt", "ge")},
    **{
        getattr(operator, prefix + name): getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "mod")
        for prefix in ("", "i")
    },
    min: torch.sym_min,
    max: torch.sym_max,
    torch.sym_min: torch.sym_min,
    torch.sym_max: torch.sym_max,
}


@dataclass(frozen=True)
class Variable:
    """One symbol. It is read from an input, or else computed from other numbers."""

    value: Any  # the SymInt or SymFloat
    label: str  # what the report calls it: "n"
    name: str  # as the user would write it: "x.shape[0]"
    origin: Origin | None
    key: Hashable = None
    accessor: str = ""  # what follows the input to give this number: ".size(0)"
    range: Range | None = None  # of a size or stride
    function: Callable[..., Any] | None = None
    operands: tuple[Any, ...] = ()
    is_truth: bool = False  # the function gives a bool, of which the symbol is the 0 or 1


def example(number: Any) -> Any:
    """The value that a symbolic number has in this call."""
    return number.node.pytype(number.node.hint) if isinstance(number, SYMBOLIC) else number


def identity(size: Size) -> Hashable:
    """Equal for sizes that are written alike. Comparing these assumes nothing, and takes no algebra."""
    if isinstance(size, int):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_Integer else expr


def is_same(first: Size, second: Size) -> bool:
    return identity(first) == identity(second)


def specialize(number: Any) -> Any:
    """The value that a symbolic number has in this call, guarded."""
    if isinstance(number, torch.SymFloat):
        number.node.guard_float("", 0)
    elif isinstance(number, SYMBOLIC):
        return number.node.pytype(number)
    return example(number)


def expression(number: object) -> sympy.Basic:
    """A number as it was made, before any equality that has been learnt since is applied."""
    return original_expression(number.node) if isinstance(number, SYMBOLIC) else sympy.sympify(number)


class SymbolTable:
    def __init__(self) -> None:
        self.env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        self.variables: dict[sympy.Symbol, Variable] = {}
        self._findings: set[sympy.Symbol] = set()
        self._derived: dict[Hashable, Any] = {}

    def new_size(
        self, size: int, allowed: Range, name: str, key: Hashable, accessor: str, origin: Origin | None
    ) -> Any:
        symbol = self.env.create_symbol(size, self._source(), DimDynamic.DYNAMIC)
        value = self._number(symbol, size)
        lap, letter = divmod(sum(variable.range is not None for variable in self.variables.values()), 6)
        label = _SIZE_LETTERS[letter] + (str(lap + 1) if lap else "")
        self.variables[symbol] = Variable(value, label, name, origin, key, accessor, allowed)
        return value

    def new_number(self, number: float, name: str, origin: Origin | None, **provenance: Any) -> Any:
        symbol = self.env.create_unspecified_symbol(number, self._source(), DimDynamic.DYNAMIC)
        value = self._number(symbol, number)
        self.variables[symbol] = Variable(value, name, name, origin, **provenance)
        return value

    def new_finding(self, hint: float, origin: Origin | None, is_size: bool = False) -> Scalar:
        """A symbol that the graph computes from data, and that no guard can see. A size is at least 2."""
        name = f"u{len(self._findings)}"
        if is_size:
            value = self._number(self.env.create_symbol(hint, self._source(), DimDynamic.DYNAMIC), hint)
            self.variables[value.node.expr] = Variable(value, name, name, origin)
        else:
            value = self.new_number(hint, name, origin)
        self._findings.add(value.node.expr)
        return value

    def _number(self, symbol: sympy.Basic, hint: float) -> Any:
        from jitnb.recording.size_nodes import adopted  # which imports sympy

        if type(hint) is not int:
            return self.env.create_symfloatnode(symbol, hint=hint)
        number = self.env.create_symintnode(symbol, hint=hint)
        return torch.SymInt(adopted(number.node)) if isinstance(number, torch.SymInt) else number

    def _source(self) -> NamedSource:
        return NamedSource(f"symbol{len(self.variables)}")

    def exact_form(self, function: object, operands: tuple[Scalar, ...]) -> Any:
        """The function that does this arithmetic on SymInts as Python would on ints, if there is one."""
        if not all(type(operand) in (int, torch.SymInt) for operand in operands) or len(operands) > 2:
            return None
        exact = _EXACT_ON_INTS.get(function)
        if exact in (operator.floordiv, operator.mod) and not operands[1] > 0:  # also guards against dividing by 0
            return None
        return exact

    def derive(self, function: Callable[..., object], operands: tuple[Scalar, ...], result: Scalar) -> Any:
        """A symbol for `function(*operands)`, which is `result` in this call."""
        if type(result) is not bool and not can_be_symbol(result):
            return function(*map(specialize, operands))
        if not any(expression(x).free_symbols for x in operands if isinstance(x, SYMBOLIC)):
            return result
        signature = (function, *((type(x), expression(x) if isinstance(x, SYMBOLIC) else repr(x)) for x in operands))
        if signature not in self._derived:
            name = spell_call(function, [self.describe(operand) for operand in operands], lambda f: f.__name__)
            name = name if len(name) < 60 else "a computed number"
            number = int(result) if type(result) is bool else result
            value = self.new_number(
                number, name, None, function=function, operands=operands, is_truth=number is not result
            )
            self._derived[signature] = value != 0 if type(result) is bool else value
        return self._derived[signature]

    def conditions(self) -> Iterator[sympy.Basic]:
        """All that has been assumed of the symbols, but for findings and the ranges that the symbols were made with."""
        yield from dict.fromkeys(g.expr for g in self.env.guards if self._findings.isdisjoint(g.expr.free_symbols))

    def pinned_since(self, conditions: int) -> Iterator[Variable]:
        """The inputs whose exact values have been assumed since there were so many conditions."""
        for guard in self.env.guards[conditions:]:
            if isinstance(guard.expr, sympy.Eq) and len(guard.expr.free_symbols) == 1 and "Mod" not in str(guard.expr):
                (symbol,) = guard.expr.free_symbols
                if not self.variables[symbol].is_truth:
                    yield from self.roots(guard.expr)[:1]

    def roots(self, expr: sympy.Basic) -> list[Variable]:
        """The variables read from inputs that `expr` depends on, however many computed numbers lie between."""
        needed = set(expr.free_symbols)
        for symbol, variable in reversed(self.variables.items()):
            if symbol in needed:
                needed.update(*(expression(x).free_symbols for x in variable.operands if isinstance(x, SYMBOLIC)))
        return [variable for symbol, variable in self.variables.items() if symbol in needed and not variable.function]

    def describe(self, number: object) -> str:
        if not isinstance(number, (*SYMBOLIC, sympy.Basic)):
            return repr(number)
        expr = expression(number)
        if isinstance(expr, sympy.Eq | sympy.Ne) and expr.lhs in self.variables and self.variables[expr.lhs].is_truth:
            label = self.variables[expr.lhs].label
            return label if isinstance(expr, sympy.Ne) else f"not {label}"
        return to_python(expr, lambda symbol: self.variables[symbol].label, lambda module: module)


def evaluate(function: Callable[..., object], operands: tuple[Scalar, ...]) -> Any:
    values = list(map(example, operands))
    try:
        return function(*values)
    except Exception as error:
        raise Refusal("raises", f"{type(error).__name__}: {error}") from None


_INFIX = {
    getattr(operator, prefix + name): sign
    for name, sign in {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}.items()
    for prefix in ("", "i")
} | {operator.eq: "==", operator.ne: "!=", operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="}


def spell_call(
    function: Callable[..., object], operands: list[str], name_of: Callable[[Callable[..., object]], str]
) -> str:
    if function in _INFIX:
        return f" {_INFIX[function]} ".join(text if re.fullmatch(r"[\w.]+", text) else f"({text})" for text in operands)
    return f"{name_of(function)}({', '.join(operands)})"


def to_python(expr: sympy.Basic, name_of: Callable[[sympy.Symbol], str], module_name: Callable[[str], str]) -> str:
    """Python source for an expression. `module_name` says what `math` and `torch` are called there."""
    text = re.sub(r"\b(math|torch)\.", lambda match: module_name(match[1]) + ".", PythonPrinter().doprint(expr))
    names = {symbol.name: name_of(symbol) for symbol in expr.free_symbols}
    return re.sub(r"\w+", lambda match: names.get(match[0], match[0]), text)
