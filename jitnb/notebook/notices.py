"""Shows a line in the running cell when that cell makes another cell's function compile."""

from __future__ import annotations

import time
import weakref

from IPython.core.interactiveshell import InteractiveShell

from jitnb.journal.units import FallbackRecord, RecompileRecord, Unit
from jitnb.journal.versions import current
from jitnb.notebook.outputs import Output
from jitnb.reporting.facts import collect
from jitnb.reporting.findings import Finding, fallback_finding, note, recompile_finding
from jitnb.reporting.wording import duration

_LINES_SHOWN = 5  # the newest

Newest = tuple[RecompileRecord | None, FallbackRecord | None]


class Notices:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._output: Output | None = None  # that of the running cell
        self._lines: list[tuple[str, Finding]] = []
        self._told: weakref.WeakKeyDictionary[Unit, Newest] = weakref.WeakKeyDictionary()
        self._slow_since: float | None = None  # when the compile began, once its progress has been shown
        shell.events.register("pre_execute", self._begin_cell)

    def skip_past(self, unit: Unit) -> None:
        """What `unit` has recorded so far is no news."""
        self._told[unit] = next(reversed(unit.recompiles), None), next(reversed(unit.fallbacks), None)

    def show_progress(self, unit: Unit, start: float) -> None:
        if (output := self._current_output()).is_live:
            self._slow_since = start
            output.show_lines([*self._lines, (unit.name, note("compiling..."))])

    def announce(self, unit: Unit, is_interrupted: bool) -> None:
        news = self._news(unit)
        is_mentioned = any(name == unit.name for name, _ in self._lines)
        if self._slow_since is not None and (is_interrupted or not (news or is_mentioned)):
            outcome = "compiling was interrupted after" if is_interrupted else "compiled in"
            news.append(note(f"{outcome} {duration(time.perf_counter() - self._slow_since)}."))
        if news or self._slow_since is not None:
            lines = [(unit.name, finding) for finding in news]
            self._lines = (self._lines + lines)[-_LINES_SHOWN:]
            output = self._current_output()
            output.show_lines(self._lines if output.is_live else lines)
        self._slow_since = None

    def withdraw(self, units: list[Unit]) -> None:
        """Take back the lines about these, since the cell's own card says the same."""
        names = {unit.name for unit in units}
        kept = [line for line in self._lines if line[0] not in names]
        if self._output is not None and self._output.is_live and kept != self._lines:
            self._lines = kept
            self._output.show_lines(kept)

    def _news(self, unit: Unit) -> list[Finding]:
        told_recompile, told_fallback = self._told[unit]
        self.skip_past(unit)
        recompile, fallback = self._told[unit]
        news, start = [], unit.history.start
        # One change can recompile several graphs of a call. The first of them says why.
        is_same_call = told_recompile and recompile and told_recompile.call == recompile.call
        if recompile and recompile is not told_recompile and not (is_same_call and told_recompile not in start):
            news.append(recompile_finding(collect([current(unit)], brief=True)["recompiles"][-1]))
        if fallback and fallback is not told_fallback:
            news.append(fallback_finding(collect([current(unit)], brief=True)["fallbacks"][-1]))
        return news

    def _begin_cell(self) -> None:
        self._output, self._lines = None, []

    def _current_output(self) -> Output:
        if self._output is None or not self._output.is_live:
            self._output = Output(self._shell)
        return self._output
