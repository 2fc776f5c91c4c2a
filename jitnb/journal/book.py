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

    def announce(self, event: str, unit: Unit) -> None:
        for listener in list(self.listeners):
            listener(event, unit)

    def clear(self) -> None:
        self.units.clear()
