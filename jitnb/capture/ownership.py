"""Whose code is this? A library's stays the same for the life of the process; the user's is defined again and again.

So a library's classes and functions are guarded by identity, and the user's by what they contain.
"""

from __future__ import annotations

import enum
import inspect
import os
import sys
import sysconfig
import types
from functools import cache
from typing import Any

import torch

HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = (_OURS, _TORCH, sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)


def is_our_file(file: str) -> bool:
    return file.startswith(_OURS)


def is_torch_file(file: str) -> bool:
    return file.startswith(_TORCH)


def validates_distributions(file: str) -> bool:
    return file == torch.distributions.distribution.__file__


def is_third_party_file(file: str) -> bool:
    """Whether it is of an installed package other than torch and jitnb."""
    return not _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep)) and not file.startswith((_OURS, _TORCH))


def is_transform(code: types.CodeType) -> bool:
    """Whether it is part of `torch.func.vmap`, `grad` or their like."""
    return code.co_filename.startswith(
        tuple(os.path.join(_TORCH, "_functorch", name) for name in ("apis", "eager_transforms"))
    )


@cache
def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARIES) or is_third_party_file(file)


def is_built_on_torch(callee: object) -> bool:
    """Whether it is a function or method of a library, other than torch and ours, that uses torch."""
    function = callee.__func__ if type(callee) is types.MethodType else callee
    if type(function) is not types.FunctionType:
        return False
    function = inspect.unwrap(function)
    file = getattr(getattr(function, "__code__", None), "co_filename", _OURS)
    return is_library_file(file) and not file.startswith((_OURS, _TORCH)) and uses_torch(function.__globals__)


def uses_torch(namespace: dict[str, object]) -> bool:
    return any(value is torch or value is torch.nn or value is torch.Tensor for value in list(namespace.values()))


def is_builtin_class(cls: type) -> bool:
    """Whether the class is written in C and cannot be given new attributes."""
    return not cls.__flags__ & HEAP_TYPE or bool(cls.__flags__ & IMMUTABLE_TYPE)


def is_library_class(cls: type) -> bool:
    if is_builtin_class(cls):
        return True
    module = str(cls.__module__)
    package = sys.modules.get(module.partition(".")[0])
    if not is_library_file(
        getattr(package, "__file__", None) or ("<frozen " if module != "__main__" and package else "")
    ):
        return False
    found: Any = sys.modules.get(module)
    for name in cls.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is cls and module != "__main__"


def is_permanent(value: Any) -> bool:
    """Whether compiled code may hold `value` and guard it by identity."""
    kind = type(value)
    if kind is types.FunctionType:
        code = value.__code__
        return is_library_file(code.co_filename) and "<locals>" not in code.co_qualname
    if kind is types.BuiltinFunctionType:
        owner = value.__self__
        if isinstance(owner, type):
            return is_builtin_class(owner)
        return owner is None or isinstance(owner, types.ModuleType) or "pybind" in type(owner).__name__.lower()
    if issubclass(kind, type):
        return is_library_class(value) or issubclass(value, enum.Enum)
    if kind in _DESCRIPTORS:
        return is_library_class(value.__objclass__)
    return issubclass(kind, (types.ModuleType, enum.Enum))


def count_own_ancestors(cls: type) -> int:
    """How much of the method resolution order comes before the part that is all a library's."""
    return next(index for index in range(len(cls.__mro__)) if all(map(is_permanent, cls.__mro__[index:])))
