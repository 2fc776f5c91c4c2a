"""Stand-ins for modules and classes that are slow to import, and that many programs never need.

Importing sympy takes as long as all the rest of a first result, and a graph of fixed sizes has no use for it. So jitnb
writes `from jitnb.deferred import sympy`, and may test `isinstance(size, sympy.Expr)` without importing anything.
"""

from __future__ import annotations

import functools
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Unloaded", "sympy", "unloaded_class"]


class Unloaded:
    """Stands for a module of which a few attributes are known. Reading any other imports the module."""

    def __init__(self, module: str, /, **known: object) -> None:
        vars(self).update(known, __name__=module)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as when `inspect` or a test runner looks through a module's globals
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(import_module(self.__name__), name))


class _UnloadedClass(type):
    """Nothing is an instance of a class whose module has not been imported. Any other use imports it."""

    def _real(cls) -> Any:
        return getattr(import_module(cls.__module__), cls.__name__)

    def __instancecheck__(cls, thing: object) -> bool:
        return cls.__module__ in sys.modules and isinstance(thing, cls._real())

    def __subclasscheck__(cls, other: type) -> bool:
        return cls.__module__ in sys.modules and issubclass(other, cls._real())

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        return cls._real()(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):  # `typing` and `dataclasses` ask for such names
            raise AttributeError(name)
        return getattr(cls._real(), name)


@functools.cache
def unloaded_class(module: str, name: str) -> Any:
    """For `isinstance`, annotations and calls. It cannot be a base class, or be named by `except`."""
    return _UnloadedClass(name, (), {"__module__": module})


class _Sympy(Unloaded):
    _CLASSES = frozenset({"Basic", "Expr", "Symbol", "Add", "Eq", "Ne"})

    def __getattr__(self, name: str) -> Any:
        if name in self._CLASSES and "sympy" not in sys.modules:
            return unloaded_class("sympy", name)
        return super().__getattr__(name)


if TYPE_CHECKING:
    import sympy
else:
    sympy = _Sympy("sympy")
