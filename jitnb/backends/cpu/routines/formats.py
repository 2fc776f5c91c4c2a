"""How a routine's numbers lie in memory, which may be in a narrower type than it computes in.

Half types are widened to float32 as they are loaded or packed. The product of two of them is exact in float32, and sums
are taken in float32, as ATen takes them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from jitnb.backends.cpu import primitives
from jitnb.backends.cpu.builder import F32, I16, I32, Integer, Register, Type


class Format(NamedTuple):
    element: Type  # in memory
    # The half type of the numbers. If `element` is float32, they are rounded to this type as they are loaded.
    half: torch.dtype | None = None

    @property
    def wide(self) -> Type:
        """The type to compute in."""
        return F32 if self.half else self.element

    @property
    def has_pairs(self) -> bool:
        return self == (I16, torch.bfloat16)

    def load(self, lanes: int, pointer: Register, index: Integer = 0, mask: Register | None = None) -> Register:
        loaded = pointer.builder.load(self.element.vector(lanes), pointer, index, mask)
        if self.half and self.element == I16:
            return primitives.apply("cast", [loaded], self.half, torch.float32)
        return rounded(loaded, self.half)

    def load_pairs(self, lanes: int, pointer: Register, index: Integer, mask: Register | None) -> list[Register]:
        """Twice `lanes` bfloat16 numbers, as the even and the odd ones. That takes one instruction for each vector."""
        b, words = pointer.builder, I32.vector(lanes)
        loaded = b.load(I16.vector(2 * lanes), pointer, index, mask)
        pairs = b.pure(words, f"bitcast {loaded} to {words}", loaded)
        return [b.convert("bitcast", bits, F32) for bits in (pairs << 16, pairs & -0x10000)]

    def store(self, value: Register, pointer: Register, index: Integer = 0, mask: Register | None = None) -> None:
        narrow = primitives.apply("cast", [value], torch.float32, self.half) if self.half else value
        pointer.builder.store(narrow, pointer, index, mask)


def rounded(value: Register, half: torch.dtype | None) -> Register:
    """The nearest number of the half type, if there is one, as float32."""
    if half is None:
        return value
    return primitives.apply("cast", [primitives.apply("cast", [value], torch.float32, half)], half, torch.float32)
