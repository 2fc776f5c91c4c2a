"""Whether the work would keep many cores busy, found by counting the pieces that each kernel is cut into."""

import re

import torch

import jitnb
from benchmarks import harness
from benchmarks.harness import header, row
from benchmarks.run_time import kernels_per_call

THREADS = 16
_LEAST_SHARE = 0.01  # of the time in kernels
_LEAST_SECONDS = 30e-6  # on one thread; waking the others takes a few microseconds
_WELL_USED = 0.75


def pieces_of(listing):
    """How many pieces a kernel's longest parallel section has, from its LLVM listing."""
    bodies = dict(re.findall(r"define internal void @(task\d+)(.*?)\n}", listing, re.DOTALL))
    counts = dict(re.findall(r"ptr @(task\d+), ptr %\w+, i64 (\d+)\)", listing))
    return int(counts[max(counts, key=lambda task: len(bodies[task]))]) if counts else 1


def busy_share(pieces):
    """Of the threads' time, if the pieces are alike."""
    return pieces / (-(-pieces // THREADS) * THREADS)


def cores(names):
    header(
        f"Pieces for {THREADS} threads",
        "Workload",
        "Speed-up that they allow",
        "Kernels with too few: pieces, share of time",
    )
    threads = torch.get_num_threads()
    for name in names:
        harness.reset()
        step = harness.stepper("jitnb", harness.build(name))
        try:
            torch.set_num_threads(THREADS)
            step()
            report = jitnb.report()
            generated = (kernel["id"] for kernel in report.to_dict()["kernels"] if kernel["kind"] == "generated")
            pieces = {kernel: pieces_of(report.listing(kernel, "llvm")) for kernel in generated}
            torch.set_num_threads(1)
            kernels = [each for each in kernels_per_call(step, 2)[1] if each[0]["id"] in pieces]
        finally:
            torch.set_num_threads(threads)
        total = sum(seconds for *_, seconds in kernels)
        shared = sum(seconds / (THREADS * busy_share(pieces[kernel["id"]])) for kernel, _, seconds in kernels)
        poor = [
            f"{kernel['name']}: {pieces[kernel['id']]}, {seconds / total:.0%}"
            for kernel, runs, seconds in kernels
            if seconds > max(_LEAST_SHARE * total, _LEAST_SECONDS * runs)
            and busy_share(pieces[kernel["id"]]) < _WELL_USED
        ]
        row(name, f"{total / shared:.1f}x", "; ".join(poor) or "none")
