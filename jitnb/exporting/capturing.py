"""Captures a call as one graph, and finds where each input comes from and how the result is built."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from jitnb.autograd import views
from jitnb.autograd.writes import OnCopies
from jitnb.capture import GraphBreakError
from jitnb.capture.breaks import KINDS, Break, Restart
from jitnb.capture.handlers import tensors
from jitnb.capture.handlers.table import DECLINE
from jitnb.capture.ownership import is_torch_file
from jitnb.capture.running.rebuilding import Names, Rebuilder
from jitnb.capture.running.segments import line_of
from jitnb.capture.tracing.frames import entry_shape, origin_of
from jitnb.capture.tracing.lessons import Lessons
from jitnb.capture.tracing.storage import Table
from jitnb.capture.tracing.tools import Tool
from jitnb.capture.tracing.tracer import Tracer
from jitnb.capture.tracing.values import Lazy, Object, is_tensor
from jitnb.exporting.arguments import VaryingInt
from jitnb.exporting.checking import require_same_code
from jitnb.exporting.dimensions import NamedSize
from jitnb.exporting.effects import assigned_buffers, require_no_other_state
from jitnb.exporting.layouts import LayoutWatch
from jitnb.graphs.readings import Reading
from jitnb.journal.origin import Origin
from jitnb.options import Options
from jitnb.recording import Export, InputHistory
from jitnb.recording.inputs import TensorInput
from jitnb.recording.sources import Source
from jitnb.recording.symbols import SymbolTable
from jitnb.torch_private import Arguments, Keywords, storage_id

_HOME = Origin("<export>", 0)


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands in the result for one of the graph's outputs, or for a symbolic number."""

    position: int | None = None
    number: object = None


@dataclass
class Capture:
    graph: fx.GraphModule
    fakes: list[Any]
    inputs: list[Any]  # the real tensors, and the symbolic numbers
    readings: list[Reading]
    depends_on_strides: bool
    symbols: SymbolTable
    tensor_of: dict[Any, torch.Tensor]  # by the key that `symbols` knows it under
    ints: list[tuple[torch.SymInt, NamedSize]]  # the arguments that vary
    result: Any
    assigned: tuple[tuple[torch.Tensor, Any], ...]  # buffers, each with its new value as in the result
    modules: dict[str, nn.Module]  # all that the code used, by the path that it took to each
    walked: set[int]  # the ids of the dicts whose order the code saw
    compared: set[int]  # the ids of the real tensors whose identity it asked about


class _Watch:
    """What the code asks about the identity and the strides of its tensors."""

    def __init__(self) -> None:
        self.layouts = LayoutWatch()
        self.compared: list[torch.Tensor] = []  # fakes

    def note_identity(self, fake: torch.Tensor) -> None:
        self.layouts.note_storage(storage_id(fake))
        self.compared.append(fake)

    def note_identity_test(self, t: Tracer, callee: object, args: Arguments, kwargs: Keywords) -> object:
        # torch's own layers ask only in order to take a shorter way to the same result.
        is_users = not is_torch_file(t.frames[-1].decoded.code.co_filename)
        if is_users and all(isinstance(each.real if type(each) is Lazy else each, torch.Tensor) for each in args):
            for fake in filter(is_tensor, map(t.resolve, args)):
                self.note_identity(fake)
        return DECLINE

    def as_tool(self, scope: contextlib.ExitStack) -> Tool:
        handlers = _HANDLERS | dict.fromkeys((operator.is_, operator.is_not, id), self.note_identity_test)
        export = Export(scope, self.layouts.note_call, self.layouts.note_storage)
        return Tool(export=export, varying_int=VaryingInt, handlers=handlers, on_key=self.note_identity)


def _write_strided(base: torch.Tensor, new: torch.Tensor, strides: list[int], offset: int) -> torch.Tensor:
    """As a write to a view, which can be traced."""
    result = views.copy_with_strides(base)
    result.view(new.dtype).as_strided(new.shape, strides, offset).copy_(new)
    return result


_HANDLERS: dict[object, Callable[..., object]] = {
    torch.compiler.is_exporting: lambda *_: True,
    torch.backends.mha.get_fastpath_enabled: lambda *_: False,  # that path makes nested tensors of a padded batch
    # These three are met in a program that is exported again.
    views.write_strided: lambda t, callee, args, kwargs: tensors.record(t, _write_strided, tuple(args), kwargs),
    OnCopies: lambda t, callee, args, kwargs: tensors.record(t, callee, tuple(args), kwargs),
    require_same_code: lambda t, callee, args, _: callee(*(x.real if type(x) in (Lazy, Object) else x for x in args)),
}


def capture(target: object, args: Arguments, kwargs: Keywords, scope: contextlib.ExitStack) -> Capture:
    """`scope` holds the settings under which the graph's fakes are to be used."""
    plan, lessons, state = Restart(), Lessons(), (target, args, kwargs)
    while True:
        watch = _Watch()
        tracer = Tracer(
            InputHistory(), lessons, Options(fullgraph=True, dynamic=False), _HOME, plan, watch.as_tool(scope)
        )
        try:
            stop = tracer.trace(entry_shape(), state, "self")
            if stop.cause or tracer.frames:
                raise _break_error(stop.cause, tracer)
            return _finish(tracer, watch, stop.result, state)
        except Restart as problem:
            if problem.cause:
                raise _break_error(problem.cause, tracer) from None
            plan, lessons = problem, tracer.lessons


def _break_error(cause: Break | None, tracer: Tracer) -> GraphBreakError:
    cause, origin = cause or Break("limit", "a loop is too long to unroll"), origin_of(tracer.frames) or _HOME
    advice = "Leave it out of the exported code." if KINDS[cause.kind].is_boundary else cause.advice(True)
    if cause.kind == "raises":
        advice = tracer.recorder.last_error or "See whether the example call raises."
    return GraphBreakError(
        f"Cannot export as one graph, at {origin.file}, line {origin.line}: {cause.reason}. {advice}"
    )


def _finish(tracer: Tracer, watch: _Watch, traced: object, state: tuple[object, ...]) -> Capture:
    outside, recorder = tracer.outside, tracer.recorder
    if outside.draws:
        raise ValueError("cannot export a draw from Python's random module. Use torch.rand, or pass the number in")
    modules = {
        each.source.name: each.real for each in outside.objects if each.source and issubclass(each.kind, nn.Module)
    }
    assigned, repeated = assigned_buffers(outside, list(modules.values()))
    (result, *values), outputs = _rebuilt(tracer, (traced, *(value for _, value in assigned)), state)
    require_no_other_state(outside, repeated, tracer.parameters[1:])
    recording = recorder.finish(outputs)
    if recording.graph is None:
        raise ValueError("there is nothing to export: the call does no tensor operation")
    reals: dict[Any, Any] = {key: value.real for key, value in outside.inputs.items()}
    inputs = [reals[each.key] if isinstance(each, TensorInput) else each for each in recorder.arguments]
    variables = recorder.symbols.variables.values()
    return Capture(
        recording.graph,
        recording.example_inputs,
        inputs,
        recorder.readings,
        watch.layouts.matters,
        recorder.symbols,
        reals,
        [(each.value, reals[each.key].size) for each in variables if type(reals.get(each.key)) is VaryingInt],
        result,
        assigned=tuple((buffer, value) for (buffer, _), value in zip(assigned, values)),
        modules=modules,
        walked={id(each.real) for each in outside.storage if isinstance(each, Table) and each.is_complete},
        compared={id(found[0]) for fake in watch.compared if (found := outside.origin_of(fake))},
    )


def _rebuilt(tracer: Tracer, traced: object, state: tuple[object, ...]) -> tuple[Any, list[Any]]:
    """The result, made as a segment would make it but of placeholders, and the fakes that the graph must return."""
    names = Names()
    rebuilder = Rebuilder(tracer, names, freezes_numbers=True)
    spelt = rebuilder.spell(traced)
    reads = [line_of(step, names) for step in tracer.outside.checklist.steps if isinstance(step, Source)]
    variables = names.namespace | dict(zip((each.template for each in tracer.parameters), state))
    variables |= {name: Placeholder(position) for position, name in enumerate(rebuilder.outputs)}
    variables |= {name: Placeholder(number=number) for name, number in rebuilder.symbols.items()}
    exec("\n".join([*reads, *rebuilder.lines, f"result = {spelt}"]), variables)
    return variables["result"], list(rebuilder.outputs.values())
