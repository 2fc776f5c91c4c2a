"""Steppers: one stage of the work on one call, as a list of steps that a slider moves through."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitnb.journal.timesheet import unwatched
from jitnb.steppers.capture import step_capture
from jitnb.steppers.cuts import step_cuts
from jitnb.steppers.joint import step_graph, step_joint
from jitnb.steppers.stepper import Stepper
from jitnb.steppers.tape import step_tape

__all__ = ["step_through"]

_STAGES: dict[str, Callable[..., Stepper]] = {
    "tape": step_tape,
    "capture": step_capture,
    "joint": step_joint,
    "cuts": step_cuts,
    "graph": step_graph,
}


def step_through(stage: str, fn_or_module: Any, /, *args: object, **kwargs: object) -> Stepper:
    """Watch one stage of the work on the call `fn_or_module(*args, **kwargs)`. Display the result for a slider.

    Args:
        stage: "tape" is what eager autograd records, and its backward pass. "capture" is the reading of bytecode into
            graphs. "joint" is the forward and backward as one graph, evaluated node by node. "cuts" is what is kept
            for backward under one memory budget after another, with the time that each takes. "graph" is the forward
            graph alone, node by node, with any transforms and inner derivatives spelt out.
        fn_or_module: a plain function or module, not a compiled one.
    """
    if not isinstance(stage, str) or stage not in _STAGES:
        raise ValueError(f"there is no stage {stage!r} to step through: choose from {', '.join(_STAGES)}")
    if isinstance(fn_or_module, type) or not callable(fn_or_module):
        raise TypeError(f"step_through takes a function or an nn.Module, then its arguments, not {fn_or_module!r}")
    with unwatched():  # under %%compile too, the tape is eager's
        return _STAGES[stage](fn_or_module, args, kwargs)
