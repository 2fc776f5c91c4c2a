"""Hand-scheduled matmul, convolution, attention, scans and sorts. `operands.py` explains drivers and leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitnb.backends.cpu.routines.attention import emit_attention, emit_attention_gradient
from jitnb.backends.cpu.routines.convolution import emit_convolution, emit_product
from jitnb.backends.cpu.routines.emptiness import unless_empty
from jitnb.backends.cpu.routines.joint import emit_joint_matmul
from jitnb.backends.cpu.routines.ranking import emit_ranking
from jitnb.backends.cpu.routines.recurrence import emit_recurrence
from jitnb.backends.cpu.routines.scan import emit_scan
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops import routines

_DRIVERS: dict[type[routines.Routine], Callable[[StepBuilder, Any], None]] = {
    routines.Matmul: emit_product,
    routines.JointMatmul: emit_joint_matmul,
    routines.Convolution: emit_convolution,
    routines.ConvolutionImageGradient: emit_convolution,
    routines.ConvolutionWeightGradient: emit_convolution,
    routines.Attention: emit_attention,
    routines.AttentionGradient: emit_attention_gradient,
    routines.Recurrence: emit_recurrence,
    routines.Scan: emit_scan,
    routines.Ranking: emit_ranking,
}


def emit_routine(b: StepBuilder, routine: routines.Routine) -> None:
    with unless_empty(b, routine):
        _DRIVERS[type(routine)](b, routine)
