"""The part of `torch_private.py` that needs sympy. It is imported when the first symbolic size is made."""

from __future__ import annotations

import sympy
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy import printers

from jitnb.torch_private import method_of, require, without_dynamo


class FullShapeEnv(symbolic_shapes.ShapeEnv):
    """torch's, less all that would import its compilers, and less one unsound conclusion."""

    __init__ = without_dynamo(symbolic_shapes.ShapeEnv.__init__)
    _init = without_dynamo(method_of(symbolic_shapes.ShapeEnv, "_init"))

    def _get_user_frame(self) -> None:
        return None

    def _maybe_guard_rel(self, expr: sympy.Basic) -> None:
        """Draw conclusions from a new guard, unless it has a product with a factor that may be 0.

        torch would divide by that factor, and so conclude `n == 4` from `k*(n - 4) == 0`.
        """
        products = expr.atoms(sympy.Mul) | self.simplify(expr).atoms(sympy.Mul)
        factors = [[each for each in product.args if each.free_symbols] for product in products]
        ranges = (self.bound_sympy(each) for varying in factors if len(varying) > 1 for each in varying)
        if not any(each.lower <= 0 <= each.upper for each in ranges):
            super()._maybe_guard_rel(expr)


class ExpressionPrinter(printers.PythonPrinter):
    def _print_Float(self, expr: sympy.Float) -> str:
        return repr(float(expr))

    def _print_Not(self, expr: sympy.Not) -> str:
        return f"(not ({self._print(expr.args[0])}))"


_ENVIRONMENT = FullShapeEnv()
require(SymNode(1, _ENVIRONMENT, int, 1), "_expr")
require(
    _ENVIRONMENT,
    "backed_var_to_val bound_sympy constrain_symbol_range create_symbol create_symfloatnode create_symintnode "
    "create_unspecified_symbol guards simplify suppress_guards",
)
