"""Parses a `%%compile` cell into statements with the editor's line numbers, and makes its errors read as eager's."""

from __future__ import annotations

import ast
import io
import os
import re
import tokenize
import types
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

import jitnb
from jitnb.notebook.mentions import awaits
from jitnb.reporting.places import label_of, note_cell

_MAGIC_CALL = "get_ipython().run_cell_magic('compile',"
_OWN_FILES = (os.path.dirname(__file__) + os.sep, "<jitnb ")  # the magics, and generated code


def parse(shell: InteractiveShell, body: str) -> tuple[list[ast.stmt], str]:
    """The cell's statements, and the file name under which tracebacks and `inspect` find their source."""
    running = shell.displayhook.exec_result
    number = running.execution_count if running else shell.execution_count
    source = _padded(shell.transform_cell(body), body, running.info.raw_cell if running else "")
    file = shell.compile.cache(source, number, raw_code=source)
    note_cell(file, number)
    statements = shell.transform_ast(shell.compile.ast_parse(source, filename=file)).body
    return with_displays(statements, "none" if _ends_in_semicolon(source) else shell.ast_node_interactivity), file


def to_code(shell: InteractiveShell, tree: ast.mod, file: str, mode: str) -> types.CodeType:
    """Python's `compile`, as IPython applies it to a cell: with earlier `__future__` imports, and `await` allowed."""
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
        return shell.compile(tree, file, mode)


def _padded(source: str, body: str, whole_cell: str) -> str:
    """Puts back the lines above the first statement, the magic's among them, which IPython has stripped."""
    code, whole = body.rstrip().split("\n"), whole_cell.rstrip().split("\n")
    blank_lines = next((index for index, line in enumerate(code) if line.strip()), 0)
    above = whole[: len(whole) - len(code)] if len(whole) > len(code) else ["%%compile"]
    comments = [line if line.lstrip().startswith("#") or not line.strip() else f"# {line}" for line in above]
    return "\n".join([*comments, *[""] * blank_lines, source])


def _ends_in_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    code = [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    return code[-1:] == [";"]


def with_displays(statements: list[ast.stmt], interactivity: str) -> list[ast.stmt]:
    """Makes the last statement an expression exactly if IPython's setting would display one."""
    if not statements:
        return statements
    *earlier, last = statements

    def written(text: str, place: ast.stmt) -> Any:
        statement = ast.parse(text).body[0]
        for part in ast.walk(statement):
            ast.copy_location(part, place)
        return statement

    match interactivity, last:
        case "none", _:
            return [*statements, written("pass", last)]
        case "last_expr_or_assign", ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
            return [*statements, written(name, last)]
        case "all", _:
            for statement in earlier:
                if isinstance(statement, ast.Expr):
                    shown = written("__import__('sys').displayhook()", statement).value
                    shown.args, statement.value = [statement.value], shown
    return statements


def is_call_of_magic(statement: ast.stmt) -> bool:
    """Whether it is what IPython makes of a `%%compile` cell."""
    value = getattr(statement, "value", None)
    match value.value if isinstance(value, ast.Await) else value:
        case ast.Call(ast.Attribute(_, "run_cell_magic"), [ast.Constant("compile"), *_]):
            return True
    return False


def lift_magic_over_comments(lines: list[str]) -> list[str]:
    """An input transformer. IPython sees a cell magic only on the first line, so move `%%compile` there."""
    for index, line in enumerate(lines):
        if re.match(r"%%compile(\s|$)", line):
            return [line, *lines[:index], *lines[index + 1 :]]
        if line.strip() and not line.startswith("#"):
            break
    return lines


class CallRewriter:
    """An input transformer for what a magic cannot do from inside: `await`, and a syntax error with no traceback."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        if len(lines) != 1 or not lines[0].startswith(_MAGIC_CALL):
            return lines
        try:
            _, _, body = ast.literal_eval(lines[0][lines[0].index("('") :])
        except (ValueError, SyntaxError):  # the user's own call, with arguments that are not literals
            return lines
        source = _padded(self._shell.input_transformer_manager.transform_cell(body), body, "")
        try:
            tree = ast.parse(source)
        except SyntaxError:
            return source.splitlines(keepends=True)
        return ["await " + lines[0]] if awaits(tree) else lines


def show_plainly(shell: InteractiveShell, error: BaseException, file: str) -> None:
    """Has IPython show `error` without the frames that running as a magic adds."""
    frames = _users_frames(error.__traceback__, file)
    is_refusal = isinstance(error, jitnb.GraphBreakError)  # its message, and no frame, names the user's line
    if not (frames or is_refusal) or hasattr(error, "_render_traceback_"):
        return

    def render() -> list[str]:
        vars(error).pop("_render_traceback_", None)
        if is_refusal:
            lines = shell.InteractiveTB.get_exception_only(type(error), error)
            return [line.replace(file, f"Cell {label_of(file)}") for line in lines]
        chain: list[BaseException] = [error]
        while (earlier := chain[-1].__cause__ or chain[-1].__context__) is not None and earlier not in chain:
            chain.append(earlier.with_traceback(_users_frames(earlier.__traceback__, file) or earlier.__traceback__))
        return shell.InteractiveTB.structured_traceback(type(error), error, frames, tb_offset=0)

    vars(error)["_render_traceback_"] = render  # IPython asks an exception for its own rendering first


def _users_frames(traceback: types.TracebackType | None, file: str) -> types.TracebackType | None:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    kept: list[types.TracebackType] = []
    for entry in entries:
        code = entry.tb_frame.f_code
        if (code.co_filename, code.co_name) == (file, "<module>"):
            kept = [entry]  # the frames before it were control flow around it, and the calls between steps
        elif kept and not code.co_filename.startswith(_OWN_FILES) and "__tracebackhide__" not in code.co_varnames:
            kept.append(entry)
    result = None
    for entry in reversed(kept):
        result = types.TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result
