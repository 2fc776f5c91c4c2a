"""What the sections share: building a workload, compiling it with a contender, checking it, and timing."""

import statistics
import time

import torch

from benchmarks import other_workloads  # noqa: F401 (registers more)
from benchmarks.workloads import WORKLOADS

PEER = "torch.compile"


def compiler(name):
    if name == "jitnb":
        import jitnb

        return jitnb.compile
    return torch.compile if name == PEER else lambda fn: fn


def build(name):
    torch.manual_seed(0)
    work = WORKLOADS[name][1]()
    torch.set_grad_enabled(bool(work.trainable))
    return work


def stepper(contender, work):
    """One call of the workload: forward, and backward where it trains."""
    fn = compiler(contender)(work.fn)
    if not work.trainable:
        return lambda: [fn(*work.args)]

    def step():
        loss = fn(*work.args)
        return [loss.detach(), *torch.autograd.grad(loss, work.trainable)]

    return step


def require_eagers_results(got, want):
    """Gradients get more room than the result, since rounding can flip a ReLU or a max."""
    floor = 1e-3 * max(tensor.norm() for tensor in want)
    for position, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        error = (ours - theirs).norm() / max(theirs.norm(), floor)
        assert error < (1e-2 if position else 1e-4), f"result {position} differs from eager by {error:.1e}"


def facts():
    import jitnb

    return jitnb.report().to_dict()


def reset():
    import jitnb

    jitnb.reset()
    torch.compiler.reset()


def seconds(step, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls


def race(steps, rounds=9):
    """Median seconds per call. The rounds interleave the contenders, so that noise falls on all alike."""
    for step in steps.values():
        seconds(step, 3)
    calls = max(1, int(0.05 / max(seconds(step, 3) for step in steps.values())))
    samples = [{name: seconds(step, calls) for name, step in steps.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in steps}


def row(*cells):
    """A row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title, *columns):
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))
