"""Times whole notebook cells as their user waits for them, with and without `%%compile`.

Each contender has an IPython process of its own, with empty caches. They take turns at running the cell, with other
data each time, so that a busy moment falls on all alike. Every result must agree with eager's.

    first     the cell's first run, compiling included
    again     the median ratio of its runs from the third on
    restart   its first run in a new process that keeps the disk cache
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.harness import PEER, facts, header, row
from benchmarks.jobs import JOBS

FIGURES = ("first", "again", "restart")
# By default glibc may give memory back after every step, and page faults then make a job's time swing threefold.
STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_THRESHOLD_": "33554432"}


def run_cell(source):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        shell.run_cell(source, store_history=True).raise_error()
    return shell.user_ns


def set_up(job, cache):
    os.environ.update(JITNB_STRICT="1", JITNB_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    run_cell(f"import torch, torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0)\n{job.setup}")


def timed_run(job, contender, index):
    run_cell(f"torch.manual_seed({index})\n{job.data}")
    start = time.perf_counter()
    if index == 0:
        run_cell({"eager": "", "jitnb": "%load_ext jitnb", PEER: job.peer}[contender])
    result = run_cell("%%compile\n" * (contender == "jitnb") + job.cell)["result"]
    return time.perf_counter() - start, torch.as_tensor(result).detach().double().numpy()


def counts():
    found = facts()
    return ", ".join(f"{len(found[table])} {table}" for table in ("graphs", "breaks", "fallbacks"))


def sit(job, contenders, runs, cache):
    """Each contender's seconds for each run, and what jitnb's report counts."""
    seconds = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        kernels = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        for ready in [kernel.submit(set_up, job, cache) for kernel in kernels.values()]:
            ready.result()
        for index in range(runs):
            results = {}
            for name in contenders[:: -1 if index % 2 else 1]:
                taken, results[name] = kernels[name].submit(timed_run, job, name, index).result()
                seconds[name].append(taken)
            want = torch.from_numpy(results["eager"])
            for name, got in results.items():
                error = (torch.from_numpy(got) - want).norm() / want.norm()
                assert error <= job.tolerance, f"{name} differs from eager by {error:.1e}"
        return seconds, kernels["jitnb"].submit(counts).result()


def speed_ups(job, contenders, runs, restarts):
    with tempfile.TemporaryDirectory() as cache:
        seconds, counted = sit(job, contenders, runs, cache)
        restarted = sit(job, contenders, 1, cache)[0] if restarts else None
    figures = {}
    for name in contenders[1:]:
        ratios = [eager / own for eager, own in zip(seconds["eager"], seconds[name])]
        figures[name] = [ratios[0], statistics.median(ratios[2:])]
        figures[name] += [restarted["eager"][0] / restarted[name][0]] if restarted else []
    return statistics.median(seconds["eager"]), figures, counted


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.sittings", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--runs", type=int, default=5, choices=range(3, 100), metavar="N", help="of each cell")
    parser.add_argument("--no-restart", action="store_true", help="leave that figure out, which saves a third")
    parser.add_argument("--peer", action="store_true", help=f"time {PEER} too")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"no such job: {min(unknown)}")
    os.environ.update(STEADY_MALLOC)
    compilers = ["jitnb", PEER] if args.peer else ["jitnb"]
    columns = [f"{name}: {figure}" for name in compilers for figure in FIGURES[: 2 if args.no_restart else 3]]
    header("Whole cells, as speed-ups over eager", "Job", "Eager, s", *columns, "jitnb's report")
    rows = []
    for name in args.jobs or JOBS:
        eager, figures, counted = speed_ups(JOBS[name], ["eager", *compilers], args.runs, not args.no_restart)
        rows.append([figure for own in figures.values() for figure in own])
        row(name, f"{eager:.1f}", *(f"{figure:.2f}x" for figure in rows[-1]), counted)
    row("geomean", "", *(f"{statistics.geometric_mean(column):.2f}x" for column in zip(*rows)), "")


if __name__ == "__main__":
    # IPython takes over `__main__` in each worker, so they must find these functions under the module's own name.
    importlib.import_module(__spec__.name).main()
