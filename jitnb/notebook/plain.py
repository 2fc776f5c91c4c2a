"""Recognises statements that plainly have nothing to do with tensors.

Such code runs untouched, at Python's own speed. A wrong "yes" loses only fusion, since modules are watched anyway.
"""

from __future__ import annotations

import ast
import builtins
import itertools
import sys
import types
from collections.abc import Iterable, Iterator

from jitnb.capture.ownership import is_library_class, is_library_file, uses_torch
from jitnb.capture.twins import original_of
from jitnb.notebook.callees import is_a

_MISSING = object()
_NEXT_NODES = "next_functions"
_ITEMS_LOOKED_AT = 4
_DEPTH = 4  # of containers in containers, and of functions that call functions


def is_plain(statement: ast.stmt, namespace: dict[str, object]) -> bool:
    """Whether each name that it mentions holds a plain value, or is to get its value from the statement itself."""
    names, attributes, assigned = set(), set(), set()
    local: set[str] = set()
    for node in ast.walk(statement):
        match node:
            case ast.Name(name, context):
                names.add(name)
                if isinstance(context, ast.Store):
                    assigned.add(name)
            case ast.Attribute(_, name):
                attributes.add(name)
            case ast.For(target) | ast.comprehension(target):
                local.update(part.id for part in ast.walk(target) if isinstance(part, ast.Name))
            case ast.arg(name) | ast.FunctionDef(name) | ast.ExceptHandler(_, str(name)):
                local.add(name)
    for name in names - local:
        value = namespace.get(name, vars(builtins).get(name, _MISSING))
        if not (name in assigned if value is _MISSING else _is_plain_value(value, attributes, _DEPTH)):
            return False
    return True


def walks_history(statements: list[ast.stmt], namespace: dict[str, object]) -> bool:
    """Whether they, or a function that they name, go from one of autograd's nodes to the next."""
    for node in ast.walk(ast.Module(statements, [])):
        if isinstance(node, ast.Attribute) and node.attr == _NEXT_NODES:
            return True
        function = original_of(namespace.get(node.id)) if isinstance(node, ast.Name) else None
        if type(function) is types.FunctionType and _mentions_nodes(function.__code__):
            return True
    return False


def _mentions_nodes(code: types.CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return _NEXT_NODES in code.co_names or any(map(_mentions_nodes, inner))


def _is_plain_value(value: object, attributes: Iterable[str], depth: int) -> bool:
    """`attributes` are the names that the code may take from it, if it is a module."""
    if not depth:
        return False
    inside: Iterable[object] = ()
    kind = value if is_a(value, type) else type(value)
    if type(value) is dict:
        inside = itertools.islice(value.values(), _ITEMS_LOOKED_AT)
    elif type(value) is list or type(value) is tuple:
        inside = value[:_ITEMS_LOOKED_AT]
    elif type(value) is types.ModuleType:
        if not _is_torch_free(value.__name__):
            return False
        inside = [vars(value)[name] for name in attributes if name in vars(value)]
    elif type(value) is types.FunctionType and not is_library_file(value.__code__.co_filename):
        attributes, home = value.__code__.co_names, value.__globals__
        inside = [home[name] for name in attributes if home.get(name, value) is not value]
    elif type(value) is types.FunctionType or type(value) is types.BuiltinFunctionType:
        return _is_torch_free(value.__module__ or "builtins")
    else:  # an iterator or a bound method may lead anywhere
        is_opaque = is_a(value, (Iterator, types.MethodType, types.ModuleType))
        return not is_opaque and is_library_class(kind) and _is_torch_free(kind.__module__)  # type: ignore[arg-type]
    return all(_is_plain_value(each, attributes, depth - 1) for each in inside)


def _is_torch_free(module: str) -> bool:
    if module.partition(".")[0] in ("torch", "jitnb") or module not in sys.modules:
        return False
    return module.partition(".")[0] in sys.stdlib_module_names or not uses_torch(vars(sys.modules[module]))
