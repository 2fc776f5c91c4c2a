"""A captured graph in; out, pure forward and backward ATen graphs, and the wrapper that runs them."""

from jitnb.autograd.pipeline import Compilers, GraphCompiler, compile_with_autograd

__all__ = ["Compilers", "GraphCompiler", "compile_with_autograd"]
