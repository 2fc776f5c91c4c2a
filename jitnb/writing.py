"""Writes the source of a Python function, line by line, for the stages that generate Python or Triton code."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class FunctionWriter:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        """`taken` has the names that the caller will use itself."""
        self.lines: list[str] = []
        self.globals: dict[str, object] = {}
        self.indent = ""
        self._taken = set(taken)
        self._shared: dict[int, str] = {}

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        outer, self.indent = self.indent, self.indent + "    "
        yield
        self.indent = outer

    def fresh(self, stem: str) -> str:
        """A name that is not in use."""
        candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(len(self._taken))))
        name = next(candidate for candidate in candidates if candidate not in self._taken)
        self._taken.add(name)
        return name

    def assign(self, stem: str, expression: str) -> str:
        """A new variable that holds `expression`."""
        name = self.fresh(stem)
        self.line(f"{name} = {expression}")
        return name

    def share(self, stem: str, thing: object) -> str:
        """A global name for an object that the source refers to."""
        if id(thing) not in self._shared:
            self._shared[id(thing)] = self.fresh(stem)
            self.globals[self._shared[id(thing)]] = thing
        return self._shared[id(thing)]

    def source(self, name: str, parameters: Iterable[str]) -> str:
        return "\n    ".join([f"def {name}({', '.join(parameters)}):", *(self.lines or ["pass"])]) + "\n"

    def define(self, name: str, source: str, file: str) -> Callable[..., Any]:
        """Execute `source`, and return its function `name`. Tracebacks show `file`."""
        # The function is not put in its own globals. That cycle would keep all that it shares alive after its death.
        defined: dict[str, Callable[..., Any]] = {}
        exec(compile(source, file, "exec"), self.globals, defined)
        return defined[name]


def tuple_text(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
