"""Builds a function's `modules` table, which gives time and memory along the model's own tree of modules."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from jitnb.journal.graphs import NodeRecord
from jitnb.reporting.schema import Row

_COSTLY_OPERATOR = re.compile(r"mm$|convolution|attention")
_LEAVES_FOLDED = 3  # the two `Linear`s of a `Sequential` are no repeated layer


class Folding:
    """Gives layers that are alike one path: "h.3.attn" is "h.0-11.attn". They are numbered siblings of one class."""

    def __init__(self, classes: Mapping[str, str]) -> None:
        parents = {path.rpartition(".")[0] for path in classes}
        siblings: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        for path, kind in classes.items():
            parent, _, name = path.rpartition(".")
            if name.isdecimal():
                siblings[parent, kind][path] = int(name)
        alike = [
            paths for paths in siblings.values() if len(paths) >= (2 if parents & paths.keys() else _LEAVES_FOLDED)
        ]
        self._names = {path: _span(sorted(paths.values())) for paths in alike for path in paths}
        self.classes = {self.fold(path): kind for path, kind in classes.items()}
        self.repeats = {self.fold(path): len(paths) for paths in alike for path in paths}

    def fold(self, path: str) -> str:
        return ".".join(self._names.get(each, each.rpartition(".")[2]) for each in _lineage(path)[1:])


def _span(numbers: list[int]) -> str:
    if numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]}-{numbers[-1]}"
    return ",".join(map(str, numbers if len(numbers) <= 4 else [*numbers[:2], "\N{HORIZONTAL ELLIPSIS}", numbers[-1]]))


def _lineage(path: str) -> list[str]:
    """The function itself, which has the empty path, and then each module on the way to this one."""
    names = path.split(".") if path else []
    return [".".join(names[:depth]) for depth in range(len(names) + 1)]


def module_of(nodes: Sequence[NodeRecord]) -> str:
    """A kernel may fuse the work of several modules. It counts for that of its matmul, or of most of its operators."""
    costly = [node for node in nodes if _COSTLY_OPERATOR.search(node.op)]
    modules = Counter(node.origin.module for node in costly or nodes if node.origin)
    return max(modules, key=modules.__getitem__, default="")


def module_rows(rows: Mapping[str, list[Row]], folding: Folding) -> list[Row]:
    """Each row includes the modules inside it, and comes before them. The first is the whole function."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)

    def add(module: str, **amounts: float) -> None:
        for path in _lineage(module):
            totals[path].update(amounts)

    add("", seconds=sum(row["seconds"] for row in rows["overheads"]) - sum(row["seconds"] for row in rows["breaks"]))
    for row in rows["kernels"]:
        add(row["module"], seconds=row["seconds"], backward_seconds=row["seconds"] * (row["phase"] == "backward"))
    for row in rows["breaks"]:
        add(row["module"], seconds=row["seconds"], python_seconds=row["seconds"], breaks=1)
    for row in rows["fallbacks"]:
        add(row["module"], fallbacks=1)
    copies = {row["id"]: row["copies"] for row in rows["graphs"]}
    for row in rows["saved"]:
        add(row["module"], saved_bytes=0 if row["is_input"] else row["bytes"] * copies[row["graph"]])
    whole = totals[""]["seconds"]
    return [
        {
            "module": path,
            "kind": folding.classes.get(path, ""),
            "repeats": folding.repeats.get(path, 1),
            "share": totals[path]["seconds"] / whole if whole > 0 else 0.0,
            **{name: float(totals[path][name]) for name in ("seconds", "backward_seconds", "python_seconds")},
            **{name: totals[path][name] for name in ("saved_bytes", "breaks", "fallbacks")},
        }
        for path in sorted(totals, key=lambda path: [(-totals[each]["seconds"], each) for each in _lineage(path)])
    ]
