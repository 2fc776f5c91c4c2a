"""Names a file and a line as the reader knows them, such as `In[3]:8`, and finds the line's text."""

from __future__ import annotations

import linecache
import os
import sys
from typing import Any

from jitnb.journal.origin import Origin

_MAGIC_CELLS: dict[str, int] = {}  # the file name of each `%%compile` cell -> its number


def note_cell(file: str, number: int) -> None:
    _MAGIC_CELLS[file] = number


def label_of(file: str) -> str:
    """A notebook cell's label, such as "In[3]", or else the file's base name."""
    ipython = sys.modules.get("IPython")  # no cell can exist unless something else has imported it
    shell = ipython.get_ipython() if hasattr(ipython, "get_ipython") else None  # type: ignore[union-attr]
    if shell and not hasattr(shell.compile, "format_code_name"):
        number = _number_in_ipython_7(shell, file)
        return f"In[{number}]" if number else os.path.basename(file)
    cell = shell.compile.format_code_name(file) if shell else None
    return cell[1] if cell else os.path.basename(file)


def _number_in_ipython_7(shell: Any, file: str) -> int | None:
    """IPython 7, which Colab has, does not keep the number of a cell's file. So look for its text in the history."""
    if file in _MAGIC_CELLS or file not in getattr(linecache, "_ipython_cache", ()):
        return _MAGIC_CELLS.get(file)
    text = "".join(linecache.getlines(file)).strip()
    # The count goes up when a cell ends. `%reset` empties the history but keeps the count, so count back from the end.
    newest = shell.execution_count - (f"_i{shell.execution_count}" not in shell.user_ns)
    cells = reversed(shell.history_manager.input_hist_parsed)
    return next((newest - age for age, cell in enumerate(cells) if cell.strip() == text), None)


def place(origin: Origin | None) -> dict[str, Any]:
    """The four keys by which every row of a report says where it is."""
    if origin is None:
        return {"file": "", "line": 0, "where": "", "code": ""}
    return {
        "file": origin.file,
        "line": origin.line,
        "where": f"{label_of(origin.file)}:{origin.line}",
        "code": linecache.getline(origin.file, origin.line).strip(),
    }


def enclosing_block(lines: list[str], line: int) -> range:
    """The line numbers of the function that holds `line`, or of `line` alone at the top level."""

    def indent(number: int) -> int | None:
        text = lines[number - 1]
        code = text.lstrip()
        # Blank lines, comments and the bracket that closes a long signature say nothing of the nesting.
        return None if not code or code[0] in "#)" else len(text) - len(code)

    if not 1 <= line <= len(lines):
        return range(0)
    start = line
    while line < len(lines) and lines[line - 1].lstrip().startswith("@"):  # a code object begins at its decorators
        line += 1
    depth = sys.maxsize
    for first in range(line, 0, -1):
        level = indent(first)
        if level is None or level >= depth:
            continue
        depth = level
        if lines[first - 1].lstrip().startswith(("def ", "async def ")):
            break
    else:
        return range(start, line + 1)
    last = line
    for number in range(line + 1, len(lines) + 1):
        level = indent(number)
        if level is not None and level <= depth:
            break
        if level is not None:
            last = number
    return range(min(first, start), last + 1)
