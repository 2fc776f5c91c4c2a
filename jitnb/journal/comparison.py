"""What `--check` and `--bench` found when they ran compiled code beside eager PyTorch."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(eq=False)
class Comparison:
    """Of one graph. A field stays None if it was not measured."""

    matches: bool | None = None
    max_error: float | None = None  # the largest absolute difference
    eager_seconds: float | None = None  # of one call, with its backward if it has one
    compiled_seconds: float | None = None
    problem: str = ""  # what differed, or why the graph could not be replayed


@dataclass(eq=False)
class Trial:
    """The seconds of whole calls of one function, with its guards and breaks."""

    eager: list[float] = field(default_factory=list)
    compiled: list[float] = field(default_factory=list)
    takes_turns: bool = False  # the calls were the user's own, since they have side effects and cannot be repeated
