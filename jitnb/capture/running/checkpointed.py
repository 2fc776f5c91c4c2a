"""Running a compiled function under saved-tensor hooks, which may be those of a checkpoint around the call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitnb.autograd.checkpoints import CheckpointedCall
from jitnb.capture.running.jumps import MISS, THROW, Jump, follow, interrupted
from jitnb.capture.running.uncompiled import Interpretation
from jitnb.capture.tracing.frames import rebuild
from jitnb.journal.graphs import GraphRecord

if TYPE_CHECKING:
    from jitnb.capture.running.points import Point
    from jitnb.capture.running.program import CapturedProgram


def run_under_hooks(program: CapturedProgram, *state: object) -> object:
    """The call's result, or a jump to `THROW`."""
    if outer := CheckpointedCall.in_progress():
        return _run(program, state, outer)
    if not (call := CheckpointedCall.start()):
        return follow(Jump(program.eagerly if program.resting else program.entry, state))
    with call.collecting():
        result = _run(program, state, call)
    is_interrupted = type(result) is Jump and not isinstance(result.state[0], Exception)
    if not is_interrupted:
        call.finish()
    return result


def _run(program: CapturedProgram, state: tuple[object, ...], call: CheckpointedCall) -> object:
    if call.must_be_eager or program.resting:
        return follow(Jump(program.eagerly, state))
    before = _graph_runs(program)
    start = Jump(program.entry, state)
    result = follow(Jump(_Recomputing(call), (start,)) if call.is_recomputation else start)
    call.run.has_graphs |= _graph_runs(program) != before
    return result


class _Recomputing:
    """Follows jumps one at a time, so that the checkpoint can stop between two, once it has all that it needs."""

    def __init__(self, call: CheckpointedCall) -> None:
        self._call = call

    def run(self, jump: Any) -> object:
        if type(jump) is not Jump or jump.target is THROW:
            return jump
        try:
            self._call.finish_if_complete()
        except Exception as stop:
            return interrupted(jump, stop)
        result = jump.target.run(*jump.state)
        return Jump(self, (jump.target.search(*jump.state) if result is MISS else result,))

    def interrupt(self, error: BaseException, state: tuple[object, ...]) -> Jump:
        return interrupted(state[0], error)


class UnderCheckpoint:
    """Runs a segment's code eagerly, because a recomputation must be able to stop in the middle of it."""

    def __init__(self, point: Point, record: GraphRecord) -> None:
        self._point, self._record, self.interrupt = point, record, point.interrupt

    def run(self, *state: object) -> Jump:
        point, program = self._point, self._point.program
        why = "in a checkpoint it runs eagerly, since it ends in a side effect that the recomputation must leave out"
        if why not in self._record.fallbacks:
            self._record.fallbacks.append(why)
        program.unit.eager_runs += 1
        if point is program.entry:
            return Jump(program.eagerly, state)
        return Jump(Interpretation(program, rebuild(point.shape, state)), ())


def _graph_runs(program: CapturedProgram) -> int:
    return sum(variant.hits for variant in program.unit.variants if variant.graph)
