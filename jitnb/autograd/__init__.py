"""A captured graph in; out, pure forward and backward ATen graphs, and the wrapper that runs them."""

from jitnb.autograd.pipeline import Compilers, compile_with_autograd

__all__ = ["Compilers", "compile_with_autograd"]
