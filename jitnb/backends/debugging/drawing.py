"""A graph's node records in, an SVG picture out. Data flows downwards, one row for each step of the longest path."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from html import escape

from jitnb.journal.graphs import NodeRecord

_LETTER, _HEIGHT, _GAP, _ROW = 6.8, 38, 16, 70  # pixels
_FILLS = {"input": "#dbeafe", "output": "#dcfce7", "recomputed": "#fef3c7", "operator": "#f3f4f6"}


def _rows(records: Sequence[NodeRecord]) -> list[list[NodeRecord]]:
    depth: dict[str, int] = {}
    for record in records:
        depth[record.name] = 1 + max((depth[name] for name in record.inputs), default=-1)
    # A node sinks to just above its first reader, or every parameter would crowd the top row.
    first_read: dict[str, int] = {}
    rows = defaultdict(list)
    for record in reversed(records):
        row = first_read.get(record.name, depth[record.name] + 1) - 1
        rows[row].append(record)
        for name in record.inputs:
            first_read[name] = min(first_read.get(name, row), row)
    return [rows[row][::-1] for row in sorted(rows)]


def _labels(record: NodeRecord) -> tuple[str, str]:
    is_end = record.op in ("input", "output")
    return (record.role or record.name) if is_end else f"{record.name} = {record.op}", record.type


def draw_svg(records: Sequence[NodeRecord]) -> str:
    rows = _rows(records)
    widths = {record.name: _LETTER * max(map(len, _labels(record))) + _GAP for record in records}
    total = max((sum(widths[record.name] + _GAP for record in row) for row in rows), default=0) + _GAP
    centres: dict[str, tuple[float, float]] = {}
    for level, row in enumerate(rows):
        row.sort(key=lambda r: sum(centres[name][0] for name in r.inputs) / len(r.inputs) if r.inputs else total)
        x = (total - sum(widths[record.name] + _GAP for record in row) + _GAP) / 2
        for record in row:
            centres[record.name] = (x + widths[record.name] / 2, _GAP + level * _ROW)
            x += widths[record.name] + _GAP

    edges, boxes = [], []
    for record in records:
        x, y = centres[record.name]
        for source in record.inputs:
            x0, y0 = centres[source][0], centres[source][1] + _HEIGHT
            edges.append(f'<path d="M{x0:.0f},{y0} C{x0:.0f},{y0 + 24} {x:.0f},{y - 24} {x:.0f},{y}"/>')
        fill = _FILLS.get(record.op, _FILLS["recomputed" if record.recomputed else "operator"])
        title, kind = map(escape, _labels(record))
        where = escape(f"{record.origin.file}, line {record.origin.line}" if record.origin else record.name)
        boxes.append(
            f'<g><title>{where}</title><rect x="{x - widths[record.name] / 2:.0f}" y="{y}" rx="5" fill="{fill}" '
            f'width="{widths[record.name]:.0f}" height="{_HEIGHT}" stroke="#6b7280"/>'
            f'<text x="{x:.0f}" y="{y + 16}">{title}</text>'
            f'<text x="{x:.0f}" y="{y + 30}" fill="#4b5563">{kind}</text></g>'
        )
    size = f'width="{total:.0f}" height="{len(rows) * _ROW}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="11" '
            'text-anchor="middle">',
            f'<rect {size} fill="white"/>',
            '<g fill="none" stroke="#9ca3af">',
            *edges,
            "</g>",
            *boxes,
            "</svg>\n",
        ]
    )
