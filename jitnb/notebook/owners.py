"""Which cell made each unit. When a cell runs again, what it no longer makes leaves the report."""

from __future__ import annotations

import weakref

from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

from jitnb.journal.units import Unit
from jitnb.journal.versions import restart, succeed


class Owners:
    """A cell is known by the id that its front end sends, or failing that by its text."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._cells: weakref.WeakKeyDictionary[Unit, str] = weakref.WeakKeyDictionary()
        self._running = ""
        self._retired: list[Unit] = []  # by the cell that is running
        shell.events.register("pre_run_cell", self._begin)  # also of a cell whose `%%compile` has been deleted

    def _begin(self, info: ExecutionInfo) -> None:
        self._running, self._retired = info.cell_id or info.raw_cell, []
        self._retire([unit for unit, cell in self._cells.items() if cell == self._running])

    def _retire(self, units: list[Unit]) -> None:
        for unit in units:
            if not unit.is_retired:
                self._retired.append(unit)
            restart(unit)
            unit.is_retired = True

    def claim(self, unit: Unit) -> None:
        """The running cell has made this unit, or found it made already."""
        if unit not in self._retired:
            restart(unit)
        unit.is_retired = False
        if not unit.name.startswith("<"):  # a function is another unit under other flags
            self._retire([each for each in self._cells if each is not unit and _is_namesake(each, unit)])
        self._cells[unit] = self._running

    def settle(self, made: list[Unit]) -> None:
        """Give the past of the units that the cell has lost to those that stand in their places."""
        gone = [unit for unit in self._retired if unit.is_retired and unit.history.last_run]
        new = [unit for unit in made if unit not in self._retired]
        if len(new) == 1:
            succeed(new[0], gone)
        elif len(new) == len(gone):
            for heir, replaced in zip(*(sorted(units, key=lambda unit: unit.origin.line) for units in (new, gone))):
                succeed(heir, [replaced])


def _is_namesake(first: Unit, second: Unit) -> bool:
    return (first.name, first.origin.function) == (second.name, second.origin.function)
