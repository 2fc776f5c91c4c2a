"""`optimizer.step()` in compiled code: SGD, Adam and AdamW update each parameter with one fused kernel."""

from jitnb.optimizers.stepping import FusedSteps

__all__ = ["FusedSteps"]
