"""The object that users hold: a live view of the journal, or a report read from a file."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jitnb.journal.units import Change, Unit
from jitnb.journal.versions import current
from jitnb.reporting import files, plots
from jitnb.reporting.card import bundle, card
from jitnb.reporting.facts import collect, kernel_listing
from jitnb.reporting.schema import Facts
from jitnb.reporting.text import overview
from jitnb.reporting.wording import count

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Report:
    """What the compiler did. It prints as text and displays as HTML, and is up to date each time it is read.

    It describes each function's current version: its code as it is now, and the calls since its cell last ran.
    """

    def __init__(
        self, units: Callable[[], list[Unit]], would_recompile: Callable[..., list[Change]] | None = None
    ) -> None:
        self._units = units
        self._would_recompile = would_recompile

    def to_dict(self) -> dict[str, Any]:
        """Tables of JSON-ready rows: `pandas.DataFrame(report.to_dict()["kernels"])`."""
        return collect(self._versions())

    def earlier(self, edits: int = 1) -> Report:
        """The report of each function as it last ran, so many edits ago. Its `versions` table says what is kept."""
        if type(edits) is not int or edits < 1:
            raise ValueError(f"edits must be a whole number of at least 1, not {edits!r}")
        versions = [unit.history.earlier[-edits] for unit in self._units() if len(unit.history.earlier) >= edits]
        if not versions:
            raise LookupError(f"this report keeps no version from {count(edits, 'edit')} ago")
        return Report(lambda: versions)

    def would_recompile(self, /, *args: object, **kwargs: object) -> list[dict[str, str]]:
        """What would differ (`name`, `old`, `new`) in a call with these arguments; empty if nothing. Runs nothing."""
        if self._would_recompile is None:
            raise ValueError("would_recompile needs the report of one compiled function: jitnb.report(function)")
        return [asdict(change) for change in self._would_recompile(*args, **kwargs)]

    def listing(self, kernel_id: str, language: str) -> str:
        """A kernel's code. Its row in `to_dict()["kernels"]` has its `id` and its `languages`."""
        return kernel_listing(self._versions(), kernel_id, language)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write JSON (`.json`) or one self-contained page (`.html`). `jitnb.load_report` reads either."""
        return files.write(self.to_dict(), path)

    def plot(self, kind: str = "kernels", ax: Axes | None = None) -> Any:
        """Draw "kernels", "roofline", "memory" or "compile" with matplotlib, and return the axes."""
        return plots.plot(self._brief(), kind, ax)

    def _versions(self) -> list[Unit]:
        return list(map(current, self._units()))

    def _brief(self) -> Facts:
        return collect(self._versions(), brief=True)

    def __repr__(self) -> str:
        return overview(self._brief())

    def _repr_html_(self) -> str:
        return card(self._brief())

    def _repr_mimebundle_(
        self, include: object = None, exclude: object = None
    ) -> tuple[dict[str, str], dict[str, Any]]:
        return bundle(self._brief())


class _SavedReport(Report):
    def __init__(self, facts: Facts) -> None:
        super().__init__(list)
        self._facts = facts

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._facts)

    def listing(self, kernel_id: str, language: str) -> str:
        for row in self._facts["kernels"]:
            if row["id"] == kernel_id and row["languages"][:1] == [language]:
                return row["source"]
        raise LookupError(
            f"no {language} listing of kernel {kernel_id}: a saved report has only each kernel's `source`"
        )

    def _brief(self) -> Facts:
        return self._facts


def load_report(path: str | os.PathLike[str]) -> Report:
    """Read a report that `Report.save` wrote."""
    return _SavedReport(files.read(path))


def current_facts(report: Report) -> Facts:
    """The tables behind the report's text and card."""
    return report._brief()


def units_of(report: Report) -> list[Unit]:
    """The journal's records behind a live report. One read from a file has none."""
    return report._units()
