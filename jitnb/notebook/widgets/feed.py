"""Works out the least that the browser must be sent to draw a report.

A model's tables run to a megabyte, and between compiles only their counters move. So they are sent once, as `base`,
and after that only the columns that differ from it, as `changes`. Together the two are always the whole report.
"""

from __future__ import annotations

from typing import Any

from jitnb.reporting import Report
from jitnb.reporting.facts import Follower
from jitnb.reporting.report import units_of
from jitnb.reporting.schema import TABLES, Facts

Columns = dict[str, dict[str, list[Any]]]

# When one of these columns changes, something was compiled, or another version has become the current one.
_SIGNS_OF_A_COMPILE = (("graphs", "compile_seconds"), ("kernels", "name"), ("variants", "id"), ("functions", "version"))
# These are slow to make and cannot change without one, so they are made for the base only.
_GENERATED_CODE = ("source", "listings")


class Feed:
    def __init__(self, report: Report, *, brief: bool) -> None:
        """`brief` leaves out graphs' nodes and generated code, for a view that shows neither."""
        self._report, self._brief = report, brief
        self._follower, units = Follower(), units_of(report)
        live = self._follower.collect(units, brief=brief)
        self.base = _by_column(live if units else report.to_dict())  # a report read from a file has no units
        self.changes: Columns = {}

    def refresh(self) -> None:
        units = units_of(self._report)
        if not self._follower.is_behind(units):
            return
        now = _by_column(self._follower.collect(units, sources=False, brief=self._brief))
        if any(now[table][column] != self.base[table][column] for table, column in _SIGNS_OF_A_COMPILE):
            self.base, self.changes = _by_column(self._follower.collect(units, brief=self._brief)), {}
        else:
            self.changes = _difference(now, self.base)


def _by_column(facts: Facts) -> Columns:
    return {table: {column: [row[column] for row in facts[table]] for column in TABLES[table]} for table in TABLES}


def _difference(now: Columns, base: Columns) -> Columns:
    changes: Columns = {}
    for table, columns in now.items():
        for column, values in columns.items():
            if column not in _GENERATED_CODE and values != base[table][column]:
                changes.setdefault(table, {})[column] = values
    return changes
