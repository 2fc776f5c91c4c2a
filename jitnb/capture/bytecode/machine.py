"""The stack machine that runs our instructions. Frames are data, so a run can stop anywhere and go on later.

It moves values without looking at them. Its subclasses say what a call does: the tracer on stand-in values, and the
concrete interpreter on real ones.
"""

from __future__ import annotations

from typing import Any

from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY, Decoded, Handler, Instruction, Op

NO_KEYWORDS: dict[str, Any] = {}


class Frame:
    """While a call is under way, `position` stays on it and its operands are off the stack."""

    def __init__(self, decoded: Decoded, slots: list[Any], stack: list[Any], position: int = 0) -> None:
        self.decoded = decoded
        self.slots = slots
        self.stack = stack
        self.position = position

    @property
    def instruction(self) -> Instruction:
        return self.decoded.instructions[self.position]

    def receive(self, result: object) -> None:
        self.stack.append(result)
        self.position += 1

    def enter_handler(self, handler: Handler, error: object) -> None:
        self.stack[handler.depth :] = [None] * handler.pushes_position + [error]
        self.position = handler.target


class Raised(Exception):
    """The interpreted program raised `error`."""

    def __init__(self, error: object) -> None:
        self.error: Any = error  # a real exception or a traced one, by the kind of machine


class Machine:
    frames: list[Any]

    def perform(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a call, or a `Frame` that will give it. Raises `Raised`."""
        raise NotImplementedError

    def decide(self, condition: Any) -> bool:
        return condition

    def items_of(self, values: Any) -> Any:
        return values

    def note_instruction(self, frame: Any) -> None:
        """Called before each instruction."""

    def note_store(self, frame: Any, slot: int) -> None:
        """Called after each assignment to a variable."""

    def note_return(self, frame: Any) -> None:
        """Called when a frame has returned or yielded."""

    def reach_loop(self, frame: Any) -> None:
        """Called at the head of each pass."""

    def leave(self, frame: Any, error: object) -> None:
        """Called when an exception passes out of a frame."""

    def run(self, floor: int = 0) -> Any:
        """Run until the frame at depth `floor` returns or yields."""
        while True:
            try:
                return self.run_until_raised(floor)
            except Raised as caught:
                error = caught.error
            self.unwind(error, floor)

    def unwind(self, error: object, floor: int = 0) -> None:
        """Move to the nearest handler, or raise if there is none down to depth `floor`."""
        while len(self.frames) > floor:
            frame = self.frames[-1]
            if handler := frame.instruction.handler:
                frame.enter_handler(handler, error)
                return
            self.leave(self.frames.pop(), error)
        raise Raised(error)

    def run_until_raised(self, floor: int = 0) -> Any:
        frames = self.frames
        while True:
            frame = frames[-1]
            self.note_instruction(frame)
            stack = frame.stack
            op, arg, _, _ = frame.decoded.instructions[frame.position]
            if op is APPLY or op is CALL:
                result = self.perform(*_pop_call(op, arg, stack))
                if issubclass(type(result), Frame):
                    frames.append(result)
                    continue
                stack.append(result)
                del result  # or a real one would outlive the instruction that drops it
            elif op is LOAD:
                if frame.slots[arg] is EMPTY:
                    self.perform(primitives.unbound, (frame.decoded.names[arg],), NO_KEYWORDS)
                stack.append(frame.slots[arg])
            elif op is CONST:
                stack.append(arg)
            elif op is PEEK:
                stack.append(frame.slots[arg])
            elif op is STORE:
                frame.slots[arg] = stack.pop()
                self.note_store(frame, arg)
            elif op is JUMP_IF_FALSE or op is JUMP_IF_TRUE:
                if self.decide(stack.pop()) is (op is JUMP_IF_TRUE):
                    frame.position = arg
                    continue
            elif op is POP:
                stack.pop()
            elif op is COPY:
                stack.append(stack[-arg])
            elif op is SWAP:
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
            elif op is JUMP:
                frame.position = arg
                continue
            elif op is Op.RETURN or op is Op.YIELD:
                self.note_return(frames.pop())
                if len(frames) == floor:
                    return stack.pop()
                frames[-1].receive(stack.pop())
                continue
            elif op is Op.SPREAD:
                stack.extend(reversed(self.items_of(stack.pop())))
            elif op is Op.LOOP:
                self.reach_loop(frame)
            else:
                raise AssertionError(f"reached {op.name} in {frame.decoded.code.co_qualname}")
            frame.position += 1


# A global is read several times faster than a member of an enumeration.
APPLY, CALL, LOAD, CONST, PEEK, STORE, POP = Op.APPLY, Op.CALL, Op.LOAD, Op.CONST, Op.PEEK, Op.STORE, Op.POP
COPY, SWAP, JUMP, JUMP_IF_TRUE, JUMP_IF_FALSE = Op.COPY, Op.SWAP, Op.JUMP, Op.JUMP_IF_TRUE, Op.JUMP_IF_FALSE


def _pop_call(op: Op, arg: Any, stack: list[Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    if op is APPLY:
        function, count, constants = arg
        first = len(stack) - count
        args = (*stack[first:], *constants)
        del stack[first:]
        return function, args, NO_KEYWORDS
    count, keywords = arg
    # Under the arguments lie the callee and either a NULL, on one side or the other, or one more argument.
    function, *operands = [value for value in stack[-count - 2 :] if value is not EMPTY]
    del stack[-count - 2 :]
    if not keywords:
        return function, tuple(operands), NO_KEYWORDS
    return function, tuple(operands[: -len(keywords)]), dict(zip(keywords, operands[-len(keywords) :]))
