"""What compiling a repeated block once saves in compile time, and what it costs in run time."""

import dataclasses
import itertools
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
ROUNDS = 72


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


def _rounds_in_every_order(steps):
    """Seconds for one call of each step, by round. No step always inherits the heap and caches of one other."""
    for step in steps.values():
        harness.seconds(step, 3)
    orders = itertools.islice(itertools.cycle(itertools.permutations(steps)), ROUNDS)
    return [{name: harness.seconds(steps[name]) for name in order} for order in orders]


def regions(_):
    torch.set_grad_enabled(True)
    _compiled(_gpt(1))  # loads the compiler
    work = _gpt(DEPTH)
    shallow, shared = (statistics.median(_compiled(each)[1] for _ in range(3)) for each in (_gpt(2), work))
    assert sum(call["reused"] for call in harness.facts()["regions"]) == DEPTH - 1, "the blocks do not share code"
    with mock.patch.object(limits, "REPEATED_BLOCKS", math.inf):
        inlined_step, inlined = _compiled(work)
        # The same program again: how far it is from the first shows how small a difference can be trusted.
        # Its parameter is named unlike `twin`'s, since functions with the same content share their compiled code.
        control_step = harness.stepper("jitnb", dataclasses.replace(work, fn=lambda *control: work.fn(*control)))
        control_step()
    assert not harness.facts()["regions"], "the blocks are not inlined"

    twin = dataclasses.replace(work, fn=lambda *args: work.fn(*args))  # compiled apart from the inlined ones
    steps = {"inlined": inlined_step, "inlined again": control_step, "regions": harness.stepper("jitnb", twin)}
    harness.require_eagers_results(steps["regions"](), harness.stepper("eager", work)())
    assert harness.facts()["regions"], "the timed blocks are not regions"
    rounds = _rounds_in_every_order(steps)

    title = "Regions (GPT, forward and backward, empty disk cache)"
    header(title, "Model", "Compile, s", "Against 2 blocks", "Step, ms", "Against inlined")
    row("2 blocks", f"{shallow:.2f}", "1.00x", "", "")
    for name, seconds in {"inlined": inlined, "inlined again": None, "regions": shared}.items():
        compiling = (f"{seconds:.2f}", f"{seconds / shallow:.2f}x") if seconds else ("", "")
        step = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times[name] / times["inlined"] for times in rounds)
        row(f"{DEPTH} blocks, {name}", *compiling, f"{step * 1e3:.0f}", f"{ratio:.3f}x")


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
