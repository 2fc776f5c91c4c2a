"""Keeps torch from importing sympy for a graph whose sizes are all plain ints.

torch's shape rules begin with lines such as `from ...symbolic_shapes import guard_or_false`, and that module imports
sympy. During a compile, such a statement is given the functions here, which answer for plain values and pass any
others on to torch's. Only a function's local name is bound to one: no module is replaced or changed.
"""

from __future__ import annotations

import builtins
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from jitnb.deferred import sympy, unloaded_class

SYMBOLIC_SHAPES = "torch.fx.experimental.symbolic_shapes"
SYMPY_FUNCTIONS = "torch.utils._sympy.functions"
_SYMPY_TENSORS = "sympy.tensor.tensor"  # sympy's first sum imports it for one `isinstance`
_PLAIN = frozenset({int, bool, float, type(None)})


def _is_plain(value: object) -> bool:
    if type(value) in _PLAIN:
        return True
    if isinstance(value, torch.Tensor):
        return not (value._has_symbolic_sizes_strides or value.is_nested)
    return isinstance(value, tuple | list) and all(map(_is_plain, value))


def _for_plain_values(name: str, answer: Callable[..., object]) -> Callable[..., Any]:
    def call(*values: object) -> object:
        return answer(*values) if _is_plain(values) else getattr(import_module(SYMBOLIC_SHAPES), name)(*values)

    return call


def _are_equal(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(_are_equal, a, b)) if isinstance(a, tuple | list) else a == b


_ANSWERS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("guard_or_false", "guard_or_true", "statically_known_true", "expect_true"), bool),
    **dict.fromkeys(("guard_int", "guarding_hint_or_throw", "size_hint"), lambda size: size),
    **dict.fromkeys(("is_nested_int", "is_symbolic", "has_free_symbols", "has_free_unbacked_symbols"), lambda _: False),
    **dict.fromkeys(("free_unbacked_symbols", "_iterate_exprs", "_iterate_nodes"), lambda _: ()),
    **dict.fromkeys(("has_guarding_hint", "has_hint"), lambda _: True),
    "sym_eq": _are_equal,
    "sym_and": lambda *truths: functools.reduce(operator.and_, truths),
    "sym_or": lambda *truths: functools.reduce(operator.or_, truths),
}
_STAND_INS: dict[str, Any] = {name: _for_plain_values(name, answer) for name, answer in _ANSWERS.items()}
statically_known_true = _STAND_INS["statically_known_true"]


class _NeverRaised(Exception):
    """For an `except` of an error about symbols, in a function that makes none."""


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(import_module(SYMBOLIC_SHAPES), name)(*args, **kwargs)


_STAND_INS["GuardOnDataDependentSymNode"] = _NeverRaised
# These are often imported, and seldom called.
_STAND_INS |= {name: _passed_on(name) for name in ("compute_unbacked_bindings", "guard_size_oblivious")}
_SLOW_MODULES: dict[str, dict[str, Any]] = {
    "sympy": {},
    SYMBOLIC_SHAPES: _STAND_INS,
    SYMPY_FUNCTIONS: {"Max": unloaded_class(SYMPY_FUNCTIONS, "Max")},
    _SYMPY_TENSORS: {name: unloaded_class(_SYMPY_TENSORS, name) for name in ("TensExpr", "TensAdd")},
}


@functools.cache
def _stand_in(importer: str, module: str, names: tuple[str, ...]) -> object:
    """What `from module import names` may be given, if anything."""
    if importer.partition(".")[0] != ("sympy" if module == _SYMPY_TENSORS else "torch"):
        return None
    if not names:
        return sympy if module == "sympy" else None
    return SimpleNamespace(**_SLOW_MODULES[module]) if _SLOW_MODULES[module].keys() >= set(names) else None


class _ImportHook:
    def __init__(self, usual: Callable[..., Any]) -> None:
        self.usual = usual

    def __call__(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        is_avoidable = name in _SLOW_MODULES and name not in sys.modules and globals and locals is None  # in a function
        if is_avoidable and (stand_in := _stand_in(globals.get("__name__", ""), name, tuple(fromlist or ()))):
            return stand_in
        return self.usual(name, globals, locals, fromlist, level)


def unhooked(value: object) -> object:
    """What a value that is read during a compile will be afterwards. That differs only for `__import__`."""
    return value.usual if type(value) is _ImportHook else value


@contextmanager
def sympy_left_unloaded() -> Iterator[None]:
    usual: Any = builtins.__import__
    if all(name in sys.modules for name in _SLOW_MODULES) or type(usual) is _ImportHook:
        yield
        return
    hook = _ImportHook(usual)
    try:
        builtins.__import__ = hook
        yield
    finally:
        if builtins.__import__ is hook:  # or else someone's own hook now calls ours, which does no harm
            builtins.__import__ = usual
