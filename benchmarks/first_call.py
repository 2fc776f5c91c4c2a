"""Run in a fresh process: prints the seconds to a workload's first result.

With `--loaded`, the compiler has first compiled an unrelated function, as it would have in a notebook's earlier cells.
"""

import sys

import torch

from benchmarks import harness


def main():
    contender, name = sys.argv[1:3]
    if "--loaded" in sys.argv:
        x = torch.randn(5, 11, requires_grad=True)
        harness.compiler(contender)(lambda x: (x @ x.t()).cos().sum(0).amax())(x).backward()
    work = harness.build(name)
    print(harness.seconds(lambda: harness.stepper(contender, work)()))


if __name__ == "__main__":
    main()
