"""Which strings jitnb may write down. A string that a program merely holds can be a password, and reports are shared.

A string is public if it stands in source code, or is plainly harmless. Any other is given by its type and length.
"""

from __future__ import annotations

import ast
import builtins
import linecache
import os
import re
import warnings
from collections import deque
from collections.abc import Iterable
from types import CodeType

import torch

_HARMLESS = re.compile(r"(?s).?|\d{1,3}|__\w+__|(cpu|cuda|mps|xpu)(:\d+)?|the check at line \d+ has failed")
_QUOTED = re.compile(r"""(?<!\w)b?(['"])((?:\\.|(?!\1).)*)(?:\1|$)""", re.MULTILINE)  # it may have been cut short
_SHORTEST_UNQUOTED = 4

# What torch's own options and Python's own attributes are called.
_public = {*vars(builtins), *vars(torch), *vars(torch.nn.functional), *dir(torch.Tensor)}
_public |= {"none", "constant", "reflect", "replicate", "circular", "nearest", "bicubic", "same", "valid", "NoneType"}
_public |= {"cell_contents", "forward", "args", "func", "keywords", "fget", "fset", "fdel"}
_sources: dict[str, str] = {}  # the text of the user's files and cells
_withheld: deque[str] = deque(maxlen=256)  # the latest, since a message may repeat one without quotes


def publish(names: Iterable[object]) -> None:
    _public.update(each for each in names if type(each) is str)


def publish_code(code: CodeType) -> None:
    publish((*code.co_names, *code.co_varnames, *code.co_qualname.split("."), code.co_qualname))
    for constant in code.co_consts:
        publish(constant if type(constant) in (tuple, frozenset) else [constant])


def publish_file(file: str) -> None:
    if file not in _sources:
        _sources[file] = "".join(linecache.getlines(file))


def is_public(value: str | bytes) -> bool:
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    if text in _public or _HARMLESS.fullmatch(text):
        return True
    return any(text in source for source in tuple(_sources.values()))


def quote(value: str | bytes) -> str:
    """Its `repr`, or what stands for it."""
    if is_public(value):
        return repr(value)
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    if len(text) >= _SHORTEST_UNQUOTED and text not in _withheld:
        _withheld.append(text)
    return _stand_in(value)


def as_name(text: str) -> str:
    """For a string that is shown without quotes, such as the name of an attribute."""
    return text if is_public(text) else quote(text)


def shown(value: object) -> str:
    """The `repr` of an operand of a graph, which may hold strings at any depth."""
    return _QUOTED.sub(_requote, repr(value))


def screened(message: str) -> str:
    """A text that is not ours, such as an exception's message, less the strings that may not be shown."""
    message = _QUOTED.sub(_requote, message)
    known = (*_withheld, *(each for each in os.environ.values() if len(each) >= _SHORTEST_UNQUOTED))
    for text in sorted(known, key=len, reverse=True):
        for part in (text, *text.splitlines()):  # often only the first line of a message is kept
            if len(part) >= _SHORTEST_UNQUOTED and part in message and not is_public(part):
                message = re.sub(rf"(?<!\w){re.escape(part)}(?!\w)", _stand_in(text), message)
    return message


def _stand_in(value: str | bytes) -> str:
    return f"<{type(value).__name__} of length {len(value)}>"


def _requote(match: re.Match[str]) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape
            value = ast.literal_eval(match[0])
    except (SyntaxError, ValueError):
        value = match[2]
    return match[0] if is_public(value) else _stand_in(value)
