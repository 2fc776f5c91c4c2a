"""The names that generated segments may use besides the builtins."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from typing import Any

import torch

from jitnb.capture.bytecode.instructions import EMPTY


def same_value(first: Any, second: Any) -> bool:
    """Equality that tells 1 from 1.0 and True, and 0.0 from -0.0, and takes NaN for itself."""
    kind = type(first)
    if kind is not type(second):
        return False
    if kind is float:
        if first != second:
            return first != first and second != second
        return first != 0.0 or math.copysign(1.0, first) == math.copysign(1.0, second)
    if kind is tuple or kind is frozenset:  # equal sets can differ in their order
        return len(first) == len(second) and all(map(same_value, first, second))
    if kind in (complex, range, slice, torch.finfo, torch.iinfo):
        return repr(first) == repr(second)
    return bool(first == second)


def get_field(owner: object, name: str) -> Any:
    """A slot of an object, or EMPTY, read without running any code of its class."""
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return EMPTY


NAMESPACE = {
    "EMPTY": EMPTY,
    "OrderedDict": OrderedDict,
    "deque": deque,
    "get_field": get_field,
    "same_value": same_value,
}
