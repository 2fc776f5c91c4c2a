"""Looks for stale hits: one process fills a cache with random cases, and another runs them with one thing changed."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback


def check_all(cases):
    """The number of failures. A case whose flag is set was run by the process before, and so must be found."""
    from tests.caching.variations import check

    failures = hits = 0
    for case, must_hit in cases:
        try:
            notes = check(case)
            hits += bool(notes)
            assert notes or not must_hit or not is_compiled(), "it was not found in the cache"
        except Exception:
            failures += 1
            print(f"FAILED {json.dumps(case)}\n{traceback.format_exc(limit=-3)}", flush=True)
    print(f"{len(cases)} cases, {hits} found in the cache, {failures} failed", flush=True)
    return failures


def is_compiled():
    from jitnb.api import JOURNAL

    return any(graph.kernels for unit in JOURNAL.units for graph in unit.graphs)


def in_a_new_process(cases, cache):
    variables = {"JITNB_STRICT": "1", "JITNB_CACHE_DIR": cache, "PYTHONHASHSEED": "random"}
    command = [sys.executable, "-m", "tests.caching", "--cases", "-"]
    return subprocess.run(command, input=json.dumps(cases), text=True, env=os.environ | variables).returncode


def main():
    parser = argparse.ArgumentParser("python -m tests.caching", description=__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch", type=int, default=30, help="cases for each pair of processes")
    parser.add_argument("--cases", type=argparse.FileType(), help="a JSON list of [case, must be found], to run here")
    args = parser.parse_args()
    if args.cases:
        sys.exit(bool(check_all(json.load(args.cases))))
    from tests.caching.variations import neighbour, random_case

    dice, end, has_failed = random.Random(args.seed), time.monotonic() + 60 * args.minutes, False
    with tempfile.TemporaryDirectory() as cache:
        while time.monotonic() < end:
            cases = [random_case(dice) for _ in range(args.batch)]
            has_failed |= in_a_new_process([(case, False) for case in cases], cache)
            changed = [(neighbour(case, dice), False) for case in cases]
            has_failed |= in_a_new_process(changed + [(case, True) for case in cases], cache)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
