"""The concrete interpreter: half-run frames of real values in, a result or a jump out.

CPython cannot take over a frame in the middle, so this finishes it. Only such frames are slow: their calls are native.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from jitnb.capture.bytecode.instructions import FUNCTION, HANDLING
from jitnb.capture.bytecode.machine import Frame, Machine, Raised
from jitnb.capture.running import native


class ReachedLoop(Exception):
    """The frames are at the head of a loop whose passes are segments."""


class Concrete(Machine):
    def __init__(self, frames: Sequence[Frame], cut_loops: Container[tuple[bytes, int]] = ()) -> None:
        self.frames = list(frames)
        self.cut_loops = cut_loops
        self.has_raised = False
        self._has_started = False
        self._stubs: dict[tuple[Frame, int], native.Stub] = {}

    def perform(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._has_started = True
        handling = [each.slots[HANDLING] for each in reversed(self.frames)]
        try:
            return native.call_through(self._stub(self.frames[-1]), handling, function, args, kwargs)
        except BaseException as error:
            self.has_raised = True
            raise Raised(native.hide_our_frames(error)) from None

    def reach_loop(self, frame: Frame) -> None:
        if self._has_started and (frame.decoded.key, frame.position) in self.cut_loops:
            raise ReachedLoop

    def leave(self, frame: Frame, error: Any) -> None:
        if self.frames:
            native.add_frame(error, self._stub(self.frames[-1]))

    def _stub(self, frame: Frame) -> native.Stub:
        key = frame, frame.instruction.line
        if key not in self._stubs:
            self._stubs[key] = native.stub_for(frame.slots[FUNCTION], frame.decoded, frame.position)
        return self._stubs[key]
