"""The warnings that an operator gives on fake tensors. The segment repeats them after each run of its graph."""

from __future__ import annotations

import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from jitnb.journal.origin import Origin
from jitnb.recording.refusal import is_torch_file

# Where the outermost `collected` keeps the warnings of other threads. Given again inside it, they would pass for ours.
_OTHERS: ContextVar[list[warnings.WarningMessage]] = ContextVar("warnings of other threads")


class OperatorWarning(NamedTuple):
    """The arguments of `warnings.warn_explicit`."""

    message: str
    category: type[Warning]
    file: str
    line: int
    module: str


@contextmanager
def collected() -> Iterator[list[warnings.WarningMessage]]:
    """Every warning of this thread. Python's hooks are global, so those of other threads are given again afterwards."""
    thread = threading.get_ident()
    own: list[warnings.WarningMessage] = []
    outermost: list[warnings.WarningMessage] = []
    others = _OTHERS.get(outermost)

    def keep(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object) -> None:
        kept = own if threading.get_ident() == thread else others
        kept.append(warnings.WarningMessage(message, category, filename, lineno))

    token = _OTHERS.set(others)
    try:
        with warnings.catch_warnings(action="always"):
            warnings.showwarning = keep  # type: ignore[assignment]
            yield own
    finally:
        _OTHERS.reset(token)
        for each in outermost:
            warning = OperatorWarning(
                str(each.message), each.category, each.filename, each.lineno, _module_of(each.filename)
            )
            if not is_an_error(warning):
                warnings.warn_explicit(*warning)


def placed(caught: list[warnings.WarningMessage], origin: Origin) -> list[OperatorWarning]:
    """A warning that PyTorch blames on its caller goes on the user's line. Filters can select by that place."""
    found = []
    for each in caught:
        file, line = (each.filename, each.lineno) if is_torch_file(each.filename) else (origin.file, origin.line)
        found.append(OperatorWarning(str(each.message), each.category, file, line, _module_of(file)))
    return list(dict.fromkeys(found))


def _module_of(file: str) -> str:
    modules = list(sys.modules.items())
    return next((name for name, each in modules if getattr(each, "__dict__", {}).get("__file__") == file), "__main__")


def is_an_error(warning: OperatorWarning) -> bool:
    """Whether the present filters turn it into an exception, which only the operator itself can raise in its place."""
    for action, message, category, module, line in warnings.filters:
        is_placed = _matches(module, warning.module) and line in (0, warning.line)
        if is_placed and issubclass(warning.category, category) and _matches(message, warning.message):
            return action == "error"
    return False


def _matches(pattern: re.Pattern[str] | str | None, text: str) -> bool:
    return bool(pattern.match(text)) if isinstance(pattern, re.Pattern) else pattern in (None, text)
