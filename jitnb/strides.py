"""Where the elements of a strided tensor lie in memory. Sizes may be ints, torch's symbolic ints or sympy's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def span(shape: Iterable[Any], strides: Iterable[Any]) -> Any:
    """How many elements of memory there are from a tensor's first element to its last, gaps included.

    `span((2, 3), (10, 1))` is 13. A symbolic size is never compared with 0, since that would add a guard.
    """
    dims = list(zip(shape, strides))
    if any(isinstance(size, int) and size == 0 for size, _ in dims):
        return 0
    return 1 + sum((size - 1) * stride for size, stride in dims)
