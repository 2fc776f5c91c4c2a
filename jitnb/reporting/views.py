"""Turns a report's tables into *views*: small tables of words that can be rendered as text or as HTML."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from jitnb.reporting.findings import describe_changes, rows_of, why_it_breaks
from jitnb.reporting.schema import Facts, Row
from jitnb.reporting.wording import count, duration, shorten, size

Cell = str | float  # a float is a share of the time
_DEAREST_SHOWN = 20  # kernels and modules; the dashboard and `to_dict()` have them all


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
    view = View("Breaks", {"cost": "number", "times": "number", "line": "code", "code": "code", "why": "text"})
    ranked = sorted(rows_of(facts, "breaks", function), key=lambda row: -row["seconds"])
    for row in ranked:
        view.rows.append([duration(row["seconds"]), f"{row['count']:,}", row["where"], row["code"], why_it_breaks(row)])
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
    """Each sentence once, under the variants that check it: first what they share, then what tells them apart."""
    view = View("Guards", {"variants": "text", "hits": "number", "must hold": "text", "line": "code"})
    variants = rows_of(facts, "variants", function)
    numbers = {row["id"]: number for number, row in enumerate(variants, 1)}
    sentences: dict[str, dict[int, Row]] = defaultdict(dict)
    for row in rows_of(facts, "guards", function):
        sentences[row["text"]].setdefault(numbers.get(row["variant"], 0), row)
    groups: dict[tuple[int, ...], list[Row]] = defaultdict(list)
    routine = []
    for text, rows in sentences.items():
        if (first := next(iter(rows.values())))["routine"]:
            routine.append(text)
        else:
            groups[tuple(rows)].append(first)
    for group in sorted(groups, key=lambda group: (-len(group), group)):
        hits = sum(row["hits"] for row in variants if numbers[row["id"]] in group)
        label = "all" if len(group) == len(variants) > 1 else ", ".join(f"V{number}" for number in group)
        heading = [label, f"{hits:,}"]
        # Arguments and globals come before what is reached through them.
        for row in sorted(groups[group], key=lambda row: row["name"].count(".") + row["name"].count("[")):
            view.rows.append([*heading, row["text"], row["where"]])
            heading = ["", ""]
    if routine:
        view.note = f"{count(len(routine), 'routine guard')} folded, such as: {min(routine, key=len)}"
    return view


def modules(facts: Facts, function: Row) -> View:
    numbers = dict.fromkeys(("time", "backward", "in Python", "kept for backward"), "number")
    view = View("Modules", {"share": "share", "module": "code", **numbers, "class": "text", "uncompiled": "text"})
    rows = rows_of(facts, "modules", function)
    dearest = {row["module"] for row in sorted(rows, key=lambda row: -row["seconds"])[:_DEAREST_SHOWN]}
    for row in (row for row in rows if row["module"] in dearest and len(rows) > 1):
        times = [duration(row[name]) if row[name] else "" for name in ("seconds", "backward_seconds", "python_seconds")]
        uncompiled = ", ".join(count(row[noun + "s"], noun) for noun in ("break", "fallback") if row[noun + "s"])
        kind = row["kind"] + (f" x{row['repeats']}" if row["repeats"] > 1 else "")
        memory = size(row["saved_bytes"]) if row["saved_bytes"] else ""
        view.rows.append([row["share"], row["module"] or function["name"], *times, memory, kind, uncompiled])
    if len(rows) > len(dearest):
        view.note = f"{count(len(rows) - len(dearest), 'cheaper module')} in %jitnb dashboard."
    return view


def kernels(facts: Facts, function: Row) -> View:
    """A kernel that repeats in every layer has one row."""
    columns = {
        "kernel": "code",
        "share": "share",
        "time": "number",
        "module": "code",
        "graph": "number",
        "kind": "text",
    }
    view = View(
        "Kernels", columns | {"lines": "code", "calls": "number", "rate": "number", "fusion stopped at": "text"}
    )
    graphs = _graph_numbers(facts, function)
    alike: dict[object, list[Row]] = defaultdict(list)
    for row in rows_of(facts, "kernels", function):
        alike[_family(row), row["graph"], row["phase"], row["module"], str(row["places"]), row["bytes"]].append(row)
    ranked = sorted(alike.values(), key=lambda rows: -_total(rows, "seconds"))
    for rows in ranked[:_DEAREST_SHOWN]:
        row = rows[0]
        further = [str(spot["line"]) for spot in row["places"][1:] if spot["file"] == row["places"][0]["file"]]
        view.rows.append(
            [
                f"{shorten(_family(row), 32)} x{len(rows)}" if rows[1:] else shorten(row["name"], 32),
                _total(rows, "share"),
                duration(_total(rows, "seconds")),
                row["module"],
                graphs.get(row["graph"], "") if len(graphs) > 1 else "",
                row["kind"] if row["phase"] == "inference" else f"{row['kind']}, {row['phase']}",
                ",".join([row["where"], *further]),
                f"{_total(rows, 'calls'):,}",
                _rate(rows),
                row["boundary"],
            ]
        )
    rest = [row for rows in ranked[_DEAREST_SHOWN:] for row in rows]
    notes = [f"{count(len(rest), 'cheaper kernel')} ({_total(rest, 'share'):.0%}) in %jitnb dashboard."] * bool(rest)
    if ranked and (outside := rows_of(facts, "overheads", function)):
        parts = [f"{row['name']} {duration(row['seconds'])} ({row['share']:.0%})" for row in outside]
        notes.append("Outside kernels: " + ", ".join(parts))
    view.note = " ".join(notes)
    return view


def _family(kernel: Row) -> str:
    """A kernel's name without the number that tells it from its twins in other layers."""
    return re.sub(r"_\d+$", "", kernel["name"])


def _total(rows: list[Row], column: str) -> float:
    return sum(row[column] for row in rows)


def _rate(alike: list[Row]) -> str:
    # Past a few operations a byte, arithmetic and not memory is what limits a kernel.
    work, unit = ("flops", "GFLOP/s") if alike[0]["flops"] > 4 * alike[0]["bytes"] else ("bytes", "GB/s")
    done, seconds = sum(row[work] * row["calls"] for row in alike), _total(alike, "seconds")
    return f"{done / seconds / 1e9:.3g} {unit}" if done and seconds else ""


def autograd(facts: Facts, function: Row) -> View:
    columns = {"saved": "code", "size": "number", "type": "code", "module": "code", "line": "code"}
    view = View("Autograd", columns | {"for the gradient of": "code"})
    graphs = {row["id"]: row for row in rows_of(facts, "graphs", function) if row["copies"]}
    saved = [row for row in rows_of(facts, "saved", function) if row["graph"] in graphs]
    for row in sorted((row for row in saved if not row["is_input"]), key=lambda row: -row["bytes"]):
        copies = graphs[row["graph"]]["copies"]
        held = f"{copies} x " * (copies > 1) + size(row["bytes"])
        view.rows.append([row["name"], held, row["type"], row["module"], row["where"], ", ".join(row["needed_for"])])
    if saved:
        ours, eager = saved_totals(list(graphs.values()))
        view.note = f"Kept for backward: {size(ours)}, against eager's {size(eager)} (inputs and parameters aside)."
        if sizes := "; ".join(dict.fromkeys(row["sizes"] for row in graphs.values() if row["sizes"])):
            view.note += f" That is at the largest sizes so far: {sizes}."
    return view


def saved_totals(graphs: list[Row]) -> tuple[int, int]:
    """The bytes that one call keeps for backward, and those that eager would."""
    ours, eager = (sum(row[name] * row["copies"] for row in graphs) for name in ("saved_bytes", "eager_saved_bytes"))
    return ours, eager


def versions(facts: Facts, function: Row) -> View:
    counted = ("calls", "graphs", "breaks", "recompiles", "fallbacks")
    view = View("Versions", {"version": "text", "line": "code", **dict.fromkeys(("a call", *counted), "number")})
    if len(rows := rows_of(facts, "versions", function)) > 1:
        for row in rows[::-1]:
            label = f"{row['version']}, {'earlier' if row['is_earlier'] else 'current'}"
            time = duration(row["seconds_per_call"]) if row["calls"] else ""
            view.rows.append([label, row["where"], time, *(f"{row[name]:,}" for name in counted)])
        view.note = "jitnb.report().earlier() is the whole report from before the last edit."
    return view


def regions(facts: Facts, function: Row) -> View:
    view = View("Regions", {"region": "code", "line": "code", "reused": "text", "why": "text"})
    for row in rows_of(facts, "regions", function):
        view.rows.append([row["name"], row["where"], "yes" if row["reused"] else "no", row["reason"]])
    return view


VIEWS = (source, breaks, recompiles, fallbacks, guards, modules, kernels, autograd, regions, versions)
