"""What compiling a repeated block once saves in compile time, and what it costs in run time."""

import dataclasses
import math
import os
import statistics
import tempfile
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks import harness
from benchmarks.harness import header, row
from benchmarks.workloads import GPT, training
from jitnb.capture import limits

DEPTH = 24


def _gpt(depth):
    torch.manual_seed(0)
    model, ids = GPT(depth=depth), torch.randint(512, (4, 128))
    return training(model, lambda x, y: F.cross_entropy(model(x).flatten(0, 1), y.flatten()), ids, ids.roll(-1, 1))


def _compiled(work):
    """A compiled step, and the seconds that compiling it took with an empty disk cache."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, JITNB_CACHE_DIR=cache):
        # A function with the same content would find the code that an earlier one compiled.
        harness.reset()
        step = harness.stepper("jitnb", work)
        return step, harness.seconds(step) - harness.seconds(step)


def regions(_):
    torch.set_grad_enabled(True)
    _compiled(_gpt(1))  # loads the compiler
    work = _gpt(DEPTH)
    shallow, shared = (statistics.median(_compiled(each)[1] for _ in range(3)) for each in (_gpt(2), work))
    assert sum(call["reused"] for call in harness.facts()["regions"]) == DEPTH - 1, "the blocks do not share code"
    with mock.patch.object(limits, "REPEATED_BLOCKS", math.inf):
        inlined_step, inlined = _compiled(work)
    assert not harness.facts()["regions"], "the blocks are not inlined"

    twin = dataclasses.replace(work, fn=lambda *args: work.fn(*args))  # compiled apart from the inlined one
    steps = {"inlined": inlined_step, "regions": harness.stepper("jitnb", twin)}
    harness.require_eagers_results(steps["regions"](), harness.stepper("eager", work)())
    times = harness.race(steps, rounds=41)  # a round is one long step, and page faults make it noisy

    title = "Regions (GPT, forward and backward, empty disk cache)"
    header(title, "Model", "Compile, s", "Against 2 blocks", "Step, ms", "Against inlined")
    row("2 blocks", f"{shallow:.2f}", "1.00x", "", "")
    for name, seconds in {"inlined": inlined, "regions": shared}.items():
        speed = f"{times[name] * 1e3:.0f}", f"{times[name] / times['inlined']:.3f}x"
        row(f"{DEPTH} blocks, {name}", f"{seconds:.2f}", f"{seconds / shallow:.2f}x", *speed)


def depth(_):
    header("Compile time against depth (GPT, forward and backward)", "Blocks", "As regions, s", "Inlined, s")
    torch.set_grad_enabled(True)
    _compiled(_gpt(1))
    times = []
    for blocks in (2, 20):
        _, shared = _compiled(_gpt(blocks))
        with mock.patch.object(limits, "REPEATED_BLOCKS", math.inf):
            times.append((shared, _compiled(_gpt(blocks))[1]))
        row(blocks, *(f"{seconds:.2f}" for seconds in times[-1]))
    row("ratio", *(f"{deep / shallow:.2f}x" for shallow, deep in zip(*times)))
