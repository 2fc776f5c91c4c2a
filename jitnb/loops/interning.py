"""Immutable nodes of which equal ones are one object.

Expression graphs share subexpressions heavily. With one object for each distinct node, comparing and hashing take
constant time, and common subexpressions are found by construction.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

_LIVE: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """Metaclass for frozen dataclasses with `eq=False`. Fields are given by position, all of them."""

    def __call__(cls, *fields: Any) -> Any:
        # 0.0, -0.0, 0 and False are equal to Python, and NaN is not equal to itself.
        key = (cls, *[field.hex() if type(field) is float else field for field in fields])
        node = _LIVE.get(key)
        if node is None:
            node = _LIVE[key] = super().__call__(*fields)
        return node
