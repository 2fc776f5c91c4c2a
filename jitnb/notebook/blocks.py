"""A cell's top-level statements in; each is run exactly once, compiled or as usual, on the real namespace.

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
import functools
import inspect
import itertools
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from jitnb.notebook.survey import Role, Survey
from jitnb.reporting.wording import shorten

Step = Callable[..., Any]

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


@dataclass
class Cell:
    """What the blocks of one cell share."""

    file: str
    namespace: dict[str, Any]
    to_code: Callable[[ast.mod, str, str], types.CodeType]
    compile: Callable[[Any, int | None], Any]  # given the line to report it at, where its code does not say
    is_compiled: Callable[[Any], bool]
    leave_out: Callable[[int], None]  # told each line that has tensor work, and yet runs as usual
    identity: str  # the front end's id of the cell, if it sends one
    names_given: Counter[str] = field(default_factory=Counter)

    def survey(self) -> Survey:
        return Survey(self.namespace, self.is_compiled)


class Block:
    """Consecutive statements, none of which awaits or leaves a loop around them."""

    def __init__(self, statements: list[ast.stmt], cell: Cell) -> None:
        self._unplanned = list(statements)
        self._steps: list[Step] = []
        self._cell = cell

    def run(self) -> Any:
        """Returns the value of the last statement, if that is an expression."""
        value = None
        for step in self._steps:
            value = step()
        while self._unplanned:
            self._steps.append(self._plan_step())
            value = self._steps[-1]()
        return value

    def _plan_step(self) -> Step:
        roles = map(self._cell.survey().role, self._unplanned)
        # A run starts with work and ends with the last work before a statement that must run as usual.
        length = 0
        for index, role in enumerate(roles):
            if role is Role.NATIVE or (role is Role.PASSIVE and not length):
                break
            if role is Role.WORK:
                length = index + 1
        taken = self._unplanned[: length or 1]
        step = _compiled_step(taken, self._cell) if length else _native_step(taken[0], self._cell)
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


def awaits(node: ast.AST) -> bool:
    return any(
        isinstance(part, ast.Await | ast.AsyncFor | ast.AsyncWith) or getattr(part, "is_async", False)
        for part in _walk(node, skipping=_SCOPES)
    )


def _walk(node: ast.AST, skipping: tuple[type, ...]) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, skipping):
        for child in ast.iter_child_nodes(node):
            yield from _walk(child, skipping)


def _names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _leaves_loop(node: ast.AST) -> bool:
    """Whether a `break` or `continue` in `node` belongs to a loop around it."""
    if isinstance(node, ast.Break | ast.Continue):
        return True
    inner = node.orelse if isinstance(node, _LOOPS) else () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)
    return any(map(_leaves_loop, inner))


def _compiled_step(statements: list[ast.stmt], cell: Cell, parameters: Sequence[str] = ()) -> Step:
    """The statements as a function whose other variables are the namespace's own, compiled."""
    parts = [part for statement in statements for part in _walk(statement, skipping=_SCOPES + _COMPREHENSIONS)]
    stored = [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
    assigned = list(dict.fromkeys(stored))
    *body, last = statements
    body.append(ast.copy_location(ast.Return(last.value), last) if isinstance(last, ast.Expr) else last)
    if assigned:
        body.insert(0, ast.copy_location(ast.Global(assigned), statements[0]))

    module = ast.parse(f"def run({', '.join(parameters)}): pass")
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


def _native_step(statement: ast.stmt, cell: Cell) -> Step:
    embedder = _Embedder(cell)
    statement = embedder.statement(statement)
    if cell.survey().leaves_out_work(statement):
        cell.leave_out(statement.lineno)
    if isinstance(statement, ast.Expr):
        code = cell.to_code(ast.Expression(statement.value), cell.file, "eval")
    else:
        code = cell.to_code(ast.Module([statement], []), cell.file, "exec")
    run = functools.partial(eval, embedder.link(code), cell.namespace)
    if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return run

    def define(name: str = statement.name) -> None:
        run()
        _compile_definition(name, statement.lineno, cell)

    return define


def _compile_definition(name: str, line: int, cell: Cell) -> None:
    def is_plain(function: Any) -> bool:
        if not inspect.isfunction(function) or cell.is_compiled(function):
            return False
        suspends = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        return not code.co_flags & suspends

    defined = cell.namespace[name]
    if is_plain(defined):
        cell.namespace[name] = cell.compile(defined, line)
    elif isinstance(defined, type) and issubclass(defined, nn.Module):
        forward = inspect.getattr_static(defined, "forward")
        if is_plain(forward) and forward is not nn.Module.forward:
            defined.forward = cell.compile(forward, None)  # type: ignore[attr-defined]


class _Embedder:
    """Rewrites a statement that runs as usual, so that it calls out to the parts of it that are compiled.

    What it calls is stored among the code's constants, so no name is added to the namespace.
    """

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._embedded: dict[str, Any] = {}

    def statement(self, node: ast.stmt) -> ast.stmt:
        if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
            node.value = self._expression(node.value)
        elif not isinstance(node, _SCOPES):
            for clause in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for part in ("body", "orelse", "finalbody"):
                    if getattr(clause, part, None):
                        setattr(clause, part, self._body(getattr(clause, part)))
        return node

    def link(self, code: types.CodeType) -> types.CodeType:
        def linked(constant: Any) -> Any:
            if inspect.iscode(constant):  # of a comprehension
                return self.link(constant)
            return self._embedded.get(constant, constant) if type(constant) is str else constant

        return code.replace(co_consts=tuple(map(linked, code.co_consts))) if self._embedded else code

    def _body(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        body: list[ast.stmt] = []
        for is_pinned, group in itertools.groupby(statements, lambda node: _leaves_loop(node) or awaits(node)):
            members = list(group)
            if is_pinned:
                body += map(self.statement, members)
            else:
                call = self._call(Block(members, self._cell).run, members[0])
                body.append(ast.copy_location(ast.Expr(call), members[0]))
        return body

    def _expression(self, node: ast.expr, bound: Sequence[str] = ()) -> ast.expr:
        """Compiles the `model(x)` of `print(model(x))`, or of `[model(x) for x in data]`, where `x` is `bound`."""
        signs = self._cell.survey().hiding(bound).signs(node)
        if not signs.calls_model or isinstance(node, _SCOPES):
            return node
        if isinstance(node, _COMPREHENSIONS):
            bound = [*bound, *(name for generator in node.generators for name in _names_in(generator.target))]
        is_value = isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare | ast.Subscript)
        # A closure must see a comprehension's variable itself, and not an argument.
        has_closure = bound and any(isinstance(part, ast.Lambda | ast.GeneratorExp) for part in ast.walk(node))
        if is_value and signs.role is Role.WORK and not signs.reads_out and not has_closure:
            passed = sorted(_names_in(node).intersection(bound))
            step = _compiled_step([ast.copy_location(ast.Expr(node), node)], self._cell, passed)
            return self._call(step, node, passed)
        for holder in (node, *getattr(node, "keywords", ())):
            for name, child in ast.iter_fields(holder):
                if isinstance(child, ast.expr):
                    setattr(holder, name, self._expression(child, bound))
                elif isinstance(child, list):
                    child[:] = (self._expression(item, bound) if isinstance(item, ast.expr) else item for item in child)
        return node

    def _call(self, step: Step, place: ast.AST, passed: Sequence[str] = ()) -> ast.expr:
        placeholder = f"<step {id(step):x}>"
        self._embedded[placeholder] = step
        # Python warns of a constant that is called directly.
        function = ast.Attribute(ast.Constant(placeholder), "__call__", ast.Load())
        call = ast.Call(function, [ast.Name(name, ast.Load()) for name in passed], [])
        for part in ast.walk(call):
            ast.copy_location(part, place)
        return call
