"""The journal's news in; the outputs that show it, kept up to date, out."""

from __future__ import annotations

import contextvars
import os
import threading
import time
import uuid
from typing import Any

from jitnb.journal.book import Journal
from jitnb.journal.editions import current
from jitnb.journal.units import Unit
from jitnb.notebook.ticker import ticker_of
from jitnb.reporting.card import bundle, notice
from jitnb.reporting.facts import collect, collect_current, fingerprint
from jitnb.reporting.findings import Finding, fallback_finding, recompile_finding
from jitnb.reporting.wording import duration

_PROGRESS_DELAY = 0.5
_LIVE_CARDS = 100  # older ones keep what they last showed
_NOTICE_LINES = 5
_NOTHING_TO_COMPILE = "This cell has no function, module or tensor statement to compile, so it ran as usual."


class Output:
    """One display, made in the running cell when it is first shown."""

    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub
        self._id = uuid.uuid4().hex
        self.is_shown = False
        # Only a kernel can change what it has displayed. A terminal, or `%%capture`, gets each thing once.
        self.is_live = hasattr(self._publisher, "session")

    def show(self, data: dict[str, str], metadata: dict[str, Any] | None = None) -> None:
        self._publisher.publish(data, metadata, transient={"display_id": self._id}, update=self.is_shown)
        self.is_shown = True

    def show_lines(self, lines: list[tuple[str, Finding]]) -> None:
        """Each line is a finding, after the name of its function."""
        words = ((name, finding.subject, finding.message) for name, finding in lines)
        text = "\n".join("   ".join(filter(None, line)) for line in words)
        self.show({"text/plain": text, "text/html": notice(lines) if lines else ""})


class Card:
    """The report under one `%%compile` cell."""

    def __init__(self, shell: Any) -> None:
        self.units: list[Unit] = []
        self.waiting: list[Unit] = []  # those not yet called when it was last drawn
        self.output = Output(shell)
        self.progress = ""
        self._drawn: object = None

    def draw(self) -> None:
        state = (fingerprint(self.units), self.progress)
        if state == self._drawn:
            return
        if self.units:
            self.output.show(*bundle(collect_current(self.units), self.progress))
        else:
            self.output.show_lines([("", Finding("note", "", "", self.progress or _NOTHING_TO_COMPILE))])
        self._drawn, self.waiting = state, [unit for unit in self.units if not current(unit).calls]


class Board:
    """Every card of a shell, and the lines shown in a cell whose call recompiles the function of another."""

    def __init__(self, shell: Any, journal: Journal) -> None:
        self._shell = shell
        self._journal = journal
        self._cards: dict[Unit, Card] = {}  # oldest first
        self._running: list[Card] = []  # those whose magic has not returned
        self._notice: Output | None = None
        self._notice_lines: list[tuple[str, Finding]] = []
        self._seen: dict[Unit, tuple[Any, Any]] = {}  # the newest recompile and fallback that have been shown
        self._timer: threading.Timer | None = None
        self._slow_since: float | None = None  # when the compile began, once its progress has been shown
        self._process = os.getpid()
        self._lock = threading.RLock()  # the ticker and the progress timer are threads
        self._unsubscribe: Any = None
        journal.listeners.append(self._hear)
        shell.events.register("pre_execute", self._forget_notice)

    def open(self) -> Card:
        opened = Card(self._shell)
        self._running.append(opened)
        self._unsubscribe = self._unsubscribe or ticker_of(self._shell).subscribe(self._refresh)
        return opened

    def follow(self, unit: Unit, on: Card | None) -> None:
        """Show `unit`'s news on this card from now on, or on none."""
        with self._lock:
            self._release(unit)
            if on is None:
                return
            if unit not in on.units:
                on.units.append(unit)
            self._cards[unit] = on
            self._seen[unit] = _newest(unit)
            if len(set(self._cards.values())) > _LIVE_CARDS:
                for old in next(iter(self._cards.values())).units:
                    self._release(old)

    def _release(self, unit: Unit) -> None:
        """Stop following `unit`. A card left with none of its units is final."""
        self._cards.pop(unit, None)
        self._seen.pop(unit, None)

    def close(self, closed: Card, has_failed: bool) -> None:
        with self._lock:
            self._running.remove(closed)
            self._stop_timer()
            closed.progress = ""
            if not has_failed or closed.output.is_shown or any(current(unit).graphs for unit in closed.units):
                closed.draw()
                self._withdraw_notice_of({unit.name for unit in closed.units})

    def _withdraw_notice_of(self, names: set[str]) -> None:
        """The card of a cell that only calls compiled code has the same news."""
        kept = [line for line in self._notice_lines if line[0] not in names]
        if self._notice is not None and self._notice.is_live and kept != self._notice_lines:
            self._notice_lines = kept
            self._notice.show_lines(kept)

    def _refresh(self) -> None:
        with self._lock:
            known = set(self._journal.units)
            for unit in [unit for unit in self._cards if unit not in known]:
                self._release(unit)
            for each in dict.fromkeys(self._cards.values()):
                if each.output.is_live and (each.output.is_shown or each in self._running):
                    each.draw()
                elif each not in self._running and threading.current_thread() is threading.main_thread():
                    self._print_first_calls(each)

    def _print_first_calls(self, printed: Card) -> None:
        """A terminal's card cannot stop saying that it is waiting, so it is printed again after the first call."""
        called = [unit for unit in printed.waiting if current(unit).calls and self._cards.get(unit) is printed]
        printed.waiting = [unit for unit in printed.waiting if not current(unit).calls]
        if called and not (again := Card(self._shell)).output.is_live:
            again.units = called
            again.draw()

    def _forget_notice(self) -> None:
        self._notice, self._notice_lines = None, []

    def _hear(self, event: str, unit: Unit) -> None:
        if unit not in self._cards or os.getpid() != self._process:  # a DataLoader's worker has no notebook
            return
        with self._lock:
            self._stop_timer()
            if event == "compiling":
                arguments = (self._show_progress, unit, time.perf_counter())
                self._timer = threading.Timer(_PROGRESS_DELAY, contextvars.copy_context().run, arguments)
                self._timer.daemon = True
                self._timer.start()
            elif self._cards[unit] in self._running:
                self._cards[unit].progress = ""
            else:
                self._announce(unit)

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
            elif (output := self._notice_output()).is_live:
                self._slow_since = start
                output.show_lines([*self._notice_lines, (unit.name, Finding("note", "", "", "compiling..."))])

    def _announce(self, unit: Unit) -> None:
        """Say in the running cell what it made `unit` do."""
        (recompile, fallback), (seen_recompile, seen_fallback) = _newest(unit), self._seen[unit]
        self._seen[unit] = recompile, fallback
        news = []
        if recompile is not seen_recompile or fallback is not seen_fallback:
            facts = collect([unit], brief=True)
            # One change can recompile several graphs of a call. The first of them says why.
            if recompile not in (None, seen_recompile) and recompile.call != getattr(seen_recompile, "call", None):
                news.append(recompile_finding(facts["recompiles"][-1]))
            if fallback not in (None, seen_fallback):
                news.append(fallback_finding(facts["fallbacks"][-1]))
        is_settled = any(name == unit.name for name, _ in self._notice_lines)
        if self._slow_since is not None and not news and not is_settled:
            news.append(Finding("note", "", "", f"compiled in {duration(time.perf_counter() - self._slow_since)}."))
        if news or self._slow_since is not None:
            lines = [(unit.name, finding) for finding in news]
            self._notice_lines = (self._notice_lines + lines)[-_NOTICE_LINES:]
            output = self._notice_output()
            output.show_lines(self._notice_lines if output.is_live else lines)
        self._slow_since = None

    def _notice_output(self) -> Output:
        if self._notice is None or not self._notice.is_live:
            self._notice = Output(self._shell)
        return self._notice


def _newest(unit: Unit) -> tuple[Any, Any]:
    return next(reversed(unit.recompiles), None), next(reversed(unit.fallbacks), None)
