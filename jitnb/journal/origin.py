"""Where a value came from in the user's program. Every graph node and kernel carries one."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """The innermost line of the user's own code that was running."""

    file: str  # a code object's `co_filename`
    line: int
    function: str = ""
    variable: str = ""  # the name that the result was assigned to, if any
    module: str = ""  # the path of the running `nn.Module`, such as "blocks.0.mlp"
    caller: Origin | None = None  # the user's line that called `function`
