"""Hashes all of a module or dataclass argument that becomes part of a program, so that a call can check it.

That is the code of its classes, its hooks, and its attributes to any depth. A hash is the same in every process of one
Python version.
"""

from __future__ import annotations

import functools
import hashlib
import re
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from jitnb.capture.ownership import is_library_class, is_library_file
from jitnb.capture.twins import original_of
from jitnb.exporting.structures import CONSTANTS, take_apart
from jitnb.torch_private import HOOK_TABLES, own_buffers, own_modules, own_parameters

_DEEPEST = 16
_MODULES_OWN = vars(nn.Module()).keys()
# Code that only makes or shows an object.
_UNUSED_BY_A_CALL = ("__init__", "__post_init__", "__repr__", "extra_repr", "reset_parameters")


def fingerprints_of(value: object) -> dict[str, str]:
    """By what is digested, in words that can follow the argument's name."""
    inputs = take_apart(value)
    known = {id(item): key for key, item in inputs[1].items() if isinstance(item, torch.Tensor)} if inputs else {}
    if not isinstance(value, nn.Module):
        return {"'s code": _digest(value.__class__, known)}
    known |= {id(each): path for path, module in value.named_modules() for each in (module, original_of(module))}
    found = {}
    for path, module in value.named_modules(remove_duplicate=False):
        prefix = f".{path}" if path else ""
        found[f"{prefix}'s code"] = _digest(module.__class__, known)
        found[f"{prefix}'s hooks"] = _digest([list(vars(module)[name].values()) for name in HOOK_TABLES], known)
        found |= {f"{prefix}.{name}": _digest(item, known) for name, item in _settings(module).items()}
    return found


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: item for name, item in vars(module).items() if name not in _MODULES_OWN}


def _digest(value: object, known: Mapping[int, object]) -> str:
    return hashlib.blake2b(_text(value, known, _DEEPEST).encode(errors="backslashreplace"), digest_size=8).hexdigest()


def _text(value: object, known: Mapping[int, object], depth: int) -> str:
    """`known` has, by id, the names of objects that are checked elsewhere, or that lead to this one."""
    value = original_of(value)
    if type(value) in (*CONSTANTS, bytes, range, slice):
        return repr(value)
    if id(value) in known or not depth:
        return f"<{known.get(id(value))}>"
    known = {**known, id(value): depth}
    texts = [_text(part, known, depth - 1) for part in _parts(value)]
    return f"{type(value).__name__}({', '.join(sorted(texts) if isinstance(value, set | frozenset) else texts)})"


def _parts(value: object) -> Any:
    match value:
        case list() | tuple() | set() | frozenset():
            return value
        case Mapping():
            return [part for item in value.items() for part in item]
        case torch.Tensor():
            return value.dtype, str(value.shape), _digest_of_data(value.detach().cpu().to_dense().tolist())
        case types.CodeType():
            return value.co_code, value.co_names, value.co_varnames, value.co_exceptiontable, *value.co_consts
        case types.FunctionType():
            return _parts_of_function(value)
        case types.MethodType():
            return value.__func__, value.__self__
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case functools.partial():
            return value.func, value.args, value.keywords
        case type():
            return [part for cls in value.__mro__ for part in _parts_of_class(cls)]
        case types.ModuleType() | types.BuiltinFunctionType():
            return [value.__name__]
        case nn.Module():
            return (
                value.__class__,
                value.training,
                _settings(value),
                own_parameters(value),
                own_buffers(value),
                own_modules(value),
            )
    if hasattr(value, "tolist"):  # NumPy's
        return [_digest_of_data(value.tolist())]
    if hasattr(value, "__dict__"):
        return type(value), vars(value)
    return [re.sub(r"0x[0-9a-fA-F]+", "", repr(value))]


def _digest_of_data(values: object) -> bytes:
    return hashlib.blake2b(repr(values).encode()).digest()


def _parts_of_function(function: types.FunctionType) -> list[Any]:
    """A library's is known by its name, so that a program outlasts an upgrade."""
    code = function.__code__
    captured = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    if is_library_file(code.co_filename):
        return [code.co_qualname, *(each for each in captured if not isinstance(each, type))]
    return [code, function.__defaults__, function.__kwdefaults__, *captured]


def _parts_of_class(cls: type) -> list[Any]:
    if is_library_class(cls):
        return [cls.__name__]
    members = vars(cls).items()
    is_special = lambda name, member: name.startswith("__") and not _is_handwritten(member)
    kept = [name for name, member in members if name not in _UNUSED_BY_A_CALL and not is_special(name, member)]
    return [part for name in sorted(kept) for part in (name, vars(cls)[name])]


def _is_handwritten(member: object) -> bool:
    """Unlike the methods that `dataclasses` makes."""
    file = member.__code__.co_filename if isinstance(member, types.FunctionType) else "<string>"
    return file != "<string>" and not is_library_file(file)
