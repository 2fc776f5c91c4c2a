"""Random routines of every kind: `python -m tests.backends.cpu.routines.sweep [COUNT [FIRST SEED [KIND]]]`."""

import random
import sys

import torch

from jitnb.backends.cpu.machine import host_machine, narrowed
from tests.backends.cpu.routines.cases import attention, convolution, matmul, with_zeros
from tests.backends.cpu.routines.checking import check, emulated_avx512, new_case


def size(rng, largest):
    round_sizes = [size for size in (1, 2, 16, 32, 48, 64, 128, 256, 512, 1024) if size <= largest]
    return rng.choice([rng.choice(round_sizes), rng.randint(1, min(largest, 20)), rng.randint(1, largest)])


def random_matmul(rng):
    sizes = rng.choice([1, 1, 2, 5]), size(rng, 300), size(rng, 1200), size(rng, 1200)
    layout = "".join(rng.choices("NTSB", (5, 5, 1, 1), k=2))
    return matmul, (*sizes, layout, rng.choice([0, 0, 3]), rng.random() < 0.5), sizes


def random_attention(rng):
    batch, key_heads, group = rng.randint(1, 2), rng.randint(1, 3), rng.choice([1, 1, 2])
    # With one key the true gradients of queries and keys are 0, and only rounding is left to compare.
    queries, keys, features = size(rng, 300), max(size(rng, 300), 2), size(rng, 100)
    bias = rng.choice([None, None, (queries, keys), (batch, 1, 1, keys), (key_heads * group, queries, 1)])
    sizes = batch, key_heads * group, queries, keys, features
    options = rng.random() < 0.5, bias and torch.randn(bias), key_heads
    return attention, (rng.choice(["forward", "backward"]), *sizes, *options), sizes


def random_convolution(rng):
    method = rng.choice(["any", "any", "3-d", "3x3", "1x1", "depthwise", "sparse"])
    rank = 3 if method == "3-d" else 2

    def pair(*choices):
        return tuple(rng.choices(choices, k=rank))

    groups, inputs, outputs = rng.choice([1, 1, 1, 3]), size(rng, 150), size(rng, 150)
    window = pair(1, 2, 3, 5), pair(1, 1, 2, 3), pair(0, 1, 3), pair(1, 1, 2)
    match method:
        case "3-d":
            inputs, outputs = size(rng, 30) + 1, size(rng, 40)
        case "3x3":
            groups, inputs, outputs, window = (
                1,
                max(inputs, 16),
                max(outputs, 16),
                ((3, 3), 1, pair(0, 1, 1, 3), (1, 1)),
            )
        case "1x1":
            groups, window = 1, ((1, 1), 1, (0, 0), (1, 1))
        case "sparse":
            groups, inputs, outputs, window = (
                1,
                64 * rng.randint(1, 4),
                64 * rng.randint(1, 4),
                (pair(1, 2, 3), *window[1:]),
            )
        case "depthwise":
            groups, inputs, outputs = inputs, 1, 1
    extents = [
        max(size(rng, 30 if rank == 2 else 9), d * (k - 1) + 1 - 2 * p) for k, p, d in zip(window[0], *window[2:])
    ]
    which, image = rng.choice(["forward", "image", "weight"]), (rng.choice([1, 2, 7]), groups * inputs, *extents)
    options = (
        groups,
        rng.choice([None, (0, *range(2, rank + 2), 1), rng.sample(range(rank + 2), rank + 2)]),
        rng.random() < 0.5,
    )
    fixed = {*window[0], *(factor * groups for factor in (inputs, outputs)), inputs, outputs}
    make = (lambda *given: with_zeros(convolution(*given))) if method == "sparse" and which != "weight" else convolution
    return make, (which, image, groups * outputs, *window, *options), {image[0], *extents} - fixed


KINDS = {"matmul": random_matmul, "attention": random_attention, "convolution": random_convolution}


def check_random(kind, seed, machine=None):
    rng = random.Random(seed)
    make, arguments, may_vary = KINDS[kind](rng)
    symbolic = tuple(size for size in sorted(set(may_vary)) if size > 1 and rng.random() < 0.25)
    dtype = rng.choice(
        [torch.float32] * 3 + [torch.float64] + [torch.bfloat16, torch.float16] * (kind != "convolution")
    )
    try:
        check(make(new_case(dtype, symbolic), *arguments), machine)
    except Exception as error:
        error.add_note(f"seed {seed}: {kind}{arguments}, {dtype}, symbolic {symbolic}")
        raise


def main(count=300, first=0, kind=None):
    machines = [None]
    if "avx2" in host_machine().features:
        machines += [emulated_avx512(), narrowed(host_machine(), "avx2"), narrowed(host_machine(), "sse2")]
    for seed in range(int(first), int(first) + int(count)):
        check_random(kind or list(KINDS)[seed % len(KINDS)], seed, machines[seed % len(machines)])
    print("all agree with ATen")


if __name__ == "__main__":
    main(*sys.argv[1:])
