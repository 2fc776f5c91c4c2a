"""Which words of memory decide the result of a guard's step. While they stay as they are, the step need not be run.

CPython gives a dictionary a new version number, unique in the process, on every change. So one word stands for all the
lookups in it. Other steps read one pointer, such as an object's class or a cell's content.

Each rule gives addresses in an order that is safe to read: a word is followed only by words of objects that it keeps
alive. A rule gives None if it does not know the layout of these objects, and the step then stays in Python.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import re
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from jitnb.capture.handlers.modules import NO_GLOBAL_HOOKS, NO_HOOKS
from jitnb.capture.ownership import HEAP_TYPE
from jitnb.capture.tracing.values import is_literal
from jitnb.torch_private import HOOK_TABLES, address_of_tensor

Addresses = list[int] | None
Rule = Callable[..., Addresses]  # takes the step's result, and then its operands

WORD = ctypes.sizeof(ctypes.c_void_p)
# From 3.13 on, assigning to an attribute can leave the version as it was. Debugging builds have longer headers.
ARE_KNOWN = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and object.__basicsize__ == 16

_CLASS, _LENGTH, _VERSION, _MANAGED_DICT = WORD, 2 * WORD, 3 * WORD, -3 * WORD  # from an object's address
_HAS_MANAGED_DICT = 1 << 4
_RECORDS = (types.FunctionType, types.CellType, types.MethodType, property)  # whose attributes are plain fields
_LONGEST_TENSOR = 26  # words of a C++ tensor, which torch asserts when it is built
_INLINE_DIMENSIONS = 5
(_OF_ALL_MODULES,) = gc.get_referents(vars(torch.nn.Module))  # which changes whenever a cell starts to watch them


def read(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _of_class(value: object) -> list[int]:
    """A class that has been freed may leave its address to another, but not the version of its dictionary."""
    kind = type(value)
    if not kind.__flags__ & HEAP_TYPE:
        return [id(value) + _CLASS]
    namespace = id(kind) + type.__dictoffset__
    return [id(value) + _CLASS, namespace, read(namespace) + _VERSION]


def of_dictionary(table: object) -> Addresses:
    if type(table) is types.MappingProxyType:  # it may be new on each call, so what led to it vouches for it
        (table,) = gc.get_referents(table)
    if table is _OF_ALL_MODULES:
        return None
    return [id(table) + _CLASS, id(table) + _VERSION] if type(table) in (dict, OrderedDict) else None


def _of_pointer(owner: object, offsets: range, *targets: int) -> Addresses:
    found = [id(owner) + offset for offset in offsets if read(id(owner) + offset) in targets]
    return [*_of_class(owner), *found] if found else None


def _of_field(result: object, owner: object, *name: str) -> Addresses:
    if type(owner) not in _RECORDS or _is_unwatched(result):
        return None
    unset = [0] if result is None else []  # a null field reads as None too
    return _of_pointer(owner, range(2 * WORD, type(owner).__basicsize__, WORD), id(result), *unset)


def _is_unwatched(result: object) -> bool:
    """No rule reads a proxy's own words, so a pointer to one would not show that another has taken its address."""
    return type(result) is types.MappingProxyType


def _of_attributes(result: object, owner: object) -> Addresses:
    kind = type(owner)
    offset = _MANAGED_DICT if kind.__flags__ & _HAS_MANAGED_DICT else kind.__dictoffset__
    if offset <= 0 and not kind.__flags__ & _HAS_MANAGED_DICT:
        return None
    table = gc.get_referents(result)[0] if type(result) is types.MappingProxyType else result
    return _of_pointer(owner, range(offset, offset + 1), id(table))


def of_entry(result: object, table: object, key: object) -> Addresses:
    return of_dictionary(table) if type(key) in (str, int, bytes) else None


def _of_length(result: object, values: object) -> Addresses:
    return [id(values) + _CLASS, id(values) + _LENGTH] if type(values) is tuple else of_dictionary(values)


def _of_item(index: int, result: object, values: object) -> Addresses:
    if type(values) is not tuple or _is_unwatched(result):
        return None
    return [id(values) + _CLASS, id(values) + _LENGTH, id(values) + tuple.__basicsize__ + index * WORD]


def _of_hooks(prefix: str, result: object, attributes: Any) -> Addresses:
    parts = [of_dictionary(each) for each in (attributes, *(attributes[prefix + name] for name in HOOK_TABLES))]
    return [address for part in parts for address in part or ()] if all(parts) else None


def _of_nothing(result: object, *operands: object) -> Addresses:
    return []


def _of_literals(result: object, *operands: object) -> Addresses:
    return [] if all(map(is_literal, operands)) else None


def of_tensor(result: object, tensor: torch.Tensor) -> Addresses:
    """For its class, device, dtype, layout, shape and strides, all of which its C++ object holds."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.dim() > _INLINE_DIMENSIONS:
        return None
    start, offsets = address_of_tensor(tensor), _offsets_in_a_tensor()
    pointer = _of_pointer(tensor, range(2 * WORD, 4 * WORD, WORD), start)
    return [*pointer, *range(start + offsets.start, start + offsets.stop, WORD)] if pointer and offsets else None


@functools.cache
def _offsets_in_a_tensor() -> range:
    """Found by changing a tensor. They start after the reference counts, and end with the dispatch keys."""
    with torch.inference_mode(False):
        tensor = torch.empty(2, 3, 4, 5, 6, dtype=torch.complex64, device="cpu")
        others = tensor.conj(), tensor.view(torch.int64), tensor.transpose(3, 4), tensor[..., :2], tensor[..., 0]
        probe, offsets = tensor.detach(), range(2 * WORD, _LONGEST_TENSOR * WORD, WORD)
        before, changed = [read(address_of_tensor(probe) + each) for each in offsets], []
        for other in others:
            probe.data = other
            changed.append([at for at, old in zip(offsets, before) if read(address_of_tensor(probe) + at) != old])
    return range(offsets.start, max(map(max, changed)) + WORD, WORD) if all(changed) else range(0)


_RULES: dict[str, Rule] = {
    "{0}[{1}]": of_entry,
    "{1} not in {0}": of_entry,
    "{0}.__dict__": _of_attributes,
    "object.__getattribute__({0}, '__dict__')": _of_attributes,
    "object.__getattribute__({0}, {1})": _of_field,
    "not {0}": _of_length,
    "tuple({0})": lambda result, table: of_dictionary(table) if type(table) is dict and is_literal(result) else None,
    "{0} is {1} or same_value({0}, {1})": _of_literals,
    "{0} is {1} or adopt('{1}', {0})": _of_nothing,
    NO_HOOKS: functools.partial(_of_hooks, ""),
    NO_GLOBAL_HOOKS: functools.partial(_of_hooks, "_global"),
}
_PATTERNS: dict[str, Rule] = {
    r"\{0\}\.\w+": _of_field,
    r"type\(\{0\}\)( is (\{1\}|\w+))?": lambda result, value, *kind: _of_class(value),
    r"len\(\{0\}\)( == \d+)?": _of_length,
    r"\{0\} is (not )?\{1\}": _of_nothing,
    r"\{0\} (==|!=|<|<=|>|>=) \{1\}": _of_literals,
}


@functools.lru_cache(maxsize=1024)
def rule_for(template: str) -> Rule | None:
    if item := re.fullmatch(r"\{0\}\[(\d+)\]", template):
        return functools.partial(_of_item, int(item[1]))
    matches = (rule for pattern, rule in _PATTERNS.items() if re.fullmatch(pattern, template))
    return _RULES.get(template) or next(matches, None)
