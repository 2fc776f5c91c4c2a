"""Compiles the loop IR to machine code for this processor, with LLVM inside the process.

For `y[i] = x[i] * 2` with `i < 1001`, `schedule.py` may choose vectors of 16 lanes and one thread. `nest.py` then
writes a loop of 62 whole vectors and one masked vector for the last 9 elements, and `native.py` compiles it.
"""

from jitnb.backends.cpu.target import CpuTarget

__all__ = ["CpuTarget"]
