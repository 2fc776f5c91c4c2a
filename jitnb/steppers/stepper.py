"""Steps and a way to draw each in; out, an object that shows as a slider, or as a still where widgets cannot run."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from html import escape
from typing import Any

Step = dict[str, Any]  # plain data, with at least a "caption"


@dataclass(frozen=True, eq=False, repr=False)
class Stepper:
    """`steps` is a list of dictionaries, one for each position of the slider."""

    steps: list[Step]
    _draw: Callable[[int], str]  # a step's index -> SVG or HTML
    _text: str = ""  # all the steps at once; by default, their captions
    _index: int = 0

    def at(self, index: int) -> Stepper:
        """The same steps, opened at this one. A negative index counts from the end."""
        if not -len(self.steps) <= operator.index(index) < len(self.steps):
            raise IndexError(f"there is no step {index}: they run from 0 to {len(self.steps) - 1}")
        return replace(self, _index=index % len(self.steps))

    def __repr__(self) -> str:
        return self._text or "\n".join(f"{index:3}  {step['caption']}" for index, step in enumerate(self.steps))

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        data = {**self._widget()._repr_mimebundle_(), "text/plain": repr(self)}
        if (picture := self._draw(self._index)).startswith("<svg"):
            data["image/svg+xml"] = picture
        return data

    def _widget(self) -> Any:
        import ipywidgets  # slow to import, and a script needs only `steps`

        slider = ipywidgets.IntSlider(self._index, min=0, max=len(self.steps) - 1, description="step")
        view = ipywidgets.HTML()

        def show(_change: Any = None) -> None:
            # The two classes keep MathJax from reading a `$` in the user's text as mathematics.
            view.value = (
                '<div class="tex2jax_ignore mathjax_ignore" style="overflow: auto; line-height: 1.4">'
                f"{self._draw(slider.value)}</div>"
            )

        def button(label: str, move: int) -> Any:
            made = ipywidgets.Button(description=label, layout={"width": "70px"})
            made.on_click(lambda _button: setattr(slider, "value", slider.value + move))  # the slider clamps it
            return made

        slider.observe(show, "value")
        show()
        return ipywidgets.VBox([ipywidgets.HBox([button("Back", -1), button("Next", 1), slider]), view])


def panels(caption: str, columns: dict[str, list[str]], marked: dict[str, range]) -> str:
    """HTML: titled lists of lines side by side. `marked` gives the lines to light up in each."""
    parts = []
    for title, lines in columns.items():
        shown = [
            f"<mark>{escape(line)}</mark>" if index in marked.get(title, ()) else escape(line)
            for index, line in enumerate(lines)
        ]
        body = "\n".join(shown)
        parts.append(f'<div><b>{escape(title)}</b><pre style="margin: 4px 0; line-height: 1.4">{body}</pre></div>')
    row = f'<div style="display: flex; flex-wrap: wrap; gap: 8px 32px">{"".join(parts)}</div>'
    return f'<p style="margin: 6px 0">{escape(caption)}</p>{row}'
