"""Adds the graph nodes that compute a symbolic size, such as `n // 2`, from the graph's inputs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from jitnb.autograd.nodes import aten, value
from jitnb.deferred import sympy
from jitnb.errors import Unsupported
from jitnb.graphs.notes import annotate, set_value
from jitnb.torch_private import SYMBOLIC, Arguments

# By the name of the sympy class. Operators of two arguments are folded over as many as the expression has.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "ToFloat": torch.sym_float,
    "TruncToInt": torch.sym_int,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
    "Abs": operator.abs,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": torch.sym_not,
}


class Sizes:
    """Builds each distinct expression once, when an operator first takes it as an argument."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._nodes: dict[Any, fx.Node] = {}

    def bind(self, inputs: list[fx.Node]) -> None:
        """Give each symbol the node that reads it from the graph's inputs, and mark that node as its source."""
        for node in inputs:
            if isinstance(value(node), SYMBOLIC) and self._is_new_symbol(value(node)):
                self._bind(node)
        for node in inputs:
            if isinstance(fake := value(node), torch.Tensor):
                for read, sizes in ((aten.sym_size.int, fake.shape), (aten.sym_stride.int, fake.stride())):
                    for dim, size in enumerate(sizes):
                        if isinstance(size, torch.SymInt) and self._is_new_symbol(size):
                            self._bind(self._emit(read, (node, dim), size))

    def argument(self, number: torch.SymInt | torch.SymFloat) -> Any:
        """The node or constant that stands for a symbolic number."""
        return self._build(number.node.expr)

    def _is_new_symbol(self, number: torch.SymInt | torch.SymFloat) -> bool:
        return number.node.expr.is_Symbol and number.node.expr not in self._nodes

    def _bind(self, node: fx.Node) -> None:
        annotate(node, is_symbol=True)
        self._nodes[value(node).node.expr] = node

    def _emit(self, function: Callable[..., object], args: Arguments, result: object) -> fx.Node:
        node = self._graph.create_node("call_function", function, args, name="number")
        set_value(node, result)
        return node

    def _apply(self, function: Callable[..., object], *args: object) -> Any:
        # A derivative formula divides in C++, where 0 gives infinity. Comparing adds a guard, since Python would raise.
        if function is operator.truediv and _is_size(args[1]) and value(args[1]) == 0:
            raise Unsupported("a derivative divides by a size that is 0")
        result = function(*fx.node.map_arg(args, value))
        return self._emit(function, args, result) if isinstance(result, SYMBOLIC) else result

    def _build(self, expression: sympy.Basic) -> Any:
        if not expression.free_symbols:
            kind = int if expression.is_Integer else float if expression.is_number else bool
            return kind(expression)
        if expression not in self._nodes:
            function = OPERATORS.get(type(expression).__name__)
            if function is None:
                raise Unsupported(f"the size {expression} cannot be computed from the graph's inputs")
            args = [self._build(arg) for arg in expression.args]
            apply = functools.partial(self._apply, function)
            self._nodes[expression] = apply(*args) if len(args) == 1 else functools.reduce(apply, args)
        return self._nodes[expression]


def _is_size(item: object) -> bool:
    """Whether it is a node computed from sizes alone, and from no float."""
    return isinstance(item, fx.Node) and all(symbol.is_integer for symbol in value(item).node.expr.free_symbols)
