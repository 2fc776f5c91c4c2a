"""What a statement mentions, found in one pass over its syntax tree, which every cell pays for under `%jitnb on`."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_AWAITING = (ast.Await, ast.AsyncFor, ast.AsyncWith)


@dataclass
class Mentions:
    names: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    local: set[str] = field(default_factory=set)  # parameters, loop variables and the like, whose old value is not read
    attributes: set[str] = field(default_factory=set)
    awaits_anywhere: bool = False  # perhaps only in a function that it defines


@functools.lru_cache(256)
def mentions(statement: ast.AST) -> Mentions:
    found, nodes = Mentions(), [statement]
    for node in nodes:
        if type(node) is ast.Name:
            found.names.add(node.id)
            if type(node.ctx) is ast.Store:
                found.assigned.add(node.id)
        elif type(node) is not ast.Constant:
            _note(node, found)
            nodes += ast.iter_child_nodes(node)
    return found


def _note(node: ast.AST, found: Mentions) -> None:
    match node:
        case ast.Attribute(_, name):
            found.attributes.add(name)
        case ast.For(target) | ast.comprehension(target):
            found.local |= mentions(target).names
        case ast.arg(name) | ast.FunctionDef(name) | ast.ExceptHandler(_, str(name)):
            found.local.add(name)
    found.awaits_anywhere |= _is_awaiting(node)


def awaits(statement: ast.AST) -> bool:
    return mentions(statement).awaits_anywhere and any(map(_is_awaiting, walk(statement, skipping=SCOPES)))


def _is_awaiting(node: ast.AST) -> bool:
    return type(node) in _AWAITING or (type(node) is ast.comprehension and bool(node.is_async))


def walk(node: ast.AST, skipping: tuple[type, ...]) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, skipping):
        for child in ast.iter_child_nodes(node):
            yield from walk(child, skipping)


def names_attribute(statements: Iterable[ast.stmt], *names: str) -> bool:
    parts = (part for statement in statements for part in ast.walk(statement))
    return any(isinstance(part, ast.Attribute) and part.attr in names for part in parts)
