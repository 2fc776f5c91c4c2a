"""The places where torch's own layers do something that no graph can hold, and need not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitnb.capture.breaks import Break
from jitnb.capture.handlers.table import handles

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


@handles("torch.nn.modules.transformer._detect_is_causal_mask")
def _detect_is_causal_mask(t: Tracer, mask: Any, is_causal: Any = None, size: Any = None) -> bool:
    """torch reads the mask to find out whether it may be left out. Applying it gives the same result."""
    return t.resolve(is_causal) is True


@handles("torch.nn.modules.lazy.LazyModuleMixin._infer_parameters")
def _infer_parameters(t: Tracer, /, *args: Any, **kwargs: Any) -> None:
    for frame in t.frames[-2:]:  # the module's `__call__` goes on to its `forward`, which is to be traced
        frame.is_forward = True
    raise Break("lazy_module")
