"""Hands the modules and optimizers that uncompiled code calls to the thread's watcher, if it has one.

While a `%%compile` cell runs, or compiled code is in a native call, two of torch's own hooks are set: the one through
which every module's call passes, and the one before every optimizer's step. Both are removed afterwards.

    model.generate(...)    runs in Python, watched
      model(...)           reaches the hook, and goes to the compiled code for modules of its structure
        a graph break      runs in Python, watched again: so a module that cannot be traced has its children compiled
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from jitnb import torch_private as private
from jitnb.capture.handlers import stand_ins
from jitnb.capture.ownership import is_built_on_torch
from jitnb.journal.clock import running_time
from jitnb.journal.timesheet import FOLLOWED, Activity, Part, Watcher, switch, this_thread, unwatched
from jitnb.recording.modes import foreign_mode

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_FUNCTIONS = frozenset({types.FunctionType, types.MethodType})
_WORK = (torch.Tensor, nn.Module)


def _set_hooks() -> None:
    if not FOLLOWED:
        _DIVERSION.begin()
    FOLLOWED.append(None)


def _remove_hooks() -> None:
    FOLLOWED.pop()
    if not FOLLOWED:
        _DIVERSION.end()


@contextmanager
def calls_diverted() -> Iterator[None]:
    _set_hooks()
    try:
        yield
    finally:
        _remove_hooks()


@contextmanager
def calls_left_alone() -> Iterator[None]:
    """For code that is timed. If only the running cell needs the hooks, it does not even pay for passing them."""
    is_the_cells = len(FOLLOWED) == 1 and this_thread.activity.watcher is not None
    if is_the_cells:
        _remove_hooks()
    try:
        with unwatched():
            yield
    finally:
        if is_the_cells:
            _set_hooks()


def _is_under_another_tool() -> bool:
    """Whether something else is recording these calls, and so must see them as they are.

    That includes a checkpoint, which calls the module again in the backward pass, when nothing may be watching.
    """
    return bool(
        foreign_mode()
        or private.top_saved_tensor_hooks(False)
        or private.is_fx_symbolic_tracing()
        or private.peer_frame_callback()
    )


def _call_module(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    if not torch.compiler.is_compiling():  # first, since torch.compile traces this function
        activity = this_thread.activity
        watcher = None if module is activity.callee else activity.watcher
        if watcher and (unit := watcher.resting_unit(module)):
            activity.watcher, start = None, running_time()  # its children are not compiled in its place
            try:
                return private.call_module_plainly(module, *args, **kwargs)
            finally:
                activity.watcher = watcher
                unit.calls += 1
                unit.seconds += running_time() - start
        if watcher and not _is_under_another_tool() and (entry := watcher.entry_of(module)):
            activity.has_diverted = True
            return entry(*args, **kwargs)
    return private.call_module_plainly(module, *args, **kwargs)


def _before_step(
    optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
) -> Arguments | None:
    """torch goes on to call `step` with the arguments that this returns."""
    if torch.compiler.is_compiling():
        return None
    activity = this_thread.activity
    if not activity.watcher or len(args) + len(kwargs) > 2 or kwargs.keys() - {"closure"} or _is_under_another_tool():
        return None
    closure: Any = args[1] if len(args) > 1 else kwargs.get("closure")
    if (rest := activity.watcher.step(optimizer, closure)) is None:
        return None
    activity.has_diverted = True
    return rest, {}


_DIVERSION = private.Diversion(_call_module, _before_step)


class Handover:
    """A place where compiled code hands over to Python, such as a graph break."""

    def __init__(self, part: Part, watcher: Watcher | None) -> None:
        self._part, self._watcher = part, watcher
        self._calls = 0
        self._is_worth_watching = False

    def enter(self, callee: object) -> Activity | None:
        """Unless the result is None, it must be given to `leave`."""
        self._calls += 1
        # Setting the hooks takes longer than most native calls. So a site that has called no module is only sampled.
        is_due = self._watcher and (self._is_worth_watching or not self._calls & (self._calls - 1))
        if not (FOLLOWED or is_due):
            return None
        _set_hooks()
        return switch(Activity(self._part, self._watcher, callee))

    def hand_over(self, callee: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        """The arguments, with the user's functions compiled if a library is to call them on tensors."""
        values = (*args, *kwargs.values())
        if not self._watcher or _FUNCTIONS.isdisjoint(map(type, values)):
            return args, kwargs
        is_step = getattr(callee, "__func__", None) is stand_ins.step
        if not is_step and not (is_built_on_torch(callee) and any(issubclass(type(v), _WORK) for v in values)):
            return args, kwargs
        self._is_worth_watching, compiled = True, self._watcher.compiled
        return tuple(map(compiled, args)), {name: compiled(value) for name, value in kwargs.items()}

    def leave(self, outer: Activity) -> None:
        self._is_worth_watching |= switch(outer).has_diverted
        _remove_hooks()
