"""Parses the arguments on a magic's line. A mistake gives a one-line usage error."""

from __future__ import annotations

import argparse
import difflib
import keyword
import re
import shlex
from typing import NoReturn

from IPython.core.error import UsageError

from jitnb.backends.registry import backend_names

# name -> what may follow it, and what it does
COMMANDS = {
    "on": ("[FLAGS]", "run every later cell as if it began with %%compile"),
    "off": ("", "stop doing so"),
    "why": ("[TARGET]", "every break and recompile, with its cause"),
    "guards": ("[TARGET]", "what must hold for compiled code to be reused"),
    "graph": ("[TARGET]", "the graphs, at each stage"),
    "modules": ("[TARGET]", "the time and memory of the 20 slowest modules"),
    "kernels": ("[TARGET]", "the time of the 20 slowest kernels"),
    "dashboard": ("[TARGET]", "the live dashboard"),
    "doctor": ("", "versions, hardware and a trial compile"),
    "reset": ("", "forget all compiled code and the journal"),
    "save": ("FILE", "write the report as .json or .html"),
}
COMMAND_HELP = "\n".join(f"%jitnb {f'{name} {rest}':20}{text}" for name, (rest, text) in COMMANDS.items())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%compile: {message}")


def _variable(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise argparse.ArgumentTypeError(f"{name!r} is not a variable name")
    return name


def _compile_parser() -> _Parser:
    parser = _Parser(prog="%%compile", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    parser.add_argument("--fullgraph", action="store_true", help="raise an error at the first graph break")
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument("--dynamic", action="store_const", const=True, help="make sizes symbolic from the first call")
    shapes.add_argument("--static", action="store_const", const=False, dest="dynamic", help="compile for each size")
    parser.add_argument("--backend", default="auto", metavar="NAME", help="a back end, or a variable that holds one")
    parser.add_argument("--check", action="store_true", help="compare results and gradients with eager's")
    parser.add_argument("--bench", action="store_true", help="time beside eager")
    parser.add_argument("--dashboard", action="store_true", help="show the live dashboard too")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no card")
    parser.add_argument("-o", "--output", type=_variable, metavar="NAME", help="bind the cell's report to NAME")
    parser.add_argument("-h", "--help", action="store_true", help="show this help, and do not run the cell")
    return parser


_PARSER = _compile_parser()
FLAG_HELP = re.sub(r"\x1b\[[\d;]*m", "", _PARSER.format_help())  # Python 3.14 colours it
FLAGS = [word.rstrip(",") for word in FLAG_HELP.split() if word.startswith("-")]


def unknown(noun: str, word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f"unknown {noun} {word!r}. " + (
        f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(choices)}."
    )


def split(magic: str, line: str) -> list[str]:
    """The words before any comment. Quotes group; a backslash is itself, as in a Windows path."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.escape = True, ""
    try:
        return list(lexer)
    except ValueError as error:
        raise UsageError(f"{magic}: {str(error).lower()}") from None


def parse_flags(line: str, namespace: dict[str, object]) -> argparse.Namespace:
    flags, rest = _PARSER.parse_known_args(split("%%compile", line))
    if rest:
        _PARSER.error(unknown("flag", rest[0], FLAGS))
    if flags.backend not in backend_names():
        if not callable(namespace.get(flags.backend)):
            _PARSER.error(unknown("back end", flags.backend, backend_names()))
        flags.backend = namespace[flags.backend]
    return flags


def completions(line: str) -> list[str] | None:
    """What may finish the last word of a magic's line; None if that is Python's to complete."""
    magic, *words = line.split(" ")
    if magic == "%%compile" and words:
        choices = backend_names() if words[-2:-1] == ["--backend"] else FLAGS
    elif magic == "%jitnb" and len(words) == 1:
        choices = list(COMMANDS)
    else:
        return None
    return [choice for choice in choices if choice.startswith(words[-1])]
