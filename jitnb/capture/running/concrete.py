"""The concrete interpreter, which runs half-finished frames on real values until they return or jump.

CPython cannot take over a frame in the middle, so this finishes it. Only such frames are slow: their calls are native.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from jitnb.capture.bytecode.decoder import RELEASES_FIRST_SLOT_FIRST
from jitnb.capture.bytecode.instructions import FUNCTION, HANDLING, Decoded
from jitnb.capture.bytecode.machine import Frame, Machine, Raised
from jitnb.capture.running import native


class ReachedLoop(Exception):
    """The frames are at the head of a loop whose passes are segments."""


class Concrete(Machine):
    def __init__(self, frames: Sequence[Frame], cut_loops: Container[tuple[bytes, int]] = ()) -> None:
        self.frames = list(frames)
        self.cut_loops = cut_loops
        self._has_started = False
        self._stubs: dict[tuple[Decoded, int, int], native.Stub] = {}

    def perform(self, function: object, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        self._has_started = True
        handling = [each.slots[HANDLING] for each in reversed(self.frames)]
        try:
            return native.call_through(self._stub(self.frames[-1]), handling, function, args, kwargs)
        except BaseException as error:
            raise Raised(native.hide_our_frames(error)) from None

    def reach_loop(self, frame: Frame) -> None:
        if self._has_started and (frame.decoded.key, frame.position) in self.cut_loops:
            raise ReachedLoop

    def note_return(self, frame: Frame) -> None:
        frame.slots[:] = _for_release(frame)

    def leave(self, frame: Frame, error: object) -> None:
        assert isinstance(error, BaseException)
        native.keep_in_traceback(error, _for_release(frame))
        if self.frames:
            native.add_frame(error, self._stub(self.frames[-1]))

    def _stub(self, frame: Frame) -> native.Stub:
        key = frame.decoded, frame.instruction.line, id(frame.slots[FUNCTION])
        if key not in self._stubs:
            self._stubs[key] = native.stub_for(frame.slots[FUNCTION], frame.decoded, frame.position)
        return self._stubs[key]


def _for_release(frame: Frame) -> list[Any]:
    """The variables, in a list that will drop them in CPython's order. A list drops its last item first."""
    variables = frame.slots[:HANDLING]
    return variables[::-1] if RELEASES_FIRST_SLOT_FIRST else variables
