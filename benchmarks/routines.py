"""Time each CPU routine beside ATen and the processor's limit: `python -m benchmarks.routines [PATTERN]`."""

import argparse
import ctypes
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from jitnb.backends.cpu import CpuTarget
from jitnb.backends.cpu.builder import F32, PTR
from jitnb.backends.cpu.machine import host_machine, narrowed
from jitnb.backends.cpu.native import Compilation
from jitnb.backends.cpu.step import StepBuilder
from jitnb.options import Options
from tests.backends.cpu.routines.cases import Case, attention, convolution, matmul

# (batch, rows, depth, columns, layout)
MATMULS = [
    (1, 1, 32, 32, "NT"), (1, 1, 768, 3072, "NT"), (1, 1, 768, 3072, "NN"), (1, 4, 768, 3072, "NN"),
    (1, 12, 768, 3072, "NT"), (1, 2000, 500, 1, "NN"), (1, 64, 64, 64, "NT"),
    (1, 32, 256, 512, "NT"), (1, 32, 512, 256, "NN"), (1, 512, 32, 256, "TN"),
    (1, 128, 784, 512, "NT"), (1, 512, 128, 784, "TN"), (1, 128, 256, 10, "NT"), (1, 10, 128, 256, "TN"),
    (1, 512, 256, 256, "NT"), (1, 512, 256, 1024, "NT"), (1, 512, 1024, 256, "NT"), (1, 512, 1024, 256, "NN"),
    (1, 1024, 512, 256, "TN"), (1, 256, 512, 1024, "TN"), (1, 512, 384, 1536, "NT"), (1, 512, 1536, 384, "NT"),
    (1, 64, 768, 3072, "NN"), (1, 64, 768, 50257, "NT"), (1, 333, 777, 555, "TT"), (1, 1024, 1024, 1024, "NN"),
    (1, 10000, 20, 50, "NT"), (1, 50, 10000, 20, "TN"), (48, 64, 32, 64, "NT"), (512, 16, 16, 16, "NN"),
]  # fmt: skip
# (batch, heads, queries, keys, features, is causal)
ATTENTIONS = [(4, 4, 128, 128, 64, True), (8, 12, 64, 64, 32, False), (1, 12, 64, 64, 64, True),
              (1, 8, 1024, 1024, 64, True), (2, 6, 197, 197, 64, False), (1, 12, 1, 500, 64, False)]  # fmt: skip
# (image, outputs, size, stride, padding, dilation, groups)
CONVOLUTIONS = [
    ((16, 3, 32, 32), 32, 3, 1, 1), ((16, 32, 32, 32), 32, 3, 1, 1), ((16, 32, 16, 16), 64, 3, 1, 1),
    ((16, 64, 16, 16), 64, 3, 1, 1), ((64, 1, 28, 28), 16, 5, 1, 2), ((64, 6, 14, 14), 16, 5, 1, 0),
    ((4, 3, 224, 224), 64, 7, 2, 3), ((4, 64, 56, 56), 128, 3, 2, 1), ((4, 128, 28, 28), 128, 3, 1, 1),
    ((4, 256, 14, 14), 256, 3, 1, 1), ((4, 512, 7, 7), 512, 3, 1, 1), ((4, 256, 14, 14), 1024, 1, 1, 0),
    ((4, 96, 56, 56), 96, 3, 1, 1, 1, 96), ((4, 144, 56, 56), 144, 3, 2, 1, 1, 144),
    ((8, 24, 48, 48), 24, 3, 1, 1, 1, 24), ((4, 384, 14, 14), 384, 7, 1, 3, 1, 384), ((1, 512, 7, 7), 512, 3, 1, 1),
    ((1, 256, 14, 14), 256, 3, 1, 1), ((1, 64, 56, 56), 128, 3, 2, 1), ((32, 256, 4, 4), 512, 3, 2, 1),
    ((4, 128, 28, 28), 128, 3, 1, 1, 1, 32), ((4, 3, 128, 128), 3, 5, 1, 2, 1, 3), ((8, 16, 64, 64), 3, 3, 1, 1),
]  # fmt: skip


def cases():
    for sizes in MATMULS:
        yield matmul, sizes
    for which in ("forward", "backward"):
        yield from ((attention, (which, *sizes)) for sizes in ATTENTIONS)
    for which in ("forward", "image", "weight"):
        yield from ((convolution, (which, *sizes)) for sizes in CONVOLUTIONS)


def seconds_per_call(function, rounds=2, budget=0.004):
    """The best of a few rounds, since noise only ever adds time."""

    def one_round(calls):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    function()
    calls = max(1, int(budget / one_round(1)))
    return min(one_round(calls) for _ in range(rounds))


def fma_limit():
    """Measured float32 GFLOP/s of multiply-adds on registers alone, on as many threads as PyTorch uses."""
    b, steps, chains = StepBuilder(host_machine(), {}), 1_000_000, 12
    vector = F32.vector(b.lanes(F32))
    with b.function("step", [PTR], exported=True) as (memory,):
        factor, sums = b.load(vector, memory), [b.variable(chain, vector) for chain in range(chains)]
        with b.loop(0, steps):
            for total in sums:
                total.value = b.fma(total.value, factor, factor)
        b.store(sum(total.value for total in sums), memory)
    with Compilation(b.machine) as compilation:
        name = compilation.add(b.text())
        library = compilation.load([name])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address(name))
    memories = torch.zeros(torch.get_num_threads(), vector.lanes)

    def rate(memory):
        return 2e-9 * steps * chains * vector.lanes / seconds_per_call(lambda: spin(memory.data_ptr()), rounds=20)

    with ThreadPoolExecutor(len(memories)) as pool:
        return sum(pool.map(rate, memories))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects rows")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--level", choices=["sse2", "sse4", "avx2"], help="generate code for an older x86")
    options = parser.parse_args()
    dtype = torch.float64 if options.float64 else torch.float32
    machine = narrowed(host_machine(), options.level) if options.level else host_machine()
    limit = fma_limit() * 4 / dtype.itemsize
    print(f"{f'limit: {limit:.0f} GFLOP/s':58}{'us':>9}{'GFLOP/s':>9}{'of limit':>9}{'ATen':>7}{'ratio':>7}")
    for make, arguments in cases():
        name = f"{make.__name__} {' '.join(map(str, arguments))}"
        if not re.search(options.pattern, name):
            continue
        case = make(Case(dtype), *arguments)
        contenders = case.build(machine), partial(case.reference, lambda operand: operand)
        ours, theirs = map(min, zip(*[map(seconds_per_call, contenders) for _ in range(3)]))
        rate = case.flops / ours / 1e9
        note = "" if CpuTarget(Options(), machine).implements(case.step, {}) else "  left to ATen"
        print(f"{name:58}{ours * 1e6:9.1f}{rate:9.0f}{rate / limit:9.0%}", end="")
        print(f"{case.flops / theirs / 1e9:7.0f}{theirs / ours:7.2f}{note}")


if __name__ == "__main__":
    main()
