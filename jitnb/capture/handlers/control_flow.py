"""torch's own control flow, assertions and inference mode.

`torch.cond`, `while_loop` and `associative_scan` would start torch's compiler, so they become the plain Python that
defines them. A test of a tensor ends the graph, as a boundary and not as a fault. Each branch is compiled when it is
first taken.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture.breaks import Break, native
from jitnb.capture.handlers import operators
from jitnb.capture.handlers.table import Callee, handles, handles_each
from jitnb.capture.handlers.world import iterate, kind_of
from jitnb.capture.tracing.frames import TracedFrame
from jitnb.capture.tracing.values import Traced, is_tensor

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


def holds(predicate: object) -> bool:
    return bool(predicate)


def cond(
    pred: object, true_fn: Callable[..., object], false_fn: Callable[..., object], operands: Sequence[object] = ()
) -> Any:
    return true_fn(*operands) if holds(pred) else false_fn(*operands)


def while_loop(
    cond_fn: Callable[..., object], body_fn: Callable[..., Sequence[object]], carried_inputs: Sequence[object]
) -> Any:
    while holds(cond_fn(*carried_inputs)):
        carried_inputs = body_fn(*carried_inputs)
    return carried_inputs


def associative_scan(
    combine_fn: Callable[..., object], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    """One step after another, over a tensor or a flat sequence of them."""
    is_single = isinstance(xs, torch.Tensor)
    steps = list(xs.unbind(dim)) if is_single else list(zip(*[each.unbind(dim) for each in xs]))
    order = -1 if reverse else 1
    totals = list(itertools.accumulate(steps[::order], combine_fn))[::order]
    return torch.stack(totals, dim) if is_single else type(xs)([torch.stack(each, dim) for each in zip(*totals)])


@handles(holds)
def _holds(t: Tracer, predicate: Traced) -> bool:
    try:
        return operators.is_true(t, predicate)
    except Break as cause:
        raise (Break("control_flow", "the test") if cause.kind == "tensor_branch" else cause) from None


def _enter(t: Tracer, stand_in: Callable[..., Traced], /, *args: Traced, **kwargs: Traced) -> TracedFrame:
    frame = t.call(stand_in, *args, **kwargs)
    frame.is_forward = True  # resume it at a break, and never call the original in its place
    return frame


_STAND_INS: dict[Any, Any] = {torch.cond: cond, torch.while_loop: while_loop}


@handles_each(*_STAND_INS)
def _control_flow(t: Tracer, original: Callee, /, *args: Traced, **kwargs: Traced) -> TracedFrame:
    return _enter(t, _STAND_INS[original], *args, **kwargs)


@handles("torch._higher_order_ops.associative_scan.associative_scan")
def _scan(t: Tracer, combine_fn: Traced, xs: Traced, *args: Traced, **kwargs: Traced) -> Any:
    parts = list(iterate(t, xs)) if kind_of(t, xs) in (tuple, list) else [xs]
    if not all(is_tensor(t.resolve(each)) for each in parts):
        raise native("scans over nested containers")
    return _enter(t, associative_scan, combine_fn, xs, *args, **kwargs)


@handles(torch.inference_mode.__enter__, torch.inference_mode.__exit__)
def _switch_inference_mode(t: Tracer, /, *args: Traced) -> None:
    """It changes what kind of tensor every operator makes, so no one graph spans it."""
    t.frames[-1].is_forward = True  # if it is torch's decorator, go on into the function that it wraps
    raise Break("inference_mode")


@handles(*(f"torch._dynamo.decorators.{name}" for name in ("mark_dynamic", "maybe_mark_dynamic", "mark_static")))
def _mark(t: Tracer, /, *args: Traced, **kwargs: Traced) -> None:
    """A mark tells how a tensor is to enter a graph, and this one is in a graph already."""


def _checks(*kinds: str) -> list[Any]:
    """Those that this release of PyTorch has."""
    return [getattr(torch, f"_check{kind}") for kind in kinds if hasattr(torch, f"_check{kind}")]


@handles(*_checks("", "_index", "_value", "_type", "_not_implemented"))
def _check(t: Tracer, cond: Traced, message: Traced = None) -> None:
    """The condition is guarded. If it fails, torch words the error."""
    if t.concrete(cond) is not True:
        raise Break("raises")


@handles(*_checks("_is_size"))
def _check_is_size(t: Tracer, i: Traced, message: Traced = None, *, max: Traced = None) -> None:
    _check(t, operators.binary(t, operator.ge, i, 0))
    if t.resolve(max) is not None:
        _check(t, operators.binary(t, operator.le, i, max))
