"""Compiles a pure ATen graph to fused loops, and plans their memory. `lower.py` lists the passes.

The three operators of `(x * 2).exp().sum(1)`, for an `x` of shape (8, 100), become one kernel:

    for i0 in range(8):
        sum1 = Sum()
        for r0 in range(100):
            sum1.include(exp(x[100*i0 + r0] * 2))
        buf2[i0] = sum1
"""
