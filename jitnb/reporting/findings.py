"""Picks from a report's tables what deserves a reader's attention: each function's summary and findings."""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass
from typing import Any

from jitnb.journal.units import INLINED
from jitnb.reporting.schema import Facts, Row
from jitnb.reporting.wording import count, duration, sentence, shorten, within

FINDINGS_SHOWN = 12
_CHANGES_SHOWN = 3
_RECOMPILES_SHOWN = 3  # the newest; the full tables have them all
_RECOMPILED = {"input": "recompiled.", "mode": "recompiled for another mode.", "edit": "recompiled after an edit."}


@dataclass(frozen=True)
class Finding:
    kind: str  # "break", "recompile", "fallback", "verdict" or "note"
    where: str  # "In[3]:8" or "call 2"
    subject: str  # the line's code, or what changed
    message: str


def note(message: str) -> Finding:
    return Finding("note", "", "", message)


def rows_of(facts: Facts, table: str, function: Row) -> list[Row]:
    return [row for row in facts[table] if row["function_id"] == function["id"]]


def summary(function: Row) -> list[str]:
    """The parts of a function's one line, such as "3 graphs" and "2 breaks"."""
    if not any(function[column] for column in ("calls", "graphs", "breaks")):
        if function["fallbacks"]:
            return [count(function["fallbacks"], "fallback")]
        return ["compiled as part of its callers" if function["inlined"] else "waiting for a call"]
    parts = [count(function["graphs"], "graph"), count(function["breaks"], "break")]
    parts.append(count(function["recompiles"], "recompile"))
    if function["fallbacks"]:
        parts.append(count(function["fallbacks"], "fallback"))
    parts.append(count(function["calls"], "call"))
    if function["graphs"]:
        parts.append(f"compiled in {duration(function['compile_seconds'])}")
    elif function["compile_seconds"]:
        parts.append(f"traced in {duration(function['compile_seconds'])}")
    if function["name"].startswith("<"):  # statements and lambdas have no name by which to find them
        parts.append(f"at {function['where']}")
    if function["is_earlier"]:
        parts.insert(0, f"earlier version {function['version']}")
    return parts


def describe_changes(changes: list[Row], limit: int | None = _CHANGES_SHOWN) -> str:
    shown = changes[:limit]
    words = [f"{change['name']} changed {change['old']} -> {change['new']}" for change in shown]
    return "; ".join(words + ([f"and {len(changes) - len(shown)} more"] if len(changes) > len(shown) else []))


def why_it_breaks(row: Row) -> str:
    library = [f" (in {spot['where']})" for spot in row["stack"][:1] if spot["file"] != row["file"]]
    return f"{sentence(row['reason'] + ''.join(library))} {sentence(row['hint'])}".strip()


def recompile_finding(row: Row) -> Finding:
    message = f"{_RECOMPILED.get(row['cause'], 'recompiled.')} {sentence(row['outcome'])}".strip()
    if row["cause"] == "edit":
        return Finding("recompile", "edit", ", ".join(change["name"] for change in row["changes"]), message)
    return Finding("recompile", f"call {row['call']}", describe_changes(row["changes"]), message)


def fallback_finding(row: Row) -> Finding:
    blame = f" The culprit is {row['culprit']}." if row["culprit"] and row["culprit"] not in row["reason"] else ""
    return Finding("fallback", row["where"], row["code"], f"ran eagerly: {sentence(row['reason'])}{blame}")


def findings(facts: Facts, function: Row) -> list[Finding]:
    told_as_fallbacks = {row["reason"] for row in rows_of(facts, "fallbacks", function)}
    found = [
        Finding("break", row["where"], row["code"], f"break: {why_it_breaks(row)}")
        for row in rows_of(facts, "breaks", function)
        if row["reason"] not in told_as_fallbacks
    ]
    # One change can recompile several graphs of a call. The first of them says why.
    first_of_call = {row["call"]: row for row in reversed(rows_of(facts, "recompiles", function))}
    recompiles = sorted(first_of_call.values(), key=lambda row: row["call"])
    if (earlier := len(recompiles) - _RECOMPILES_SHOWN) > 0:
        found.append(Finding("recompile", "...", "", f"more in {count(earlier, 'earlier call')}: see %jitnb why."))
    found += map(recompile_finding, recompiles[-_RECOMPILES_SHOWN:])
    found += map(fallback_finding, rows_of(facts, "fallbacks", function))
    for row in rows_of(facts, "regions", function):
        if row["reason"].startswith(INLINED):
            found.append(Finding("note", row["where"], row["code"], f"region {sentence(row['reason'])}"))
    for graph in rows_of(facts, "graphs", function):
        found += (Finding("note", "note", "", sentence(text)) for text in graph["notes"])
    outcomes = [Finding("note", "edit", "", function["gain"])] if function["gain"] else []
    for row in rows_of(facts, "verdicts", function):
        if row["text"]:
            outcomes.append(Finding("fallback" if row["matches"] is False else "verdict", "verdict", "", row["text"]))
    # Only the first findings are shown, and these must be among them.
    found, room = list(dict.fromkeys(found)), FINDINGS_SHOWN - len(outcomes)
    return found + outcomes if len(found) <= room else outcomes + found


def editor_marks(facts: Facts) -> dict[str, Any]:
    """A display's metadata, from which the JupyterLab extension draws its gutter marks and side panel."""

    def mark(kind: str, row: Row, message: str, hint: str) -> Row:
        # A line of an imported file is marked at the notebook's line that leads to it.
        stack = row["stack"] or [row]
        spot = next((each for each in stack if _cell_of(each) is not None), stack[0])
        return {
            "kind": kind,
            "unit": row["function"],
            "cell": _cell_of(spot),
            "line": spot["line"],
            "code": spot["code"],
            # With one of them gone, the editor must not take another line of the same text for this one.
            "copies": sum(text.strip() == spot["code"] for text in linecache.getlines(spot["file"])),
            "inside": f"{stack[0]['where']} {stack[0]['code']}".strip() if _cell_of(stack[0]) is None else "",
            "message": shorten(message, 300),
            "hint": shorten(hint, 300),
        }

    marks = [mark("fallback", row, row["reason"], "") for row in facts["fallbacks"]]
    marks += (mark("break", row, row["reason"], row["hint"]) for row in facts["breaks"])
    marks += (
        mark("recompile", row, describe_changes(row["changes"]), row["outcome"])
        for row in facts["recompiles"][::-1]
        if row["cause"] != "edit"
    )
    units = [{"name": row["name"], "summary": " | ".join(summary(row))} for row in facts["functions"]]
    return {"jitnb": {"version": 2, "units": within(units, 2_000), "marks": within(marks, 8_000)}}


def _cell_of(spot: Row) -> int | None:
    """The execution count of the cell that holds this line."""
    number = re.fullmatch(r"In\[(\d+)\]:\d+", spot["where"])
    return int(number[1]) if number else None
