"""Resume points, and what can lie between two segments: a native call, and the redoing of a graph that raised."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
from torch.optim import Optimizer

from jitnb.ambient import AutocastState, RandomState, close_dual_level
from jitnb.autograd.spent import backward_directly
from jitnb.capture import limits
from jitnb.capture.breaks import UNWATCHED
from jitnb.capture.bytecode.instructions import FUNCTION, HANDLING
from jitnb.capture.handlers import stand_ins, steps, tensors
from jitnb.capture.ownership import is_our_file
from jitnb.capture.running import native
from jitnb.capture.running.diversions import Handover
from jitnb.capture.running.jumps import MISS, Jump
from jitnb.capture.running.misses import Miss
from jitnb.capture.running.segments import Segment
from jitnb.capture.running.uncompiled import TIDY, Interpretation
from jitnb.capture.tracing.frames import Shape, rebuild
from jitnb.errors import FailedAfterWrite, KernelError, is_from_signal_handler, is_users
from jitnb.journal.clock import running_time
from jitnb.journal.units import BreakRecord, Unit, VariantRecord
from jitnb.options import Options
from jitnb.recording import InputHistory
from jitnb.recording import guard_kinds as kinds
from jitnb.recording.guards import Place
from jitnb.recording.sources import Path

if TYPE_CHECKING:
    from jitnb.capture.running.program import CapturedProgram


_BACKWARD = torch.Tensor.backward


class OptimizerSteps(Protocol):
    def may_fuse(self, optimizer: Optimizer, options: Options) -> bool: ...

    def __call__(self, options: Options, unit: Unit, boundary: BreakRecord, optimizer: Optimizer) -> bool:
        """Do what `optimizer.step()` does, or do nothing and return False."""

    def in_place_of(
        self, function: object, options: Options, unit: Unit, boundary: BreakRecord
    ) -> Callable[..., object] | None: ...

    def altered(self, original: Optimizer, **attributes: object) -> Optimizer: ...


class Point:
    """A place where execution can go on, and the segments that start there."""

    def __init__(self, program: CapturedProgram, shape: Shape) -> None:
        self.program = program
        self.shape = shape
        self.history = InputHistory()  # the one record of which values vary here
        self.segments: list[Segment] = []  # the last one to run comes first
        self.run: Any = self.search
        self.reached_by: BreakRecord | None = None  # it is charged with the time until this point's graph starts
        self.renew()

    def renew(self) -> None:
        self.spent = 0  # of the recompile budget
        self.splits = 0
        self.blamed: dict[Path, list[Hashable]] = {}  # for each value that has caused misses, what it was in each
        self.refusals = 0  # calls that have run eagerly since the budget was spent
        self.overtaken = 0  # new segments in a row whose guards no longer held when they were first run
        self.is_broken = False

    def rewind(self) -> None:
        """Try the oldest variant first, so that a cell which runs again takes the same path, with the same report."""
        if len(self.segments) > 1:
            families = [each.record.family for each in self.segments]
            ages = {record: age for age, record in enumerate(self.program.unit.variants)}
            key = lambda each: (families.index(each.record.family), ages.get(each.record, 0))
            self.segments = sorted(self.segments, key=key)
            self.run = self.segments[0].run

    def forget(self) -> None:
        self.segments, self.run = [], self.search
        self.renew()

    def drop(self, record: VariantRecord) -> None:
        self.segments = [each for each in self.segments if each.record is not record]
        self.run = self.segments[0].run if self.segments else self.search
        self.spent -= 1

    def add(self, segment: Segment) -> None:
        others = [each for each in self.segments if each is not segment]
        self.segments, self.run = [segment, *others[: limits.SEGMENTS_KEPT - 1]], segment.run

    def search(self, *state: object) -> Any:
        """Go on once the first segment has missed."""
        segments = self.segments
        for segment in segments[1:]:
            if (result := segment.run(*state)) is not MISS:
                self.add(segment)
                return result
        return self.program.extend(self, segments, state)

    def blame(self, miss: Miss) -> list[Hashable]:
        """Count a miss, and return what its culprit was in each miss so far."""
        latest = {each.subject.family: (each.value, each.change.new) for each in reversed(miss.differences)}
        for family, value in latest.items():
            self.blamed.setdefault(family, []).append(value)
        return self.blamed[miss.differences[0].subject.family] if latest else []

    def place_to_split(self, miss: Miss) -> Place:
        """The step that needs the value which is to blame for a miss, if that step could be native."""
        if miss.pin or not miss.python_guards:
            return miss.pin
        guard = miss.python_guards[0]
        if self is self.program.entry:  # where running eagerly is fast, and so is better than most breaks
            is_number = bool(guard.inputs) or self.history.has_seen(guard.subject)
            return guard.place if is_number and guard.kind in (kinds.BRANCH, kinds.VALUE) else ()
        return guard.place if guard.kind.may_split else ()

    def interrupt(self, error: BaseException, state: tuple[object, ...]) -> Jump:
        return self.program.catch(rebuild(self.shape, state), native.hide_our_frames(error))


class LoopHead:
    """The way into a loop whose passes are segments. Now and then it has the latest passes reviewed."""

    def __init__(self, point: Point, record: BreakRecord | None) -> None:
        self.point = point
        self.record = record  # if it is the length of the loop that cuts it
        self.search, self.interrupt = point.search, point.interrupt
        self.passes = 0
        self.mark = point.program.ledger.mark()

    def run(self, *state: object) -> Any:
        self.passes += 1
        if self.record:
            self.record.count += 1
        if not self.passes % limits.PASSES_BEFORE_REVIEW:
            program = self.point.program
            program.review_loop(self.point, state, program.ledger.since(self.mark))
            self.mark = program.ledger.mark()
        return self.point.run(*state)


class NativeCall:
    """The operation at a break. It has two successors: the next point, and for an exception the nearest handler."""

    def __init__(self, before: Point, variant: VariantRecord, shape: Shape, after: Point, record: BreakRecord) -> None:
        self.program = before.program
        self.before = before
        self.variant = variant
        self.through: Any = None  # if set, it is given the callee and the arguments, and makes the call
        self.has_raised = False
        self.shape = shape
        self.after = after
        self.record = record
        self.site = Handover(record, None if record.kind in UNWATCHED else self.program.watcher)
        places = rebuild(shape, range(sum(sum(each.passed) for each in shape)))  # where each slot is in the state
        is_ours = is_our_file(shape[-1].decoded.code.co_filename)
        self.function = None if is_ours else places[-1].slots[FUNCTION]
        self.handling = [
            each.slots[HANDLING] for each in reversed(places) if any(step.handler for step in each.decoded.instructions)
        ]
        self.stub: Any = native.stub_for(None, shape[-1].decoded, 0) if is_ours else None
        self.stub_owner: Any = None
        self.method: object = None  # a method of a training step, which takes no arguments,
        self.shortcut: Callable[[Any], bool] | None = None  # and what does its work or else returns False
        program = self.program
        if record.kind == "backward":
            self.method, self.shortcut = _BACKWARD, backward_directly
        elif record.kind == "optimizer" and program.step_optimizer:
            self.method = stand_ins.step
            self.shortcut = partial(program.step_optimizer, program.options, program.unit, record)

    def run(self, callee: object, args: Sequence[object], kwargs: dict[str, object], state: tuple[object, ...]) -> Any:
        record, start, outer = self.record, running_time(), None
        self.after.reached_by = record
        record.last_call = self.variant.last_call = self.program.unit.calls
        may_cut_short = type(callee) is MethodType and callee.__func__ is self.method and not (args or kwargs)
        try:
            if may_cut_short and self.shortcut(callee.__self__):  # type: ignore[attr-defined, misc]
                return Jump(self.after, (*state, None))
            may_cut_short, stub = False, self._stub_in(state)
            callee, args, kwargs = native.unspread(callee, args, kwargs)
            if self.through:
                callee, args, kwargs = self.through, (callee, args, kwargs), {}
            elif record.kind == "optimizer":
                callee = self._quicker(callee, args, kwargs)
            if not self.through and (outer := self.site.enter(callee)):
                args, kwargs = self.site.hand_over(callee, args, kwargs)
            handling = [state[each] for each in self.handling] if self.handling else ()
            result = native.call_through(stub, handling, callee, args, kwargs)
        except BaseException as caught:
            error, self.has_raised = native.hide_our_frames(caught), True
            if may_cut_short:
                native.add_frame(error, self._stub_in(state))
        else:
            if record.kind == "raises":
                self._note_success()
            return Jump(self.after, (*state, result))
        finally:
            if outer:
                self.site.leave(outer)
            record.seconds += running_time() - start
            record.count += 1
        return self.program.catch(rebuild(self.shape, state), error)

    def _stub_in(self, state: tuple[Any, ...]) -> native.Stub:
        if self.function is not None:
            function = state[self.function]
            if function.__code__ is not self.stub_owner or function.__globals__ is not self.stub.__globals__:
                self.stub = native.stub_for(function, self.shape[-1].decoded, self.shape[-1].position)
                self.stub_owner = function.__code__
        return self.stub

    def interrupt(self, error: BaseException, state: tuple[object, ...]) -> Jump:
        return self.program.catch(
            rebuild(self.shape, cast("tuple[object, ...]", state[-1])), native.hide_our_frames(error)
        )

    def _note_success(self) -> None:
        if self.has_raised:  # the segment was made for a mistake, which has been mended
            self.before.drop(self.variant)
        else:
            self.program.report_break(self.record)

    def _quicker(self, callee: object, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """For the other calls of a training step: a function that does the same, or else the callee itself."""
        function, owner = (callee.__func__, callee.__self__) if type(callee) is MethodType else (callee, None)
        program = self.program
        quicker: Callable[..., object] | None = None
        if function is stand_ins.zero_grad:
            is_plain = not args and (not kwargs or kwargs == {"set_to_none": True}) and steps.clears_plainly(owner)
            quicker = steps.clear_gradients if is_plain else None
        elif program.step_optimizer and type(function) is FunctionType:
            quicker = program.step_optimizer.in_place_of(function, program.options, program.unit, self.record)
        return callee if quicker is None else quicker if owner is None else MethodType(quicker, owner)


class Redo:
    """A graph has raised, and has written to none of its inputs. Python does its work again, and raises as eager."""

    def __init__(self, point: Point, variant: VariantRecord, can_raise: bool) -> None:
        self.point = point
        self.variant = variant
        self.can_raise = can_raise
        # The segment is guarded on these, so they are what it started with.
        self.grad_mode = torch.is_grad_enabled()
        self.autocast = AutocastState.save()

    def run(self, error: BaseException, random_state: RandomState | None, *state: object) -> Any:
        torch.set_grad_enabled(self.grad_mode)
        self.autocast.restore()
        close_dual_level()
        if isinstance(error, FailedAfterWrite):
            return self.point.interrupt(error.__cause__ or error, state)
        if not isinstance(error, Exception) or is_from_signal_handler(error):
            return self.point.interrupt(error, state)
        if random_state:
            random_state.restore()
        program = self.point.program
        program.unit.eager_runs += 1
        is_check = (message := str(error)).startswith(tensors.CHECK_AT_LINE) and not program.options.fullgraph
        if is_check and program.keeps_failing(message):
            self.point.drop(self.variant)
        is_about_data = isinstance(error, KernelError) or (
            self.can_raise and isinstance(error, (RuntimeError, IndexError)) and not is_users(error)
        )
        blame = None if is_about_data else partial(self._blame_the_graph, error)
        redone = Interpretation(program, rebuild(self.point.shape, state), blame)
        return Jump(TIDY, (Jump(redone, ()), error, 1))

    def _blame_the_graph(self, error: Exception) -> None:
        self.point.forget()
        self.point.program.report_bug(self.point, error)

    def interrupt(self, error: BaseException, state: tuple[object, ...]) -> Jump:
        return self.point.interrupt(error, state[2:])
