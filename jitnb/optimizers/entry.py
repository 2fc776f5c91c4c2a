"""Capture offers each call that ends a graph in a training step, and this says what to run in its place."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.utils import clip_grad
from torch.optim import Optimizer, swa_utils

from jitnb.journal.units import BreakRecord, Unit
from jitnb.optimizers import averaging, clipping
from jitnb.optimizers.kernels import CompileForMany, Site
from jitnb.optimizers.probing import altered
from jitnb.optimizers.stepping import Stepper, has_plain_step
from jitnb.options import FUSING_BACKENDS, Options

WhyNoKernels = Callable[[Options, set[torch.device]], str | None]

_FUSED: dict[object, Callable[..., object]] = {
    clip_grad.clip_grad_norm_: clipping.clip_grad_norm_,
    clip_grad.clip_grad_value_: clipping.clip_grad_value_,
    swa_utils.AveragedModel.update_parameters: averaging.update_parameters,
}


class FusedSteps:
    altered = staticmethod(altered)

    def __init__(self, compile_graph: CompileForMany, why_no_kernels: WhyNoKernels) -> None:
        self._compile_graph, self._why_no_kernels = compile_graph, why_no_kernels
        self._sites: weakref.WeakKeyDictionary[BreakRecord, Site] = weakref.WeakKeyDictionary()
        self._steppers: weakref.WeakKeyDictionary[Optimizer, Stepper] = weakref.WeakKeyDictionary()

    def may_fuse(self, optimizer: Optimizer, options: Options) -> bool:
        return _generates_code(options) and has_plain_step(optimizer)

    def __call__(self, options: Options, unit: Unit, boundary: BreakRecord, optimizer: Optimizer) -> bool:
        """Do what `optimizer.step()` does, or do nothing and return False."""
        if not has_plain_step(optimizer) or options.backend not in FUSING_BACKENDS:
            return False
        stepper = self._steppers.get(optimizer)
        if not stepper or stepper.boundary() is not boundary:
            stepper = self._steppers[optimizer] = Stepper(boundary, self._site(options, unit, boundary))
            devices = {param.device for group in optimizer.param_groups for param in group["params"]}
            stepper.is_off = bool(self._why_no_kernels(options, devices))  # torch takes many parameters in each call
        return not stepper.is_off and stepper.step(optimizer)

    def in_place_of(
        self, function: object, options: Options, unit: Unit, boundary: BreakRecord
    ) -> Callable[..., object] | None:
        """A function that does the same with fused kernels."""
        fused = _FUSED.get(function)
        return partial(fused, self._site(options, unit, boundary)) if fused and _generates_code(options) else None

    def _site(self, options: Options, unit: Unit, boundary: BreakRecord) -> Site:
        if (site := self._sites.get(boundary)) is None:
            site = self._sites[boundary] = Site(self._compile_graph, options, unit, boundary.origin)
        return site


def _generates_code(options: Options) -> bool:
    """A back end that studies graphs is better served by torch's own code."""
    return options.backend in FUSING_BACKENDS and not torch.is_inference_mode_enabled()
