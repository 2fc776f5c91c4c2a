"""One run of a `%%compile` cell. It gives the statements a compiler with the cell's flags, and then reports."""

from __future__ import annotations

import ast
import functools
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

import jitnb
from jitnb import api
from jitnb.capture.running.diversions import calls_diverted
from jitnb.journal.clock import running_time
from jitnb.journal.origin import Origin
from jitnb.journal.timesheet import Activity, Timesheet, keeping
from jitnb.journal.units import FallbackRecord, Unit
from jitnb.notebook import blocks, cells
from jitnb.notebook.bench import Bench
from jitnb.notebook.cards import Board, Card
from jitnb.notebook.mentions import awaits
from jitnb.notebook.plain import WALKING, WALKING_OR_HOOKING, reads_tape
from jitnb.notebook.replay import Observer, Replays
from jitnb.options import Options
from jitnb.reporting import Report
from jitnb.reporting.shares import describe_shares

_LEFT_OUT = "top-level code"
_WHY_LEFT_OUT = (
    "it works on tensors through a library, a long comprehension or a helper that plots or logs, and calls no module. "
    "Move it into a function of its own under %%compile to have it traced."
)
_WHY_HISTORY_IS_KEPT = "this cell walks autograd's nodes or hooks what they save, and a graph has only one node."


class CellRun:
    """`is_implicit` is for a cell under `%jitnb on`, which has a card only if it does tensor work."""

    def __init__(
        self, shell: InteractiveShell, file: str, flags: Namespace, board: Board, replays: Replays, is_implicit: bool
    ) -> None:
        self._shell, self._flags, self._board, self._replays = shell, flags, board, replays
        self._file, self._is_implicit = file, is_implicit
        self._own_work = Origin(file, 0)  # the part that is charged with the time outside the cell's statements
        observer = Observer(replays, flags.check, flags.bench) if flags.check or flags.bench else None
        self._options = Options(
            backend=flags.backend, fullgraph=flags.fullgraph, dynamic=flags.dynamic, observer=observer
        )
        self._own: dict[Unit, None] = {}  # that the cell has defined, or has reached through a library
        self._card: Card | None = None
        self._timesheet = Timesheet(self._reach, Origin(file, 1))
        self._running = ExitStack()
        self._walks_history = False
        self._start = 0.0
        # The statements that run as usual though they work on tensors. It has nothing but fallbacks.
        self._left_out = Unit(_LEFT_OUT, Origin(file, 0, file))

    def run(self, statements: list[ast.stmt], start: float) -> object:
        """The value of the last statement, or if the cell awaits, a coroutine for it. `start` is the magic's."""
        self._start = start
        signs = WALKING_OR_HOOKING if self._is_implicit else WALKING
        self._walks_history = any(reads_tape(each, self._shell.user_ns, signs) for each in statements)
        if any(map(awaits, statements)):
            return self._awaiting(statements)
        with self as cell:
            return blocks.Block(statements, cell).run()

    async def _awaiting(self, statements: list[ast.stmt]) -> object:
        with self as cell:
            return await blocks.run_awaiting(statements, cell)

    def __enter__(self) -> blocks.Cell:
        if not self._is_implicit:
            self._open_card()
        if self._flags.output:
            self._shell.user_ns[self._flags.output] = Report(self._units)
        watch = None if self._walks_history else api.COMPILER.watch(self._options)
        running = self._shell.displayhook.exec_result
        self._running.enter_context(calls_diverted())
        self._timesheet.charge(self._own_work, running_time() - self._start)
        self._running.enter_context(keeping(self._timesheet, Activity(self._own_work, watch)))
        return blocks.Cell(
            self._file,
            self._shell.user_ns,
            functools.partial(cells.to_code, self._shell),
            self._compile,
            api.COMPILER.unit_of,
            self._leave_out,
            (running and running.info.cell_id) or "",
            watch,
            self._timesheet,
            compiles_plain_functions=not self._is_implicit,
            walks_history=self._walks_history,
        )

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._running.close()
        has_worked = bool(self._timesheet.units or self._left_out.fallbacks)
        try:
            if error is None:
                start = running_time()
                self._board.owners.settle(list(self._own))  # a cell that failed has not made all that it will
                self._timesheet.charge(self._own_work, running_time() - start)
                self._replays.run()
            else:
                cells.show_plainly(self._shell, error, self._file)
        finally:
            if card := self._open_card() if has_worked else self._card:
                card.units = self._units()
                if has_worked and error is None:
                    card.add_shares(describe_shares(self._timesheet))
                self._board.close(card, has_failed=error is not None)
        if self._flags.dashboard and error is None and (has_worked or not self._is_implicit):
            display(jitnb.dashboard(Report(self._units)))

    def _open_card(self) -> Card | None:
        if self._card is None and not self._flags.quiet:
            self._card = self._board.open()
        return self._card

    def _units(self) -> list[Unit]:
        """Code that was compiled elsewhere is shown if the cell has none of its own, or nowhere else shows it."""
        ran = self._timesheet.units
        shown = [*self._own, *ran] if self._is_implicit else self._own or ran
        return [*dict.fromkeys(shown), *([self._left_out] if self._left_out.fallbacks else [])]

    def _leave_out(self, line: int) -> None:
        if not self._left_out.fallbacks:
            self._left_out.origin = replace(self._left_out.origin, line=line)
            self._board.owners.claim(self._left_out)
            self._board.follow(self._left_out, self._open_card())
        why = _WHY_HISTORY_IS_KEPT if self._walks_history else _WHY_LEFT_OUT
        self._left_out.add_fallback(FallbackRecord("limit", why, Origin(self._file, line)))
        api.JOURNAL.add(self._left_out)

    def _compile(self, function: blocks.Step, line: int | None) -> blocks.Step:
        compiled = api.COMPILER.compile(function, self._options)
        if unit := api.COMPILER.unit_of(compiled):
            if line and unit.origin.file == self._file:
                unit.origin = replace(unit.origin, line=line)
            self._claim(unit)
            is_statement = unit.name.startswith("<")
            self._board.follow(unit, self._open_card() if is_statement else self._card)
        return compiled

    def _reach(self, unit: Unit) -> None:
        if unit not in self._own:
            self._claim(unit)
            self._board.follow(unit, self._open_card(), used_in=self._file)

    def _claim(self, unit: Unit) -> None:
        if unit not in self._own:
            if self._flags.bench:
                unit.bench = unit.detour = Bench(unit, api.JOURNAL, self._shell.user_ns)
            self._board.owners.claim(unit)
        self._own[unit] = None
