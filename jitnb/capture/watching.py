"""Finds the compiled code to run when uncompiled code is about to call a module, a function or an optimizer."""

from __future__ import annotations

import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from jitnb.capture.breaks import KINDS
from jitnb.capture.ownership import is_library_file
from jitnb.capture.running.points import OptimizerSteps
from jitnb.capture.running.program import CapturedProgram
from jitnb.capture.twins import is_twin, twin_of
from jitnb.journal.clock import running_time
from jitnb.journal.origin import Origin
from jitnb.journal.timesheet import Activity, doing, this_thread
from jitnb.journal.units import BreakRecord, Unit
from jitnb.options import Options

Function = Callable[..., object]


@dataclass(frozen=True)
class Programs:
    """What a watch needs of the compiler."""

    find: Callable[[object, Options], CapturedProgram]  # shared by all modules of one structure
    entry: Callable[[CapturedProgram, Function], Function]
    is_compiled: Callable[[object], object]
    steps: OptimizerSteps | None


class _UnderWay(threading.local):
    def __init__(self) -> None:
        self.modules: set[int] = set()


_under_way = _UnderWay()  # a module that its own compiled code calls natively is not taken over again


class Watch:
    """The watcher of one cell, or of the native calls of one compiled function, whose unit is then the `owner`."""

    def __init__(self, programs: Programs, options: Options, owner: Unit | None = None) -> None:
        self._programs, self._options, self._owner = programs, options, owner
        # By the id of a module, function or optimizer. Finding a model's program walks all its layers.
        self._found: dict[int, tuple[weakref.ref[object], CapturedProgram]] = {}
        self._renewed: set[CapturedProgram] = set()

    def resting_unit(self, module: nn.Module) -> Unit | None:
        """The module's unit, if compiling it does not pay and this call need not look for a change."""
        _, program = self._found.get(id(module), (None, None))
        if not (program and (resting := program.resting)):
            return None
        if resting.calls + 1 >= resting.next_look or program.unit.detour:
            return None
        resting.calls += 1
        return program.unit

    def entry_of(self, module: nn.Module) -> Function | None:
        if id(module) in _under_way.modules:
            return None
        if id(module) not in self._found and self._is_left_alone(module):
            return None
        # A class's own `__call__` has run by now, and has called its parent's.
        has_own_call = type(module).__call__ is not nn.Module.__call__
        target = types.MethodType(nn.Module.__call__, module) if has_own_call else module
        entry = self._programs.entry(self._program_of(module), target)

        def run(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            _under_way.modules.add(id(module))
            try:
                return entry(*args, **kwargs)
            finally:
                _under_way.modules.discard(id(module))

        return run

    def _is_left_alone(self, module: nn.Module) -> bool:
        is_compiled = is_twin(module) or self._programs.is_compiled(module)  # the latter if its `forward` is
        return bool(is_compiled) or isinstance(module, torch.jit.ScriptModule)

    def gains(self) -> bool:
        """Whether anything that it has taken over still runs compiled."""
        return any(not each.resting and (each.unit.graphs or each.unit.reached) for each in self._renewed)

    def compiled(self, value: object) -> object:
        """The twin of one of the user's functions or methods. Anything else is returned as it is."""
        function = value.__func__ if type(value) is types.MethodType else value
        if type(function) is not types.FunctionType or is_library_file(function.__code__.co_filename):
            return value
        return twin_of(value, functools.partial(self._programs.entry, self._program_of(function)))

    def step(self, optimizer: Optimizer, closure: Function | None) -> tuple[Optimizer, Function] | None:
        """Make the step if it can be fused. Returns the `self` and the `closure` with which torch's is to go on."""
        steps = self._programs.steps
        if not steps or not steps.may_fuse(optimizer, self._options):
            return None
        with torch.enable_grad():
            loss = closure() if closure else None
        unit = self._program_of(optimizer).unit
        unit.name, unit.origin = f"{type(optimizer).__name__}.step", _users_line() or unit.origin
        if not unit.breaks:
            kind = KINDS["optimizer"]
            unit.add_break(BreakRecord("optimizer", unit.origin, kind.reason.format("step()"), kind.hint, True))
        boundary, start = unit.breaks[0], running_time()
        with doing(Activity(unit)):
            is_done = steps(self._options, unit, boundary, optimizer)
        seconds = running_time() - start
        unit.calls += 1
        unit.seconds += seconds
        boundary.count += 1
        boundary.seconds += seconds
        return steps.altered(optimizer, param_groups=[]) if is_done else optimizer, lambda: loss

    def _program_of(self, target: object) -> CapturedProgram:
        found, key = self._found, id(target)
        if key not in found:
            found[key] = weakref.ref(target, lambda _: found.pop(key, None)), self._programs.find(target, self._options)
        _, program = found[key]
        if program not in self._renewed:  # only once, so that objects which a loop makes share a recompile budget
            self._renewed.add(program)
            program.renew()
        if self._owner:
            self._owner.reached[program.unit] = None
        if timesheet := this_thread.timesheet:
            timesheet.on_reaching(program.unit)
        return program


def _users_line() -> Origin | None:
    frame: types.FrameType | None = sys._getframe()
    while frame and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname) if frame else None
