"""Builds a report's `lines` table from its other tables: the user's source, with what happened on each line."""

from __future__ import annotations

import linecache
from collections import defaultdict

from jitnb.reporting.places import enclosing_block, label_of
from jitnb.reporting.schema import Facts, Row

_COUNTED = ("breaks", "boundaries", "recompiles", "fallbacks")


def source_lines(facts: Facts) -> list[Row]:
    """Every function that the report points into appears whole. A kernel's time is split evenly among its lines."""
    marked: dict[str, set[int]] = defaultdict(set)
    located = [row for table in ("functions", "graphs", "nodes", *_COUNTED) for row in facts[table]]
    for row in located + [spot for kernel in facts["kernels"] for spot in kernel["places"]]:
        if row["file"]:
            marked[row["file"]].add(row["line"])
    rows = {(file, row["line"]): row for file, lines in marked.items() for row in _blank_rows(file, lines)}

    def note(spot: Row, column: str, name: str) -> None:
        row = rows.get((spot["file"], spot["line"]))
        if row and name not in row[column]:
            row[column].append(name)

    for node in facts["nodes"]:
        if node["op"] not in ("input", "output"):
            note(node, "graphs", node["graph"])
    for kernel in facts["kernels"]:
        for spot in kernel["places"]:
            note(spot, "graphs", kernel["graph"])
            note(spot, "kernels", kernel["id"])
            rows[spot["file"], spot["line"]]["seconds"] += kernel["seconds"] / len(kernel["places"])
    for table in _COUNTED:
        for finding in facts[table]:
            if row := rows.get((finding["file"], finding["line"])):
                row[table] += 1
                row["seconds"] += finding["seconds"] if table == "breaks" else 0.0
    whole = sum(row["seconds"] for row in rows.values())
    for row in rows.values():
        row["share"] = row["seconds"] / whole if whole else 0.0
    return list(rows.values())


def _blank_rows(file: str, marked: set[int]) -> list[Row]:
    text, label = linecache.getlines(file), label_of(file)
    shown: set[int] = set()
    for line in sorted(marked):
        if line not in shown:
            shown.update(enclosing_block(text, line), [line])
    return [
        {
            "file": file,
            "line": line,
            "where": f"{label}:{line}",
            "code": text[line - 1].rstrip() if 1 <= line <= len(text) else "",
            "graphs": [],
            "kernels": [],
            **dict.fromkeys(_COUNTED, 0),
            "seconds": 0.0,
            "share": 0.0,
        }
        for line in sorted(shown)
    ]
