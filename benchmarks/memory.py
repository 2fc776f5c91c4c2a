"""Bytes: the peak during a call, and those saved for the backward pass."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.profiler import ProfilerActivity, profile

import jitnb
from benchmarks import harness
from benchmarks.harness import PEER, header, row
from benchmarks.run_time import batched_models
from jitnb.backends.cpu.runtime import arena_bytes

MB = 1e6


def _peak_tensor_bytes(step):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes), default=0)


def _peak_with_arena(warm_up, step):
    """On a thread of its own, since each thread has one arena, which serves every program and never shrinks."""

    def measure(needs_grad):
        torch.set_grad_enabled(needs_grad)
        warm_up()
        return _peak_tensor_bytes(step) + arena_bytes()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(measure, torch.is_grad_enabled()).result()


def _peak_row(name, eager, ours):
    if eager > MB:
        row(name, f"{eager / MB:.1f}", f"{ours / MB:.1f}", f"{ours / eager:.2f}x")


def peak(names):
    header("Peak bytes of tensors and arena, where over 1 MB", "Workload", "Eager, MB", "jitnb, MB", "Ratio")
    for name in names:
        harness.reset()
        work = harness.build(name)
        step = harness.stepper("jitnb", work)
        _peak_row(name, _peak_tensor_bytes(harness.stepper("eager", work)), _peak_with_arena(step, step))
    torch.set_grad_enabled(True)
    for name, sized in batched_models().items():
        harness.reset()
        works = [sized(batch) for batch in range(2, 12)]
        compiled = jitnb.compile(works[0].fn, dynamic=False, recompile_limit=len(works))
        step = lambda fn, work: torch.autograd.grad(fn(*work.args), work.trainable)
        eager = _peak_tensor_bytes(lambda works=works, step=step: step(works[-1].fn, works[-1]))
        run_all = lambda works=works, step=step, fn=compiled: [step(fn, work) and None for work in works]
        _peak_row(f"{name}, ten shapes", eager, _peak_with_arena(run_all, run_all))


def _saved_bytes(contender, work):
    given = [*work.args, *work.trainable]
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    fn = harness.compiler(contender)(work.fn)
    fn(*work.args)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        fn(*work.args)
    for tensor in given:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def saved(names, peers=(PEER,)):
    contenders = ("eager", *peers, "jitnb")
    header("Bytes saved for backward, inputs and parameters aside", "Workload", *contenders)
    for name in names:
        harness.reset()
        if (work := harness.build(name)).trainable:
            row(name, *(f"{_saved_bytes(contender, work):,}" for contender in contenders))
