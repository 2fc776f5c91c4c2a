"""A call in; out, its one captured graph, where each input comes from, and the shape of its result. Nothing is run."""

from __future__ import annotations

import operator
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from jitnb.capture import GraphBreakError
from jitnb.capture.breaks import KINDS, Break
from jitnb.capture.running.segments import Draft
from jitnb.capture.tracing.frames import entry_shape, origin_of
from jitnb.capture.tracing.outside import Memory
from jitnb.capture.tracing.tracer import Abandon, Lessons, Restart, Tracer
from jitnb.capture.tracing.values import is_tensor
from jitnb.journal.origin import Origin
from jitnb.journal.units import VariantRecord
from jitnb.options import Options
from jitnb.recording.inputs import TensorInput
from jitnb.recording.symbols import Symbols, example

_TRUTH_TESTS = (bool, operator.truth, operator.not_, torch.Tensor.__bool__, torch.Tensor.is_nonzero)
_MOST_ASSUMPTIONS = 64  # each costs one more trace
_HOME = Origin("<export>", 0)


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands in the result for one of the graph's outputs, or for a number that follows from the sizes."""

    position: int | None = None
    number: Any = None


@dataclass
class Capture:
    graph: fx.GraphModule
    fakes: list[Any]
    inputs: list[Any]  # the real tensors, and the symbolic numbers
    symbols: Symbols
    tensor_of: dict[Any, torch.Tensor]  # by the key that `symbols` knows it under
    result: Any


class _Undecided(BaseException):
    """The trace has met a branch on data that has not been evaluated yet."""


def capture(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Capture:
    outcomes: list[bool] = []
    plan, lessons = Restart(), Lessons()
    while True:
        tracer = Tracer(Memory(), lessons, Options(fullgraph=True, dynamic=False), _HOME, plan)
        _assume_branches(tracer, outcomes)
        try:
            stop = tracer.trace(entry_shape(), (target, args, kwargs), "self")
            if stop.cause or tracer.frames:
                raise _break_error(stop.cause, tracer)
            draft = Draft(tracer, stop)
        except _Undecided as undecided:
            outcomes.append(_evaluate(tracer, undecided.args[0]))
        except (Restart, Abandon) as problem:
            if problem.cause or not isinstance(problem, Restart):
                raise _break_error(problem.cause, tracer) from None
            plan = problem
        else:
            return _finish(draft, (target, args, kwargs))


def _break_error(cause: Break | None, tracer: Tracer) -> GraphBreakError:
    cause, origin = cause or Break("limit", "a loop is too long to unroll"), origin_of(tracer.frames) or _HOME
    advice = "" if cause.kind == "raises" else KINDS[cause.kind].hint
    return GraphBreakError(
        f"Cannot export as one graph, at {origin.file}, line {origin.line}: {cause.reason}. {advice}"
    )


def _assume_branches(tracer: Tracer, outcomes: list[bool]) -> None:
    """Follow each branch on a tensor's value the way that the example goes, and make the graph assert that."""
    record, pending = tracer.recorder.call, list(outcomes)

    def call(function: Any, args: Any, kwargs: dict[str, Any], origin: Origin) -> Any:
        is_test = function in _TRUTH_TESTS and is_tensor(args[0]) and args[0].numel() == 1
        if not is_test or (not pending and len(outcomes) == _MOST_ASSUMPTIONS):
            return record(function, args, kwargs, origin)
        holds = record(torch.ne, (args[0], 0), {}, origin)
        if not pending:
            raise _Undecided(holds)
        outcome = pending.pop(0)
        message = f"the program was exported with the test at {origin.file}, line {origin.line} being {outcome}"
        assumed = holds if outcome else record(torch.logical_not, (holds,), {}, origin)
        record(torch.ops.aten._assert_async.msg, (assumed, message), {}, origin)
        return outcome != (function is operator.not_)

    tracer.recorder.call = call  # type: ignore[method-assign]


def _real_inputs(tracer: Tracer) -> list[Any]:
    real: dict[Any, Any] = tracer.outside.inputs
    return [real[each.key].real if isinstance(each, TensorInput) else each for each in tracer.recorder.arguments]


def _evaluate(tracer: Tracer, fake: Any) -> bool:
    graph = tracer.recorder.finish([fake]).graph
    assert graph is not None
    inputs = [
        each.detach().clone() if isinstance(each, torch.Tensor) else example(each) for each in _real_inputs(tracer)
    ]
    with torch.random.fork_rng():
        return bool(graph(*inputs)[0])


def _finish(draft: Draft, state: tuple[Any, ...]) -> Capture:
    """Run the segment with a stand-in for its graph and without its effects, which builds only the result."""
    tracer, recording, rebuilder = draft.tracer, draft.recording, draft.rebuilder
    if recording.graph is None:
        raise ValueError("there is nothing to export: the call does no tensor operation")
    stored = [operand for effect in tracer.outside.effects for operand in effect.operands if is_tensor(operand)]
    if any(tracer.recorder.key_of(fake) is None for fake in stored):  # `self.count += 1` stores what was there
        warnings.warn(
            "the exported code stores a tensor in an attribute or container, which the program will not do. "
            "To keep state between calls, register a buffer and change it in place, as with copy_().",
            stacklevel=5,
        )
    draft.effects.clear()
    draft.names.namespace.update({name: Placeholder(number=number) for name, number in rebuilder.symbols.items()})
    rebuilder.symbols.clear()
    outputs = [Placeholder(position) for position in range(len(rebuilder.outputs))]
    segment = draft.finish(VariantRecord(_HOME), lambda moved: None, graph=lambda *inputs: outputs)
    tensors = {key: value.real for key, value in tracer.outside.inputs.items()}
    symbols, result = tracer.recorder.symbols, segment.run(*state)
    return Capture(recording.graph, recording.example_inputs, _real_inputs(tracer), symbols, tensors, result)
