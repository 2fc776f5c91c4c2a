"""One compiled function: its resume points, what happens on a miss, and the record of it all in the journal."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from types import CodeType
from typing import TYPE_CHECKING, Any

from jitnb import forks
from jitnb.capture import limits
from jitnb.capture.breaks import KINDS, Break, GraphBreakError, RegionBreak
from jitnb.capture.bytecode.machine import Frame
from jitnb.capture.ownership import is_library_file
from jitnb.capture.running.concrete import Concrete
from jitnb.capture.running.debuggers import line_watcher
from jitnb.capture.running.diversions import Site
from jitnb.capture.running.enumerations import adopt_enumerations
from jitnb.capture.running.jumps import MISS, THROW, Jump
from jitnb.capture.running.misses import Miss, nearest_miss, outcome_of
from jitnb.capture.running.points import LoopHead, NativeCall, OptimizerSteps, Point, Redo, undoing_writes
from jitnb.capture.running.recursion import room_to_compile
from jitnb.capture.running.relocation import relocate
from jitnb.capture.running.segments import Draft, Segment
from jitnb.capture.running.uncompiled import Interpretation, Natively, unwind
from jitnb.capture.tracing.frames import (
    Shape,
    after_call,
    entry_shape,
    library_line,
    origin_of,
    publish_callers,
    rebuild,
    shape_of,
    values_of,
)
from jitnb.capture.tracing.tools import Tool
from jitnb.capture.tracing.tracer import Abandon, Lessons, Restart, Stop, Tracer
from jitnb.compiling import compile_in_progress
from jitnb.errors import Unsupported, is_users
from jitnb.journal.book import Journal
from jitnb.journal.clock import clock_stopped
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.origin import Origin
from jitnb.journal.quoting import screened
from jitnb.journal.timesheet import EagerRun, Watcher
from jitnb.journal.units import BreakRecord, FallbackRecord, RecompileRecord, Unit, VariantRecord
from jitnb.journal.versions import note_edit
from jitnb.options import Options, is_strict
from jitnb.recording import Recording
from jitnb.recording.modes import foreign_mode

if TYPE_CHECKING:
    from jitnb.capture.running.regions import Regions

_FALLBACKS = {"limit": "limit", "transform": "unsupported"}  # breaks that leave tensor code uncompiled
_COMPILING = forks.Lock()  # tracing sets torch's modes and Python's warning filters


class Program:
    def __init__(
        self,
        unit: Unit,
        options: Options,
        journal: Journal,
        compile_graph: Callable[..., Callable[..., Any]],
        step_optimizer: OptimizerSteps | None,
        watcher: Watcher | None,
    ) -> None:
        self.unit = unit
        self.options = options
        self.journal = journal
        self.compile_graph = compile_graph
        self.step_optimizer = step_optimizer
        self.watcher = watcher
        self.natively = Natively(Site(EagerRun(unit), watcher))  # the modules that it calls are still compiled
        self.eagerly = Natively(Site(EagerRun(unit), None))
        self.name = unit.name
        self.tool: Tool | None = None
        self.is_repeated = False  # whether it is a block that a deep model calls once for each layer
        self.has_parameters = False  # whether any of its graphs takes a model's
        self.regions: Regions | None = None  # without them, every region is inlined
        self.subject = unit.name  # what guards call the function or module itself
        self.lessons = Lessons()
        self.entry = Point(self, entry_shape())
        self.points = {self.entry.shape: self.entry}

    @property
    def is_transparent(self) -> bool:
        """Whether it stands in for the user's function. A tool only wants the graph."""
        return self.tool is None

    def point(self, shape: Shape) -> Point:
        if shape not in self.points:
            self.points[shape] = Point(self, shape)
        return self.points[shape]

    def renew(self) -> None:
        """The function has been compiled again, which gives it a fresh budget."""
        for point in self.points.values():
            point.renew()
            point.rewind()
        if self.regions:
            self.regions.renew()

    def reset(self) -> None:
        self.unit.clear()
        self.lessons = Lessons()
        if self.regions:
            self.regions.reset()
        self.entry = Point(self, entry_shape())
        self.points = {self.entry.shape: self.entry}

    def catch(self, frames: Sequence[Frame], error: BaseException) -> Jump:
        """Go on at the handler of an exception that a native call has raised."""
        machine = Concrete(frames)
        return unwind(machine, error, lambda: self.jump_to(machine.frames))

    def jump_to(self, frames: Sequence[Frame]) -> Jump:
        shape = shape_of(frames)
        return Jump(self.point(shape), tuple(values_of(frames, shape)))

    # --- a miss

    def extend(self, point: Point, tried: list[Segment], state: tuple[Any, ...]) -> Any:
        """No segment applies. Make one and run it, or failing that run the frames as they are."""
        if point is self.entry and self.is_transparent and (watcher := line_watcher()):
            reason = f"the call runs eagerly under a debugger or tracer ({watcher}), which needs each line to run"
            self._fall_back("unsupported", reason, self.unit.origin)
            self.unit.eager_runs += 1
            return Jump(self.eagerly, state)
        try:
            with room_to_compile(), clock_stopped(), _COMPILING.held(), compile_in_progress():
                if point.segments is not tried:  # another thread has been here
                    return Jump(point, state)
                segment = _detached(partial(self._segment_for, point), state)
        except GraphBreakError as error:
            return Jump(THROW, (error.with_traceback(None),))
        except KeyboardInterrupt as error:  # where it met the compiler means nothing to the user
            return point.interrupt(error.with_traceback(None), state)
        except Exception as error:
            segment = None
            self.report_bug(point, error)
        if segment is not None:
            if (result := segment.run(*state)) is not MISS:
                return result
            changes = nearest_miss([segment], state).changes
            point.drop(segment.record)
            self.report_bug(point, AssertionError(f"a new segment refused the values it was made for: {changes}"))
        self.unit.eager_runs += 1
        if point is self.entry:
            return Jump(self.natively, state)
        return Jump(Interpretation(self, rebuild(point.shape, state)), ())

    def _segment_for(self, point: Point, state: Sequence[Any]) -> Segment | None:
        if point.is_broken:
            return None
        if mode := foreign_mode():
            self._fall_back("unsupported", f"the call runs eagerly under {mode}", self.unit.origin)
            return None
        if point.refusals & (point.refusals - 1):  # an edit is looked for, but less and less often
            point.refusals += 1
            return None
        publish_callers()
        miss = nearest_miss(point.segments, state) if point.segments else None
        if miss and miss.replacements and adopt_enumerations(point.segments[0], state):
            return point.segments[0]
        if miss and miss.cause == "edit":
            self._note_edit(point)
            point.renew()
        if not self.admits(point, miss):
            return None
        self.journal.add(self.unit)
        self.journal.announce("compiling", self.unit)
        start, outcome = perf_counter(), "interrupted"
        try:
            segment = self._compile(point, state)
            outcome = "compiled"
            if segment and miss and miss.variant and miss.cause != "edit":
                segment.record.family = miss.variant.family
            has_graphs = any(each.record.graph for each in (segment, *point.segments) if each)
            if segment and miss and (has_graphs or (miss.cause == "edit" and self.unit.graphs)):
                self.report_recompile(miss, segment, perf_counter() - start)
        finally:
            self.journal.announce(outcome, self.unit)
        if segment:
            point.spent += 1
            point.add(segment)
        return segment

    def admits(self, point: Point, miss: Miss | None) -> bool:
        """Whether to compile. If a guard keeps failing, the new segment is to end at the operation that needs it."""
        if miss is None:
            return True
        has_room, culprit = point.has_room, miss.culprit
        place = point.place_to_split(miss)
        may_split = point.splits < limits.SPLITS_PER_POINT and not self.options.fullgraph
        if may_split and place[1:] and place not in self.lessons.native_places:
            if len(self.lessons.native_places) >= limits.SPLITS_WITHOUT_A_MODEL and not self.has_parameters:
                reason = f"{culprit} and other values keep changing, so {self.name} runs in Python"
                self.leave_to_python(place[1][0], Break("limit", reason))
                return False
            self.lessons.native_places[place] = Break("varying", culprit)
            point.splits += 1
            point.spent -= 1
            return True
        if has_room:
            return True
        point.refusals += 1
        limit = self.options.recompile_limit
        reason = f"{culprit or 'something'} keeps changing: after {limit} variants, new cases run eagerly"
        self._fall_back("budget", reason, miss.origin or self.unit.origin, culprit)
        return False

    def leave_to_python(self, code: bytes, cause: Break) -> None:
        """Call this code natively from now on. Frames of it that are running keep their points, and finish."""
        if code not in self.lessons.native_code:
            self.lessons.native_code[code] = cause
            for point in self.points.values():
                if all(frame.code != code for frame in point.shape):
                    point.forget()
            self._fall_back("limit", cause.reason, self.unit.origin)

    def _compile(self, point: Point, state: Sequence[Any]) -> Segment | None:
        start = perf_counter()
        try:
            draft, stop = self._trace(point, state)
        except Abandon as abandon:
            self.leave_to_python(abandon.code, abandon.cause)
            return None
        try:
            return self._finish(point, draft, stop, perf_counter() - start)
        finally:
            draft.tracer.outside.release()

    def _trace(self, point: Point, state: Sequence[Any]) -> tuple[Draft, Stop]:
        plan = Restart()
        while True:
            tracer = Tracer(point.memory, self.lessons, self.options, self.unit.origin, plan, self.tool)
            tracer.calls_regions = self.regions is not None and not (self.tool and self.tool.inlines_regions)
            tracer.outside.lifetimes.is_on = self.is_transparent
            if point is self.entry and self.is_transparent:
                _guard_against_debuggers(tracer)
            try:
                stop = tracer.trace(point.shape, state, self.subject)
                if self.options.fullgraph and stop.cause and stop.cause.kind not in ("raises", "region"):
                    self.report_break(self._record_of(stop.cause, tracer.origin))  # before a later restart hides it
                return Draft(tracer, stop), stop
            except Abandon:
                tracer.outside.release()
                raise
            except Restart as restart:
                tracer.outside.release()
                assert None in (restart.step, plan.step) or restart.step < plan.step, "the trace does not repeat"  # type: ignore[operator]
                plan = Restart(restart.step, restart.cause)

    def _finish(self, point: Point, draft: Draft, stop: Stop, seconds: float) -> Segment:
        """Compile the graph, and link the segment to what follows it."""
        links: dict[str, Any] = {}
        origin = draft.tracer.start if point is not self.entry else None
        record = VariantRecord(origin or self.unit.origin, modules=draft.tracer.module_classes)
        end = origin_of(draft.tracer.frames) or self.unit.origin
        cause = self._record_of(stop.cause, end) if stop.cause else None
        if cause and cause.kind not in ("raises", "region"):
            cause.inside = library_line(draft.tracer.frames)
            self.report_break(cause)
        if draft.shape:
            after = self.point(after_call(draft.shape) if stop.call else draft.shape)
            after.memory.expect_changes(draft.varying)
            is_watched = stop.is_at_loop and not self.options.fullgraph
            links["next_point"] = LoopHead(after, cause) if is_watched else after
        if stop.call and cause:
            call = NativeCall(point, record, draft.shape, after, cause)
            if isinstance(stop.cause, RegionBreak):
                assert self.regions
                call.through = self.regions.call_site(stop.cause, call)
            links["call_natively"] = call
        if draft.recording.graph is not None:
            record.graph = GraphRecord(self._graph_name(), draft.recording.ops, record.origin)
            self.has_parameters |= draft.recording.has_parameters
            record.graph.phases["capture"], record.graph.region = seconds, self.entry.shape[0].module
            links["graph"] = self._compile_graph(draft.recording, record.graph, record)
            links["redo"] = Redo(point, record, draft.recording.can_raise)
        if point.reached_by and not point.reached_by.is_boundary:
            links["point"] = point
        segment = draft.finish(record, partial(self.follow_code, point, record), **links)
        for region in draft.tracer.inlined_regions:
            self.unit.add_region(replace(region, variant=record))
        self.unit.add_variant(record)
        return segment

    def _graph_name(self) -> str:
        count = self.unit.graphs_compiled
        return f"{self.name}#{count + 1}" if count else self.name

    def _compile_graph(self, recording: Recording, record: GraphRecord, variant: VariantRecord) -> Callable[..., Any]:
        assert recording.graph is not None
        try:
            with warnings.catch_warnings(action="ignore"):  # the segment repeats those that eager would give
                compiled = self.compile_graph(recording.captured(self.is_repeated), self.options, record)
            recording.findings.note_conditions(of_an_operator=True)
            if recording.findings.needed_in_python():
                raise Unsupported("the compiled code would hold for only some values of a size that depends on data")
        except Unsupported as error:
            self._fall_back("unsupported", screened(str(error)), record.origin, rests_on=(variant,))
            compiled = recording.graph.forward
        # Our own back ends write to no input until nothing can raise. A graph that runs as it stands may.
        runs_as_recorded = callable(self.options.backend) or getattr(compiled, "__self__", compiled) is recording.graph
        if runs_as_recorded and recording.can_raise and recording.written:
            return undoing_writes(compiled, recording.written)
        return compiled

    # --- the journal

    def follow_code(self, point: Point, variant: VariantRecord, pairs: list[tuple[CodeType, CodeType]]) -> None:
        """A segment is about to run for code that has been defined again. If another ran last, an edit is undone."""
        if point.segments and point.segments[0].record.family is not variant.family:
            variant.last_call = self.unit.calls
            self._note_edit(point)
        relocate(self.unit, pairs)

    def _note_edit(self, point: Point) -> None:
        if note_edit(self.unit, [each.record for each in point.segments]):
            self.renew()  # so that what still runs eagerly says so again

    def _record_of(self, cause: Break, origin: Origin) -> BreakRecord:
        kind = KINDS[cause.kind]
        for each in self.unit.breaks:
            if (each.reason, each.origin.file, each.origin.line) == (cause.reason, origin.file, origin.line):
                if not self.unit.history.is_used(each):  # the lines that lead to it may be of an earlier version
                    each.origin = origin
                return each
        return BreakRecord(cause.kind, origin, cause.reason, kind.hint, kind.is_boundary, callee=cause.subject)

    def report_break(self, record: BreakRecord) -> None:
        if self.options.fullgraph and not record.is_boundary:
            record.count = 0
            place = f"{record.origin.file}, line {record.origin.line}"
            raise GraphBreakError(f"Graph break ({record.kind}) at {place}: {record.reason}. {record.hint}")
        self.unit.add_break(record)
        if kind := _FALLBACKS.get(record.kind):
            self._fall_back(kind, record.reason, record.origin, rests_on=(record,))

    def report_recompile(self, miss: Miss, segment: Segment, seconds: float) -> None:
        if miss.is_a_turn_of_a_loop:
            return
        outcome = outcome_of(miss, segment)
        made, call = segment.record, self.unit.call_number
        # The guard that an edit has failed is on a line of the earlier version.
        origin = miss.origin if miss.origin and miss.cause != "edit" else made.origin
        record = RecompileRecord(miss.cause, call, miss.changes, outcome, origin, _caller(self.unit), seconds)
        record.rests_on = (made, miss.variant or made)
        self.unit.add_recompile(record)

    def _fall_back(
        self,
        kind: str,
        reason: str,
        origin: Origin | None,
        culprit: str = "",
        rests_on: tuple[VariantRecord | BreakRecord, ...] = (),
    ) -> bool:
        """Whether this is news."""
        for each in self.unit.fallbacks:
            if each.reason == reason and self.unit.history.holds(each):
                each.rests_on = each.rests_on or rests_on
                return False
        self.journal.add(self.unit)
        self.unit.add_fallback(FallbackRecord(kind, reason, origin, culprit, rests_on))
        self.journal.announce("fallback", self.unit)
        return True

    def give_up(self, reason: str) -> None:
        self.entry.is_broken = True
        if self._fall_back("unsupported", reason, self.unit.origin):
            print(f"{reason}, so {self.unit.name} runs eagerly.", file=sys.stderr)

    def report_bug(self, point: Point, error: Exception) -> None:
        if is_strict() or is_users(error):
            raise error
        point.is_broken = True
        summary = screened(traceback.format_exception_only(error)[-1]).strip().splitlines()[0]
        if self._fall_back("bug", f"jitnb failed with {summary}", self.unit.origin):
            print(
                f"jitnb: {self.unit.name} runs eagerly, because compiling it failed with {summary}. "
                "Set JITNB_STRICT=1 to see where.",
                file=sys.stderr,
            )


def _detached(function: Callable[[Sequence[Any]], Segment | None], state: Sequence[Any]) -> Segment | None:
    """Call it so that no frame which it leaves in a reference cycle keeps the user's objects. torch leaves some.

    A frame keeps its callers, with their variables. A suspended generator has no caller, which ends that chain.
    """
    values = list(state)
    try:
        return next(function(each) for each in [values])
    finally:
        values.clear()


def _guard_against_debuggers(tracer: Tracer) -> None:
    checklist, text = tracer.outside.checklist, "is not running"
    sources = (checklist.constant(line_watcher, "a debugger or tracer"),)
    checklist.guard("absence", "not {0}()", sources, text, "none", show=lambda find: find(), is_routine=True)


def _caller(unit: Unit) -> Origin | None:
    """The user's line that called the compiled function. Below that call, a region is called from their code too."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_qualname == "_entry.<locals>.compiled" and frame.f_locals["unit"] is unit):
        frame = frame.f_back
    while frame and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Origin(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname)
