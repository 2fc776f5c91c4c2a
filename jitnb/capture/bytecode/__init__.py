"""Decodes CPython's bytecode into a few instructions of our own, and runs them on a stack machine. It needs no torch.

`return a.b + 1` becomes `LOAD a`, `APPLY getattr(_, 'b')`, `CONST 1`, `APPLY add(_, _)`, `RETURN`.
"""
