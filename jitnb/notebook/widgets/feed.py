"""A report in; the least that the browser must be sent to draw it out.

A model's tables run to a megabyte, and between compiles only their counters move. So they are sent once, as `base`,
and after that only the columns that differ from it, as `changes`. Together the two are always the whole report.
"""

from __future__ import annotations

from typing import Any

from jitnb.journal.versions import current
from jitnb.reporting import Report
from jitnb.reporting.facts import collect, fingerprint
from jitnb.reporting.report import units_of
from jitnb.reporting.schema import TABLES, Facts

Columns = dict[str, dict[str, list[Any]]]

# When one of these columns changes, something was compiled.
_SIGNS_OF_A_COMPILE = (("graphs", "compile_seconds"), ("kernels", "name"), ("variants", "id"))
# These are slow to make and cannot change without one, so they are made for the base only.
_GENERATED_CODE = ("source", "listings")


class Feed:
    def __init__(self, report: Report, *, brief: bool) -> None:
        """`brief` leaves out graphs' nodes and generated code, for a view that shows neither."""
        self._report, self._brief = report, brief
        units = units_of(report)
        self._seen = fingerprint(units)
        # A report read from a file has tables and no units.
        self.base = _by_column(collect(list(map(current, units)), brief=brief) if units else report.to_dict())
        self.changes: Columns = {}

    def refresh(self) -> None:
        units = units_of(self._report)
        seen = fingerprint(units)
        if seen == self._seen:
            return
        versions = list(map(current, units))
        now = _by_column(collect(versions, sources=False, brief=self._brief))
        if any(now[table][column] != self.base[table][column] for table, column in _SIGNS_OF_A_COMPILE):
            self.base, self.changes = _by_column(collect(versions, brief=self._brief)), {}
        else:
            self.changes = _difference(now, self.base)
        self._seen = seen


def _by_column(facts: Facts) -> Columns:
    return {table: {column: [row[column] for row in facts[table]] for column in TABLES[table]} for table in TABLES}


def _difference(now: Columns, base: Columns) -> Columns:
    changes: Columns = {}
    for table, columns in now.items():
        for column, values in columns.items():
            if column not in _GENERATED_CODE and values != base[table][column]:
                changes.setdefault(table, {})[column] = values
    return changes
