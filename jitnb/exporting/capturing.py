"""A call in; out, its one captured graph, where each input comes from, and the shape of its result."""

from __future__ import annotations

import contextlib
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from jitnb.autograd import views
from jitnb.autograd.writes import OnCopies
from jitnb.capture import GraphBreakError
from jitnb.capture.breaks import KINDS, Break
from jitnb.capture.handlers import tensors
from jitnb.capture.ownership import is_torch_file
from jitnb.capture.running.rebuilding import Names, Rebuilder
from jitnb.capture.running.segments import line_of
from jitnb.capture.tracing.frames import entry_shape, origin_of
from jitnb.capture.tracing.outside import Memory, Outside
from jitnb.capture.tracing.sources import Source
from jitnb.capture.tracing.storage import Table
from jitnb.capture.tracing.tracer import Abandon, Lessons, Restart, Tracer
from jitnb.capture.tracing.values import Lazy, Number, Object, Text, is_tensor
from jitnb.exporting.arguments import VaryingInt
from jitnb.exporting.assuming import AssumingRecorder
from jitnb.exporting.checking import require_same_code
from jitnb.exporting.data import DataMode
from jitnb.exporting.dimensions import NamedSize
from jitnb.exporting.effects import assigned_buffers, require_no_other_state
from jitnb.journal.origin import Origin
from jitnb.options import Options
from jitnb.recording.inputs import TensorInput
from jitnb.recording.symbols import Symbols

_HOME = Origin("<export>", 0)


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands in the result for one of the graph's outputs, or for a symbolic number."""

    position: int | None = None
    number: Any = None


@dataclass
class Capture:
    graph: fx.GraphModule
    fakes: list[Any]
    inputs: list[Any]  # the real tensors, and the symbolic numbers
    mode: DataMode
    symbols: Symbols
    tensor_of: dict[Any, torch.Tensor]  # by the key that `symbols` knows it under
    ints: list[tuple[torch.SymInt, NamedSize]]  # the arguments that vary
    result: Any
    assigned: tuple[tuple[torch.Tensor, Any], ...]  # buffers, each with its new value as in the result
    modules: dict[str, nn.Module]  # all that the code used, by the path that it took to each
    walked: set[int]  # the ids of the dicts whose order the code saw
    compared: set[int]  # the ids of the real tensors whose identity it asked about


class _Outside(Outside):
    def __init__(self, like: Outside, recorder: AssumingRecorder) -> None:
        super().__init__(like.memory, like.dynamic, like.locate)
        self.recorder, self._mode = recorder, recorder.mode
        self.ints: list[tuple[torch.SymInt, NamedSize]] = []
        self.compared_tensors: set[int] = set()

    def note_identity(self, value: Any) -> None:
        if is_tensor(value):
            self._mode.layouts.note_identity(value)
            if found := self.origin_of(value):
                self.compared_tensors.add(id(found[0]))

    def key(self, value: Any) -> Any:
        key = super().key(value)
        self.note_identity(key)
        return key

    def lazy(self, real: Any, source: Source) -> Lazy:
        value = super().lazy(real, source)
        if type(real) is VaryingInt and not value.is_known:
            value.known, value.is_known = self._mode.new_symbol(int(real), source.name), True
            self.ints.append((value.known, real.size))
        return value

    def modules(self) -> dict[str, nn.Module]:
        found = (each for each in self._objects.values() if issubclass(each.kind, nn.Module))
        return {each.source.name: each.real for each in found if each.source}


def _write_strided(base: torch.Tensor, new: torch.Tensor, strides: list[int], offset: int) -> torch.Tensor:
    """As a write to a view, which can be traced."""
    result = views.copy_with_strides(base)
    result.view(new.dtype).as_strided(new.shape, strides, offset).copy_(new)
    return result


class _Tracer(Tracer):
    outside: _Outside
    recorder: AssumingRecorder

    def __init__(self, lessons: Lessons, plan: Restart, scope: contextlib.ExitStack) -> None:
        super().__init__(Memory(), lessons, Options(fullgraph=True, dynamic=False), _HOME, plan)
        self.recorder = AssumingRecorder(scope)
        self.outside = _Outside(self.outside, self.recorder)
        self.resolve, self.concrete = self.outside.resolve, self.outside.concrete

    def perform(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        callee = function.real if type(function) is Lazy else function
        if callee is torch.compiler.is_exporting:
            return True
        if callee is torch.backends.mha.get_fastpath_enabled:  # which makes nested tensors of a padded batch
            return False
        if callee is views.write_strided or type(callee) is OnCopies:  # in a program that is exported again
            return tensors.record(self, callee if type(callee) is OnCopies else _write_strided, tuple(args), kwargs)
        if callee is require_same_code:
            return require_same_code(*(each.real if type(each) in (Lazy, Object) else each for each in args))
        # torch's own layers ask only in order to take a shorter way to the same result.
        asks_identity = callee is operator.is_ or callee is operator.is_not or callee is id
        if asks_identity and not is_torch_file(self.frames[-1].decoded.code.co_filename):
            operands = [each.real if type(each) is Lazy else each for each in args]
            for each in args if all(isinstance(each, torch.Tensor) for each in operands) else ():
                self.outside.note_identity(self.resolve(each))
        return super().perform(function, args, kwargs)


class _Rebuilder(Rebuilder):
    def spell(self, value: Any) -> str:
        """A program formats no text, so the numbers in an f-string are assumed to be the example's."""
        if type(value) is torch.Size:  # which cannot hold placeholders
            value = tuple(value)
        if type(value) in (Lazy, Number) and type(value.real) in (int, float):  # a constant of the program
            value = self.tracer.concrete(value)
        return super().spell(self.tracer.resolve(value) if type(value) is Text else value)


def capture(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], scope: contextlib.ExitStack) -> Capture:
    """`scope` holds the settings under which the graph's fakes are to be used."""
    plan, lessons, state = Restart(), Lessons(), (target, args, kwargs)
    while True:
        tracer = _Tracer(lessons, plan, scope)
        try:
            stop = tracer.trace(entry_shape(), state, "self")
            if stop.cause or tracer.frames:
                raise _break_error(stop.cause, tracer)
            return _finish(tracer, stop.result, state)
        except (Restart, Abandon) as problem:
            if problem.cause or not isinstance(problem, Restart):
                raise _break_error(problem.cause, tracer) from None
            plan = problem


def _break_error(cause: Break | None, tracer: _Tracer) -> GraphBreakError:
    cause, origin = cause or Break("limit", "a loop is too long to unroll"), origin_of(tracer.frames) or _HOME
    kind, refusal = KINDS[cause.kind], tracer.recorder.refusal
    advice = "Leave it out of the exported code." if kind.is_boundary else kind.hint
    if cause.kind == "raises":
        advice = refusal.detail if refusal and refusal.kind == "raises" else "See whether the example call raises."
    reason = kind.reason.format(cause.subject or "the call")
    return GraphBreakError(f"Cannot export as one graph, at {origin.file}, line {origin.line}: {reason}. {advice}")


def _finish(tracer: _Tracer, traced: Any, state: tuple[Any, ...]) -> Capture:
    outside, recorder = tracer.outside, tracer.recorder
    if outside.draws:
        raise ValueError("cannot export a draw from Python's random module. Use torch.rand, or pass the number in")
    modules = outside.modules()
    assigned, repeated = assigned_buffers(outside, list(modules.values()))
    (result, *values), outputs = _rebuilt(tracer, (traced, *(value for _, value in assigned)), state)
    require_no_other_state(outside, repeated, tracer.parameters[1:])
    recording = recorder.finish(outputs)
    if recording.graph is None:
        raise ValueError("there is nothing to export: the call does no tensor operation")
    reals: dict[Any, Any] = {key: value.real for key, value in outside.inputs.items()}
    inputs = [reals[each.key] if isinstance(each, TensorInput) else each for each in recorder.arguments]
    return Capture(
        recording.graph,
        recording.example_inputs,
        inputs,
        recorder.mode,
        recorder.symbols,
        reals,
        outside.ints,
        result,
        assigned=tuple((buffer, value) for (buffer, _), value in zip(assigned, values)),
        modules=modules,
        walked={id(each.real) for each in outside.storage if isinstance(each, Table) and each.is_complete},
        compared=outside.compared_tensors,
    )


def _rebuilt(tracer: Tracer, traced: Any, state: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    """The result, made as a segment would make it but of placeholders, and the fakes that the graph must return."""
    names = Names()
    rebuilder = _Rebuilder(tracer, names)
    spelt = rebuilder.spell(traced)
    reads = [line_of(step, names) for step in tracer.outside.checklist.steps if isinstance(step, Source)]
    variables = names.namespace | dict(zip((each.template for each in tracer.parameters), state))
    variables |= {name: Placeholder(position) for position, name in enumerate(rebuilder.outputs)}
    variables |= {name: Placeholder(number=number) for name, number in rebuilder.symbols.items()}
    exec("\n".join([*reads, *rebuilder.lines, f"result = {spelt}"]), variables)
    return variables["result"], list(rebuilder.outputs.values())
