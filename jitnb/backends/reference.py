"""Defines what the loop IR means, by a slow evaluator. Each axis is a dimension, each primitive a torch call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitnb.deferred import sympy
from jitnb.errors import KernelError
from jitnb.loops import ir
from jitnb.loops.routines import Matmul, Routine
from jitnb.loops.sizes import Hints, estimate
from jitnb.loops.target import BuiltRun, BuiltStep, Run, Target, WallClock

_PRIMITIVES: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "truncdiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "rem": torch.fmod,
    "fma": lambda a, b, c: (a.double() * b.double() + c.double()).to(a.dtype),
}  # every other primitive has the name of its torch function


class ReferenceTarget(Target):
    name = "reference"

    def handles(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def implements(self, routine: Routine, hints: Hints) -> bool:
        return isinstance(routine, Matmul)

    def build(self, runs: Sequence[Run], hints: Hints) -> list[BuiltRun]:
        return [_built(run) for run in runs]


def _built(run: Run) -> BuiltRun:
    clocks = [WallClock() for _ in run.steps]

    def launch(*args: Any) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            evaluator = _GridEvaluator(run, args)
            for step, clock in zip(run.steps, clocks):
                clock.run(evaluator.execute, step)

    return BuiltRun(launch, tuple(BuiltStep(clock.read, {}) for clock in clocks))


class _GridEvaluator:
    def __init__(self, run: Run, args: Sequence[Any]) -> None:
        self.numbers: dict[sympy.Symbol, Any] = dict(zip(run.integers + run.floats, args[len(run.tensors) :]))
        self.memory: dict[ir.Buffer, torch.Tensor] = {}
        for buffer, tensor in zip(run.tensors, args):
            # `.data`, so that writes leave the version counter alone, as machine code does.
            length = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
            self.memory[buffer] = tensor.data.as_strided((length,), (1,))
        arena = torch.full((self.size(run.arena_bytes),), 0xFF, dtype=torch.uint8, device="cpu")
        for buffer, offset in run.arena.items():
            self.memory[buffer] = arena[self.size(offset) :].view(buffer.dtype)
        self.grid: tuple[ir.Axis, ...] = ()
        self.known: dict[ir.Value, torch.Tensor] = {}

    def size(self, size: ir.Size) -> int:
        return estimate(size, self.numbers)

    def execute(self, step: ir.Kernel | Routine) -> None:
        if isinstance(step, ir.Kernel):
            return self.kernel(step)
        assert isinstance(step, Matmul)
        left, right, dtype = self.tensor(step.left), self.tensor(step.right), step.out.buffer.dtype
        product = left.to(step.half or dtype).to(dtype) @ right.to(step.half or dtype).to(dtype)
        if step.epilogue:
            self.kernel(step.epilogue, product.flatten(0, 1))
        else:
            self.tensor(step.out).copy_(product)

    def tensor(self, view: ir.BufferView) -> torch.Tensor:
        memory = self.memory[view.buffer][self.size(view.offset) :]
        return memory.as_strided([*map(self.size, view.shape)], [*map(self.size, view.strides)])

    def kernel(self, kernel: ir.Kernel, product: torch.Tensor | None = None) -> None:
        self.grid, self.known = kernel.axes + kernel.reduction_axes, {}
        for value in ir.values_in(kernel):
            result = product if isinstance(value, ir.Product) else self.value(value)
            assert result is not None and result.dtype == value.dtype, value
            self.known[value] = result
        for store in kernel.stores:
            mask = self.known[store.mask] if store.mask else self.constant(True, torch.bool)
            reach = [self.atom(axis) for axis in store.collides]
            places, values, mask, *_ = torch.broadcast_tensors(
                self.index(store.index), self.known[store.value], mask, *reach
            )
            self.memory[store.buffer].index_put_((places[mask],), values[mask], store.accumulate)
        if not all(self.known[check].all() for check in kernel.checks):
            raise KernelError(f"a check failed in {kernel.name}")

    def constant(self, number: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.full([1] * len(self.grid), number, dtype=dtype, device="cpu")

    def value(self, value: ir.Value) -> torch.Tensor:
        match value:
            case ir.Constant():
                return self.constant(value.value, value.dtype)
            case ir.FloatInput():
                return self.constant(self.numbers[value.symbol], value.dtype)
            case ir.Position():
                return self.index(value.index)
            case ir.Load():
                mask = self.known[value.mask] if value.mask else self.constant(True, torch.bool)
                places = torch.where(mask, self.index(value.index), 0)
                assert (places >= 0).all(), value
                return self.memory[value.buffer][places].masked_fill(~mask, 0)
            case ir.Reduce():
                terms, count = self.known[value.value], len(value.over)
                outer = terms.shape[: terms.ndim - count]
                terms = terms.expand(*outer, *(self.size(axis.extent) for axis in value.over)).flatten(len(outer))
                return (
                    getattr(torch, f"a{value.op}" if value.op in ("max", "min") else value.op)(terms, -1)
                    .to(value.dtype)
                    .view(*outer, *[1] * count)
                )
        assert isinstance(value, ir.Apply)
        args = [self.known[arg] for arg in value.args]
        if value.op in ("cast", "bitcast"):
            return args[0].to(value.dtype) if value.op == "cast" else args[0].view(value.dtype)
        return (_PRIMITIVES.get(value.op) or getattr(torch, value.op))(*args)

    def index(self, index: ir.Index) -> torch.Tensor:
        total = self.constant(self.size(index.offset), torch.int64)
        for atom, coefficient in index.terms:
            total = total + self.atom(atom) * self.size(coefficient)
        return total

    def atom(self, atom: ir.Atom) -> torch.Tensor:
        if isinstance(atom, ir.Axis):
            return torch.arange(self.size(atom.extent), device="cpu").view([-1 if a is atom else 1 for a in self.grid])
        if isinstance(atom, ir.Lookup):
            return self.known[atom.value]
        index, divisor = self.index(atom.index), self.size(atom.divisor)
        return index // divisor if isinstance(atom, ir.Quotient) else index % divisor
