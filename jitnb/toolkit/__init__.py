"""The autograd stage on its own, for those who study or extend it. Every entry point is guarded, as `compile` is."""

from jitnb.toolkit.aot import aot_function, aot_module, memory_efficient_fusion
from jitnb.toolkit.joint import joint_graph
from jitnb.toolkit.minify import minify

__all__ = ["aot_function", "aot_module", "joint_graph", "memory_efficient_fusion", "minify"]
