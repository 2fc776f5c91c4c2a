"""Writes the tables of docs/breaks.md from `KINDS`: `python -m tests.capture.breaks_page`."""

import re
from pathlib import Path

from jitnb.capture.breaks import KINDS

PAGE = Path(__file__).parents[2] / "docs" / "breaks.md"


def updated(text):
    breaks = ["| Kind | Example | What the report says | Its hint |", "|---|---|---|---|"]
    boundaries = ["| Kind | Operation |", "|---|---|"]
    for name, kind in KINDS.items():
        if kind.is_boundary:
            boundaries.append(f"| `{name}` | {kind.example} |")
        else:
            breaks.append(f"| `{name}` | {kind.example} | {kind.reason.format('...')} | {kind.hint} |")
    tables = iter((breaks, boundaries))
    return re.sub(r"(?m)(^\|.*\n)+", lambda _: "\n".join(next(tables)) + "\n", text)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
