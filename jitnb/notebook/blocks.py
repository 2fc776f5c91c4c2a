"""Runs each top-level statement of a cell exactly once, compiled or as usual, on the real namespace.

Loops and other control flow stay in Python, and each of their bodies becomes a `Block`. A block is divided into steps
when it first runs, since only then are there values to tell `y = model(x)` from `model = Net()`:

    for x, y in loader:                 for x, y in loader:
        loss = criterion(model(x), y)       block.run()    # step 1, a compiled function: the first three statements
        loss.backward()                                    # step 2, as usual: the print
        optimizer.step()
        print(loss.item())
"""

from __future__ import annotations

import ast
import inspect
import itertools
import types
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from jitnb.capture.ownership import is_built_on_torch
from jitnb.journal.clock import clock_stopped
from jitnb.journal.origin import Origin
from jitnb.journal.timesheet import Activity, Timesheet, Watcher, switch
from jitnb.notebook.mentions import SCOPES, awaits, names_attribute, walk
from jitnb.notebook.plain import is_plain
from jitnb.notebook.survey import StatementRole, Survey
from jitnb.reporting.wording import shorten

Step = Callable[..., Any]

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
# Each pass of an inner loop puts its own nodes on autograd's tape. So many runs repay compiling all its passes as one.
_REPEATS_WORTH_UNROLLING = 500


@dataclass
class Cell:
    """What the blocks of one cell share."""

    file: str
    namespace: dict[str, object]
    to_code: Callable[[ast.mod, str, str], types.CodeType]
    compile: Callable[[Any, int | None], Any]  # given the line to report it at, where its code does not say
    is_compiled: Callable[[object], object]
    leave_out: Callable[[int], None]  # told each line that has tensor work, and yet runs as usual
    identity: str  # the front end's id of the cell, if it sends one
    watcher: Watcher | None  # compiles what the statements that run as usual call
    timesheet: Timesheet
    compiles_plain_functions: bool  # those that mention nothing of torch. Either way their callers inline them
    walks_history: bool  # it looks at autograd's nodes, of which a compiled graph would have only one
    names_given: Counter[str] = field(default_factory=Counter)

    def survey(self, unrolls: bool = False) -> Survey:
        return Survey(self.namespace, self.is_compiled, unrolls)


class Block:
    """Consecutive statements, none of which awaits or leaves a loop around them."""

    def __init__(self, statements: list[ast.stmt], cell: Cell, repeats: int = 1) -> None:
        self._unplanned = list(statements)
        self._repeats = repeats  # about how often the loops around it will run it
        self._steps: list[tuple[Origin, Step]] = []
        self._cell = cell

    def run(self) -> Any:
        """Returns the value of the last statement, if that is an expression."""
        value, timesheet = None, self._cell.timesheet
        for line, step in self._steps:
            timesheet.line = line
            value = step()
        while self._unplanned:
            timesheet.line = Origin(self._cell.file, self._unplanned[0].lineno)
            with clock_stopped():
                step = self._plan_step()
            self._steps.append((timesheet.line, step))
            value = step()
        return value

    def _plan_step(self) -> Step:
        if self._cell.walks_history and self._cell.survey().role(self._unplanned[0]) is StatementRole.WORK:
            self._cell.leave_out(self._unplanned[0].lineno)
        if self._cell.walks_history or is_plain(self._unplanned[0], self._cell.namespace):
            return _native_step(self._unplanned.pop(0), self._cell, self._repeats, is_known_plain=True)
        unrolls = self._repeats >= _REPEATS_WORTH_UNROLLING and names_attribute(self._unplanned, "backward")
        roles = map(self._cell.survey(unrolls).role, self._unplanned)
        # A run starts with work and ends with the last work before a statement that must run as usual.
        # Clearing may stand before the first or after the last.
        length = 0
        for index, role in enumerate(roles):
            if role is StatementRole.NATIVE or (role is StatementRole.PASSIVE and not index):
                break
            if role is StatementRole.WORK or (role is StatementRole.CLEARING and length):
                length = index + 1
        taken = self._unplanned[: length or 1]
        step = _compiled_step(taken, self._cell) if length else _native_step(taken[0], self._cell, self._repeats)
        del self._unplanned[: len(taken)]
        return step


async def run_awaiting(statements: list[ast.stmt], cell: Cell) -> Any:
    """`Block.run` for a cell with a top-level `await`."""
    value = None
    for is_awaiting, group in itertools.groupby(statements, awaits):
        if is_awaiting:
            for statement in group:
                value = _native_step(statement, cell)()
                if inspect.iscoroutine(value):  # an asynchronous generator expression awaits nothing yet
                    value = await value
        else:
            value = Block(list(group), cell).run()
    return value


def _leaves_loop(node: ast.AST) -> bool:
    """Whether a `break` or `continue` in `node` belongs to a loop around it."""
    if isinstance(node, ast.Break | ast.Continue):
        return True
    inner = node.orelse if isinstance(node, _LOOPS) else () if isinstance(node, SCOPES) else ast.iter_child_nodes(node)
    return any(map(_leaves_loop, inner))


def _compiled_step(statements: list[ast.stmt], cell: Cell) -> Step:
    """The statements as a function whose other variables are the namespace's own, compiled."""
    parts = [part for statement in statements for part in walk(statement, skipping=SCOPES + _COMPREHENSIONS)]
    stored = [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
    assigned = list(dict.fromkeys(stored))
    *body, last = statements
    body.append(ast.copy_location(ast.Return(last.value), last) if isinstance(last, ast.Expr) else last)
    if assigned:
        body.insert(0, ast.copy_location(ast.Global(assigned), statements[0]))

    module = ast.parse("def run(): pass")
    definition: Any = module.body[0]
    definition.body = body
    code = next(const for const in cell.to_code(module, cell.file, "exec").co_consts if inspect.iscode(const))

    name = shorten(", ".join(assigned) or ast.unparse(statements[0]).partition(" = ")[0], 40)
    cell.names_given[name] += 1
    name = f"<{name}>" if cell.names_given[name] == 1 else f"<{name} #{cell.names_given[name]}>"
    # Named as a cell's own code is, and starting on line 1 as that does, its frame reads as eager's in a traceback.
    function = types.FunctionType(code.replace(co_name="<module>", co_qualname="<module>"), cell.namespace, name)
    # The compiler takes a function of a known qualified name for an edit. Many cells assign `loss`, so the cell is part
    # of that name, or failing that the names that are read.
    read = sorted({part.id for part in parts if isinstance(part, ast.Name)})
    function.__qualname__ = f"{cell.identity or ' '.join(read)}.<locals>.{name}"
    return cell.compile(function, statements[0].lineno)


def _native_step(statement: ast.stmt, cell: Cell, repeats: int = 1, is_known_plain: bool = False) -> Step:
    embedder, may_leave_out = _Embedder(cell), False
    if not is_known_plain:
        may_leave_out = cell.survey().may_leave_out_work(statement)
        statement = embedder.statement(statement, repeats)
    if isinstance(statement, ast.Expr):
        tree: ast.mod = ast.Expression(statement.value)
    else:
        tree = ast.Module([statement], [])
    code = embedder.link(cell.to_code(tree, cell.file, "eval" if isinstance(statement, ast.Expr) else "exec"))
    line, timesheet = Origin(cell.file, statement.lineno), cell.timesheet
    activity = Activity(line, cell.watcher)
    is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)

    def run() -> object:
        nonlocal may_leave_out
        outer = switch(activity)
        compiled_before = may_leave_out and timesheet.compiled_seconds
        try:
            value = eval(code, cell.namespace)
        finally:
            switch(outer)
        if may_leave_out and timesheet.compiled_seconds == compiled_before:
            cell.leave_out(line.line)
        may_leave_out = False
        if is_definition and (cell.compiles_plain_functions or not is_known_plain):
            _compile_definition(statement.name, line.line, cell)  # type: ignore[attr-defined]
        return value

    return run


def _compile_definition(name: str, line: int, cell: Cell) -> None:
    def can_compile(function: Any) -> bool:
        if not inspect.isfunction(function) or cell.is_compiled(function):
            return False
        suspends = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        return not code.co_flags & suspends

    defined = cell.namespace[name]
    if can_compile(defined):
        cell.namespace[name] = cell.compile(defined, line)
    elif isinstance(defined, type):
        for member in _entry_points(defined):
            if can_compile(method := inspect.getattr_static(defined, member)):
                setattr(defined, member, cell.compile(method, None))


def _entry_points(cls: type) -> Iterator[str]:
    """The methods by which others give a class tensors: `forward`, and a framework's hooks such as a training step."""
    if issubclass(cls, nn.Module) and inspect.getattr_static(cls, "forward") is not nn.Module.forward:
        yield "forward"
    for name, method in list(vars(cls).items()):
        if name.startswith("_") or type(method) is not types.FunctionType or hasattr(nn.Module, name):
            continue
        takes_data = inspect.unwrap(method).__code__.co_argcount > 1
        if takes_data and any(is_built_on_torch(vars(base).get(name)) for base in cls.__mro__[1:]):
            yield name


class _Embedder:
    """Rewrites a statement that runs as usual, so that it calls out to the parts of it that are compiled.

    What it calls is stored among the code's constants, so no name is added to the namespace.
    """

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._embedded: dict[str, Any] = {}

    def statement(self, node: ast.stmt, repeats: int) -> ast.stmt:
        if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
            node.value = self._compiling(node.value, self._cell.survey().signs(node.value).functions)
        elif not isinstance(node, SCOPES):
            repeats *= self._cell.survey().passes(node) if isinstance(node, _LOOPS) else 1
            for clause in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for part in ("body", "orelse", "finalbody"):
                    if getattr(clause, part, None):
                        setattr(clause, part, self._body(getattr(clause, part), repeats))
        return node

    def link(self, code: types.CodeType) -> types.CodeType:
        def linked(constant: Any) -> Any:
            if inspect.iscode(constant):  # of a comprehension
                return self.link(constant)
            return self._embedded.get(constant, constant) if type(constant) is str else constant

        return code.replace(co_consts=tuple(map(linked, code.co_consts))) if self._embedded else code

    def _body(self, statements: list[ast.stmt], repeats: int) -> list[ast.stmt]:
        body: list[ast.stmt] = []
        for is_pinned, group in itertools.groupby(statements, lambda node: _leaves_loop(node) or awaits(node)):
            members = list(group)
            if is_pinned:
                body += [self.statement(member, repeats) for member in members]
            else:
                call = self._call(Block(members, self._cell, repeats).run, members[0], [])
                body.append(ast.copy_location(ast.Expr(call), members[0]))
        return body

    def _compiling(self, value: ast.expr, functions: list[ast.expr]) -> ast.expr:
        """Has these parts of `value` compiled: the `f` of `print(f(x))` or `solve(f, x)`. Modules need no help."""
        if not (functions and self._cell.watcher):
            return value
        compiled = self._cell.watcher.compiled
        wrap = lambda node: self._call(compiled, node, [node]) if node in functions else node
        for call in [node for node in ast.walk(value) if isinstance(node, ast.Call)]:
            call.func, call.args = wrap(call.func), list(map(wrap, call.args))
            for keyword in call.keywords:
                keyword.value = wrap(keyword.value)
        return value

    def _call(self, step: Step, place: ast.AST, arguments: list[ast.expr]) -> ast.expr:
        placeholder = f"<step {id(step):x}>"
        self._embedded[placeholder] = step
        # Python warns of a constant that is called directly.
        call = ast.Call(ast.Attribute(ast.Constant(placeholder), "__call__", ast.Load()), [], [])
        for part in ast.walk(call):
            ast.copy_location(part, place)
        call.args = arguments
        return call
