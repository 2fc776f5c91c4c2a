"""`zero_grad()` and `backward()` in a training step. Knowing that they follow lets the graph before them do less."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from jitnb.capture.breaks import Break
from jitnb.capture.handlers import stand_ins
from jitnb.capture.handlers.table import handles, handles_each
from jitnb.capture.handlers.tensors import CLEARED_AT, HAS_READ_GRAD
from jitnb.capture.tracing.values import Object, Traced, is_tensor
from jitnb.options import FUSING_BACKENDS
from jitnb.recording import guard_kinds as kinds
from jitnb.torch_private import top_saved_tensor_hooks

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_ZERO_GRAD = Optimizer.zero_grad


def _is_only_for_speed(t: Tracer) -> bool:
    return t.options.backend in FUSING_BACKENDS and not (t.options.observer or t.tool or t.is_in_handler)


def _is_one(size: int | torch.SymInt) -> bool:
    return type(size) is int and size == 1


@handles(torch.Tensor.backward)
def _backward(t: Tracer, /, *args: Traced, **kwargs: Traced) -> None:
    """The graph ends here in any case. See `autograd/spent.py` for what it gains by knowing why."""
    is_plain = len(args) == 1 and not kwargs and _is_only_for_speed(t) and not top_saved_tensor_hooks(False)
    loss = args[0] if is_plain else None
    if is_tensor(loss) and not t.outside.origin_of(loss) and loss.is_floating_point() and _is_one(loss.numel()):
        t.recorder.expect_backward(loss, t.origin)
        hooks = t.outside.checklist.constant(top_saved_tensor_hooks, "saved-tensor hooks")
        t.outside.checklist.guard(
            kinds.ABSENCE, "not {0}(False)", (hooks,), "are not set", "none", show=lambda _: "set", is_routine=True
        )
    raise Break("backward")


def clears_plainly(optimizer: object) -> bool:
    return getattr(type(optimizer), "zero_grad", None) is _ZERO_GRAD and "zero_grad" not in vars(optimizer)


def clear_gradients(optimizer: Optimizer, set_to_none: bool = True) -> None:
    """torch's `zero_grad()`, less the profiler's range that takes most of its time."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = None


@handles_each(stand_ins.zero_grad, nn.Module.zero_grad)
def _zero_grad(t: Tracer, callee: object, /, *args: Traced, **kwargs: Traced) -> None:
    """A side effect before the graph, or after its forward pass. Elsewhere that would free the gradients too late."""
    owner = t.resolve(args[0]) if len(args) == 1 else None
    is_to_none = all(name == "set_to_none" and t.concrete(each) is True for name, each in kwargs.items())
    is_early = callee is stand_ins.zero_grad and not (t.recorder.ops or t.outside.effects or HAS_READ_GRAD in t.memo)
    has_place = _is_only_for_speed(t) and (is_early or t.recorder.has_history)
    if not (type(owner) is Object and owner.source and is_to_none and has_place):
        raise Break("optimizer")
    if callee is stand_ins.zero_grad:
        if not clears_plainly(owner.real):
            raise Break("optimizer")
        sources = owner.source, t.outside.checklist.constant(clears_plainly)
        t.outside.checklist.guard(kinds.CODE, "{1}({0})", sources, "has torch's zero_grad", "torch's", is_routine=True)
        callee = clear_gradients
    t.memo.setdefault(CLEARED_AT, t.step)
    t.outside.add_effect("{0}({1})", t.outside.checklist.constant(callee, "zero_grad"), owner)
    if is_early:
        t.outside.early_effects.append(t.outside.effects.pop())


@handles(AveragedModel.update_parameters)
def _average(t: Tracer, /, *args: Traced, **kwargs: Traced) -> None:
    raise Break("optimizer")
