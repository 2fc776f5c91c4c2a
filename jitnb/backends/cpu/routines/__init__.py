"""A matmul, convolution, attention or scan step in; code that computes it near the processor's limit out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitnb.backends.cpu.routines.attention import emit_attention, emit_attention_gradient
from jitnb.backends.cpu.routines.convolution import emit_convolution
from jitnb.backends.cpu.routines.emptiness import unless_empty
from jitnb.backends.cpu.routines.matmul import emit_matmul
from jitnb.backends.cpu.routines.scan import emit_scan
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import (
    Attention,
    AttentionGradient,
    Convolution,
    ConvolutionImageGradient,
    ConvolutionWeightGradient,
    Matmul,
    Routine,
    Scan,
)

_DRIVERS: dict[type[Routine], Callable[[StepBuilder, Any], None]] = {
    Matmul: emit_matmul,
    Convolution: emit_convolution,
    ConvolutionImageGradient: emit_convolution,
    ConvolutionWeightGradient: emit_convolution,
    Attention: emit_attention,
    AttentionGradient: emit_attention_gradient,
    Scan: emit_scan,
}


def emit_routine(b: StepBuilder, routine: Routine) -> None:
    with unless_empty(b, routine):
        _DRIVERS[type(routine)](b, routine)
