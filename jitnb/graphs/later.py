"""A value that is made only if something asks for it. Most of what the disk cache holds never is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Later(Generic[T]):
    __slots__ = ("get",)

    def __init__(self, get: Callable[[], T]) -> None:
        """`get` gives the same object each time."""
        self.get = get

    @classmethod
    def of(cls, value: T) -> Later[T]:
        """A value that is at hand now, and that a process which reads it from disk should leave until it is needed."""
        return cls(lambda: value)
