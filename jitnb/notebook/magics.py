"""Defines the magics `%%compile` and `%jitnb`."""

from __future__ import annotations

import ast
import inspect
import re
from argparse import Namespace
from typing import Any

from IPython.core import magic
from IPython.core.error import TryNext, UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

import jitnb
from jitnb import api
from jitnb.journal.clock import running_time
from jitnb.notebook import cells, flags
from jitnb.notebook.always import EveryCell
from jitnb.notebook.cards import Board
from jitnb.notebook.doctor import diagnosis
from jitnb.notebook.replay import Replays
from jitnb.notebook.runs import CellRun
from jitnb.reporting import Report, text, views
from jitnb.reporting.report import current_facts

# Cell magics that run their body as Python. Written under `%%compile`, they trade places with it.
_WRAPPING_MAGIC = re.compile(r"\s*%%(time|capture|prun)(?: +(.*))?\n")
_TABLES = {
    "why": (views.breaks, views.recompiles, views.fallbacks),
    "guards": (views.guards,),
    "modules": (views.modules,),
    "kernels": (views.kernels,),
}


@magic.magics_class
class CompileMagics(magic.Magics):
    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._replays = Replays()
        shell.events.register("post_execute", self._replays.run)  # before the ticker, which shows what they find
        self._board = Board(shell, api.JOURNAL)
        self._every_cell = EveryCell(shell, self._run_implicitly)

    @magic.no_var_expand
    @magic.cell_magic("compile")
    def compile_cell(self, line: str, body: str) -> Any:
        """Compile this cell's functions, `nn.Module` classes and tensor statements, and report what was done.

        Deleting the `%%compile` line changes only the speed and the report. Functions and classes compile on their
        first call, from any cell. A loop stays in Python, and its body compiles once.
        """
        start, chosen = running_time(), flags.parse_flags(line, self.shell.user_ns)
        if chosen.help:
            print(self.compile_cell.__doc__)
            return None
        if wrapper := _WRAPPING_MAGIC.match(body):
            return self.shell.run_cell_magic(wrapper[1], wrapper[2] or "", f"%%compile {line}\n{body[wrapper.end() :]}")
        statements, file = cells.parse(self.shell, body)
        run = CellRun(self.shell, file, chosen, self._board, self._replays, is_implicit=False)
        return run.run(statements, start)  # `CallRewriter` has written any `await`

    def _run_implicitly(self, statements: list[ast.stmt], file: str, chosen: Namespace) -> object:
        start = running_time()
        return CellRun(self.shell, file, chosen, self._board, self._replays, is_implicit=True).run(statements, start)

    @magic.line_magic("jitnb")
    def command(self, line: str) -> None:
        """Ask about compiled code. TARGET is a compiled function or module; without it, all of them are meant."""
        name, _, rest = line.strip().partition(" ")
        if name in ("-h", "--help", "help"):
            print(self.command.__doc__)
        elif not name or name.startswith("#"):
            display(api.report())
        elif name not in flags.COMMANDS:
            raise UsageError(f"%jitnb: {flags.unknown('command', name, list(flags.COMMANDS))}")
        elif name in _TABLES:
            print(text.tables(current_facts(self._report_of(rest)), *_TABLES[name]))
        elif name == "graph":
            print(text.graph_listings(self._report_of(rest).to_dict()))
        elif name == "dashboard":
            display(jitnb.dashboard(self._report_of(rest)))
        elif name == "on":
            self._every_cell.turn_on(flags.parse_flags(rest, self.shell.user_ns))
        elif name == "save":
            _save(flags.split("%jitnb", rest))
        elif flags.split("%jitnb", rest):
            raise UsageError(f"%jitnb {name} takes no argument")
        elif name == "off":
            self._every_cell.turn_off()
        elif name == "doctor":
            print(diagnosis())
        else:
            api.reset()
            print("Compiled code and the journal are forgotten. Functions compile again on their next call.")

    def _report_of(self, expression: str) -> Report:
        if not expression.partition("#")[0].strip():
            return api.report()
        try:
            target = self.shell.ev(expression.strip())
            return target if isinstance(target, Report) else api.report(target)
        except Exception as error:
            raise UsageError(f"%jitnb: no report of {expression.strip()}: {error}") from None

    compile_cell.__doc__ = f"{inspect.cleandoc(compile_cell.__doc__ or '')}\n\n{flags.FLAG_HELP}"
    command.__doc__ = f"{command.__doc__}\n\n{flags.COMMAND_HELP}"


def _save(words: list[str]) -> None:
    if len(words) != 1:
        raise UsageError("%jitnb save takes one file name, which ends in .json or .html")
    try:
        print(f"Saved {api.report().save(words[0])}")
    except (ValueError, OSError) as error:
        raise UsageError(f"%jitnb save: {error}") from None


def _complete(_shell: InteractiveShell, event: Any) -> list[str]:
    found = flags.completions(event.text_until_cursor.rpartition("\n")[2].lstrip())
    if found is None:
        raise TryNext
    return found


def register(shell: InteractiveShell) -> None:
    if CompileMagics.__name__ in shell.magics_manager.registry:  # `%reload_ext` must not double the cards
        return
    shell.register_magics(CompileMagics)
    shell.input_transformers_cleanup.append(cells.lift_magic_over_comments)
    shell.input_transformers_post.append(cells.CallRewriter(shell))
    for name in ("%%compile", "%jitnb"):
        shell.set_hook("complete_command", _complete, str_key=name)
