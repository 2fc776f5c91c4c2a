"""A whole training step: forward, `backward()`, clipping and the optimizer's step, all in one compiled function."""

import statistics

import torch

import jitnb
from benchmarks import harness
from benchmarks.harness import header, race, row
from benchmarks.run_time import kernels_per_call


def step_of(work, clips):
    optimizer = torch.optim.AdamW(work.trainable, lr=1e-5)

    def step(*batch):
        optimizer.zero_grad()
        loss = work.fn(*batch)
        loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(work.trainable, 0.1)
        optimizer.step()
        return loss

    return step


def whole_step(names):
    columns = "Eager, us", "jitnb, us", "Speed-up", "Outside kernels, us", "In kernels", "First step, s"
    header("A whole step with AdamW", "Workload", *columns)
    for name in (name for name in names if name in ("mlp_train", "gpt_train")):
        for clips in (False, True):
            harness.reset()
            theirs, ours = harness.build(name), harness.build(name)
            eager, compiled = step_of(theirs, clips), jitnb.compile(step_of(ours, clips))
            steps = {"eager": lambda f=eager, w=theirs: f(*w.args), "jitnb": lambda f=compiled, w=ours: f(*w.args)}
            first = harness.seconds(steps["jitnb"])
            times, facts = race(steps), harness.facts()
            assert not facts["fallbacks"] and not facts["breaks"]
            samples = [kernels_per_call(steps["jitnb"], max(3, int(0.1 / times["jitnb"]))) for _ in range(5)]
            inside = [(wall, sum(seconds for *_, seconds in kernels)) for wall, kernels in samples]
            outside = statistics.median(wall - seconds for wall, seconds in inside)
            share = statistics.median(seconds / wall for wall, seconds in inside)
            cells = *(f"{each * 1e6:.0f}" for each in times.values()), f"{times['eager'] / times['jitnb']:.2f}x"
            row(name + ", clipped" * clips, *cells, f"{outside * 1e6:.0f}", f"{share:.1%}", f"{first:.2f}")
