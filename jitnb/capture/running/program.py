"""One compiled function: its resume points, what happens on a miss, and the record of it all in the journal.

It gathers the counts, `policy.py` decides, and this carries the decision out.
"""

from __future__ import annotations

import sys
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from types import CodeType, MethodType
from typing import TYPE_CHECKING, Any

from torch import nn

from jitnb import forks
from jitnb.autograd.checkpoints import never_stopped
from jitnb.autograd.writes import undoing_writes
from jitnb.capture import limits, policy
from jitnb.capture.breaks import KINDS, Break, GraphBreakError, RegionBreak, Restart
from jitnb.capture.bytecode.instructions import FUNCTION
from jitnb.capture.bytecode.machine import Frame
from jitnb.capture.handlers.regions import count_weights
from jitnb.capture.ownership import is_library_file
from jitnb.capture.policy import Action, MissFacts, Work
from jitnb.capture.running.checkpointed import UnderCheckpoint
from jitnb.capture.running.concrete import Concrete
from jitnb.capture.running.debuggers import line_watcher
from jitnb.capture.running.diversions import Handover
from jitnb.capture.running.enumerations import adopt_enumerations
from jitnb.capture.running.jumps import MISS, THROW, Jump
from jitnb.capture.running.lookout import Lookout, tokens_of_prompt
from jitnb.capture.running.misses import Miss, explain, nearest_miss, outcome_of
from jitnb.capture.running.payoff import Ledger, Resting, work_of
from jitnb.capture.running.points import LoopHead, NativeCall, OptimizerSteps, Point, Redo
from jitnb.capture.running.postponing import Runtime, postponed
from jitnb.capture.running.recursion import room_to_compile
from jitnb.capture.running.relocation import relocate
from jitnb.capture.running.segments import Draft, Segment
from jitnb.capture.running.uncompiled import Interpretation, Natively, charged_as_eager, unwind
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
from jitnb.capture.tracing.lessons import Lessons
from jitnb.capture.tracing.sources import parameter
from jitnb.capture.tracing.tools import Tool
from jitnb.capture.tracing.tracer import Stop, Tracer
from jitnb.compiling import compile_in_progress
from jitnb.errors import Unsupported, is_users
from jitnb.frame_stack import call_with_room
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
from jitnb.recording import guard_kinds as kinds
from jitnb.recording.modes import foreign_mode

if TYPE_CHECKING:
    from jitnb.capture.running.regions import Regions

_FALLBACKS = {"limit": "limit", "transform": "unsupported"}  # breaks that leave tensor code uncompiled
_COMPILING = forks.Lock()  # tracing sets torch's modes and Python's warning filters


class CapturedProgram:
    def __init__(
        self,
        unit: Unit,
        options: Options,
        journal: Journal,
        compile_graph: Callable[..., Callable[..., object]],
        step_optimizer: OptimizerSteps | None,
        watcher: Watcher | None,
    ) -> None:
        self.unit = unit
        self.options = options
        self.journal = journal
        self.compile_graph = compile_graph
        self.step_optimizer = step_optimizer
        self.watcher = watcher
        self.natively = Natively(Handover(EagerRun(unit), watcher))  # the modules that it calls are still compiled
        self.eagerly = Natively(Handover(EagerRun(unit), None))
        self.name = unit.name
        self.tool: Tool | None = None
        self.runtime: Runtime | None = None
        self.is_repeated = False  # whether it is a block that a deep model calls once for each layer
        self.has_parameters = False  # whether any of its graphs takes a model's
        self.regions: Regions | None = None  # without them, every region is inlined
        self.subject = unit.name  # what guards call the function or module itself
        self.root = self  # of a region's program: the compiled function's
        self.ledger = Ledger(unit)
        self.resting: Resting | None = None  # while it does not pay, and so runs eagerly
        self._reviewed = self.ledger.mark()  # each variant's runs at the last full review
        self._calls_reviewed = 0  # how many calls the next review will judge
        self._start()

    def _start(self) -> None:
        self.lessons = Lessons()
        self.lookout = Lookout()
        self._looked_at: int | None = None  # the number of the last call in which it has looked around
        self._failures: Counter[str] = Counter()  # of each of the graphs' assertions, by message
        self.entry = Point(self, entry_shape())
        self.points = {self.entry.shape: self.entry}
        self._wake()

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
        self._wake()  # so that a cell which runs again leaves compiled code at the same call, and gives the same bits
        if self.regions:
            self.regions.renew()

    def reset(self) -> None:
        self.unit.clear()
        if self.regions:
            self.regions.reset()
        self._start()

    def catch(self, frames: Sequence[Frame], error: BaseException) -> Jump:
        """Go on at the handler of an exception that a native call has raised."""
        machine = Concrete(frames)
        return unwind(machine, error, lambda: self.jump_to(machine.frames))

    def jump_to(self, frames: Sequence[Frame]) -> Jump:
        shape = shape_of(frames)
        return Jump(self.point(shape), tuple(values_of(frames, shape)))

    # --- whether it pays

    def review(self, function: object) -> None:
        """Judge the calls since the last full review. The reviews before the first act only on a large loss."""
        work, calls = self.ledger.since(self._reviewed), self._calls_reviewed
        if is_early := calls < limits.CALLS_BEFORE_REVIEW:
            self.calls_to_review, self._calls_reviewed = calls - 1, 2 * calls
        else:
            self.calls_to_review, self._reviewed = calls - 1, self.ledger.mark()
        if reason := self._why_it_loses(self.name, work, is_early):
            self._rest(function, reason)

    def review_loop(self, head: Point, state: Sequence[object], work: Work) -> None:
        """Judge a loop's latest passes. Its frame is half run, so a change takes effect from the next call."""
        decoded = head.shape[-1].decoded
        is_outermost = len(head.shape) == 2 and self.root is self
        if reason := self._why_it_loses(self.name if is_outermost else decoded.code.co_name, work):
            if is_outermost:
                self._rest(rebuild(head.shape, state)[-1].slots[FUNCTION], reason)
            else:
                self.leave_to_python(decoded.key, Break("limit", reason))

    @property
    def _is_demanded(self) -> bool:
        """Whether the user has asked for the graph itself, whether or not it pays."""
        return bool(self.options.fullgraph or callable(self.options.backend) or self.tool or self.unit.bench)

    def _why_it_loses(self, name: str, work: Work, is_early: bool = False) -> str:
        # Running eagerly would also give up the fused optimizer step, and the modules that its native calls reach.
        gains_elsewhere = (self.watcher and self.watcher.gains()) or any(each.is_update for each in self.unit.graphs)
        return "" if self._is_demanded or gains_elsewhere else policy.for_work(name, work, is_early).reason

    def _rest(self, function: object, reason: str) -> None:
        if not self.resting:
            holds = lambda *state: any(not explain(each, state).differences for each in self.entry.segments)
            self.resting = Resting(holds)
            self._fall_back("limit", reason, self.unit.origin)
        self.resting.note_surroundings(function)

    def look_for_changes(self, *state: object) -> None:
        """After an edit, or with other inputs, a function that was resting starts afresh."""
        with clock_stopped():
            if self.resting and self.resting.has_changed(*state):
                self._wake()

    def _wake(self) -> None:
        self.resting = None
        self._reviewed = self.ledger.mark()
        self._calls_reviewed = min(limits.CALLS_BEFORE_EARLY_REVIEW, limits.CALLS_BEFORE_REVIEW)
        self.calls_to_review = self._calls_reviewed

    # --- a miss

    def extend(self, point: Point, tried: list[Segment], state: tuple[object, ...]) -> Any:
        """No segment applies. Make one and run it, or failing that run the frames as they are."""
        if point is self.entry and self.is_transparent and (watcher := line_watcher()):
            reason = f"the call runs eagerly under a debugger or tracer ({watcher}), which needs each line to run"
            self._fall_back("unsupported", reason, self.unit.origin)
            self.unit.eager_runs += 1
            return Jump(self.eagerly, state)
        try:
            with room_to_compile(), clock_stopped(), _COMPILING.held(), self.unit.timing(), compile_in_progress():
                if point.segments is not tried:  # another thread has been here
                    return Jump(point, state)
                if self._is_a_short_prompt(point, state):
                    self.unit.eager_runs += 1
                    layers = self.regions.slow_layers if self.regions else None
                    return Jump(Natively(Handover(EagerRun(self.unit), layers)), state)
                segment = call_with_room(_detached, partial(self._segment_for, point), state)
        except GraphBreakError as error:
            return Jump(THROW, (error.with_traceback(None),))
        except KeyboardInterrupt as error:  # where it met the compiler means nothing to the user
            return point.interrupt(error.with_traceback(None), state)
        except Exception as error:
            segment = None
            self.report_bug(point, error)
        if segment is not None:
            if (result := segment.run(*state)) is not MISS:
                point.overtaken = 0
                return result
            changes = nearest_miss([segment], state).changes
            point.drop(segment.record)
            point.overtaken += 1
            if point.overtaken <= limits.COMPILES_OVERTAKEN:
                return Jump(point, state)
            self.report_bug(point, AssertionError(f"a new segment refused the values it was made for: {changes}"))
        self.unit.eager_runs += 1
        if point is self.entry:
            return Jump(self.natively, state)
        return Jump(Interpretation(self, rebuild(point.shape, state)), ())

    def _segment_for(self, point: Point, state: Sequence[object]) -> Segment | None:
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
        if miss and miss.is_edit:
            self._note_edit(point)
            point.renew()
        if not self.admits(point, miss):
            return None
        self.root.look_around(state)
        self.journal.add(self.unit)
        self.journal.announce("compiling", self.unit)
        start, outcome = perf_counter(), "interrupted"
        try:
            segment = self._compile(point, state)
            outcome = "compiled"
            if segment and miss and miss.variant and not miss.is_edit:
                segment.record.family = miss.variant.family
            has_graphs = any(each.record.graph for each in (segment, *point.segments) if each)
            if segment and miss and (has_graphs or (miss.is_edit and self.unit.graphs)):
                self.report_recompile(miss, segment, perf_counter() - start)
        finally:
            self.journal.announce(outcome, self.unit)
        if segment:
            point.spent += 1
            point.add(segment)
        return segment

    def _is_a_short_prompt(self, point: Point, state: Sequence[Any]) -> bool:
        """The answer depends on this call alone, so a seeded `generate` gives the same text each time."""
        if point is not self.root.entry or not self.is_transparent or point.is_broken or foreign_mode():
            return False
        if not point.refusals:
            self.lookout.meet(state)
        model = getattr(state[0], "__self__", None) if type(state[0]) is MethodType else state[0]
        if not issubclass(type(model), nn.Module) or self._is_demanded or not (tokens := tokens_of_prompt(state)):
            return False
        decision = policy.for_prompt(self.name, count_weights(model), tokens)
        if decision.action is Action.EAGER_CALL:
            self._fall_back("limit", decision.reason, self.unit.origin)
        return decision.action is Action.EAGER_CALL

    def look_around(self, state: Sequence[object]) -> None:
        if self.is_transparent and self.options.dynamic is None and self._looked_at != self.unit.calls:
            self._looked_at = self.unit.calls
            self.lookout.look_around(state)

    def admits(self, point: Point, miss: Miss | None) -> bool:
        """Whether to compile. If a guard keeps failing, the new segment is to end at the operation that needs it."""
        if miss is None:
            return True
        values, place, known = point.blame(miss), point.place_to_split(miss), self.lessons.native_places
        facts = MissFacts(
            miss.culprit,
            misses=len(values),
            values=len(set(values)),
            variants=point.spent,
            limit=self.options.recompile_limit,
            can_split=len(place) > 1 and place not in known and not self.options.fullgraph,
            is_pinned=bool(miss.pin),
            splits_here=point.splits,
            splits=len(known),
            has_parameters=self.has_parameters,
            function=self.name,
        )
        decision = policy.after_miss(facts)
        if decision.action is Action.SPLIT:
            self.lessons = replace(self.lessons, native_places={**known, place: Break("varying", decision.reason)})
            point.splits += 1
            point.spent -= 1
        elif decision.action is Action.EAGER_FUNCTION:
            self.leave_to_python(place[1][0], Break("limit", decision.reason))
        elif decision.action is Action.EAGER_CALL:
            self._fall_back("budget", decision.reason, miss.origin or self.unit.origin, miss.culprit)
            point.refusals += 1
        return decision.action in (Action.COMPILE, Action.SPLIT)

    def keeps_failing(self, message: str) -> bool:
        """Count a failure of an assertion in a graph. After a few, later traces leave the check to Python."""
        self._failures[message] += 1
        if self._failures[message] >= limits.FAILURES_OF_A_CHECK:
            self.lessons = replace(self.lessons, failed_checks=self.lessons.failed_checks | {message})
        return message in self.lessons.failed_checks

    def leave_to_python(self, code: bytes, cause: Break) -> None:
        """Call this code natively from now on. Frames of it that are running keep their points, and finish."""
        if code not in self.lessons.native_code:
            self.lessons = replace(self.lessons, native_code={**self.lessons.native_code, code: cause})
            for point in self.points.values():
                if all(frame.code != code for frame in point.shape):
                    point.forget()
            self._fall_back("limit", cause.reason, self.unit.origin)

    def _compile(self, point: Point, state: Sequence[object]) -> Segment | None:
        start = perf_counter()
        if not (traced := self._trace(point, state)):
            return None
        draft, stop = traced
        try:
            return self._finish(point, draft, stop, perf_counter() - start)
        finally:
            draft.tracer.outside.release()

    def _trace(self, point: Point, state: Sequence[object]) -> tuple[Draft, Stop] | None:
        plan, point.history.forecast = Restart(), self.root.lookout.forecast
        while True:
            tracer = Tracer(point.history, self.lessons, self.options, self.unit.origin, plan, self.tool)
            tracer.calls_regions = self.regions is not None and not (self.tool and self.tool.inlines_regions)
            tracer.outside.lifetimes.is_on = self.is_transparent
            if point is self.entry and self.is_transparent:
                _guard_against_debuggers(tracer)
            try:
                stop = tracer.trace(point.shape, state, self.subject)
                is_fault = stop.cause and stop.cause.kind != "raises" and not KINDS[stop.cause.kind].is_boundary
                if self.options.fullgraph and stop.cause and is_fault:
                    self.report_break(self._record_of(stop.cause, tracer.origin))  # before a later restart hides it
                return Draft(tracer, stop), stop
            except Restart as restart:
                tracer.outside.release()
                self.lessons = tracer.lessons
                if tracer.given_up and restart.cause:
                    self.leave_to_python(tracer.given_up, restart.cause)
                    return None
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
            for position in draft.varying:
                after.history.expect_change(parameter(position).key)
            is_watched = stop.is_at_loop and not self.options.fullgraph
            links["next_point"] = LoopHead(after, cause) if is_watched else after
        if stop.call and cause:
            call = NativeCall(point, record, draft.shape, after, cause)
            links["call_natively"] = call
            if isinstance(stop.cause, RegionBreak):
                assert self.regions
                links["call_natively"] = self.regions.call_site(stop.cause, call)
        if draft.recording.graph is not None:
            record.graph = GraphRecord(self._graph_name(), draft.recording.ops, record.origin)
            if point.segments and (latest := point.segments[0].record.graph):
                record.graph.forerunner = weakref.ref(latest)
            self.has_parameters |= draft.recording.has_parameters
            record.graph.phases["capture"], record.graph.region = seconds, self.entry.shape[0].module
            links["graph"] = self._compile_graph(draft.recording, record.graph, record)
            links["redo"] = Redo(point, record, draft.recording.can_raise)
            links["uncompiled"] = UnderCheckpoint(point, record.graph)
        if point.reached_by and not point.reached_by.is_boundary:
            links["point"] = point
        runtime = self.root.runtime if record.graph and record.graph.backend in ("auto", "cpu") else None
        is_among_regions = self.root is not self or (point.reached_by and point.reached_by.kind == "region")
        if runtime and record.graph and is_among_regions:
            links["postponed"] = postponed(links["graph"], draft.recording, record.graph, runtime)
        recall = runtime.load_recall if runtime else None
        segment = draft.finish(record, partial(self.follow_code, point, record), recall, **links)
        for region in draft.tracer.inlined_regions:
            self.unit.add_region(replace(region, variant=record))
        self.unit.add_variant(record)
        self.ledger.enter(record, work_of(draft, len(segment.steps), bool(stop.call)))
        return segment

    def _graph_name(self) -> str:
        count = self.unit.graphs_compiled
        return f"{self.name}#{count + 1}" if count else self.name

    def _compile_graph(self, recording: Recording, record: GraphRecord, variant: VariantRecord) -> Callable[..., Any]:
        assert recording.graph is not None
        has_fallen_back = False
        try:
            with warnings.catch_warnings(action="ignore"):  # the segment repeats those that eager would give
                compiled = self.compile_graph(recording.captured(self.is_repeated), self.options, record)
            recording.findings.note_conditions(of_an_operator=True)
            if recording.findings.needed_in_python():
                raise Unsupported("the compiled code would hold for only some values of a size that depends on data")
        except Unsupported as error:
            self._fall_back("unsupported", screened(str(error)), record.origin, rests_on=(variant,))
            compiled, has_fallen_back = recording.graph.forward, True
        # Our own back ends write to no input until nothing can raise. A graph that runs as it stands may.
        runs_as_recorded = callable(self.options.backend) or getattr(compiled, "__self__", compiled) is recording.graph
        if runs_as_recorded and recording.can_raise and recording.written:
            compiled = undoing_writes(compiled, recording.written)
        if has_fallen_back:
            compiled = charged_as_eager(compiled, self.unit)
        return never_stopped(compiled) if runs_as_recorded else compiled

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
        hint = cause.advice(self.options.fullgraph)
        return BreakRecord(cause.kind, origin, cause.reason, hint, kind.is_boundary, callee=cause.subject)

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
        origin = miss.origin if miss.origin and not miss.is_edit else made.origin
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
        """Record that code runs eagerly. Returns False if the report already says so."""
        for each in self.unit.fallbacks:
            is_elsewhere = rests_on and each.rests_on and rests_on != each.rests_on
            if each.reason == reason and not is_elsewhere and self.unit.history.holds(each):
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


def _detached(function: Callable[[Sequence[object]], Segment | None], state: Sequence[object]) -> Segment | None:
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
    checklist.guard(kinds.ABSENCE, "not {0}()", sources, text, "none", show=lambda find: find(), is_routine=True)


def _caller(unit: Unit) -> Origin | None:
    """The user's line that called the compiled function. Below that call, a region is called from their code too."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_qualname == "_entry.<locals>.compiled" and frame.f_locals["unit"] is unit):
        frame = frame.f_back
    while frame and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Origin(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname)
