"""What `--check` and `--bench` found when they replayed one graph beside eager PyTorch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(eq=False)
class Comparison:
    """A field stays None if it was not measured."""

    matches: bool | None = None
    max_error: float | None = None  # the largest absolute difference
    eager_seconds: float | None = None  # of one call, with its backward if it has one
    compiled_seconds: float | None = None
    problem: str = ""  # what differed, or why the graph could not be replayed
