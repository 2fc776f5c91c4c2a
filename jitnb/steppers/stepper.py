"""Shows a list of steps as a slider, or as one still picture where scripts cannot run.

The slider is plain HTML that carries its pictures with it. A widget would be gone once its kernel has stopped.
"""

from __future__ import annotations

import base64
import json
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from html import escape
from importlib import resources
from typing import Any

Step = dict[str, Any]  # plain data, with at least a "caption"

MOST_BOXES = 150  # more cannot be read as a picture
_MOST_PICTURES = 500  # in one slider, since they are all stored in the notebook
_MOST_LINES = 40  # in one column of a panel


def _captions(steps: list[Step]) -> str:
    return "\n".join(f"{index:3}  {step['caption']}" for index, step in enumerate(steps))


@dataclass(frozen=True, eq=False, repr=False)
class Stepper:
    """`steps` is a list of dictionaries, one for each position of the slider."""

    steps: list[Step]
    _draw: Callable[[int], str]  # a step's index -> SVG or HTML
    _write: Callable[[list[Step]], str] = _captions
    _index: int | None = None

    def at(self, index: int) -> Stepper:
        """The same steps, opened at this one. A negative index counts from the end."""
        if not -len(self.steps) <= operator.index(index) < len(self.steps):
            raise IndexError(f"there is no step {index}: they run from 0 to {len(self.steps) - 1}")
        return replace(self, _index=index % len(self.steps))

    def __repr__(self) -> str:
        """Opened at a step, it tells nothing of the later ones, which a lesson may be about to ask for."""
        return self._write(self.steps if self._index is None else self.steps[: self._index + 1])

    def _repr_html_(self) -> str:
        opened = self._index or 0
        first = max(0, min(opened - _MOST_PICTURES // 2, len(self.steps) - _MOST_PICTURES))
        # Neighbouring pictures have most of their tags in common, so each is a list of indices into `pieces`.
        pieces: dict[str, int] = {}
        pictures = [
            [pieces.setdefault(piece, len(pieces)) for piece in re.split("(?<!^)(?=<g>|<path|<div|\n)", self._draw(at))]
            for at in range(len(self.steps))[first : first + _MOST_PICTURES]
        ]
        data = dict(pieces=list(pieces), pictures=pictures, first=first, opened=opened, last=len(self.steps) - 1)
        attribute = escape(json.dumps(data, separators=(",", ":")), quote=False).replace("'", "&#39;")
        script = (resources.files(__package__) / "slider.js").read_text(encoding="utf-8")
        return f"<jitnb-stepper data-steps='{attribute}'>{self._still(opened)}</jitnb-stepper><script>{script}</script>"

    def _still(self, index: int) -> str:
        """What is left in a notebook that is not trusted. Jupyter removes SVG there, but keeps an image of it."""
        picture = self._draw(index)
        if picture.startswith("<svg"):
            source = f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}"
            picture = f'<img alt="{escape(self.steps[index]["caption"])}" src="{source}">'
        note = f"<p><i>Step {index} of {len(self.steps) - 1}. Run the cell to get a slider.</i></p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{note}{picture}</div>'


def check_size(count: int, what: str) -> None:
    if count > MOST_BOXES:
        raise ValueError(f"{what} has {count:,} nodes, and a stepper draws at most {MOST_BOXES}: try one layer of it")


def panels(caption: str, columns: dict[str, list[str]], marked: dict[str, range]) -> str:
    """HTML: titled lists of lines side by side. `marked` gives the lines to light up in each."""
    parts = []
    for title, lines in columns.items():
        hidden = max(0, len(lines) - _MOST_LINES)
        shown = [
            f"<mark>{escape(line)}</mark>" if index in marked.get(title, ()) else escape(line)
            for index, line in enumerate(lines[hidden:], hidden)
        ]
        body = "\n".join([f"({hidden} earlier lines)"] * bool(hidden) + shown)
        parts.append(f'<div><b>{escape(title)}</b><pre style="margin: 4px 0; line-height: 1.4">{body}</pre></div>')
    row = f'<div style="display: flex; flex-wrap: wrap; gap: 8px 32px">{"".join(parts)}</div>'
    return f'<p style="margin: 6px 0">{escape(caption)}</p>{row}'
