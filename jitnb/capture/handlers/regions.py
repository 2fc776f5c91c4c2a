"""Which calls go to a region's shared code, and not into the caller's graph: marked ones, and large repeated blocks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture import limits
from jitnb.capture.breaks import RegionBreak
from jitnb.capture.handlers.table import DECLINE, handles
from jitnb.capture.markers import RegionSettings
from jitnb.capture.tracing.values import Lazy, Object

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


def _leave_for_region(t: Tracer, name: str, settings: RegionSettings) -> None:
    site = t.place, tuple(loop.passes for frame in t.frames for _, loop in frame.open_loops() if loop.is_over_layers)
    if t.calls_regions and t.can_pause and site not in t.lessons.inlined_regions:
        raise RegionBreak(name.rpartition("<locals>.")[2], settings, site)


@handles("jitnb.capture.markers.region.<locals>.marked")
def _call_marked(t: Tracer, marked: Object, /, *args: Any, **kwargs: Any) -> Any:
    _leave_for_region(t, marked.real.__qualname__, marked.real.__jitnb_region__)
    return DECLINE


def share_repeated_block(t: Tracer, module: Object, args: tuple[Any, ...]) -> None:
    """Make a region of a module that is one of many alike in a loop, if it is so large that the call costs nothing.

    This only chooses between two ways of getting the same result, so what it looks at needs no guard.
    """
    caller = next(each for each in reversed(t.frames) if each.decoded.code.co_name != "__call__")
    loops = [loop for _, loop in caller.open_loops()]
    if t.options.fullgraph or not loops or loops[-1].layers.count(module.kind.__name__) < limits.REPEATED_BLOCKS:
        return
    if module.real is None or hasattr(module.kind.forward, "__jitnb_region__"):  # type: ignore[attr-defined]
        return
    inputs = (each.real if type(each) is Lazy else each for each in args)
    sizes = [t.recorder.example(size) for size in next((e.shape for e in inputs if isinstance(e, torch.Tensor)), ())]
    # Each weight is used once for each place in the input: each token, or each pixel of a batch of images.
    places = math.prod(sizes[:1] + sizes[2:] if len(sizes) > 3 else sizes[:-1])
    weights = sum(each.numel() for each in module.real.parameters() if not torch.nn.parameter.is_lazy(each))
    if places * weights >= limits.MULTIPLICATIONS_WORTH_A_REGION:
        _leave_for_region(t, module.kind.__qualname__, RegionSettings())
