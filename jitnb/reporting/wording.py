"""Formats numbers as words, in the same way for every rendering."""

from __future__ import annotations

import itertools
import json
from typing import Any


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds >= 0.1:
        return f"{seconds:,.{1 if seconds >= 10 else 2}f}".removesuffix("0").removesuffix(".") + " s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds * 1e6:.{0 if seconds >= 1e-5 else 1}f} us"


def size(number_of_bytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if number_of_bytes >= scale:
            return f"{number_of_bytes / scale:.1f} {unit}"
    return f"{number_of_bytes:.0f} B"


def shorten(text: str, width: int) -> str:
    """`text` on one line of at most `width` characters."""
    line = " ".join(text.splitlines())
    return line if len(line) <= width else line[: width - 3] + "..."


def within(items: list[Any], budget: int) -> list[Any]:
    """The first items, as many as take up `budget` bytes in a notebook file."""
    totals = itertools.accumulate(
        len(json.dumps(item, ensure_ascii=False).encode(errors="replace")) + 2 for item in items
    )
    return items[: sum(1 for _ in itertools.takewhile(lambda total: total <= budget, totals))]


def sentence(text: str) -> str:
    text = text.strip()
    return text if not text or text[-1] in ".!?" else text + "."
