"""The tracer runs code from a resume point on stand-in values, and gives a graph, guards, effects and a `Stop`.

For `y = x * 2; print(k); return y`, the first trace records `x * 2`, guards `x` and `print`, and stops before the call.

A trace changes nothing outside itself. So when it learns that it should have stopped earlier, it raises `Restart`, and
is simply run again. A *step* is a call made by a frame that could be resumed, and steps repeat exactly in a new run.
"""

from __future__ import annotations

import itertools
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from jitnb.ambient import close_dual_level
from jitnb.capture import advice, limits, policy
from jitnb.capture.breaks import KINDS, Break, Hint, RegionBreak, Restart, native
from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import DONE, EMPTY, FUNCTION, Op, content_key
from jitnb.capture.bytecode.machine import Machine, Raised
from jitnb.capture.handlers import calls, iteration
from jitnb.capture.handlers.table import DECLINE
from jitnb.capture.ownership import is_our_file, is_transform
from jitnb.capture.policy import Action
from jitnb.capture.tracing.frames import (
    Loop,
    Shape,
    TracedFrame,
    current_code,
    enter,
    origin_of,
    parameters_for,
    rebuild,
)
from jitnb.capture.tracing.lessons import Lessons
from jitnb.capture.tracing.lifetimes import objects_made_in
from jitnb.capture.tracing.outside import Outside
from jitnb.capture.tracing.storage import Table
from jitnb.capture.tracing.tools import Tool
from jitnb.capture.tracing.values import Generator, Lazy, Number, Object, Traced, is_tensor
from jitnb.journal.origin import Origin
from jitnb.journal.units import RegionRecord
from jitnb.options import Options
from jitnb.recording import InputHistory, is_handled
from jitnb.recording.guards import Place
from jitnb.recording.sources import Path, Source
from jitnb.recording.tensor_guards import path_of

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

GeneratorContextManager: Any = type(contextmanager(lambda: iter(()))())


@dataclass
class Stop(Exception):
    """How a trace ended: with no frames left and a `result`, before a `call`, at the head of a loop, or else after an
    instruction that dropped an object with a finalizer."""

    result: Any = None
    call: Call | None = None
    cause: Break | None = None
    is_at_loop: bool = False

    @property
    def values(self) -> list[Any]:
        """Those that are in no frame."""
        return [self.call[0], *self.call[1], *self.call[2].values()] if self.call else [self.result]


class Tracer(Machine):
    frames: list[TracedFrame]

    def __init__(
        self,
        history: InputHistory,
        lessons: Lessons,
        options: Options,
        home: Origin,
        plan: Restart,
        tool: Tool | None = None,
    ) -> None:
        self.lessons = lessons
        self.options = options
        self.home = home  # the origin of whatever has no line of its own
        self.plan = plan
        self.tool = tool
        self.outside = Outside(history, options.dynamic, lambda: (self.origin, self.place), tool)
        self.recorder = self.outside.recorder
        self.resolve, self.concrete = self.outside.resolve, self.outside.concrete
        self.frames = []
        self.parameters: list[Source] = []
        self.live_values: list[Lazy] = []  # of a resumed call
        self.generators: list[Generator] = []
        self.before_stop: list[Callable[[list[Any]], None]] = []  # given the result and the operands of the call
        self.memo: dict[Any, Any] = {}  # what handlers have worked out about constants
        self.calls_regions = False
        self.inlined_regions: list[RegionRecord] = []  # for the report
        self.module_classes: dict[str, str] = {}  # for the report too, by path
        self.start: Origin | None = None  # the line at which the trace begins
        self.has_asked_if_compiled = False  # the user's own code has
        self.pins: dict[Path, Place] = {}  # for each varying size or number: where its exact value was needed
        self.unrolled: set[Place] = set()  # the steps that take an item at a constant index
        self.step = 0
        self.calls = 0  # that have been interpreted, steps or not
        self.given_up: bytes | None = (
            None  # the code of a frame that was half run already, and is better left to Python
        )
        self._stopped_by: Break | None = None
        self._resumable: int | None = None  # while a handler runs frames of its own: how many lie under those
        self._located: tuple[int, Origin, Place] | None = None

    def trace(self, shape: Shape, state: Sequence[object], name: str) -> Stop:
        try:
            return self._trace(shape, state, name)
        finally:
            close_dual_level()

    def _trace(self, shape: Shape, state: Sequence[object], name: str) -> Stop:
        self._load(shape, state, name)
        self.start = origin_of(self.frames)
        try:
            stop = Stop(self.run())
        except Stop as caught:
            stop = replace(caught)  # with no traceback, which would hold the state
        self.leave_inspected_data(with_unused=True)
        self._stopped_by = stop.cause
        self._leave_inspected_draw()
        for check in self.before_stop:
            check(stop.values)
        for generator in self.generators:
            if iteration.runs_code_when_closed(generator):  # as CPython would do on dropping it
                raise self.restart_for(generator)
        if self.tool and self.tool.on_stop:
            self.tool.on_stop(self, stop)
        return stop

    def _load(self, shape: Shape, state: Sequence[object], name: str) -> None:
        self.parameters = parameters_for(shape, state)
        values = [self.outside.lazy(*pair) for pair in zip(state, self.parameters)]
        self.frames += rebuild(shape, values)
        for frame in self.frames:
            frame.decoded = current_code(frame.decoded, getattr(frame.slots[FUNCTION], "real", None))
        top = self.frames[-1]
        if top.decoded.code is enter.__code__ and top.position == 0:
            function, args, kwargs = top.slots[:3]
            function.source.name = name
            # The compiled function made this tuple and this dictionary, so their types need no guard.
            args.known, args.is_known = tuple(self.outside.read_sequence(args.real, args.source)), True
            kwargs.known, kwargs.is_known = self.outside.object(kwargs.real, kwargs.source, is_type_known=True), True
            return
        self.live_values = values
        self.outside.lifetimes.watch(state)
        if top.stack and top.stack[-1] is not EMPTY and type(top.stack[-1].real) is float:
            self.outside.expect_change(top.stack[-1].source)  # what `item()`, a clock or `random()` gave

    # --- where we are

    @property
    def origin(self) -> Origin:
        return self._locate()[1]

    @property
    def place(self) -> Place:
        return self._locate()[2]

    @property
    def is_in_handler(self) -> bool:
        """Whether the running frame is one that `invoke` runs to its end, and so is never resumed."""
        return self._resumable is not None

    def _locate(self) -> tuple[int, Origin, Place]:
        if self._located is None or self._located[0] != self.calls:
            place = tuple((each.decoded.key, each.position) for each in self.frames[: self._resumable])
            self._located = self.calls, origin_of(self.frames) or self.home, place
        return self._located

    # --- what handlers use

    def call(self, function: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
        """The result of a call, or a frame for the machine to run. A handler may return either."""
        return calls.dispatch(self, function, args, kwargs)

    def invoke(self, function: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
        """The result of a call, interpreted to the end. A break inside makes the whole of the current step native."""
        return self.finish(calls.dispatch(self, function, args, kwargs))

    def finish(self, result: Traced) -> Any:
        """Run `result`, if it is a frame, until it returns or yields."""
        if type(result) is not TracedFrame:
            return result
        floor, resumable = len(self.frames), self._resumable
        self._resumable = floor if resumable is None else resumable
        self.outside.changes += 1
        self.frames.append(result)
        try:
            return self.run(floor)
        finally:
            del self.frames[floor:]
            self._resumable, self._located = resumable, None

    @contextmanager
    def watching_effects(self, allows_undone: bool = False) -> Iterator[Callable[[], bool]]:
        """Yields a function that tells whether anything older than the block has been written to.

        With `allows_undone`, a library may set an entry and put it back, as it does with a context variable.
        """
        outside = self.outside
        originals: dict[tuple[Table, Any], Any] = {}

        def keep_original(table: Table, key: Traced) -> bool:
            originals.setdefault((table, key), table.entries[key])
            return not self.frames[-1].is_users

        def has_effects() -> bool:
            pairs = ((table.entries.get(key, EMPTY), original) for (table, key), original in originals.items())
            return outside.oldest_write < start or any(_known(now) is not _known(then) for now, then in pairs)

        outside.changes += 1
        start, earlier, listener = outside.changes, outside.oldest_write, outside.on_overwrite
        outside.oldest_write, outside.on_overwrite = start, keep_original if allows_undone else None
        try:
            yield has_effects
        finally:
            outside.oldest_write, outside.on_overwrite = min(earlier, outside.oldest_write), listener

    @property
    def can_pause(self) -> bool:
        """Whether the call that is being traced is made by a frame that could be resumed."""
        return self._resumable is None and len(self.frames) > 1

    def restart_for(self, generator: Generator) -> Restart:
        frame, known = generator.frame, self.lessons.native_code
        if isinstance(region := self._stopped_by, RegionBreak):
            if region.is_one_of_many and frame.decoded.key not in known and self._is_librarys_with_block(generator):
                # Python enters and leaves the block, which then lies round the graphs and in none of them.
                self.lessons = replace(self.lessons, native_code={**known, frame.decoded.key: Break("region")})
            else:  # not worth a break, in this pass of a loop or any other
                self.lessons = replace(self.lessons, inlined_regions=self.lessons.inlined_regions | {region.site[0]})
            return Restart()
        lazy = native("makes an iterator that outlives the graph", KINDS["live_generator"].hint)
        cause = Break("live_generator", frame.decoded.code.co_name) if frame.is_users else lazy
        return Restart(frame.born, cause)

    def _is_librarys_with_block(self, generator: Generator) -> bool:
        """Whether `contextlib.contextmanager` has made it into one that is open. `fullgraph` leaves none to Python."""
        made = objects_made_in(each for frame in self.frames for each in frame.stack)
        blocks = (each.attributes for each in made if each.kind is GeneratorContextManager and each.attributes)
        is_block = any(each.entries.get("gen") is generator for each in blocks)
        return is_block and not (generator.frame.is_users or self.options.fullgraph)

    def _is_in_block_round_regions(self) -> bool:
        """Whether the running frame is the `__enter__` or `__exit__` of such a block, which was left to Python."""
        frame = self.frames[-1]
        manager = frame.slots[0].real if type(frame.slots[0]) in (Lazy, Object) else None
        if type(manager) is not GeneratorContextManager or frame.is_users:
            return False
        code = getattr(vars(manager).get("gen"), "gi_code", None)
        cause = code and self.lessons.native_code.get(content_key(code))
        return bool(cause and cause.kind == "region")

    # --- the machine's questions

    def perform(self, function: Traced, args: Any, kwargs: dict[str, Traced]) -> Any:
        self.calls += 1
        if self.tool and (
            handler := self.tool.handler_for(callee := function.real if type(function) is Lazy else function)
        ):
            result = handler(self, callee, args, kwargs)
            if result is not DECLINE:
                return result
        if not self.calls % 1000:
            frame = self.frames[min(1, len(self.frames) - 1)]
            decision = policy.for_trace(frame.decoded.code.co_name, self.calls, self.recorder.ops)
            if decision.action is Action.EAGER_FUNCTION:
                raise self._give_up(frame, decision.reason)
        if self._resumable is not None:
            return calls.dispatch_within_step(self, function, args, kwargs)
        self._leave_inspected_draw()
        self.leave_inspected_data()
        self.step += 1
        call = function, args, kwargs
        if self.step == self.plan.step:
            calls.guard_callee(self, *call)
            raise self._stop(call, self.plan.cause)
        before = self.outside.changes, self.recorder.ops
        try:
            operands = self._outside_operands(function, args)
            decision = policy.for_operator(before[1], operands)
            if decision.action is Action.SPLIT:
                hint = Hint.USE_A_TENSOR if operands > limits.OPERANDS else ""
                raise Stop(call=call, cause=Break("limit", decision.reason, hint=hint))
            if self.lessons.native_places and (known := self.lessons.native_places.get(self.place)):
                self._give_way(call, known)
            return self._dispatch_noting_pins(call)
        except Break as caught:
            self.leave_inspected_data()
            cause, caught.__context__ = caught.with_traceback(None), None
        except Raised as raised:
            first = raised.error.memo.setdefault("step", self.step) if type(raised.error) is Object else self.step
            if any(each.instruction.handler for each in self.frames):
                raise
            # Nothing catches it. Let Python raise it, from the line that first did.
            cause = Break("raises")
            if first != self.step:
                raise Restart(first, cause) from None
        cause.subject = cause.subject or calls.name_of(self, *call)
        if cause.kind in ("tensor_value", "tensor_branch") and (kind := _kind_of_branch(self.frames[-1])):
            cause = Break(kind)
        if cause.kind == "outside_iterator" and self._is_in_block_round_regions():
            cause = Break("region", cause.subject)
            if self.frames[-1].born is not None:
                raise Restart(self.frames[-1].born, cause)
        if cause.kind != "region" and (library := self._library_call_around(cause)):
            if cause.kind in ("tensor_branch", "assertion") and not is_our_file(
                self.frames[-1].decoded.code.co_filename
            ):
                cause = Break("library_check")
            elif is_transform(library.decoded.code):
                cause = Break("transform")
            raise Restart(library.born, self._fitted(cause).of_outer_call())
        cause = self._fitted(cause)
        if cause.kind != "raises" and not self.options.fullgraph and (inner := self._call_of_itself()):
            name, most = inner.decoded.code.co_name, limits.RECURSION_WITH_BREAKS
            reason = f"{name} is recursive and does not fit one graph, so Python makes its calls over {most} deep"
            raise Restart(inner.born, Break("limit", reason))
        if before != (self.outside.changes, self.recorder.ops):
            raise Restart(self.step, cause)
        raise self._stop(call, cause)

    def _outside_operands(self, function: Traced, args: Sequence[Traced]) -> int:
        """How many tensors from outside an operator such as `torch.stack` is given, in a list or one by one."""
        if function is primitives.call_spread:
            function, args = args[1] if args[0] is EMPTY else args[0], _unguarded_items(args[2])
        callee = function.real if type(function) is Lazy else function
        if type(callee) is not types.BuiltinFunctionType or callee is len or not args:
            return 0
        items = _unguarded_items(args[0]) or args
        if len(items) <= limits.OPERANDS or not is_handled(callee) or self.options.fullgraph or self.tool:
            return 0
        reals = (each.real if type(each) is Lazy else each for each in items if not is_tensor(each))
        return sum(issubclass(type(each), torch.Tensor) for each in reals)

    def _cut_loops(self, heads: Sequence[tuple[bytes, int]], cause: Break | None) -> Restart:
        self.lessons = replace(self.lessons, cut_loops={**self.lessons.cut_loops, **dict.fromkeys(heads, cause)})
        return Restart()

    def _fitted(self, cause: Break) -> Break:
        return advice.fitted(cause, [each.decoded.code.co_filename for each in self.frames])

    def _give_way(self, call: Call, cause: Break) -> None:
        """This step's guards keep failing, so it is to be native. If it advances a loop, the loop is cut instead."""
        frame = self.frames[-1]
        head = frame.position - 2
        if call[0] is not next or head not in frame.loops or frame.loops[head].is_over_layers:
            raise self._stop(call, cause)
        if (frame.decoded.key, head) not in self.lessons.cut_loops:
            raise self._cut_loops([(frame.decoded.key, head)], cause)

    def _dispatch_noting_pins(self, call: Call) -> Any:
        symbols = self.recorder.symbols
        conditions = len(symbols.env.guards)
        result = calls.dispatch(self, *call)
        if len(symbols.env.guards) > conditions:
            self.pins.update(dict.fromkeys(map(path_of, symbols.pinned_since(conditions)), self.place))
        return result

    def _leave_inspected_draw(self) -> None:
        """A guard on a random number would fail at random, so the draw is a break after all."""
        if step := self.outside.checklist.inspected_draw:
            raise Restart(step, native("draws a random number whose exact value the code needs"))

    def leave_inspected_data(self, with_unused: bool = False) -> None:
        """Python needs a size or number that the graph was to find in data, so finding it is a break after all."""
        if self.recorder.findings and (places := self.recorder.findings.needed_in_python(with_unused)):
            self.lessons = replace(self.lessons, data_breaks=self.lessons.data_breaks | places)
            raise Restart

    def _library_call_around(self, cause: Break) -> TracedFrame | None:
        """The outermost frame of a library that is better called natively than resumed in its middle."""
        found, is_boundary = None, KINDS[cause.kind].is_boundary
        most = limits.OPERATORS_LEFT_AT_A_BOUNDARY if is_boundary else limits.OPERATORS_LEFT_TO_A_LIBRARY
        for frame in reversed(self.frames):
            if frame.is_users or frame.is_forward or frame.born is None:
                break
            if self.recorder.ops - frame.ops_before > most:
                break
            if cause.kind == "raises" and not is_our_file(frame.decoded.code.co_filename):
                break  # stay where the guards that led to the exception are kept
            found = frame
        return found

    def _call_of_itself(self) -> TracedFrame | None:
        """The first frame of a recursion that is too deep to be resumed. Modules that hold their like do not count."""
        counts: Counter[tuple[int, str]] = Counter()
        for frame in self.frames:
            function = frame.slots[FUNCTION]
            key = id(getattr(function, "real", None) or function), frame.module
            counts[key] += frame.is_users
            if counts[key] > limits.RECURSION_WITH_BREAKS and frame.born is not None:
                return frame
        return None

    def _stop(self, call: Call, cause: Break | None) -> Stop:
        assert cause
        if cause.kind in ("native_call", "outside_iterator") and _feeds_a_loop(self.frames):
            cause = Break("outside_iterator", "the loop")
        cause.subject = cause.subject or calls.name_of(self, *call)
        may_be_inlined = cause.kind == "region" and not all(each.is_finished for each in self.generators)
        if (
            cause.kind != "raises"
            and not may_be_inlined
            and (not self.options.fullgraph or KINDS[cause.kind].is_boundary)
        ):
            heads = [
                (frame.decoded.key, head)
                for frame in self.frames
                for head, loop in frame.open_loops()
                if not loop.is_over_layers and (frame.decoded.key, head) not in self.lessons.cut_loops
            ]
            if heads:  # or else the passes before and after the break would be unrolled into every segment
                raise self._cut_loops(heads, None)
        return Stop(call=call, cause=cause)

    def decide(self, condition: Traced) -> bool:
        return condition if type(condition) is bool else self.concrete(condition)

    def items_of(self, values: Traced) -> Any:
        return self.resolve(values)

    def note_instruction(self, frame: TracedFrame) -> None:
        if self.tool and self.tool.on_instruction:
            self.tool.on_instruction(self, frame)
        lifetimes = self.outside.lifetimes
        if lifetimes.held and self.can_pause and lifetimes.has_dropped_one(self.frames):
            raise Stop

    def leave(self, frame: TracedFrame, error: Any) -> None:
        """Only a real traceback can keep the frame's variables for as long as the exception lives."""
        if not self.is_in_handler and self.outside.lifetimes.is_needed(tuple(frame.slots)):
            raise Restart(error.memo["step"], Break("raises"))

    def note_store(self, frame: TracedFrame, slot: int) -> None:
        if frame.is_users and slot >= 0:
            self.name(frame.slots[slot], frame.decoded.names[slot])

    def name(self, value: Traced, variable: str) -> None:
        """A value with no name yet takes that of the variable that it is assigned to."""
        if is_tensor(value):
            self.recorder.name_result(value, variable)
        elif (type(value) is Lazy or type(value) is Number) and value.source.is_unnamed:
            value.source.name, value.source.is_unnamed, value.inputs = variable, False, ()

    def reach_loop(self, frame: TracedFrame) -> None:
        head, end = frame.position, frame.instruction.arg
        frame.loops = {at: loop for at, loop in frame.loops.items() if not head < at <= end}
        if head not in frame.loops:
            length, layers = iteration.survey(frame.stack[-1]) if frame.stack else (None, ())
            frame.loops[head] = Loop(0, self.recorder.ops, length, layers)
        loop, key = frame.loops[head], (frame.decoded.key, head)
        loop.passes += 1
        if loop.is_over_layers:
            return
        self.leave_inspected_data(with_unused=loop.passes > 1)
        if key in self.lessons.cut_loops and self._resumable is None and (self.step or loop.passes > 1):
            raise Stop(cause=self.lessons.cut_loops[key], is_at_loop=True)
        if loop.passes > limits.PASSES_ALWAYS_UNROLLED:
            self._check_unrolling(frame, loop, key)

    def _check_unrolling(self, frame: TracedFrame, loop: Loop, key: tuple[bytes, int]) -> None:
        ops_per_pass = (self.recorder.ops - loop.ops_before) / (loop.passes - 1)
        passes, name = max(loop.passes, loop.length or 0), frame.decoded.code.co_name
        decision = policy.for_loop(name, passes, ops_per_pass, self._resumable is None, self.options.fullgraph)
        if decision.action is Action.SPLIT:
            raise self._cut_loops([key], self._fitted(Break("long_loop")))
        if decision.action is Action.EAGER_FUNCTION:
            raise self._give_up(frame, decision.reason)

    def _give_up(self, frame: TracedFrame, reason: str) -> Restart:
        """Make the call that started the frame native."""
        self.leave_inspected_data(with_unused=True)
        is_in_handler = self._resumable is not None and frame in self.frames[self._resumable :]
        if frame.born is None and not is_in_handler:
            self.given_up = frame.decoded.key
        hint = "" if frame.is_users else Hint.LIBRARY
        return Restart(self.step if is_in_handler else frame.born, Break("limit", reason, hint=hint))


def _kind_of_branch(frame: TracedFrame) -> str | None:
    """The kind of break, if the result of the frame's call is only compared and branched on: `if x.item() > 0`."""
    for position in range(frame.position + 1, frame.position + 8):
        op, arg, _, _ = frame.decoded.instructions[position]
        if op in (Op.JUMP_IF_TRUE, Op.JUMP_IF_FALSE):
            return "tensor_branch" if frame.decoded.outcome_that_goes_on(position) is None else "assertion"
        if op not in (Op.CONST, Op.LOAD, Op.PEEK, Op.APPLY) or (op is Op.APPLY and arg[0] is iter):
            break
    return None


def _feeds_a_loop(frames: list[TracedFrame]) -> bool:
    """Whether the call advances a `for` statement, or helps to make what it walks: `enumerate(tqdm(data))`."""
    frame = next((each for each in reversed(frames) if not is_our_file(each.decoded.code.co_filename)), frames[-1])
    instructions = frame.decoded.instructions
    if frame.instruction.op is Op.APPLY and frame.instruction.arg == (next, 1, (DONE,)):
        return True
    for step, following in itertools.pairwise(instructions[frame.position :]):
        if step.op not in (Op.CONST, Op.LOAD, Op.PEEK, Op.COPY, Op.SWAP, Op.APPLY, Op.CALL):
            break
        if step.op is Op.APPLY and step.arg[0] is iter and following.op is Op.LOOP:
            return True
    return False


def _unguarded_items(value: Any) -> Sequence[Any]:
    """What a list or tuple holds now, real or traced. Nothing, for any other value."""
    if type(value) is Object and value.kind is list and value.real is None:
        return value.items.contents()
    real = value.real if type(value) is Lazy or type(value) is Object else value
    return real if type(real) in (list, tuple) else ()


def _known(value: Traced) -> Any:
    """What a value stands for, as far as that takes no new guard."""
    return value.known if type(value) is Lazy and value.is_known else value
