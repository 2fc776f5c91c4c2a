"""What a segment returns when it has not finished the call, and the loop that follows those results."""

from __future__ import annotations

from typing import Any


class Jump:
    """Go on at `target`, a resume point or anything else with `run`, with these live values."""

    __slots__ = ("target", "state")

    def __init__(self, target: Any, state: tuple[Any, ...]) -> None:
        self.target = target
        self.state = state


MISS = Jump(None, ())  # a guard failed, and nothing has happened
THROW = object()  # the target of a jump that leaves the compiled call with an exception, its only state


def follow(jump: Any) -> Any:
    """Run segment after segment. The result is the call's, or a jump to `THROW`."""
    while True:
        try:
            while type(jump) is Jump and jump.target is not THROW:
                result = jump.target.run(*jump.state)
                jump = jump.target.search(*jump.state) if result is MISS else result
            return jump
        except BaseException as error:
            if isinstance(error, Exception) or type(jump) is not Jump or jump.target is THROW:
                raise
            # An interrupt. It goes to the frames where they last stood, so that their `with` and `try` blocks see it.
            jump = jump.target.interrupt(error, jump.state)
