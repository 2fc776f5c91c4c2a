"""Draws the node records of a graph as an SVG picture."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jitnb.backends.debugging.diagram import Box, Diagram
from jitnb.journal.graphs import NodeRecord

_TONES = {"input": "blue", "output": "green"}


def draw_svg(records: Sequence[NodeRecord]) -> str:
    boxes: dict[Hashable, Box] = {record.name: _box(record) for record in records}
    return Diagram(boxes).svg("", boxes)


def _box(record: NodeRecord) -> Box:
    title = (record.role or record.name) if record.op in _TONES else f"{record.name} = {record.op}"
    tone = _TONES.get(record.op, "amber" if record.recomputed else "plain")
    where = f"{record.origin.file}, line {record.origin.line}" if record.origin else record.name
    return Box((title, record.type), record.inputs, tone, tooltip=where)
