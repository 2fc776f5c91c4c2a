"""The loop IR in; machine code for this processor, made by LLVM inside the process, out."""

from jitnb.backends.cpu.target import CpuTarget

__all__ = ["CpuTarget"]
