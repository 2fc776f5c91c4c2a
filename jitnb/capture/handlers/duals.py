"""`torch.autograd.forward_ad`: a `dual_level` block that fits in one graph is part of it.

The level is really open while the block is traced, so the fakes carry tangents by torch's own rules. Entering and
leaving it are nodes of the graph. If the graph has to end inside the block, the whole block runs in Python.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.autograd import forward_ad

from jitnb import ambient
from jitnb.capture.breaks import Break, Restart, native
from jitnb.capture.handlers import operands
from jitnb.capture.handlers.table import DECLINE, handles
from jitnb.capture.tracing.values import Traced
from jitnb.recording import transforms

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


def make_dual(tensor: torch.Tensor, tangent: torch.Tensor) -> torch.Tensor:
    return forward_ad.make_dual(tensor, tangent)


def unpack_dual(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    return tuple(forward_ad.unpack_dual(tensor))  # type: ignore[return-value]


@handles(forward_ad.enter_dual_level)
def _enter(t: Tracer) -> int:
    cause = native("opens a level of forward-mode differentiation that does not fit in one graph")
    if ambient.has_dual_level() or t.recorder.is_transformed or not t.recorder.can_transform or t.tool:
        raise cause
    if operands.record(t, torch.is_inference_mode_enabled, (), {}):
        raise cause
    transforms.load_rules("jvp")
    operands.record(t, ambient.enter_dual_level, (), {})
    step = t.step

    def check(_: object) -> None:
        if ambient.has_dual_level() and t.memo[_enter] == step:
            raise Restart(step, cause)

    t.memo[_enter] = step
    t.before_stop.append(check)
    return 0


def _is_ours(t: Tracer, level: Traced) -> bool:
    if ambient.has_dual_level() and t.concrete(level) not in (None, 0):
        raise Break("raises")
    return ambient.has_dual_level()


@handles(forward_ad.exit_dual_level)
def _exit(t: Tracer, *, level: Traced = None) -> None:
    if not _is_ours(t, level):
        raise native("closes a level of forward-mode differentiation")
    operands.record(t, ambient.exit_dual_level, (), {})


@handles(forward_ad.make_dual)
def _make_dual(t: Tracer, tensor: Traced, tangent: Traced, *, level: Traced = None) -> Traced:
    if not _is_ours(t, level):
        raise Break("raises")
    return operands.record(t, make_dual, (tensor, tangent), {})


@handles(forward_ad.unpack_dual)
def _unpack_dual(t: Tracer, tensor: Traced, *, level: Traced = None) -> object:
    if not _is_ours(t, level):
        return DECLINE
    return t.call(forward_ad.UnpackedDualTensor, *operands.record(t, unpack_dual, (tensor,), {}))
