"""What follows `backward()` in a training step: clipping, the optimizer's step and a moving average of the weights.

Each gets one kernel that serves every parameter, so the time to compile it does not grow with the model.
"""

from jitnb.optimizers.entry import FusedSteps

__all__ = ["FusedSteps"]
