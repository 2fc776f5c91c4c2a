"""A report's tables in; each view as a small table of words out, ready for text and for HTML alike."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace

from jitnb.reporting.findings import describe_changes, rows_of
from jitnb.reporting.schema import Facts, Row
from jitnb.reporting.wording import count, duration, sentence, shorten, size

Cell = str | float  # a float is a share of the time


@dataclass
class View:
    title: str
    columns: dict[str, str]  # heading -> "text", "code", "source" (indented Python), "number" or "share"
    rows: list[list[Cell]] = field(default_factory=list)
    note: str = ""

    def without_empty_columns(self) -> View:
        filled = [any(cell != "" for cell in column) for column in zip(*self.rows)]
        columns = dict(itertools.compress(self.columns.items(), filled))
        return replace(self, columns=columns, rows=[list(itertools.compress(row, filled)) for row in self.rows])


def _graph_numbers(facts: Facts, function: Row) -> dict[str, str]:
    return {row["id"]: str(number) for number, row in enumerate(rows_of(facts, "graphs", function), 1)}


def source(facts: Facts, function: Row) -> View:
    view = View("Source", {"line": "code", "graph": "text", "time": "share", "code": "source"})
    graphs = _graph_numbers(facts, function)
    marks = {"breaks": "break", "boundaries": "boundary", "recompiles": "recompile", "fallbacks": "eager"}
    spots = [function, *(row for table in marks for row in rows_of(facts, table, function))]
    spots += (row for row in facts["lines"] if graphs.keys() & row["graphs"])
    own = {(row["file"], row["line"]) for row in spots}
    # The table holds every function's source. Keep each stretch of adjacent lines that this function touches.
    stretches = itertools.groupby(enumerate(facts["lines"]), lambda pair: (pair[1]["file"], pair[1]["line"] - pair[0]))
    blocks = [[row for _, row in stretch] for _, stretch in stretches]
    rows = [row for block in blocks if any((row["file"], row["line"]) in own for row in block) for row in block]
    whole = sum(row["seconds"] for row in rows)
    for row in rows:
        gutter = [graphs[graph] for graph in row["graphs"] if graph in graphs]
        gutter += [word for table, word in marks.items() if row[table]]
        if row["code"] and not row["code"].startswith("# %%"):  # what stands in for a magic's own line
            share = row["seconds"] / whole if row["seconds"] > 0 and whole > 0 else ""
            view.rows.append([row["where"], ", ".join(gutter), share, row["code"]])
    return view


def breaks(facts: Facts, function: Row) -> View:
    view = View("Breaks", {"line": "code", "code": "code", "times": "number", "cost": "number", "why": "text"})
    ranked = sorted(rows_of(facts, "breaks", function), key=lambda row: -row["seconds"])
    for row in ranked:
        why = f"{sentence(row['reason'])} {sentence(row['hint'])}"
        view.rows.append([row["where"], row["code"], f"{row['count']:,}", duration(row["seconds"]), why])
    if boundaries := rows_of(facts, "boundaries", function):
        view.note = "Native by design, and no fault: " + ", ".join(dict.fromkeys(row["code"] for row in boundaries))
    return view


def recompiles(facts: Facts, function: Row) -> View:
    columns = {"call": "number", "from": "code", "cause": "text", "change": "code", "cost": "number", "then": "text"}
    view = View("Recompiles", columns)
    for row in rows_of(facts, "recompiles", function)[::-1]:
        change = describe_changes(row["changes"], limit=None)
        view.rows.append(
            [str(row["call"]), row["caller"], row["cause"], change, duration(row["seconds"]), row["outcome"]]
        )
    return view


def fallbacks(facts: Facts, function: Row) -> View:
    view = View("Fallbacks", {"line": "code", "kind": "text", "culprit": "code", "why it ran eagerly": "text"})
    for row in rows_of(facts, "fallbacks", function):
        view.rows.append([row["where"], row["kind"], row["culprit"], row["reason"]])
    return view


def guards(facts: Facts, function: Row) -> View:
    """One row for each distinct sentence, grouped by variable, with the hits of the variants that check it."""
    view = View("Guards", {"value": "code", "must hold": "text", "line": "code", "hits": "number"})
    by_name: dict[str, dict[str, list[Row]]] = {}
    routine = set()
    for row in rows_of(facts, "guards", function):
        if row["routine"]:
            routine.add(row["text"])
        else:
            by_name.setdefault(row["name"], {}).setdefault(row["text"], []).append(row)
    # Arguments and globals come before what is reached through them.
    for name in sorted(by_name, key=lambda name: name.count(".") + name.count("[")):
        for text, rows in by_name[name].items():
            view.rows.append([name, text, rows[0]["where"], ", ".join(f"{row['hits']:,}" for row in rows)])
    if routine:
        view.note = f"{count(len(routine), 'routine guard')} folded, such as: {min(routine, key=len)}"
    return view


def kernels(facts: Facts, function: Row) -> View:
    columns = {
        "kernel": "code",
        "graph": "number",
        "kind": "text",
        "lines": "code",
        "calls": "number",
        "time": "number",
    }
    view = View("Kernels", {**columns, "share": "share", "rate": "number", "fusion stopped at": "text"})
    graphs = _graph_numbers(facts, function)
    for row in sorted(rows_of(facts, "kernels", function), key=lambda row: -row["seconds"]):
        kind = row["kind"] if row["phase"] == "inference" else f"{row['kind']}, {row['phase']}"
        further = [str(spot["line"]) for spot in row["places"][1:] if spot["file"] == row["places"][0]["file"]]
        view.rows.append(
            [
                shorten(row["name"], 32),
                graphs.get(row["graph"], "") if len(graphs) > 1 else "",
                kind,
                ",".join([row["where"], *further]),
                f"{row['calls']:,}",
                duration(row["seconds"]),
                row["share"],
                _rate(row),
                row["boundary"],
            ]
        )
    if view.rows:
        outside = rows_of(facts, "overheads", function)
        parts = [f"{row['name']} {duration(row['seconds'])} ({row['share']:.0%})" for row in outside]
        view.note = "Outside kernels: " + ", ".join(parts) if parts else ""
    return view


def _rate(kernel: Row) -> str:
    # Past a few operations a byte, arithmetic and not memory is what limits a kernel.
    if kernel["flops"] > 4 * kernel["bytes"] and kernel["gflop_per_second"]:
        return f"{kernel['gflop_per_second']:.3g} GFLOP/s"
    return f"{kernel['gb_per_second']:.3g} GB/s" if kernel["gb_per_second"] else ""


def autograd(facts: Facts, function: Row) -> View:
    columns = {"saved": "code", "type": "code", "size": "number", "line": "code", "for the gradient of": "code"}
    view = View("Autograd", columns)
    saved = rows_of(facts, "saved", function)
    for row in sorted((row for row in saved if not row["is_input"]), key=lambda row: -row["bytes"]):
        view.rows.append([row["name"], row["type"], size(row["bytes"]), row["where"], ", ".join(row["needed_for"])])
    if saved:
        graphs = rows_of(facts, "graphs", function)
        ours, eager = (sum(row[column] for row in graphs) for column in ("saved_bytes", "eager_saved_bytes"))
        view.note = f"Saved for backward: {size(ours)}, against eager's {size(eager)} (inputs and parameters aside)."
    return view


def regions(facts: Facts, function: Row) -> View:
    view = View("Regions", {"region": "code", "line": "code", "reused": "text", "why": "text"})
    for row in rows_of(facts, "regions", function):
        view.rows.append([row["name"], row["where"], "yes" if row["reused"] else "no", row["reason"]])
    return view


VIEWS = (source, breaks, recompiles, fallbacks, guards, kernels, autograd, regions)
