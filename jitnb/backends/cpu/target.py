"""The runs of a program in; a native function for each out."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from jitnb.backends.cpu.kernels import emit_kernel
from jitnb.backends.cpu.machine import Machine, host_machine
from jitnb.backends.cpu.native import Library, assembly
from jitnb.backends.cpu.runtime import NativeStep, make_launch
from jitnb.backends.cpu.schedule import choose_schedule
from jitnb.backends.cpu.step import Argument, Shared, StepBuilder
from jitnb.loops.ir import Kernel
from jitnb.loops.routines import Routine
from jitnb.loops.target import BuiltRun, BuiltStep, Hints, Run
from jitnb.options import Options


class StepModule(NamedTuple):
    text: str  # LLVM IR
    arguments: list[Argument]
    may_use_threads: bool
    heading: str  # comments that explain the schedule


class CpuTarget:
    name = "cpu"

    def __init__(self, options: Options, machine: Machine | None = None) -> None:
        self._machine = machine or host_machine()

    def handles(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def accepts(self, routine: Routine, hints: Hints) -> bool:
        from jitnb.backends.cpu import routines

        return routines.accepts(routine, hints, self._machine)

    def build(self, runs: Sequence[Run], hints: Hints) -> list[BuiltRun]:
        library = Library(self._machine)
        modules = [[step_module(step, self._machine, hints) for step in run.steps] for run in runs]
        symbols = {module.text: library.add(module.text) for run in modules for module in run}
        built = []
        for run, steps in zip(runs, modules):
            natives = [self._native(module, library.address(symbols[module.text])) for module in steps]
            launch, clocks = make_launch(run, natives, library)
            built.append(
                BuiltRun(
                    launch, tuple(BuiltStep(clock, self._listings(module)) for clock, module in zip(clocks, steps))
                )
            )
        return built

    def _native(self, module: StepModule, address: int) -> NativeStep:
        arguments = [_shared(key, self._machine)[0] if isinstance(key, Shared) else key for key in module.arguments]
        return NativeStep(address, arguments, module.may_use_threads)

    def _listings(self, module: StepModule) -> dict:
        text, heading = module.text, module.heading
        return {"llvm": lambda: heading + text, "assembly": functools.partial(assembly, text, self._machine)}


def step_module(step: Kernel | Routine, machine: Machine, hints: Hints) -> StepModule:
    b, heading = StepBuilder(machine, hints), ""
    with b.entry():
        if isinstance(step, Kernel):
            schedule = choose_schedule(step, machine, hints)
            heading = "".join(f"; {line}\n" for line in str(schedule).splitlines())
            emit_kernel(b, step, schedule)
        else:
            from jitnb.backends.cpu import routines

            routines.emit(b, step)
    return StepModule(b.text(), list(b.arguments), b.may_use_threads, heading)


@functools.cache
def _shared(function: Shared, machine: Machine) -> tuple[int, Library]:
    """There are only so many of these, so they stay loaded. A hit in the disk cache saves writing the text, too."""
    library = Library(machine)
    name = f"{function.emit.__module__}.{function.emit.__qualname__}"
    identity = f"{_source_hash()} {name} {function.settings} {machine.l1_bytes} {machine.l2_bytes}"
    return library.address(library.add(identity, lambda: function.text(machine))), library


@functools.cache
def _source_hash() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
