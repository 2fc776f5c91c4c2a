"""Targets of jumps that run code with no segment: a whole call natively, or half-run frames in the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jitnb.capture.bytecode.machine import Frame, Raised
from jitnb.capture.running import native
from jitnb.capture.running.concrete import Concrete, ReachedLoop
from jitnb.capture.running.diversions import Handover
from jitnb.capture.running.jumps import THROW, Detour, Jump
from jitnb.journal.timesheet import Activity, EagerRun, doing
from jitnb.journal.units import Unit

if TYPE_CHECKING:
    from jitnb.capture.running.program import CapturedProgram

TIDY = Detour(native.clear_our_frames)  # a frame can be emptied only once it has returned


class Natively:
    def __init__(self, site: Handover) -> None:
        self.site = site

    def run(self, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> Any:
        outer = self.site.enter(function)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            return self.interrupt(error, ())
        finally:
            if outer:
                self.site.leave(outer)

    def interrupt(self, error: BaseException, state: tuple[object, ...]) -> Jump:
        return Jump(TIDY, (Jump(THROW, (native.hide_our_frames(error),)), error, 1))


def charged_as_eager(graph: Callable[..., object], unit: Unit) -> Callable[..., object]:
    """For a graph that runs as it was captured, so that its time does not count as compiled."""

    def run(*inputs: object) -> object:
        with doing(Activity(EagerRun(unit))):
            return graph(*inputs)

    return run


def unwind(machine: Concrete, error: BaseException, go_on: Callable[[], Jump]) -> Jump:
    """Take the frames to the handler of an exception that a real call has raised, or else throw it."""
    entries = len(machine.frames) + 1
    try:
        machine.unwind(error)
    except Raised:
        return Jump(TIDY, (Jump(THROW, (error,)), error, entries))
    return Jump(TIDY, (go_on(), error, entries))


class Interpretation:
    """Finishes half-run frames. `if_nothing_raises` is called if they get to their end, or to a loop, without one."""

    def __init__(
        self, program: CapturedProgram, frames: Sequence[Frame], if_nothing_raises: Callable[[], None] | None = None
    ) -> None:
        self.program = program
        self.machine = Concrete(frames, program.lessons.cut_loops)
        self.if_nothing_raises = if_nothing_raises

    def run(self) -> Any:
        try:
            with doing(Activity(EagerRun(self.program.unit))):
                result = self.machine.run_until_raised()
        except Raised as raised:
            return self.interrupt(raised.error, ())
        except ReachedLoop:
            result = self.program.jump_to(self.machine.frames)
        if self.if_nothing_raises:
            self.if_nothing_raises()
        return result

    def interrupt(self, error: BaseException, state: tuple[object, ...]) -> Jump:
        self.if_nothing_raises = None
        return unwind(self.machine, native.hide_our_frames(error), lambda: Jump(self, ()))
