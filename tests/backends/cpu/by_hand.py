"""Kernels written by hand, for tests that must know exactly what the back end is given."""

import pytest
import torch

from jitnb.backends.cpu import CpuTarget
from jitnb.backends.cpu.machine import Processor, host_machine, narrowed
from jitnb.loops.ir import Apply, Axis, Buffer, Index, Kernel, Load, Store
from jitnb.loops.target import Run
from jitnb.options import Options

AARCH64 = Processor("aarch64-unknown-linux-gnu", "generic", frozenset(["neon"]))  # any host can compile for it

HOST = host_machine()
NARROWER = {level: narrowed(HOST, level) for level in ("avx2", "sse2") if level in HOST.features}
on_every_machine = pytest.mark.parametrize("machine", [HOST, *NARROWER.values()], ids=["host", *NARROWER])


def buffer_for(tensor):
    return Buffer("buffer", tensor.dtype, tensor.numel(), tensor.device)


def index(*terms, offset=0):
    return Index(terms, offset)


def build(kernels, buffers, machine=HOST, integers=(), floats=(), arena=None, arena_bytes=0, hints=None):
    run = Run(tuple(kernels), tuple(buffers), tuple(integers), tuple(floats), arena or {}, arena_bytes)
    return CpuTarget(Options(), machine).build([run], hints or {})[0]


def apply_each(machine, primitives, *operands):
    """`primitives` are (name, result dtype). Gives the result of each on the same flat operands."""
    i = Axis("i", len(operands[0]))
    results = [torch.empty(i.extent, dtype=dtype) for _, dtype in primitives]
    inputs, outputs = ([buffer_for(tensor) for tensor in tensors] for tensors in (operands, results))
    loads = tuple(Load(buffer, index((i, 1)), None) for buffer in inputs)
    stores = [Store(out, index((i, 1)), Apply(name, loads, dtype)) for out, (name, dtype) in zip(outputs, primitives)]
    build([Kernel((i,), (), tuple(stores))], inputs + outputs, machine).launch(*operands, *results)
    return results
