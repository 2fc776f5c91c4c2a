"""Recognises statements that plainly have nothing to do with tensors.

Such code runs untouched, at Python's own speed. A wrong "yes" loses only fusion, since modules are watched anyway.
"""

from __future__ import annotations

import ast
import builtins
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator

from jitnb.capture.ownership import is_library_class, is_library_file, uses_torch
from jitnb.capture.twins import original_of
from jitnb.notebook.callees import is_a
from jitnb.notebook.mentions import mentions

_MISSING = object()
# The names by which code looks at autograd's tape. Hooks are also a way to offload what compiled code saves, so they
# count only where the user has not asked for this very cell to be compiled.
WALKING = frozenset({"next_functions"})
WALKING_OR_HOOKING = WALKING | {"saved_tensors_hooks"}
_ITEMS_LOOKED_AT = 4
_DEPTH = 4  # of containers in containers, and of functions that call functions


def is_plain(statement: ast.stmt, namespace: dict[str, object]) -> bool:
    """Whether each name that it mentions holds a plain value, or is to get its value from the statement itself."""
    found = mentions(statement)
    for name in found.names - found.local:
        value = namespace.get(name, vars(builtins).get(name, _MISSING))
        if not (name in found.assigned if value is _MISSING else _is_plain_value(value, found.attributes, _DEPTH)):
            return False
    return True


def reads_tape(statement: ast.stmt, namespace: dict[str, object], signs: frozenset[str]) -> bool:
    """Whether it, or a function that it names, mentions one of these names."""
    found = mentions(statement)
    values = (original_of(namespace.get(name)) for name in found.names)
    codes = (each.__code__ for each in values if type(each) is types.FunctionType)
    return bool(signs & (found.attributes | found.names)) or any(_mentions(code, signs) for code in codes)


def _mentions(code: types.CodeType, signs: frozenset[str]) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return not signs.isdisjoint(code.co_names) or any(_mentions(each, signs) for each in inner)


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
    return module.partition(".")[0] in sys.stdlib_module_names or not _imports_torch(module)


@functools.cache
def _imports_torch(module: str) -> bool:
    return uses_torch(vars(sys.modules[module]))
