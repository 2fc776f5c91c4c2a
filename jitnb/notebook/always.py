"""`%jitnb on`: rewrites each ordinary cell's syntax tree, so that the cell runs as it would under `%%compile`.

The cell's text is not changed, so its history, file name and line numbers are those that IPython gives it.
"""

from __future__ import annotations

import ast
import sys
from argparse import Namespace
from collections.abc import Callable

from IPython.core.interactiveshell import InteractiveShell

from jitnb.notebook import cells
from jitnb.notebook.mentions import awaits

_KEY = "jitnb_every_cell"
_CALL = f"__import__('IPython').get_ipython().meta[{_KEY!r}].run()"

RunCell = Callable[[list[ast.stmt], str, Namespace], object]  # given the statements, their file and the flags


class EveryCell(ast.NodeTransformer):
    def __init__(self, shell: InteractiveShell, run_cell: RunCell) -> None:
        self._shell, self._run_cell = shell, run_cell
        self._flags: Namespace | None = None
        self._is_due = False  # magics such as %time have their own code transformed too, after the cell's
        self._waiting: tuple[list[ast.stmt], Namespace] | None = None
        shell.meta[_KEY] = self

    def turn_on(self, flags: Namespace) -> None:
        if self._flags is None:
            self._shell.events.register("pre_run_cell", self._expect_cell)
            self._shell.ast_transformers.append(self)
        self._flags = flags

    def turn_off(self) -> None:
        if self._flags is not None:
            self._shell.events.unregister("pre_run_cell", self._expect_cell)
            self._shell.ast_transformers.remove(self)
        self._flags = None

    def _expect_cell(self, _info: object) -> None:
        self._is_due = True

    def visit_Module(self, tree: ast.Module) -> ast.Module:
        is_due, self._is_due = self._is_due, False
        if not (is_due and tree.body and self._flags) or cells.is_call_of_magic(tree.body[0]):
            return tree
        self._waiting = cells.with_displays(tree.body, self._shell.ast_node_interactivity), self._flags
        call = ast.parse(_CALL, mode="eval").body
        return ast.Module([ast.Expr(ast.Await(call) if any(map(awaits, tree.body)) else call)], [])

    def run(self) -> object:
        assert self._waiting
        (statements, flags), self._waiting = self._waiting, None
        return self._run_cell(statements, sys._getframe(1).f_code.co_filename, flags)
