"""Finds the parameters through which a user's `@triton.jit` function may write to memory.

Nothing declares that, so the source is read. The answer errs on the safe side: a pointer that goes anywhere but
into `tl.load` counts as written, which only costs a copy.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from types import FunctionType

from jitnb.recording.refusal import Refusal

_READS = {"load"}
_STORES = ("store", "atomic_")
_PASS_POINTERS_ON = {"make_block_ptr", "advance", "multiple_of", "max_contiguous", "broadcast_to", "where"}


def written_parameters(function: FunctionType) -> set[str]:
    try:
        source = textwrap.dedent(inspect.getsource(function))
    except OSError:
        raise Refusal("unsupported_operator", f"the source of the Triton kernel {function.__name__} is lost") from None
    if "pointer_type" in source:
        raise Refusal("tensor_identity", f"the Triton kernel {function.__name__} makes pointers out of numbers")
    flow = _Flow(function)
    nodes = list(ast.walk(ast.parse(source)))
    while any([flow.follow(node) for node in nodes]):  # a loop can carry a pointer to an earlier line
        pass
    return set().union(*(flow.written_by(node) for node in nodes if isinstance(node, ast.Call)))


class _Flow:
    """For each variable, the parameters that its value may be an offset from."""

    def __init__(self, function: FunctionType) -> None:
        self._globals = function.__globals__
        self._origins = {name: {name} for name in inspect.signature(function).parameters}

    def follow(self, node: ast.AST) -> bool:
        """Whether this statement showed something new."""
        match node:
            case ast.Assign(targets=targets, value=value):
                pass
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
                targets, value = [node.target], node.value
            case ast.For() | ast.comprehension():
                targets, value = [node.target], node.iter
            case _:
                return False
        found, changed = self._origins_of(value), False
        for name in (part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)):
            known = self._origins.setdefault(name, set())
            changed |= not found <= known
            known |= found
        return changed

    def written_by(self, call: ast.Call) -> set[str]:
        name = self._builtin(call)
        if name in _READS or name in _PASS_POINTERS_ON:
            return set()
        return self._origins_of(call.args[0] if name.startswith(_STORES) and call.args else call)

    def _origins_of(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return set(self._origins.get(node.id, ()))
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type"):
            return set()
        if isinstance(node, ast.Call) and self._builtin(node) in _READS:
            return set()
        return set().union(*map(self._origins_of, ast.iter_child_nodes(node)))

    def _builtin(self, call: ast.Call) -> str:
        """`f`, for a call of `tl.f`."""
        match call.func:
            case ast.Attribute(value=ast.Name(id=module), attr=name):
                return name if getattr(self._globals.get(module), "__name__", "") == "triton.language" else ""
        return ""
