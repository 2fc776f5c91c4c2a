"""Writes the LLVM module of each step, and has it compiled. This is the way in to the code generator."""

from __future__ import annotations

import functools
import os
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import NamedTuple

from jitnb.backends.cpu.effort import makes_long_calls, not_worth_optimising
from jitnb.backends.cpu.machine import Processor
from jitnb.backends.cpu.native import Compilation, name_for
from jitnb.backends.cpu.nest import emit_kernel
from jitnb.backends.cpu.parts import Parts
from jitnb.backends.cpu.routines import emit_routine, verdicts
from jitnb.backends.cpu.runtime import SharedCode, StepCode
from jitnb.backends.cpu.step import Argument, SharedFunction, StepBuilder
from jitnb.loading import hash_of_source
from jitnb.loops.ir import Buffer, Kernel, Step
from jitnb.loops.likeness import Likeness, likeness, rebased
from jitnb.loops.routines import Routine
from jitnb.loops.sizes import Hints

_NOT_OPTIMISED = "; not optimised by LLVM, since it takes a tiny share of the graph's time\n"
_SOURCE_HASH = hash_of_source(os.path.dirname(__file__))


class StepModule(NamedTuple):
    text: str  # LLVM IR
    arguments: list[Argument]
    may_use_threads: bool
    heading: str  # comments that explain the schedule

    def llvm(self, is_optimised: bool) -> str:
        return self.heading + ("" if is_optimised else _NOT_OPTIMISED) + self.text


def is_implemented(routine: Routine, hints: Hints, machine: Processor) -> bool:
    return verdicts.is_implemented(routine, hints, machine)


def start_on(
    steps: Sequence[Kernel | Routine],
    compilation: Compilation,
    machine: Processor,
    hints: Hints,
    loaded: Container[SharedCode],
) -> Iterator[tuple[Step, StepModule, StepCode]]:
    """Add each step to the compilation, and the shared functions that it calls, but for those that are `loaded`."""
    writer, minor = _ModuleWriter(machine, hints), not_worth_optimising(steps, machine, hints)
    moved = {step: rebased(step) for step in steps}
    patterns = {step: likeness(each) for step, (each, _) in moved.items()}
    major = {each.pattern for step, each in patterns.items() if step not in minor}

    @functools.cache
    def shared(function: SharedFunction) -> SharedCode:
        identity = _identity(function, machine)
        if (code := SharedCode(name_for(identity, machine))) not in loaded:
            compilation.add(identity, functools.partial(function.text, machine))
        return code

    for step, (like, starts) in moved.items():
        module, optimises = writer.module_of(like, patterns[step]), patterns[step].pattern in major
        name = compilation.add(module.text, optimises=optimises)
        positions = {argument: position for position, argument in enumerate(module.arguments)}
        shifts = {positions[x]: n * x.dtype.itemsize for x, n in starts.items() if x in positions}
        arguments = [shared(each) if isinstance(each, SharedFunction) else each for each in module.arguments]
        yield step, module, StepCode(name, arguments, module.may_use_threads, optimises, shifts)


def module_alone(step: Kernel | Routine, machine: Processor, hints: Hints) -> StepModule:
    """What `start_on` once wrote for it."""
    return step_module(rebased(step)[0], machine, hints)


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


def _identity(function: SharedFunction, machine: Processor) -> str:
    """What determines its text, so that a hit in the disk cache saves writing the text too."""
    name = f"{function.emit.__module__}.{function.emit.__qualname__}"
    return f"{_SOURCE_HASH} {name} {function.settings} {function.parameters} {machine.l1_bytes} {machine.l2_bytes}"
