"""The journal itself: the units compiled so far, and those who want to hear of compiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from jitnb.journal.units import Unit

UNITS_KEPT = 256  # the oldest are dropped

# Called with "compiling", "compiled" or "fallback". Never called on a warm call, which only counts.
Listener = Callable[[str, Unit], None]


@dataclass(eq=False)
class Journal:
    units: list[Unit] = field(default_factory=list)
    listeners: list[Listener] = field(default_factory=list)

    def add(self, unit: Unit) -> None:
        if unit not in self.units:
            self.units.append(unit)
            del self.units[:-UNITS_KEPT]

    def forget(self, function: str) -> None:
        """Drop the units whose origin has this qualified name."""
        self.units[:] = [unit for unit in self.units if unit.origin.function != function]

    def announce(self, event: str, unit: Unit) -> None:
        if event == "compiled":
            self._note_inlining(unit)
        for listener in list(self.listeners):
            listener(event, unit)

    def clear(self) -> None:
        self.units.clear()

    def _note_inlining(self, caller: Unit) -> None:
        traced = caller.graphs[-1].functions() if caller.graphs else set()
        for unit in self.units:
            unit.is_inlined |= unit is not caller and (unit.origin.file, unit.origin.function) in traced
