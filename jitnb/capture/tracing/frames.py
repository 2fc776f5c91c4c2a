"""Frames during a trace, and the shape that they leave behind when it stops: a resume point's key."""

from __future__ import annotations

import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from jitnb.capture.bytecode.decoder import IS_SUPPORTED, decode
from jitnb.capture.bytecode.instructions import EMPTY, Decoded, Op
from jitnb.capture.bytecode.machine import Frame
from jitnb.capture.ownership import is_library_file, is_our_file
from jitnb.capture.tracing.sources import parameter
from jitnb.journal import quoting
from jitnb.journal.origin import Origin
from jitnb.recording.sources import Link, Source


def enter(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """The bottom frame of every compiled call. With it, the first call is traced like any other."""
    return function(*args, **kwargs)


@dataclass
class Loop:
    """A loop that a frame is in."""

    passes: int = 0
    ops_before: int = 0
    length: int | None = None
    layers: tuple[str, ...] = ()  # the class names of the modules that it walks, if it does

    @property
    def is_over_layers(self) -> bool:
        """Each pass then has resume points of its own, since the layers may differ."""
        return bool(self.layers)


class TracedFrame(Frame):
    def __init__(self, decoded: Decoded, slots: list[object], stack: list[object], position: int = 0) -> None:
        super().__init__(decoded, slots, stack, position)
        self.born: int | None = None  # the step that made it; None if it was running when the trace began
        self.ops_before = 0
        self.module = ""  # the path of the running nn.Module
        self.is_forward = decoded.code.co_name == "forward"
        self.is_users = not is_library_file(decoded.code.co_filename)
        self.loops: dict[int, Loop] = {}  # by the position of the head

    def open_loops(self) -> Iterator[tuple[int, Loop]]:
        for head, loop in self.loops.items():
            if head <= self.position <= self.decoded.instructions[head].arg:
                yield head, loop


@dataclass(frozen=True)
class FrameShape:
    """All of a frame but its values."""

    code: bytes
    position: int
    passed: tuple[bool, ...]  # for each slot and then each place on the stack: it has a value in the state
    laps: tuple[tuple[int, int], ...]  # the head and the pass of each open loop over layers
    decoded: Decoded = field(compare=False)
    module: str = field(compare=False, default="")
    loops: tuple[tuple[int, Loop], ...] = field(compare=False, default=())


Shape = tuple[FrameShape, ...]


def shape_of(frames: Sequence[Frame]) -> Shape:
    shapes = []
    for frame in frames:
        decoded, position = frame.decoded, frame.position
        if decoded.code is enter.__code__:
            passed = [False] * len(frame.slots)
        else:
            # A dead variable is passed whether it is bound or not, so that it does not multiply the points.
            passed = [each is not EMPTY or not is_live(frame, slot) for slot, each in enumerate(frame.slots)]
        passed += [each is not EMPTY for each in frame.stack]
        traced = frame if isinstance(frame, TracedFrame) else TracedFrame(decoded, [], [])
        loops = tuple((head, replace(loop)) for head, loop in traced.open_loops() if loop.is_over_layers)
        laps = tuple((head, loop.passes) for head, loop in loops)
        shapes.append(FrameShape(decoded.key, position, tuple(passed), laps, decoded, traced.module, loops))
    return tuple(shapes)


def after_call(shape: Shape) -> Shape:
    """The shape once the top frame has received the result of its call."""
    top = shape[-1]
    return (*shape[:-1], replace(top, position=top.position + 1, passed=(*top.passed, True)))


def is_live(frame: Frame, slot: int) -> bool:
    return frame.decoded.is_live(slot, frame.position)


def values_of(frames: Sequence[Frame], shape: Shape) -> list[Any]:
    """The state: the values that the shape leaves out, in order."""
    pairs = zip(frames, shape)
    return [value for frame, each in pairs for value, passed in zip(frame.slots + frame.stack, each.passed) if passed]


def rebuild(shape: Shape, state: Sequence[object]) -> list[TracedFrame]:
    """Frames from a shape and a state, whose values may be real or stand-ins."""
    values, frames = iter(state), []
    for each in shape:
        held = [next(values, EMPTY) if passed else EMPTY for passed in each.passed]
        size = len(each.decoded.names) + 2
        frame = TracedFrame(each.decoded, held[:size], held[size:], each.position)
        frame.module = each.module
        frame.loops = {head: replace(loop) for head, loop in each.loops}
        frames.append(frame)
    return frames


def parameters_for(shape: Shape, state: Sequence[object]) -> list[Source]:
    """A source for each live value. One that is on the stack, and in no variable, is named after its line."""
    parameters: list[Source] = []
    for each in shape:
        decoded, instructions = each.decoded, each.decoded.instructions
        names = (*decoded.names, "the exception", decoded.code.co_name)
        heads = [span.start for span in decoded.loops if each.position in span]
        for_lines = [instructions[head].line for head in heads if instructions[head + 1].op is Op.COPY]
        for slot in (slot for slot, is_passed in enumerate(each.passed) if is_passed):
            value, line = state[len(parameters)], instructions[each.position - 1].line
            if slot < len(names):
                name = names[slot]
                link = Link.ARGUMENTS if name in ("args", "kwargs") else Link.VARIABLE
            elif hasattr(type(value), "__next__"):
                name, link = f"the loop at line {for_lines.pop(0) if for_lines else line}", Link.LOOP
            else:
                name, link = f"the {'test' if type(value) is bool else 'value'} at line {line}", Link.VARIABLE
            parameters.append(parameter(len(parameters), name, link))
            parameters[-1].is_unnamed = slot >= len(names)
    return parameters


def current_code(decoded: Decoded, function: object) -> Decoded:
    """The same instructions as the running function has them, since a cell that is run again has other lines."""
    code = getattr(function, "__code__", decoded.code)
    if code is decoded.code or code.co_code != decoded.code.co_code:
        return decoded
    return decode(code)


def origin_of(frames: Sequence[TracedFrame]) -> Origin | None:
    """The innermost line of the user's, with its callers; failing that, of a library's."""
    origin = None
    shown = [each for each in frames if each.is_users]
    for frame in shown or [each for each in frames if not is_our_file(each.decoded.code.co_filename)][-1:]:
        code = frame.decoded.code
        module = frames[-1].module if not shown or frame is shown[-1] else frame.module
        origin = Origin(code.co_filename, frame.instruction.line, code.co_qualname, "", module, origin)
    return origin


@lru_cache(maxsize=4096)
def publish_source(decoded: Decoded) -> None:
    """The strings in code that is traced, and in the user's file that it comes from, may be shown in reports."""
    quoting.publish_code(decoded.code)
    if not is_library_file(decoded.code.co_filename):
        quoting.publish_file(decoded.code.co_filename)


def publish_callers() -> None:
    """So may those in the user's files that are running, and in a notebook's cells, which have no date on disk."""
    cells = [file for file, entry in list(linecache.cache.items()) if len(entry) > 1 and entry[1] is None]
    for file in {*cells, *(frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))}:
        is_generated = file.startswith("<") and not file.startswith("<ipython-input")  # fx spells out any string
        if not (is_generated or is_library_file(file)):
            quoting.publish_file(file)


def library_line(frames: Sequence[TracedFrame]) -> Origin | None:
    """The innermost line that is running, if it is a library's."""
    running = [each for each in frames if not is_our_file(each.decoded.code.co_filename)][-1:]
    return origin_of(running) if running and not running[0].is_users and any(each.is_users for each in frames) else None


def entry_shape(module: str = "") -> Shape:
    decoded = decode(enter.__code__) if IS_SUPPORTED else Decoded(enter.__code__, [], ())
    return (FrameShape(decoded.key, 0, (True, True, True, False, False), (), decoded, module),)
