"""Launches the Triton kernels of one run.

Tiling depends on the sizes, so a run keeps a `LaunchPlan` for each set of sizes that it has met. Block sizes are powers
of two, so most new sizes need a new plan but no new binary.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from jitnb.backends.triton.devices import Device, Gpu
from jitnb.backends.triton.emit import emit
from jitnb.backends.triton.launches import Launch, Slot, bytes_of, launches_of, perform, round_up
from jitnb.backends.triton.source import KernelSource
from jitnb.backends.triton.tiling import GridLayout, choose_tiling
from jitnb.backends.triton.tuning import tuned
from jitnb.errors import KernelError
from jitnb.loops.ir import Buffer, Kernel
from jitnb.loops.sizes import Hints, estimate
from jitnb.loops.target import MOST_POINTS, TOO_LARGE, Run

PLANS_KEPT = 256


@dataclass(frozen=True)
class LaunchPlan:
    """Its launches take their arguments from one list: the run's own, then the working memory."""

    steps: list[list[Launch]]
    offsets: list[int]  # of the arena's buffers and of the partial results, in the working memory
    working_bytes: int


class CompiledRun:
    def __init__(self, run: Run, hints: Hints, device: Device, autotune: bool) -> None:
        self.kernels = [step for step in run.steps if isinstance(step, Kernel)]
        self.clocks = [device.new_clock() for _ in self.kernels]
        self.run, self.device, self._autotune = run, device, autotune
        self._has_scatter = any(store.collides for kernel in self.kernels for store in kernel.stores)
        self.hints = hints
        self._sources: dict[tuple[Kernel, GridLayout], KernelSource] = {}
        self._plans: dict[tuple[Any, ...], LaunchPlan] = {}
        with device.selected(), suppress(KernelError):  # a launch raises it again
            self._plan([0] * len(run.tensors), tuple(hints[symbol] for symbol in run.integers))

    def __call__(self, *arguments: Any) -> None:
        count, device = len(self.run.tensors), self.device
        addresses = [tensor.data_ptr() for tensor in arguments[:count]]
        if 0 in addresses and any(tensor.numel() and not tensor.data_ptr() for tensor in arguments[:count]):
            raise KernelError("a kernel was given a tensor that has elements but no memory")
        with device.selected():
            plan = self._plan(addresses, arguments[count : count + len(self.run.integers)])
            values = [*addresses, *arguments[count:]]
            if plan.offsets:
                # PyTorch's allocator reuses memory in stream order, so this may be freed before the kernels have run.
                memory = torch.empty(plan.working_bytes, dtype=torch.uint8, device=device.device)
                base = memory.data_ptr()
                values += [base + offset for offset in plan.offsets]
            for clock, launches in zip(self.clocks, plan.steps):
                clock.run(perform, launches, values)

    def _plan(self, addresses: list[int], integers: tuple[int, ...]) -> LaunchPlan:
        misaligned = tuple([buffer for buffer, address in zip(self.run.tensors, addresses) if address % 16])
        key = (integers, misaligned, self._has_scatter and torch.are_deterministic_algorithms_enabled())
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[key] = self._make_plan(*key)
        return plan

    def _make_plan(self, integers: tuple[int, ...], misaligned: tuple[Buffer, ...], deterministic: bool) -> LaunchPlan:
        run, device = self.run, self.device
        sizes: Hints = dict(zip(run.integers, integers))
        if sizes.items() <= self.hints.items():
            sizes = self.hints  # these also have the symbols that only a buffer's length needs
        if any(estimate(count, sizes) >= MOST_POINTS for count in run.counts):
            raise KernelError(TOO_LARGE)
        given: list[Slot] = [*run.tensors, *run.integers, *run.floats, *run.arena]
        slots = {slot: place for place, slot in enumerate(given)}
        offsets = [estimate(offset, sizes) for offset in run.arena.values()]
        arena_bytes = working_bytes = round_up(run.arena_bytes, sizes)
        steps = []
        for kernel in self.kernels:
            tiling = device.adapt(choose_tiling(kernel, sizes, device.processors, deterministic))
            if (kernel, tiling.layout) not in self._sources:
                self._sources[kernel, tiling.layout] = emit(kernel, tiling.layout)
            source = self._sources[kernel, tiling.layout]
            if self._autotune and isinstance(device, Gpu):
                tiling = tuned(source, tiling, sizes, device)
            end = arena_bytes  # one kernel's partial results are dead before the next kernel starts
            for partial in source.partials:
                slots[partial] = len(slots)
                offsets.append(end)
                end += bytes_of(partial, sizes, tiling.blocks.splits)
            working_bytes = max(working_bytes, end)
            steps.append(launches_of(source, tiling, sizes, misaligned, slots, device))
        return LaunchPlan(steps, offsets, working_bytes)
