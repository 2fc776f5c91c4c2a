"""Renders a report's tables as plain text, for terminals and for any display that cannot show HTML."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jitnb.reporting.findings import FINDINGS_SHOWN, Finding, findings, rows_of, summary
from jitnb.reporting.schema import Facts, Row
from jitnb.reporting.views import View
from jitnb.reporting.wording import shorten

NOTHING_COMPILED = "Nothing has been compiled."
_SUBJECT_WIDTH = 48


def overview(facts: Facts) -> str:
    """A line for each function, and one for each finding."""
    lines = []
    for function in facts["functions"]:
        lines.append(f"{function['name']}   {' | '.join(summary(function))}")
        found = findings(facts, function)
        lines += finding_lines(found[:FINDINGS_SHOWN])
        if len(found) > FINDINGS_SHOWN:
            lines.append(f"  and {len(found) - FINDINGS_SHOWN} more: see %jitnb why.")
    return "\n".join(lines) or NOTHING_COMPILED


def finding_lines(found: Sequence[Finding]) -> list[str]:
    def subject(finding: Finding) -> str:
        # A line of code can be looked up, but old and new values are nowhere else.
        return shorten(finding.subject, 200 if finding.kind == "recompile" else _SUBJECT_WIDTH)

    where = max((len(finding.where) for finding in found), default=0)
    width = min(max((len(subject(finding)) for finding in found), default=0), _SUBJECT_WIDTH)
    return [
        f"  {finding.where:{where}}  "
        + (f"{subject(finding):{width}}   " if finding.subject else "")
        + shorten(finding.message, 500)
        for finding in found
    ]


def tables(facts: Facts, *makers: Callable[[Facts, Row], View]) -> str:
    """The given views of every function."""
    blocks = []
    for function in facts["functions"]:
        for view in (make(facts, function) for make in makers):
            title = f"{function['name']}: {view.title.lower()}"
            lines = _aligned(view.without_empty_columns()) + ([view.note] if view.note else [])
            if lines:
                blocks.append("\n  ".join([title, *lines]))
    return "\n".join(blocks) or ("Nothing to report." if facts["functions"] else NOTHING_COMPILED)


def graph_listings(facts: Facts) -> str:
    blocks = [
        f"# {function['name']}, graph {number} ({graph['where']}): {stage}\n{listing.rstrip()}"
        for function in facts["functions"]
        for number, graph in enumerate(rows_of(facts, "graphs", function), 1)
        for stage, listing in graph["listings"].items()
    ]
    return "\n\n".join(blocks) or NOTHING_COMPILED


def _aligned(view: View) -> list[str]:
    if not view.rows:
        return []
    cells = [list(view.columns)]
    cells += ([cell if isinstance(cell, str) else f"{cell:.0%}" for cell in row] for row in view.rows)
    widths = [max(map(len, column)) for column in zip(*cells)]
    sides = [">" if kind in ("number", "share") else "<" for kind in view.columns.values()]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths)).rstrip() for row in cells
    ]
