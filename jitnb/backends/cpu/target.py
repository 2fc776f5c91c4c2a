"""The CPU target, which compiles each run of a program to a native function."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from jitnb.backends.cpu.cache import source_hash
from jitnb.backends.cpu.effort import makes_long_calls, not_worth_optimising
from jitnb.backends.cpu.launcher import launcher_text
from jitnb.backends.cpu.machine import Processor, host_machine
from jitnb.backends.cpu.native import Compilation, Library, assembly
from jitnb.backends.cpu.nest import emit_kernel
from jitnb.backends.cpu.openmp import NO_POOL, find_pool, is_outnumbered
from jitnb.backends.cpu.parts import Parts
from jitnb.backends.cpu.routines import emit_routine, verdicts
from jitnb.backends.cpu.runtime import NativeStep, load_runtime, make_launch, release_memory
from jitnb.backends.cpu.step import Argument, SharedFunction, StepBuilder
from jitnb.backends.cpu.twister import faster_draw
from jitnb.errors import Unsupported
from jitnb.graphs.operators import Draw
from jitnb.journal.graphs import GraphRecord
from jitnb.loops.ir import Buffer, Kernel, Step
from jitnb.loops.likeness import Likeness, likeness, rebased
from jitnb.loops.program import LibraryCall
from jitnb.loops.routines import Routine
from jitnb.loops.sizes import Hints, estimate, points_of
from jitnb.loops.target import BuiltRun, BuiltStep, Run, StoredStep, Target
from jitnb.options import Options

# ATen gives a thread at least 32,768 elements. From this many, several of them outrun one thread's fused kernel.
_MOST_POINTS_ALONE = 1 << 18
_NOT_OPTIMISED = "; not optimised by LLVM, since it takes a tiny share of the graph's time\n"
# The address of each shared function, and what keeps it in memory. There are only so many, so they stay.
_LOADED: dict[tuple[SharedFunction, Processor], tuple[int, Library]] = {}


class StepModule(NamedTuple):
    text: str  # LLVM IR
    arguments: list[Argument]
    may_use_threads: bool
    heading: str  # comments that explain the schedule


class StepCode(NamedTuple):
    name: str  # of its module, in the disk cache too
    arguments: list[Argument]
    may_use_threads: bool
    is_optimised: bool
    shifts: dict[int, int]  # as in `NativeStep`


class CpuTarget(Target):
    name = "cpu"

    def __init__(self, options: Options, machine: Processor | None = None) -> None:
        self._machine = machine or host_machine()

    def handles(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def implements(self, routine: Routine, hints: Hints) -> bool:
        return verdicts.is_implemented(routine, hints, self._machine)

    def function_for(self, call: LibraryCall) -> Callable[..., Any]:
        return faster_draw(call.function) if isinstance(call.function, Draw) else call.function

    def finish(self, call: Callable[..., Any], graph: fx.GraphModule, record: GraphRecord) -> Callable[..., Any]:
        note = f"kernels run on one thread, and big products are left to ATen: {NO_POOL}"
        if is_outnumbered() and note not in record.notes:
            record.notes.append(note)
        return call

    def build(self, runs: Sequence[Run], hints: Hints) -> list[BuiltRun]:
        if is_outnumbered() and any(_is_big_kernel(step, hints) for run in runs for step in run.steps):
            raise Unsupported(f"its big tensors are left to ATen's threads: {NO_POOL}")
        machine = self._machine
        modules: dict[Step, StepModule] = {}
        codes: dict[Step, StepCode] = {}
        new_shared: dict[SharedFunction, str] = {}
        writer = _ModuleWriter(machine, hints)
        steps = list(dict.fromkeys(step for run in runs for step in run.steps))
        minor = not_worth_optimising([step for step in steps if not isinstance(step, StoredStep)], machine, hints)
        moved = {step: rebased(step) for step in steps if not isinstance(step, StoredStep)}
        patterns = {step: likeness(each) for step, (each, _) in moved.items()}
        major = {each.pattern for step, each in patterns.items() if step not in minor}
        with Compilation(machine) as compilation:
            for step in steps:
                if isinstance(step, StoredStep):
                    codes[step] = step.code
                    compilation.add_stored(step.code.name)
                else:
                    like, starts = moved[step]
                    module = modules[step] = writer.module_of(like, patterns[step])
                    optimises = patterns[step].pattern in major
                    name = compilation.add(module.text, optimises=optimises)
                    positions = {argument: position for position, argument in enumerate(module.arguments)}
                    shifts = {positions[x]: n * x.dtype.itemsize for x, n in starts.items() if x in positions}
                    codes[step] = StepCode(name, module.arguments, module.may_use_threads, optimises, shifts)
                for key in codes[step].arguments:
                    if isinstance(key, SharedFunction) and key not in new_shared and (key, machine) not in _LOADED:
                        new_shared[key] = compilation.add(_identity(key, machine), functools.partial(key.text, machine))
            load_runtime()
            library = compilation.load(code.name for code in codes.values())
            weakref.finalize(library, release_memory)  # the arena may have grown for this program's sake alone
            if new_shared:
                lasting = compilation.load(new_shared.values())
                for key, name in new_shared.items():
                    _LOADED.setdefault((key, machine), (lasting.address(name), lasting))

        def module_of(step: Step) -> Callable[[], StepModule]:
            if isinstance(step, StoredStep):
                return lambda: step_module(rebased(step.original.get())[0], machine, hints)
            module = modules[step]
            return lambda: module

        def built(run: Run) -> BuiltRun:
            natives = [self._native(codes[step], library.address(codes[step].name)) for step in run.steps]
            launch, clocks = make_launch(run, natives, library)
            listings = [self._listings(module_of(step), codes[step].is_optimised) for step in run.steps]
            return BuiltRun(launch, tuple(map(BuiltStep, clocks, listings, map(codes.get, run.steps))))

        return [built(run) for run in runs]

    def _native(self, code: StepCode, address: int) -> NativeStep:
        arguments = [
            _LOADED[key, self._machine][0] if isinstance(key, SharedFunction) else key for key in code.arguments
        ]
        return NativeStep(address, arguments, code.may_use_threads, code.shifts)

    def _listings(self, module: Callable[[], StepModule], is_optimised: bool) -> dict[str, Callable[[], str]]:
        machine = self._machine

        def llvm() -> str:
            made = module()
            return made.heading + ("" if is_optimised else _NOT_OPTIMISED) + made.text

        return {"llvm": llvm, "assembly": lambda: assembly(module().text, machine, is_optimised)}


@functools.cache
def start_on_launcher() -> None:
    """Every program needs the launcher, so LLVM may compile it while the rest of jitnb is imported."""
    pool = find_pool()
    with contextlib.suppress(RuntimeError):  # the first program meets the same error, and reports it
        Compilation(host_machine()).start_early(launcher_text(host_machine(), pool and pool.interface))


class _ModuleWriter:
    """Writes one text for all the steps that differ only in their buffers."""

    def __init__(self, machine: Processor, hints: Hints) -> None:
        self._machine, self._hints = machine, hints
        self._written: dict[Hashable, tuple[StepModule, list[Buffer]]] = {}

    def module_of(self, step: Kernel | Routine, like: Likeness) -> StepModule:
        pattern, buffers = like
        if (written := self._written.get(pattern)) is None:
            written = self._written[pattern] = step_module(step, self._machine, self._hints), buffers
        module, originals = written
        ours: dict[Argument, Argument] = dict(zip(originals, buffers, strict=True))
        return module._replace(arguments=[ours.get(argument, argument) for argument in module.arguments])


def step_module(step: Kernel | Routine, machine: Processor, hints: Hints) -> StepModule:
    b, heading = StepBuilder(machine, hints), ""
    with b.entry():
        if isinstance(step, Kernel):
            parts = Parts(step, machine, hints)
            heading = "".join(f"; {line}\n" for line in str(parts).splitlines())
            emit_kernel(b, parts)
        else:
            b.makes_long_calls = makes_long_calls(step, hints)
            emit_routine(b, step)
    return StepModule(b.text(), list(b.arguments), b.may_use_threads, heading)


def _is_big_kernel(step: Kernel | Routine, hints: Hints) -> bool:
    return isinstance(step, Kernel) and estimate(points_of(step.axes + step.reduction_axes), hints) > _MOST_POINTS_ALONE


def _identity(function: SharedFunction, machine: Processor) -> str:
    """What determines its text, so that a hit in the disk cache saves writing the text too."""
    name = f"{function.emit.__module__}.{function.emit.__qualname__}"
    return f"{source_hash()} {name} {function.settings} {function.parameters} {machine.l1_bytes} {machine.l2_bytes}"
