"""Generates the running result of a reduction. Each lane of a vector keeps its own, until they are combined."""

from __future__ import annotations

import math

import torch

from jitnb.backends.cpu import primitives
from jitnb.backends.cpu.builder import F64, IrBuilder, Register
from jitnb.loops.ir import Reduce
from jitnb.loops.values import combiner, identity


class Accumulator:
    def __init__(self, b: IrBuilder, reduce: Reduce, lanes: int, is_long: bool) -> None:
        """A float sum that `is_long` must be `flush`ed every so often, and after its last `add`."""
        self._b, self._reduce = b, reduce
        # LLVM takes a wide vector of bits apart on every turn of a loop, so bools are kept as bytes.
        self._dtype = torch.uint8 if reduce.dtype == torch.bool and reduce.op in ("max", "min") else reduce.dtype
        self._type = primitives.register_type(self._dtype).vector(lanes)
        self._running = b.variable(identity(reduce.op, reduce.dtype), self._type)
        is_float = reduce.dtype.is_floating_point
        self._total = b.variable(0.0, F64.vector(lanes)) if is_long and is_float and reduce.op == "sum" else None
        # The processor's own max and min drop NaNs, and are much quicker than a chain that keeps them.
        self._last_nan = b.variable(0.0, self._type) if is_float and reduce.op in ("max", "min") else None

    def add(self, value: Register, live: Register | None) -> None:
        b, old = self._b, self._running.value
        value = b.splat(primitives.apply("cast", [value], self._reduce.dtype, self._dtype), self._type.lanes)
        if self._last_nan is None:
            new = self._combine(old, value)
        else:
            is_nan = b.compare("uno", value, value)
            self._last_nan.value = b.select(is_nan if live is None else is_nan & live, value, self._last_nan.value)
            new = self._combine(value, old)
        self._running.value = new if live is None else b.select(live, new, old)

    def flush(self) -> None:
        """Move a short sum into the float64 total, so that rounding errors do not grow with the length."""
        if self._total is not None:
            self._total.value += self._b.convert("fpext", self._running.value, F64)
            self._running.value = 0.0

    def result(self, across_lanes: bool) -> Register:
        b = self._b
        result = (self._total or self._running).value
        if across_lanes:
            result = b.fold(result, self._combine)
        if self._last_nan is not None:
            is_nan = b.compare("uno", self._last_nan.value, 0.0)
            return b.select(b.any(is_nan) if across_lanes else is_nan, math.nan, result)
        return primitives.apply("cast", [result], torch.float64 if self._total else self._dtype, self._reduce.dtype)

    def _combine(self, left: Register, right: Register) -> Register:
        op, dtype = self._reduce.op, self._dtype
        if self._last_nan is not None:
            return (self._b.maximum if op == "max" else self._b.minimum)(left, right)
        return primitives.apply(combiner(op, dtype), [left, right], dtype, dtype)
