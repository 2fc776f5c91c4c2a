"""Running a compiled function under saved-tensor hooks, which may be those of a checkpoint around the call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitnb.autograd.checkpoints import CheckpointedCall
from jitnb.capture.running.jumps import Jump, follow

if TYPE_CHECKING:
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
    result = follow(Jump(program.entry, state))
    call.run.has_graphs |= bool(call.run.stages) or _graph_runs(program) != before
    return result


def _graph_runs(program: CapturedProgram) -> int:
    return sum(variant.hits for variant in program.unit.variants if variant.graph)
