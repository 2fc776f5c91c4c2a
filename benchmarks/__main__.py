"""Prints each section's results as Markdown tables. Run nothing else meanwhile, and trust ratios over times."""

import argparse
import os
import tempfile
from functools import partial

from benchmarks import compile_time, cores, decoding, every_cell, memory, regions, run_time, specialists, steps
from benchmarks.harness import PEER
from benchmarks.workloads import WORKLOADS


def sections(peers):
    return {
        "speed": partial(run_time.speed, peers=peers),
        "symbolic": run_time.symbolic,
        "training-cell": run_time.training_cell,
        "whole-step": steps.whole_step,
        "python-loop": run_time.python_loop,
        "decoding": decoding.decoding,
        "plain-cells": every_cell.plain_cells,
        "specialists": specialists.specialists,
        "cores": cores.cores,
        "peak": memory.peak,
        "saved": partial(memory.saved, peers=peers),
        "depth": regions.depth,
        "regions": regions.regions,
        "first-result": compile_time.first_result,
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help="names or groups (default: all)")
    parser.add_argument("--only", action="append", choices=sections(()), help="a section to run (default: all)")
    parser.add_argument("--no-peer", action="store_true", help=f"leave {PEER} out of `speed` and `saved`")
    args = parser.parse_args()
    names = [n for n, (group, _) in WORKLOADS.items() if not args.workloads or {n, group} & set(args.workloads)]
    if not names:
        parser.error(f"no such workload; there are: {', '.join(WORKLOADS)}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JITNB_STRICT"] = "1"
        os.environ["KINETO_LOG_LEVEL"] = "10"  # the profiler, which counts bytes, would announce each start and stop
        os.environ.setdefault("JITNB_CACHE_DIR", cache)
        for title, section in sections(() if args.no_peer else (PEER,)).items():
            if not args.only or title in args.only:
                section(names)


if __name__ == "__main__":
    main()
