"""One launch of a pointwise kernel for many rows of tensors, such as each parameter with its gradient and state.

The kernel's function is called from an outer one. Each program looks up which row it works on in one table, and that
row's first program, length and addresses in another.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from jitnb.backends.triton import primitives
from jitnb.backends.triton.compiling import CompileRequest
from jitnb.backends.triton.emit import emit
from jitnb.backends.triton.runs import PLANS_KEPT, CompiledRun
from jitnb.backends.triton.source import Function
from jitnb.backends.triton.tiling import choose_tiling
from jitnb.graphs.contracts import RowOrder, RunForMany
from jitnb.loops.ir import Buffer
from jitnb.loops.sizes import ceil_div

_HEAD = 2  # words of a row's entry before its addresses


def launch_for_rows(launch: object, order: RowOrder) -> RunForMany | None:
    """None for another target's launcher, or unless it runs one pointwise kernel."""
    is_one = isinstance(launch, CompiledRun) and len(launch.kernels) == 1 and not launch.run.arena
    return _Rows(launch, order) if is_one and not launch.kernels[0].reduction_axes else None  # type: ignore[arg-type, attr-defined]


def _outer_text(inner: Function, columns: dict[Buffer, int], width: int) -> str:
    load = lambda buffer: f"tl.load(entry + {_HEAD + columns[buffer]})"
    pointers = [f"{load(each)}.to(tl.pointer_type({primitives.type_of(each.dtype)}))" for each in inner.pointers]
    floats = list(inner.floats.values())
    parameters = ["owners", "entries", *(f"{name}: tl.float64" for name in floats), "X_BLOCK: tl.constexpr"]
    arguments = ["tl.program_id(0) - tl.load(entry)", *pointers, "tl.load(entry + 1)", *floats, "X_BLOCK"]
    return (
        f"\n\n@triton.jit\ndef {inner.name}_rows({', '.join(parameters)}):\n"
        f"    entry = entries + tl.load(owners + tl.program_id(0)) * {_HEAD + width}\n"
        f"    {inner.name}({', '.join(arguments)})\n"
    )


class _Rows:
    def __init__(self, compiled: CompiledRun, order: RowOrder) -> None:
        run, device, (kernel,) = compiled.run, compiled.device, compiled.kernels
        tiling = device.adapt(choose_tiling(kernel, compiled.hints, device.processors))
        source = emit(kernel, replace(tiling.layout, wide=True))
        (inner,) = source.functions
        text = source.text.replace(f"def {inner.name}(", f"def {inner.name}(block, ")
        text = text.replace("tl.program_id(0)", "block")
        text += _outer_text(inner, dict(zip(run.tensors, order.tensors)), order.width)
        types = ("owners", "*i32"), ("entries", "*i64"), *((name, "fp64") for name in inner.floats.values())
        constants = (("X_BLOCK", tiling.blocks.x),)
        with device.selected():
            self._launch = device.load(
                CompileRequest(text, f"{inner.name}_rows", types, constants, (), tiling.blocks.warps, source.asserts)
            )
        self._numbers = [order.numbers[run.floats.index(symbol)] for symbol in inner.floats]
        self._device, self._clock, self._block, self._width = device, compiled.clocks[0], tiling.blocks.x, order.width
        self._owners: dict[tuple[int, ...], tuple[torch.Tensor, list[int]]] = {}  # and each row's first program

    def __call__(self, tensors: Sequence[torch.Tensor], lengths: Sequence[int], numbers: Sequence[float]) -> None:
        addresses, width = [tensor.data_ptr() for tensor in tensors], self._width
        with self._device.selected():
            owners, firsts = self._owners.get(key := tuple(lengths)) or self._new_owners(key)
            rows = [[*head, *addresses[n * width : (n + 1) * width]] for n, head in enumerate(zip(firsts, lengths))]
            entries = self._upload(rows, torch.int64)  # anew, since gradients move
            floats = [numbers[each] for each in self._numbers]
            self._clock.run(self._launch, len(owners), [owners.data_ptr(), entries.data_ptr(), *floats])

    def _new_owners(self, lengths: tuple[int, ...]) -> tuple[torch.Tensor, list[int]]:
        if len(self._owners) >= PLANS_KEPT:
            self._owners.clear()
        programs = [ceil_div(length, self._block) for length in lengths]
        owners = [row for row, count in enumerate(programs) for _ in range(count)]
        self._owners[lengths] = self._upload(owners, torch.int32), list(itertools.accumulate(programs, initial=0))
        return self._owners[lengths]

    def _upload(self, table: Sequence[object], dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(table, dtype=dtype, device="cpu").to(self._device.device, non_blocking=True)
