"""Turns a trace into a *segment*: one Python function that checks the guards, runs the graph, replays the effects,
rebuilds the live values, and says what comes next. A warm call runs that function and interprets nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from jitnb.ambient import RandomState
from jitnb.autograd.checkpoints import CheckpointedCall
from jitnb.capture import limits
from jitnb.capture.bytecode.instructions import EMPTY, content_key
from jitnb.capture.running import words
from jitnb.capture.running.jumps import MISS, RELEASE, Jump
from jitnb.capture.running.postponing import publishes
from jitnb.capture.running.rebuilding import Names, Rebuilder
from jitnb.capture.running.seals import Check, Recall, Sealer
from jitnb.capture.tracing.frames import is_live, shape_of, values_of
from jitnb.capture.tracing.storage import Table, without_dead_stores
from jitnb.capture.tracing.tracer import Stop, Tracer
from jitnb.journal.clock import running_time
from jitnb.journal.timesheet import charge_to_break
from jitnb.journal.units import GuardRecord, VariantRecord
from jitnb.recording import Guards
from jitnb.recording.guards import Guard
from jitnb.recording.sources import Source


class Segment:
    """What is kept of a trace. It holds none of the user's objects."""

    def __init__(self, draft: Draft, guards: Guards, record: VariantRecord, moved: Callable[..., None]) -> None:
        self.record = record
        self.names = draft.names
        self.steps = [*draft.steps, *guards.checks]
        self.parameters = [each.template for each in draft.tracer.parameters]
        self.inputs = [value.source for value in draft.tracer.outside.inputs.values()]
        self.pins, self.unrolled = draft.tracer.pins, draft.tracer.unrolled
        self._moved = moved
        self._replaced: dict[str, Any] = {}
        namespace = self.names.namespace
        self._moves: dict[str, tuple[CodeType, CodeType]] = {}  # code that the records point to, and its successor
        namespace.update(MISS=MISS, Jump=Jump, adopt=self._adopt, variant=record)
        namespace.update(has_moved=self._moves, follow_moves=self._follow_moves)
        exec(compile(record.source, f"{__file__}:segment", "exec"), namespace)
        self.run: Callable[..., Any] = namespace["segment"]
        # The further arguments with which `run` reads no tensor's values, if there are any. See `postponing.py`.
        graph = namespace.get("postponed")
        self.postponing: tuple[object, ...] | None = None
        if not (draft.may_run_a_finalizer or publishes(draft.tracer.outside)) and (graph or not record.graph):
            self.postponing = (graph,) if graph else ()

    def _adopt(self, name: str, code: CodeType) -> bool:
        """Accept a function that has been defined again with the same content, and expect it from now on."""
        namespace = self.names.namespace
        old = namespace[name]
        if any(each is code for each in self._replaced.get(name, ())):  # both definitions are still in use
            return True
        if content_key(old) != content_key(code):
            return False
        self._replaced[name] = [old, *self._replaced.get(name, ())[:3]]
        pairs = list(_nested_code(old, code))
        for key, value in list(namespace.items()):
            namespace[key] = next((new for before, new in pairs if before is value), value)
        self._moves[name] = self._moves.get(name, (old,))[0], code
        return True

    def _follow_moves(self) -> None:
        """Wait for all guards to hold: after an edit, each earlier version adopts the cell's code and then misses."""
        pairs = [pair for old, new in self._moves.values() for pair in _nested_code(old, new)]
        self._moves.clear()
        self._moved(pairs)


def _nested_code(old: CodeType, new: CodeType) -> Any:
    yield old, new
    for before, after in zip(old.co_consts, new.co_consts):
        if isinstance(before, CodeType):
            yield from _nested_code(before, after)


class Draft:
    """A segment whose graph is still to be compiled. Making one may raise `Restart`."""

    def __init__(self, tracer: Tracer, stop: Stop) -> None:
        self.tracer = tracer
        self.names = Names()
        self.rebuilder = rebuilder = Rebuilder(tracer, self.names)
        spell = lambda each: each.template.format(*["" if x is EMPTY else rebuilder.spell(x) for x in each.operands])
        self.effects = list(map(spell, without_dead_stores(tracer.outside.effects)))
        self.early_effects = list(map(spell, tracer.outside.early_effects))
        self.shape = shape_of(tracer.frames)
        self.last_line = self._spell_ending(stop)
        state = values_of(tracer.frames, self.shape)
        self.varying = [index for index, each in enumerate(state) if tracer.outside.is_varying(each)]
        tracer.recorder.findings.note_need(rebuilder.symbols.values())
        tracer.leave_inspected_data()
        tracer.outside.guard_distinctness()
        self.steps = tracer.outside.checklist.steps
        self.recording = tracer.recorder.finish(list(rebuilder.outputs.values()))

    def _spell_ending(self, stop: Stop) -> str:
        tracer, lifetimes = self.tracer, self.tracer.outside.lifetimes
        ending = self._spell_jump(stop) if tracer.frames else self.rebuilder.spell(stop.result)
        survivors = [*stop.values, *values_of(tracer.frames, self.shape)]
        lifetimes.guard_dropped(tracer.live_values, survivors)
        self.may_run_a_finalizer = lifetimes.may_release_one(survivors)
        if len(dying := lifetimes.dying(survivors)) > 1:
            in_order = ", ".join(map(self.names.of, reversed(dying)))
            ending = f"Jump({self.names.bind(RELEASE, 'release')}, ({ending}, {in_order}))"
        return f"return {ending}"

    def _spell_jump(self, stop: Stop) -> str:
        spell, frames, outside = self.rebuilder.spell, self.tracer.frames, self.tracer.outside
        if stop.call:
            callee, args, kwargs = stop.call
            self.rebuilder.hand_over_generators(stop.call)
            operands = f"{spell(callee)}, {self.rebuilder.spell_tuple(args)}, {self.rebuilder.spell_dict(kwargs)}"
        dead = [(frame, slot) for frame in frames for slot in range(len(frame.slots)) if not is_live(frame, slot)]
        held = [frame.slots[slot] for frame, slot in dead]
        for frame, slot in dead:
            frame.slots[slot] = None
        self.rebuilder.spell_tuple(values_of(frames, self.shape))
        # A dead variable keeps its object alive, as it would in Python, unless the object need never be made.
        for (frame, slot), value in zip(dead, held):
            if outside.origin_of(value) or self.rebuilder.has_made(value) or outside.lifetimes.is_needed(value):
                frame.slots[slot] = value
        state = self.rebuilder.spell_tuple(values_of(frames, self.shape))
        return f"Jump(call_natively, ({operands}, {state}))" if stop.call else f"Jump(next_point, {state})"

    def finish(
        self, record: VariantRecord, moved: Callable[..., None], recall: Callable[[], Recall] | None, **links: object
    ) -> Segment:
        """`links` are globals: `graph`, `postponed`, `redo`, `uncompiled`, `point`, `next_point`, `call_natively`."""
        names, recorder, inputs = self.names, self.tracer.recorder, self.tracer.outside.inputs
        spell = lambda key: names.of(inputs[key].source)
        guards = recorder.guards(spell, names.bind)
        live = [each.template for each in self.tracer.parameters]
        parameters = "".join(f"{each}, " for each in live)
        written = {each.source for each in self.tracer.outside.storage if each.writes}
        checks = [_check_of(step, names, written) for step in self.steps]
        for condition in guards.conditions:
            tensor = guards.of_metadata.get(condition, "")
            checks.append(Check(f"if not ({condition}): return MISS", words.of_tensor if tensor else None, (tensor,)))
        before, body = [], []
        if "point" in links:  # Python's own work on the break's result, such as NumPy's, is among these checks
            now, charge = names.bind(running_time, "now"), names.bind(charge_to_break, "charge")
            before, body = [f"resumed = {now}()"], [f"{charge}(point.reached_by, resumed)"]
        if self.recording.ends_in_effect:
            stops_early = names.bind(CheckpointedCall.stops_early, "in_checkpoint")
            body += [f"if {stops_early}(): return Jump(uncompiled, ({parameters}))"]
        body += ["variant.hits += 1", "if has_moved: follow_moves()", *self.early_effects]
        if self.recording.graph is not None:
            draws = self.recording.draws_random
            targets = "".join(f"{name}, " for name in self.rebuilder.outputs)
            body += [f"random_state = {names.bind(RandomState.save, 'save')}()"] * draws
            body += ["try:", f"    {targets and targets + '= '}graph({', '.join(guards.arguments)})"]
            state = f"(error, {'random_state' if draws else None}, {parameters})"
            body += ["except BaseException as error:", f"    return Jump(redo, {state})"]
        body += guards.epilogue
        body += [
            f"{name} = {recorder.source(each, spell, names.bind)}" for name, each in self.rebuilder.symbols.items()
        ]
        body += [*self.rebuilder.lines, *self.effects, self.last_line]
        live += ["graph"] * bool(links.get("postponed"))
        write, lines = partial(_source, live, before, body), [each.line for each in checks]
        if recall and words.ARE_KNOWN and len(checks) >= limits.CHECKS_WORTH_A_SEAL:
            links["sealer"] = Sealer(live, checks, write, names.namespace, recall)
            write = partial(_source, live, before, ["if variant.hits >= sealer.due: sealer.note(locals())", *body])
        record.source = write([], lines)
        record.guards = [*guards.records, *[_record_of(step) for step in self.steps if isinstance(step, Guard)]]
        record.has_effects = bool(self.recording.written or guards.epilogue) or self._changes_an_object()
        names.namespace.update(links)
        return Segment(self, guards, record, moved)

    def _changes_an_object(self) -> bool:
        """Other than the notebook's namespace. Code that asks whether it is compiled may do so only in eager mode."""
        tables = [each for each in self.tracer.outside.storage if type(each) is Table and type(each.real) is dict]
        stores = sum(len(each.writes) for each in tables if each.real.get("__name__") == "__main__")
        effects = self.tracer.outside.effects + self.tracer.outside.early_effects
        return len(effects) > stores or self.tracer.has_asked_if_compiled


def _source(parameters: list[str], before: list[str], after: list[str], opening: list[str], checks: list[str]) -> str:
    guarded = ["try:", *[f"    {line}" for line in checks or ["pass"]], "except Exception:", "    return MISS"]
    signature = ", ".join(parameters).replace("graph", "graph=graph")
    return "\n    ".join([f"def segment({signature}):", *opening, *before, *guarded, *after]) + "\n"


def _check_of(step: Source | Guard, names: Names, written: set[Source | None]) -> Check:
    template, operands = (step.template, step.parents) if isinstance(step, Source) else (step.condition, step.sources)
    rule = words.rule_for(template) if written.isdisjoint(operands) else None
    line = line_of(step, names)  # first, since variables are numbered as they are met
    result = names.of(step) if isinstance(step, Source) else ""
    return Check(line, rule, tuple(map(names.of, operands)), result)


def line_of(step: Source | Guard, names: Names) -> str:
    if isinstance(step, Source):
        return f"{names.of(step)} = {names.fill(step.template, step.parents)}"
    return f"if not ({names.fill(step.condition, step.sources)}): return MISS"


def _record_of(guard: Guard) -> GuardRecord:
    return GuardRecord(guard.name, f"{guard.name} {guard.text}", guard.origin, guard.is_routine)
