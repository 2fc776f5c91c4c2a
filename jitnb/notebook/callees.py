"""Judges whether something that a top-level statement calls is tensor code, and worth tracing.

The answers come from what its code mentions. None of the user's code is called.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import sys
import types
from typing import Any, TypeGuard, TypeVar

import torch
from torch.distributions import Distribution
from torch.utils import checkpoint

from jitnb.capture.ownership import is_built_on_torch, is_library_file
from jitnb.capture.twins import original_of

T = TypeVar("T")
_TRACED_MODULES = (checkpoint.__name__, torch.autograd.functional.__name__)


def is_a(value: object, kinds: type[T] | tuple[type[T], ...]) -> TypeGuard[T]:
    """`isinstance`, without reading a `__class__` property."""
    return issubclass(type(value), kinds)


def is_operator(callee: object) -> bool:
    if not is_a(callee, (types.FunctionType, types.BuiltinFunctionType)) or _package(callee.__module__) != "torch":
        return False
    # `torch.randn` and the other factories are builtins that cannot be overridden, having no tensor to ask.
    return callee in _overridable_functions() or getattr(callee, "__qualname__", "").startswith("_VariableFunctions")


def is_transform(callee: object) -> bool:
    return any(callee is getattr(torch.func, name) for name in torch.func.__all__)


def is_users(callee: object) -> bool:
    """Whether it was written in the notebook, or in a module that is not installed."""
    function = _function_of(callee)
    return function is not None and not is_library_file(function.__code__.co_filename)


def is_worth_tracing(callee: object, is_given_work: bool) -> bool:
    """Whether code that meets tensors is likely to spend its time on them. Work is a tensor or a model."""
    if is_a(callee, type):
        return issubclass(callee, Distribution)
    if (function := _function_of(callee)) is None:
        return False
    if function.__name__ == "forward" or function.__module__ in _TRACED_MODULES or is_transform(callee):
        return True
    if not is_users(function):  # a library's methods tend to be whole procedures
        return "." not in function.__qualname__ and is_built_on_torch(function)
    # One that uses other libraries is taken for a plot or a report, unless it maps its arguments to a result.
    return not _uses_other_libraries(function) or (is_given_work and _returns_a_value(function))


def values_named_by(callee: object, owner: object) -> list[Any]:
    """The globals that the user's function mentions, and the attributes of `owner` that it does."""
    function = _function_of(callee)
    if function is None or not is_users(function):
        return []
    attributes = [inspect.getattr_static(owner, name, None) for name in function.__code__.co_names]
    return _globals_named_by(function) + attributes


def _globals_named_by(function: types.FunctionType) -> list[Any]:
    return [function.__globals__.get(name) for name in function.__code__.co_names]


def _function_of(callee: object) -> types.FunctionType | None:
    """The Python function that a call runs, under any decorators."""
    callee = original_of(callee.__func__ if is_a(callee, types.MethodType) else callee)
    if not is_a(callee, (types.FunctionType, type)):
        callee = inspect.getattr_static(type(callee), "__call__", None)
    if is_a(callee, types.FunctionType):
        callee = inspect.unwrap(callee)
    return callee if is_a(callee, types.FunctionType) else None


def _uses_other_libraries(function: types.FunctionType) -> bool:
    packages = {_package(value.__name__) for value in _globals_named_by(function) if is_a(value, types.ModuleType)}
    return bool(packages - {"torch", "jitnb", *sys.stdlib_module_names})


def _returns_a_value(function: types.FunctionType) -> bool:
    try:
        return bool(re.search(r"\b(return +\S|lambda\b)", inspect.getsource(function)))
    except OSError:
        return True


def _package(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


@functools.cache
def _overridable_functions() -> frozenset[Any]:
    return frozenset(itertools.chain.from_iterable(torch.overrides.get_overridable_functions().values()))
