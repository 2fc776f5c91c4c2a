"""Turns a captured graph into pure forward and backward ATen graphs, and a wrapper that runs them in torch's autograd.

For `def f(x): return x.sin().sum()`, where `x` requires a gradient:

    forward(x):          y = sum(sin(x));  return y         # x itself is saved
    backward(x, grad_y): return mul(expand(grad_y), cos(x))
    wrapper(x):          y = forward(x);  give y a grad_fn that calls backward;  return y

`pipeline.py` has the steps in order, and docs/internals/autograd.md explains them.
"""

from jitnb.autograd.pipeline import Compilers, compile_with_autograd

__all__ = ["Compilers", "compile_with_autograd"]
