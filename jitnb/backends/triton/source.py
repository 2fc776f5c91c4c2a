"""The Triton text of one kernel, and how to call each function in it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from jitnb.backends.triton.compiling import CompileRequest
from jitnb.backends.triton.primitives import TYPES
from jitnb.backends.triton.tiling import Tiling
from jitnb.deferred import sympy
from jitnb.loops.ir import Buffer
from jitnb.loops.sizes import Hints

BLOCK_FIELDS = {"Y_BLOCK": "y", "X_BLOCK": "x", "R_BLOCK": "r", "SPLITS": "splits"}


@dataclass(frozen=True)
class Function:
    """One `@triton.jit` entry point. Its parameters are these four groups, in order."""

    name: str
    pointers: dict[Buffer, str]
    integers: dict[sympy.Symbol, str]
    floats: dict[sympy.Symbol, str]
    constants: tuple[str, ...]  # keys of `BLOCK_FIELDS`
    is_split: bool  # launched once for each part of each row

    def programs(self, tiling: Tiling) -> int:
        return tiling.programs * (tiling.blocks.splits if self.is_split else 1)


@dataclass(frozen=True)
class KernelSource:
    """Names in the text are positional, so the same work in two layers of a model is one text, compiled once."""

    text: str
    functions: tuple[Function, ...]  # launched in this order
    partials: tuple[Buffer, ...]  # working memory of a split reduction: `length` elements for each split
    asserts: bool  # whether the text's `tl.device_assert` calls are compiled in

    def request(
        self, function: Function, tiling: Tiling, sizes: Hints, misaligned: Collection[Buffer] = ()
    ) -> CompileRequest:
        """What Triton needs to compile `function`. It vectorises only what it knows to be a multiple of 16."""
        types = {name: "*" + TYPES[buffer.dtype][1] for buffer, name in function.pointers.items()}
        for symbol, name in function.integers.items():
            types[name] = "i64" if tiling.layout.wide or abs(sizes[symbol]) >= 2**31 else "i32"
        types |= dict.fromkeys(function.floats.values(), "fp64")
        multiples = [name for buffer, name in function.pointers.items() if buffer not in misaligned]
        multiples += [name for symbol, name in function.integers.items() if sizes[symbol] % 16 == 0]
        constants = tuple((name, getattr(tiling.blocks, BLOCK_FIELDS[name])) for name in function.constants)
        parameters = tuple(types.items()), constants, tuple(multiples)
        return CompileRequest(self.text, function.name, *parameters, tiling.blocks.warps, self.asserts)
