"""The journal itself: the units compiled so far, and those who want to hear of compiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from jitnb.journal.units import Unit

UNITS_KEPT = 256  # retired ones are dropped first, and then the oldest

# Called with "compiling", "compiled", "interrupted" or "fallback". Never called on a warm call, which only counts.
Listener = Callable[[str, Unit], None]


@dataclass(eq=False)
class Journal:
    units: list[Unit] = field(default_factory=list)
    listeners: list[Listener] = field(default_factory=list)

    def add(self, unit: Unit) -> None:
        if unit not in self.units:
            self.units.append(unit)
            if len(self.units) > UNITS_KEPT:
                self.units.remove(min(self.units, key=_is_reported))

    def reported(self) -> list[Unit]:
        return list(filter(_is_reported, self.units))

    def announce(self, event: str, unit: Unit) -> None:
        if event == "compiled":
            self._note_inlining(unit)
        for listener in list(self.listeners):
            listener(event, unit)

    def clear(self) -> None:
        for unit in self.units:
            unit.clear()
        self.units.clear()

    def _note_inlining(self, caller: Unit) -> None:
        if caller.variants and (variant := caller.variants[-1]).graph:
            traced = variant.graph.functions()
            for unit in self.units:
                if unit is not caller and (unit.origin.file, unit.origin.function) in traced:
                    unit.history.inlined_in.add(variant)


def _is_reported(unit: Unit) -> bool:
    return not unit.is_retired or unit.call_number > 0
