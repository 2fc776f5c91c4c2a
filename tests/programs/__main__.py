"""Run random tensor programs against eager, and print a minimal script for each kind of failure.

python -m tests.programs --minutes 60
python -m tests.programs --backend triton --seed 1234 --count 1
"""

import argparse
import itertools
import os
import sys
import time
import warnings
from collections import Counter
from dataclasses import replace

from tests.programs.generator import generate
from tests.programs.judge import NOT_COMPILED, judge_backend
from tests.programs.shrinker import shrink


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="of the first program; each next one adds 1")
    parser.add_argument("--count", type=int, help="stop after this many programs")
    parser.add_argument("--minutes", type=float, default=1, help="stop after this much CPU time")
    parser.add_argument("--shown", type=int, default=2, help="how many failures of one kind are shrunk and printed")
    args = parser.parse_args()
    os.environ.update(JITNB_STRICT="1", JITNB_RACE="0")
    warnings.simplefilter("ignore")

    deadline, kinds, limits, programs = time.process_time() + 60 * args.minutes, Counter(), Counter(), 0
    for seed in itertools.islice(itertools.count(args.seed), args.count):
        if time.process_time() > deadline:
            break
        if sys.stderr.isatty():
            print(f"seed {seed}", end="\r", file=sys.stderr)  # it stays in view if a kernel kills the process
        program, programs = replace(generate(seed), device=args.device), programs + 1
        failure = judge_backend(program, args.backend)
        if failure and failure.kind == NOT_COMPILED:  # a known limit: counted, and not worth shrinking
            reason = failure.detail[:70]
            limits[reason] += 1
            if limits[reason] == 1:
                print(f"--- seed {seed} was not compiled whole: {failure.detail[:200]}", flush=True)
        elif failure:
            kinds[failure.kind] += 1
            if kinds[failure.kind] <= args.shown:
                program, failure = shrink(program, failure, lambda smaller: judge_backend(smaller, args.backend))
                print(
                    f"=== seed {seed}: {failure.kind}\n{failure.detail}\n\n{program.script(args.backend)}", flush=True
                )
    print(
        f"{programs} programs from seed {args.seed}, {limits.total()} not compiled whole, {kinds.total()} failed",
        *(f"{n} {k}" for k, n in kinds.items()),
        sep="; ",
    )
    return bool(kinds)


if __name__ == "__main__":
    sys.exit(main())
