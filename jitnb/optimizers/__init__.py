"""`optimizer.step()` in compiled code: torch's elementwise optimizers update each parameter with one kernel."""

from jitnb.optimizers.stepping import FusedSteps

__all__ = ["FusedSteps"]
