"""The part of `torch_private.py` that needs sympy. It is imported when the first symbolic size is made."""

from __future__ import annotations

import sympy
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy import printers

from jitnb.torch_private import method_of, require, without_dynamo


class FullShapeEnv(symbolic_shapes.ShapeEnv):
    """torch's, less all that would import its compilers."""

    __init__ = without_dynamo(symbolic_shapes.ShapeEnv.__init__)
    _init = without_dynamo(method_of(symbolic_shapes.ShapeEnv, "_init"))

    def _get_user_frame(self) -> None:
        return None


class ExpressionPrinter(printers.PythonPrinter):
    def _print_Float(self, expr: sympy.Float) -> str:
        return repr(float(expr))

    def _print_Not(self, expr: sympy.Not) -> str:
        return f"(not ({self._print(expr.args[0])}))"


_ENVIRONMENT = FullShapeEnv()
require(SymNode(1, _ENVIRONMENT, int, 1), "_expr")
require(
    _ENVIRONMENT,
    "backed_var_to_val constrain_symbol_range create_symbol create_symfloatnode create_symintnode "
    "create_unspecified_symbol guards suppress_guards",
)
