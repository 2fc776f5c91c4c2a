"""Lays out a graph of boxes, and draws it as SVG. Data flows downwards, and no edge passes behind a box.

The `draw` back end and the steppers both draw with it.
"""

from __future__ import annotations

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from html import escape
from statistics import fmean
from typing import Any

_LETTER, _LINE, _PAD, _GAP = 7.3, 15, 8, 22  # pixels
_FILLS = {"plain": "#f3f4f6", "blue": "#dbeafe", "green": "#dcfce7", "amber": "#fde9b8", "faint": "#ffffff"}


@dataclass(frozen=True)
class Box:
    lines: tuple[str, ...]  # the first is its title
    reads: tuple[Hashable, ...] = ()  # the keys of earlier boxes
    tone: str = "plain"
    is_current: bool = False
    tooltip: str = ""


class Diagram:
    """Laid out once, with room for the most that each box will say, so that nothing moves from step to step."""

    def __init__(self, fullest: Mapping[Hashable, Box]) -> None:
        self._sizes: dict[Hashable, tuple[float, float]] = defaultdict(lambda: (0, 0))
        for key, box in fullest.items():
            self._sizes[key] = _LETTER * max(map(len, box.lines)) + 2 * _PAD, _LINE * len(box.lines) + _PAD
        level = _levels(fullest)
        # A long edge gets a waypoint of no size in each row that it crosses. Edges from one box share them.
        self._routes = [
            [source, *(("via", source, row) for row in range(level[source] + 1, level[key])), key]
            for key, box in fullest.items()
            for source in dict.fromkeys(box.reads)
        ]
        for route in self._routes:
            level.update({point: level[route[0]] + offset for offset, point in enumerate(route)})
        rows = [list(row) for _, row in itertools.groupby(sorted(level, key=level.__getitem__), level.__getitem__)]
        self._x = self._spread(rows)
        self._spans: dict[Hashable, tuple[float, float]] = {}  # the top and bottom of each point's row
        self._height = 0.0
        for row in rows:
            bottom = self._height + max(self._sizes[key][1] for key in row)
            self._spans.update(dict.fromkeys(row, (self._height, bottom)))
            self._height = bottom + _GAP

    def _spread(self, rows: list[list[Hashable]]) -> dict[Hashable, float]:
        """Sweep down and up, moving each point towards its neighbours in the row before."""
        above, below = defaultdict(list), defaultdict(list)
        for upper, lower in (pair for route in self._routes for pair in itertools.pairwise(route)):
            above[lower].append(upper)
            below[upper].append(lower)
        x = dict.fromkeys(itertools.chain(*rows), 0.0)
        for order, neighbours in [(rows, above), (rows[::-1], below)] * 3 + [(rows, above)]:
            for row in order:
                wish = {key: fmean(x[other] for other in neighbours[key] or [key]) for key in row}
                row.sort(key=wish.__getitem__)
                edge = -float("inf")
                for key in row:
                    half = (self._sizes[key][0] + _GAP) / 2
                    x[key] = max(wish[key], edge + half)
                    edge = x[key] + half
                drift = fmean(x[key] - wish[key] for key in row)
                x.update({key: x[key] - drift for key in row})
        left = min((x[key] - self._sizes[key][0] / 2 for key in x), default=0)
        return {key: at - left + _PAD for key, at in x.items()}

    def svg(self, caption: str, boxes: Mapping[Hashable, Box]) -> str:
        """Only the given boxes are drawn, with the edges between them."""
        width = max([560, *(at + self._sizes[key][0] / 2 + _PAD for key, at in self._x.items())])
        heading = textwrap.wrap(caption, int(width / _LETTER) - 2)
        top = _LINE * max(3, len(heading)) + 2 * _PAD
        size = f'width="{width:.0f}" height="{top + self._height:.0f}"'
        edges = [self._edge(route) for route in self._routes if route[0] in boxes and route[-1] in boxes]
        return "".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12" '
                f'fill="#111827" role="img"><title>{escape(caption)}</title><rect {size} fill="white"/>',
                *(f'<text x="{_PAD}" y="{_LINE * n}">{escape(line)}</text>' for n, line in enumerate(heading, 1)),
                f'<g transform="translate(0 {top})" text-anchor="middle">',
                f'<path fill="none" stroke="#6b7280" d="{"".join(edges)}"/>',
                *(self._box(key, box) for key, box in boxes.items()),
                "</g></svg>",
            ]
        )

    def _edge(self, route: list[Any]) -> str:
        path = f"M{self._x[route[0]]:.0f} {self._spans[route[0]][0]:.0f}"
        for upper, lower in itertools.pairwise(route):
            x0, y0, x1, y1 = self._x[upper], self._spans[upper][1], self._x[lower], self._spans[lower][0]
            path += f"V{y0:.0f}C{x0:.0f} {(y0 + y1) / 2:.0f} {x1:.0f} {(y0 + y1) / 2:.0f} {x1:.0f} {y1:.0f}"
        return path

    def _box(self, key: Hashable, box: Box) -> str:
        (width, height), x, y = self._sizes[key], self._x[key], self._spans[key][0]
        stroke = 'stroke="#111827" stroke-width="3"' if box.is_current else 'stroke="#9ca3af"'
        styles = itertools.chain([' font-weight="bold"'], itertools.repeat(""))
        lines = "".join(
            f'<text x="{x:.0f}" y="{y + _LINE * n:.0f}"{style}>{escape(line)}</text>'
            for n, (line, style) in enumerate(zip(box.lines, styles), 1)
        )
        ink = ' fill="#6b7280"' if box.tone == "faint" else ""
        tooltip = f"<title>{escape(box.tooltip)}</title>" if box.tooltip else ""
        return (
            f'<g>{tooltip}<rect x="{x - width / 2:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" rx="5" '
            f'fill="{_FILLS[box.tone]}" {stroke}/><g{ink}>{lines}</g></g>'
        )


def _levels(boxes: Mapping[Hashable, Box]) -> dict[Hashable, int]:
    """Each box sits under all that it reads, and one that reads nothing sits just above its first reader."""
    level: dict[Hashable, int] = {}
    for key, box in boxes.items():
        level[key] = 1 + max((level[source] for source in box.reads), default=-1)
    first_read: dict[Hashable, int] = {}
    for key, box in boxes.items():
        for source in box.reads:
            first_read[source] = min(first_read.get(source, level[key]), level[key])
    return level | {key: first_read.get(key, 1) - 1 for key, box in boxes.items() if not box.reads}
