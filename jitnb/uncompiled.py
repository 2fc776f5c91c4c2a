"""The public names, for a torch that lacks something that jitnb needs: code runs eagerly, and one message says why.

It imports no other part of jitnb, since none may be importable.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


@functools.cache
def _say_once(problem: str) -> None:
    print(f"{problem}. Everything runs eagerly. Upgrade jitnb, or install a torch that it supports.", file=sys.stderr)


def _unchanged(function: object = None, **options: object) -> Any:
    return _unchanged if function is None else function


def _nothing(*args: object, **kwargs: object) -> None:
    pass


_HARMLESS = {
    "disable": _unchanged,
    "region": _unchanged,
    **dict.fromkeys(["graph_break", "mark_dynamic", "mark_static", "reset"], _nothing),
    "assert_no_recompiles": contextlib.nullcontext,
    "GraphBreakError": type("GraphBreakError", (RuntimeError,), {}),
}


def stand_in(name: str, problem: str) -> Any:
    """What `jitnb.<name>` is. Those that have no meaning without the compiler raise when they are called."""

    def compile(fn_or_module: object = None, **options: object) -> Any:
        _say_once(problem)
        return _unchanged(fn_or_module)

    def refuse(*args: object, **kwargs: object) -> None:
        raise RuntimeError(f"jitnb.{name} is not available. {problem}")

    return compile if name == "compile" else _HARMLESS.get(name, refuse)


def register(shell: InteractiveShell, problem: str) -> None:
    """Make a `%%compile` cell run as if that line were not there, and `%jitnb` say why."""

    def drop_magic(lines: list[str]) -> list[str]:
        first = next((i for i, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")), 0)
        if not lines or lines[first].split()[:1] != ["%%compile"]:
            return lines
        _say_once(problem)
        return lines[:first] + lines[first + 1 :]

    shell.input_transformers_cleanup.append(drop_magic)
    shell.register_magic_function(lambda line: print(problem), "line", "jitnb")
