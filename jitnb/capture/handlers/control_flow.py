"""torch's own control flow, assertions and inference mode.

`torch.cond` and `while_loop` would start torch's compiler, so they become the plain Python that defines them. Their
test of a tensor ends the graph, as a boundary and not as a fault. Each branch is compiled when it is first taken.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture.breaks import Break
from jitnb.capture.handlers import operators
from jitnb.capture.handlers.table import handles, handles_each
from jitnb.capture.tracing.frames import TracedFrame

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


def holds(predicate: Any) -> bool:
    return bool(predicate)


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    return true_fn(*operands) if holds(pred) else false_fn(*operands)


def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]) -> Any:
    while holds(cond_fn(*carried_inputs)):
        carried_inputs = body_fn(*carried_inputs)
    return carried_inputs


@handles(holds)
def _holds(t: Tracer, predicate: Any) -> bool:
    try:
        return operators.is_true(t, predicate)
    except Break as cause:
        raise (Break("control_flow", "the test") if cause.kind == "tensor_branch" else cause) from None


_STAND_INS = {torch.cond: cond, torch.while_loop: while_loop}


@handles_each(*_STAND_INS)
def _control_flow(t: Tracer, original: Any, /, *args: Any, **kwargs: Any) -> TracedFrame:
    frame = t.call(_STAND_INS[original], *args, **kwargs)
    frame.is_forward = True  # resume it at a break, and never call the original in its place
    return frame


@handles(torch.inference_mode.__enter__, torch.inference_mode.__exit__)
def _switch_inference_mode(t: Tracer, /, *args: Any) -> None:
    """It changes what kind of tensor every operator makes, so no one graph spans it."""
    t.frames[-1].is_forward = True  # if it is torch's decorator, go on into the function that it wraps
    raise Break("inference_mode")


@handles(*(f"torch._dynamo.decorators.{name}" for name in ("mark_dynamic", "maybe_mark_dynamic", "mark_static")))
def _mark(t: Tracer, /, *args: Any, **kwargs: Any) -> None:
    """A mark tells how a tensor is to enter a graph, and this one is in a graph already."""


def _checks(*kinds: str) -> list[Any]:
    """Those that this release of PyTorch has."""
    return [getattr(torch, f"_check{kind}") for kind in kinds if hasattr(torch, f"_check{kind}")]


@handles(*_checks("", "_index", "_value", "_type", "_not_implemented"))
def _check(t: Tracer, cond: Any, message: Any = None) -> None:
    """The condition is guarded. If it fails, torch words the error."""
    if t.concrete(cond) is not True:
        raise Break("raises")


@handles(*_checks("_is_size"))
def _check_is_size(t: Tracer, i: Any, message: Any = None, *, max: Any = None) -> None:
    _check(t, operators.binary(t, operator.ge, i, 0))
    if t.resolve(max) is not None:
        _check(t, operators.binary(t, operator.le, i, max))
