"""Everything that needs a GPU: the Triton tests, random programs, and a race against eager and torch.compile.

    python -m benchmarks.gpu [--race-only] [--autotune] [--cuda-graphs] [NAME ...]

It needs neither IPython nor a network. No workload is started after the time limit; the fusion group comes first.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import jitnb
from benchmarks import harness
from benchmarks.harness import PEER
from benchmarks.workloads import WORKLOADS
from jitnb.backends.triton import unavailable_reason

ROOT = Path(__file__).parent.parent
BATCH = 20  # calls that are queued before the host waits for the GPU
TARGET = 1.1  # the speed sought on the fusion group, relative to torch.compile

# Workload -> for each argument, how many times it is repeated along each dimension. The laptop's sizes would fit in a
# GPU's cache and time only the launches. The pretrained models are left out, since they need a download.
REPEATS = {
    "bias_gelu": [(16, 4), (4,)],
    "masked_softmax": [(4, 4, 4), (4, 4)],
    "rmsnorm_train": [(64, 1), (64, 1)],
    "cross_entropy_train": [(8, 8), (8,)],
    "nbody_forces": [(8, 1), (8,)],
    "heat_stencil": [(16, 16)],
    "tiny_affine": [(1,), (1,)],
    "mlp_train": [(64, 1), (64,)],
    "gpt_infer": [(32, 1)],
    "gpt_train": [(32, 1), (32, 1)],
    "convnet_infer": [(16, 1, 1, 1)],
    "convnet_train": [(16, 1, 1, 1), (16,)],
    "lstm_train": [(1, 1, 1)],
}


def enlarged(name, device, repeats):
    torch.manual_seed(0)
    with torch.device(device):
        work = WORKLOADS[name][1]()
    grown = {
        arg: arg.detach().repeat(times).requires_grad_(arg.requires_grad)
        for arg, times in zip(work.args, repeats, strict=True)
    }
    return replace(work, args=tuple(grown.values()), trainable=[grown.get(t, t) for t in work.trainable])


def race(work, options, synchronize, peers=(PEER,)):
    """The median seconds of a call, for eager, the peers and jitnb."""
    harness.reset()
    torch.set_grad_enabled(bool(work.trainable))
    steps = {name: harness.stepper(name, work) for name in ("eager", *peers)}
    steps["jitnb"] = harness.stepper("eager", replace(work, fn=jitnb.compile(work.fn, fullgraph=True, **options)))
    want = steps["eager"]()
    for step in [*steps.values()] * 3:  # a CUDA graph is replayed from the second call on
        harness.require_eagers_results(step(), want)
    assert not harness.facts()["fallbacks"], harness.facts()["fallbacks"][0]["reason"]

    def batch(step):
        for _ in range(BATCH):
            step()
        synchronize()

    seconds = harness.race({name: partial(batch, step) for name, step in steps.items()}, rounds=5)
    return {name: total / BATCH for name, total in seconds.items()}


def race_all(names, options, deadline):
    """Prints a table, and returns the names of the workloads that failed."""
    torch.backends.cudnn.allow_tf32 = False  # its rounding would hide a wrong result
    ratios, failed = {}, []
    print(f"{'':22}{'eager':>12}{'torch.compile':>16}{'jitnb':>12}  jitnb's speed over torch.compile's")
    for name in names:
        if time.monotonic() > deadline:
            print(f"{name:22}not run: out of time")
            continue
        try:
            seconds = race(enlarged(name, "cuda", REPEATS[name]), options, torch.cuda.synchronize)
        except Exception as error:
            print(f"{name:22}FAILED {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
            failed.append(name)
            continue
        eager, peer, ours = (1e6 * value for value in seconds.values())
        ratios.setdefault(WORKLOADS[name][0], []).append(peer / ours)
        print(f"{name:22}{eager:9.1f} us{peer:13.1f} us{ours:9.1f} us  {peer / ours:.2f}x", flush=True)
    for group, values in ratios.items():
        sought = f" (sought: {TARGET}x)" if group == "fusion" else ""
        print(f"{group}: {statistics.geometric_mean(values):.2f}x torch.compile{sought}")
    return failed


def run_tests():
    """Returns the names of the commands that failed."""
    commands = {
        # The workloads' cubins are the same on every machine, and slow to make.
        "tests": ["pytest", "-q", "tests/backends/triton", "--ignore=tests/backends/triton/test_workloads.py"],
        "random programs": ["tests.programs", "--device=cuda", "--minutes=1", "--shown=1"],
    }
    return [
        name for name, words in commands.items() if subprocess.run([sys.executable, "-m", *words], cwd=ROOT).returncode
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"workloads to race: {', '.join(REPEATS)}")
    parser.add_argument("--race-only", action="store_true")
    parser.add_argument("--autotune", action="store_true")
    parser.add_argument("--cuda-graphs", action="store_true")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in REPEATS]:
        parser.error(f"no such workload: {unknown[0]}")
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        print(f"Skipped: torch {torch.__version__} {cause}.")
        return
    if reason := unavailable_reason():
        print(f"Skipped: {reason}.")
        return

    os.environ["JITNB_STRICT"] = "1"
    deadline = time.monotonic() + 60 * args.minutes
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    failed = [] if args.race_only else run_tests()
    failed += race_all(
        args.names or list(REPEATS), {"autotune": args.autotune, "cuda_graphs": args.cuda_graphs}, deadline
    )
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
