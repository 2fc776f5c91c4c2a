"""One run of a `%%compile` cell: its flags in; the compiler that its statements use, and then its report, out."""

from __future__ import annotations

import ast
import functools
from argparse import Namespace
from dataclasses import replace
from typing import Any

from IPython.display import display

import jitnb
from jitnb import api
from jitnb.journal.origin import Origin
from jitnb.journal.units import FallbackRecord, Unit
from jitnb.notebook import blocks, cells
from jitnb.notebook.bench import Bench
from jitnb.notebook.cards import Board
from jitnb.notebook.replay import Observer, Replays
from jitnb.options import Options
from jitnb.reporting import Report

_LEFT_OUT = "top-level code"
_WHY_LEFT_OUT = "it mixes tensor work with code that runs as usual at the top level. Under %%compile, a def is traced."


class CellRun:
    def __init__(self, shell: Any, file: str, flags: Namespace, board: Board, replays: Replays) -> None:
        self._shell, self._flags, self._board, self._replays = shell, flags, board, replays
        observer = Observer(replays, flags.check, flags.bench) if flags.check or flags.bench else None
        self._options = Options(
            backend=flags.backend, fullgraph=flags.fullgraph, dynamic=flags.dynamic, observer=observer
        )
        self._own: dict[Unit, None] = {}
        self._called: dict[Unit, None] = {}  # compiled elsewhere, and reported here if the cell has none of its own
        self._file = file
        running = shell.displayhook.exec_result
        self._identity = (running and running.info.cell_id) or ""
        # The statements that run as usual though they work on tensors. It has nothing but fallbacks.
        self._left_out = Unit(_LEFT_OUT, Origin(file, 0, file))

    def __enter__(self) -> blocks.Cell:
        self._card = None if self._flags.quiet else self._board.open()
        if self._flags.output:
            self._shell.user_ns[self._flags.output] = Report(self._units)
        to_code = functools.partial(cells.to_code, self._shell)
        return blocks.Cell(
            self._file, self._shell.user_ns, to_code, self._compile, self._is_compiled, self._leave_out, self._identity
        )

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None:
                self._replays.run()
            else:
                cells.show_plainly(self._shell, error, self._file)
        finally:
            self._board.owners.settle(list(self._own))
            if self._card:
                self._card.units = self._units()
                self._board.close(self._card, has_failed=error is not None)
        if self._flags.dashboard and error is None:
            display(jitnb.dashboard(Report(self._units)))

    async def awaiting(self, statements: list[ast.stmt]) -> Any:
        with self as cell:
            return await blocks.run_awaiting(statements, cell)

    def _units(self) -> list[Unit]:
        return [*(self._own or self._called), *([self._left_out] if self._left_out.fallbacks else [])]

    def _leave_out(self, line: int) -> None:
        if not self._left_out.fallbacks:
            self._left_out.origin = replace(self._left_out.origin, line=line)
            self._board.owners.claim(self._left_out)
            self._board.follow(self._left_out, self._card)
        self._left_out.add_fallback(FallbackRecord("limit", _WHY_LEFT_OUT, Origin(self._file, line)))
        api.JOURNAL.add(self._left_out)

    def _compile(self, function: Any, line: int | None) -> Any:
        compiled = api.COMPILER.compile(function, self._options)
        if unit := api.COMPILER.unit_of(compiled):
            if line and unit.origin.file == self._file:
                unit.origin = replace(unit.origin, line=line)
            if unit not in self._own:
                if self._flags.bench:
                    unit.bench = unit.detour = Bench(unit, api.JOURNAL, self._shell.user_ns)
                self._board.owners.claim(unit)
            self._own[unit] = None
            self._board.follow(unit, self._card)
        return compiled

    def _is_compiled(self, value: Any) -> bool:
        if unit := api.COMPILER.unit_of(value):
            self._called[unit] = None
        return unit is not None
