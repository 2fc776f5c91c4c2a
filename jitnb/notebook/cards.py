"""Shows the card under each `%%compile` cell, and keeps it up to date as the journal changes."""

from __future__ import annotations

import contextvars
import os
import threading
import time
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from jitnb.journal.book import Journal
from jitnb.journal.units import Unit
from jitnb.journal.versions import current
from jitnb.notebook.notices import Notices
from jitnb.notebook.outputs import Output
from jitnb.notebook.owners import Owners
from jitnb.notebook.ticker import ticker_of
from jitnb.reporting.card import bundle
from jitnb.reporting.facts import Follower
from jitnb.reporting.findings import note
from jitnb.reporting.places import label_of

_PROGRESS_DELAY = 0.5
_LIVE_CARDS = 100  # older ones keep what they last showed, and say so
_NOTHING_TO_COMPILE = "This cell has no function, module or tensor statement to compile, so it ran as usual."


class Card:
    """The report under one `%%compile` cell."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.units: list[Unit] = []
        self.lost: dict[Unit, str] = {}  # why it shows some of them no more
        self.waiting: list[Unit] = []  # those not yet called when it was last drawn
        self.output = Output(shell)
        self.progress = ""
        self._shares: tuple[str, list[int]] = "", []  # with the versions of the units that they were measured on
        self._follower = Follower()
        self._footnote = ""  # as last drawn

    def add_shares(self, text: str) -> None:
        """Say how the cell's time was spent, for as long as its code is neither edited nor replaced."""
        self._shares = text, [unit.version for unit in self.units]

    def draw(self) -> None:
        shown = [unit for unit in self.units if unit not in self.lost]
        losses = [f"{unit.name} {why}." for unit, why in self.lost.items()]
        shares, versions = self._shares
        is_as_measured = versions == [unit.version for unit in shown]
        footnote = " ".join(filter(None, [*losses, self.progress, shares if is_as_measured else ""]))
        if footnote == self._footnote and not self._follower.is_behind(shown):
            return
        facts = self._follower.collect(shown, brief=True)
        if self.units:
            self.output.show(*bundle(facts, footnote))
        else:
            self.output.show_lines([("", note(self.progress or _NOTHING_TO_COMPILE))])
        self._footnote, self.waiting = footnote, [unit for unit in shown if not unit.call_number]


class Board:
    """Every card of a shell. News of a unit whose cell is not running also goes to the one that is, as a notice."""

    def __init__(self, shell: InteractiveShell, journal: Journal) -> None:
        self._shell = shell
        self._journal = journal
        self.owners = Owners(shell)
        self._cards: dict[Unit, Card] = {}  # oldest first; a card that is left with none of its units is final
        self._running: list[Card] = []  # those whose magic has not returned
        self._notices = Notices(shell)
        self._timer: threading.Timer | None = None
        self._process = os.getpid()
        self._lock = threading.RLock()  # the ticker and the progress timer are threads
        self._unsubscribe: Any = None
        journal.listeners.append(self._hear)

    def open(self) -> Card:
        opened = Card(self._shell)
        self._running.append(opened)
        self._unsubscribe = self._unsubscribe or ticker_of(self._shell).subscribe(self._refresh)
        return opened

    def follow(self, unit: Unit, on: Card | None, used_in: str = "") -> None:
        """Show `unit`'s news on this card from now on, or on none. A cell that only uses the unit gives its file."""
        with self._lock:
            if (earlier := self._cards.pop(unit, None)) and earlier is not on:
                verb = "run" if used_in else "defined"
                self._lose(earlier, unit, f"has since been {verb} again, in {label_of(used_in or unit.origin.file)}")
            if on is None:
                return
            if unit not in on.units:
                on.units.append(unit)
            self._cards[unit] = on
            self._notices.skip_past(unit)
            if len(set(self._cards.values())) > _LIVE_CARDS:
                oldest = next(iter(self._cards.values()))
                self._cards = {unit: card for unit, card in self._cards.items() if card is not oldest}
                oldest.progress = f"Only the newest {_LIVE_CARDS} cards are kept up to date, and this is older."
                self._redraw(oldest)

    def close(self, closed: Card, has_failed: bool) -> None:
        with self._lock:
            self._running.remove(closed)
            self._stop_timer()
            closed.progress = ""
            if not has_failed or closed.output.is_shown or any(current(unit).graphs for unit in closed.units):
                closed.draw()
                self._notices.withdraw(closed.units)

    def _lose(self, card: Card, unit: Unit, why: str) -> None:
        card.lost[unit] = why
        self._redraw(card)

    def _redraw(self, card: Card) -> None:
        if card.output.is_live and (card.output.is_shown or card in self._running):
            card.draw()

    def _refresh(self) -> None:
        with self._lock:
            known = set(self._journal.units)
            for unit, card in list(self._cards.items()):
                if unit.is_retired:
                    self._lose(self._cards.pop(unit), unit, "has since been replaced")
                elif unit in known or unit.calls:
                    card.lost.pop(unit, None)
                else:
                    card.lost[unit] = "was forgotten by a reset"
            for each in dict.fromkeys(self._cards.values()):
                self._redraw(each)
                is_printed = not (each.output.is_live and each.output.is_shown) and each not in self._running
                if is_printed and threading.current_thread() is threading.main_thread():
                    self._print_first_calls(each)

    def _print_first_calls(self, printed: Card) -> None:
        """A terminal's card cannot stop saying that it is waiting, so it is printed again after the first call."""
        called = [unit for unit in printed.waiting if unit.call_number and self._cards.get(unit) is printed]
        printed.waiting = [unit for unit in printed.waiting if not unit.call_number]
        if called and not (again := Card(self._shell)).output.is_live:
            again.units = called
            again.draw()

    def _hear(self, event: str, unit: Unit) -> None:
        owner = self._cards.get(unit)
        if owner is None or os.getpid() != self._process:  # a DataLoader's worker has no notebook
            return
        with self._lock:
            self._stop_timer()
            if event == "compiling":
                arguments = (self._show_progress, unit, time.perf_counter())
                self._timer = threading.Timer(_PROGRESS_DELAY, contextvars.copy_context().run, arguments)
                self._timer.daemon = True
                self._timer.start()
            elif owner in self._running:
                owner.progress = ""
            else:
                self._notices.announce(unit, is_interrupted=event == "interrupted")

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _show_progress(self, unit: Unit, start: float) -> None:
        with self._lock:
            owner = self._cards.get(unit)
            if self._timer is not threading.current_thread() or owner is None or not owner.output.is_live:
                return
            if owner in self._running:
                owner.progress = f"compiling {unit.name}..."
                owner.draw()
            else:
                self._notices.show_progress(unit, start)
