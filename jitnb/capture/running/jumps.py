"""What a segment returns when it has not finished the call, and the loop that follows those results.

A jump is the only owner of the live values. Whatever can take long or run the user's code is therefore the target of a
jump, and is never called by a segment, so that the values which that segment has dropped are released first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitnb.capture.running import recursion


class Jump:
    """Go on at `target`, a resume point or anything else with `run` and `interrupt`, with these live values."""

    __slots__ = ("target", "state")

    def __init__(self, target: Any, state: tuple[object, ...]) -> None:
        self.target = target
        self.state: tuple[Any, ...] = state


MISS = Jump(None, ())  # a guard failed, and nothing has happened
THROW = object()  # the target of a jump that leaves the compiled call with an exception, its only state


class Detour:
    """A target that does a chore on the way to a result or a jump. Its state is that, then the chore's arguments."""

    def __init__(self, chore: Callable[..., None]) -> None:
        self.chore = chore

    def run(self, onward: object, *args: object) -> Any:
        self.chore(*args)
        return onward

    def interrupt(self, error: BaseException, state: tuple[object, ...]) -> Jump:
        return interrupted(state[0], error)


RELEASE = Detour(lambda *values: None)  # its state is then dropped, and a tuple drops its last item first


def interrupted(jump: object, error: BaseException) -> Jump:
    """The error goes to the frames where they last stood, so that their `with` and `try` blocks see it."""
    if type(jump) is not Jump or jump.target is THROW:
        return Jump(THROW, (error,))
    return jump.target.interrupt(error, jump.state)


def follow(jump: object) -> Any:
    """Run segment after segment. The result is the call's, or a jump to `THROW`."""
    nesting, loan = recursion.this_thread.nesting, None
    nesting.level += 1
    try:
        if type(jump) is Jump:  # the caller still has this one, so its values are moved out
            jump.state, jump = (), Jump(jump.target, jump.state)
        if nesting.level > recursion.LEVELS_IGNORED:
            loan = recursion.Loan(nesting)
            if loan.is_too_deep:
                jump = interrupted(jump, RecursionError("maximum recursion depth exceeded"))
        while True:
            try:
                while type(jump) is Jump and jump.target is not THROW:
                    result = jump.target.run(*jump.state)
                    jump = jump.target.search(*jump.state) if result is MISS else result
                return jump
            except BaseException as error:
                if isinstance(error, Exception):
                    raise
                jump = result = interrupted(jump, error)
    finally:
        jump = result = None  # a traceback can keep this frame, which must not keep the exception in turn
        nesting.level -= 1
        if loan:
            loan.repay()
