import itertools
import random

import sympy
import torch

from jitnb.loops.cutting import Lifetime, choose_cuts
from jitnb.loops.ir import Buffer
from jitnb.loops.memory import _arena
from jitnb.loops.sizes import estimate
from jitnb.loops.symbols import Symbols


def test_buffers_alive_together_never_overlap_at_any_size():
    rng, (n, m) = random.Random(0), sympy.symbols("n m", integer=True, positive=True)
    for _ in range(20):
        lengths = [rng.choice([16, 160, 16 * n, 48 * n, 16 * n * m, 32 * m - 16]) for _ in range(12)]
        buffers = [Buffer(f"b{i}", torch.float32, length, torch.device("cpu")) for i, length in enumerate(lengths)]
        lives = {buffer: sorted(rng.choices(range(10), k=2)) for buffer in buffers}
        uses = [[buffer for buffer in buffers if step in lives[buffer]] for step in range(10)]
        offsets, total = _arena(uses, Symbols(hints={n: 4, m: 3}))
        for sizes in ({n: 1, m: 1}, {n: 4, m: 3}, {n: 100, m: 1}, {n: 1, m: 100}):
            start = {buffer: estimate(offsets[buffer], sizes) for buffer in buffers}
            end = {buffer: start[buffer] + 4 * estimate(buffer.length, sizes) for buffer in buffers}
            assert max(end.values()) <= estimate(total, sizes) and not any(x % 64 for x in start.values())
            for a, b in itertools.combinations(buffers, 2):
                are_apart_in_time = lives[a][1] < lives[b][0] or lives[b][1] < lives[a][0]
                assert are_apart_in_time or end[a] <= start[b] or end[b] <= start[a]


def test_a_run_is_cut_only_as_often_as_its_budget_needs():
    """Like a backward pass: each of eight steps is the last to read a saved tensor, and writes a gradient."""
    size = 1 << 20
    lives = [Lifetime(size, -1, step) for step in range(8)] + [Lifetime(size, step, 8) for step in range(8)]
    assert choose_cuts(lives, 8, {0}, budget=16 * size) == [0]
    assert choose_cuts(lives, 8, {0, 5}, budget=16 * size) == [0, 5]
    assert choose_cuts(lives, 8, {0}, budget=12 * size) == [0, 4]
    assert choose_cuts(lives, 8, {0}, budget=0) == list(range(8))
    assert choose_cuts([], 0, set(), budget=0) == []
