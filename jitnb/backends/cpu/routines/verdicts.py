"""Decides whether a routine is computed by our code or by ATen.

The two race in a trial (`trials.py`), once on each machine: the verdict is kept in the disk cache. Ours wins unless
ATen is clearly ahead, since only ours takes an epilogue and runs without a return to Python.
"""

from __future__ import annotations

import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import NamedTuple

import torch

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.cache import DiskCache, source_hash
from jitnb.backends.cpu.machine import host_machine
from jitnb.backends.cpu.openmp import is_outnumbered
from jitnb.backends.cpu.routines.geometry import AnyConvolution, stencil_of, tensors_of
from jitnb.backends.cpu.routines.trials import MatmulTrial, Trial, TrialTensors, effort, trial_for
from jitnb.backends.cpu.runtime import load_runtime
from jitnb.loops.routines import Routine, Scan
from jitnb.loops.sizes import Hints
from jitnb.loops.target import Run, Target
from jitnb.options import cache_directory

_LEAST_EFFORT = 1 << 23  # below this, ATen could gain little more than it costs to call
_CALL_SECONDS = 10e-6  # what leaving the run and calling ATen from Python would add
_MARGIN = 1.05  # how many times faster ATen must be
_ORDINARY_PRODUCT, _FAR_BEHIND = MatmulTrial((1, 384, 384, 384), (False, True)), 0.6
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 12
_OURS, _ATENS = b"jitnb", b"ATen"

_VERDICTS: dict[str, bool] = {}  # of this process, which thus agrees with itself whatever becomes of the disk


class _Outcome(NamedTuple):
    is_ours: bool
    is_sure: bool  # enough to be remembered


def is_implemented(routine: Routine, hints: Hints) -> bool:
    if isinstance(routine, Scan):
        return True
    dtype = routine.results[0].buffer.dtype
    if dtype not in (torch.float32, torch.float64) or (isinstance(routine, AnyConvolution) and not _fits(routine)):
        return False
    return not is_outnumbered() or effort(trial_for(routine, hints)) < _LEAST_EFFORT


def wins_race(routine: Routine, hints: Hints, target: Target) -> bool:
    """Whether to keep our code for a routine. `target` generates code for this machine."""
    if isinstance(routine, Scan) or not _may_race():  # ATen's scan takes one element at a time
        return True
    trial, dtype = trial_for(routine, hints), routine.results[0].buffer.dtype
    if effort(trial) < _LEAST_EFFORT:
        return True
    # Where ATen is far behind on an ordinary product, as MKL is on AMD's Zen 5, that one race settles all such.
    is_ordinary = isinstance(trial, MatmulTrial) and min(trial.sizes[1:]) >= 32
    if is_ordinary and _verdict(_ORDINARY_PRODUCT, dtype, _FAR_BEHIND, target):
        return True
    return _verdict(trial, dtype, _MARGIN, target)


def _fits(step: AnyConvolution) -> bool:
    """Leaves are specialised to the weight's shape, and a depthwise one unrolls a row of taps."""
    weight = tensors_of(step)[1]
    if not all(isinstance(size, int) for size in (*weight.shape, *weight.strides)):
        return False
    stencil = stencil_of(step)
    return not (stencil.inputs == stencil.outputs == 1 and stencil.size[1] > tuning.WIDEST_DEPTHWISE)


def _may_race() -> bool:
    """A close race can go either way, and the two round differently."""
    return os.environ.get("JITNB_RACE") != "0" and not torch.are_deterministic_algorithms_enabled()


def _verdict(trial: Trial, dtype: torch.dtype, margin: float, target: Target) -> bool:
    machine = host_machine()
    threads = torch.get_num_threads(), load_runtime().environment.has_threads
    conditions = torch.__version__, machine.cpu, machine.feature_string, machine.l2_bytes, threads
    key = (
        "verdict_" + hashlib.sha256(f"{source_hash()} {conditions} {trial} {dtype} {margin}".encode()).hexdigest()[:40]
    )
    if key not in _VERDICTS:
        cache = DiskCache(cache_directory() / "cpu")
        verdict = cache.read(key)
        if verdict is None:
            outcome = _race(trial, dtype, margin, target)
            verdict = _OURS if outcome.is_ours else _ATENS
            if outcome.is_sure:
                cache.write(key, verdict)
        _VERDICTS[key] = verdict == _OURS
    return _VERDICTS[key]


def _race(trial: Trial, dtype: torch.dtype, margin: float, target: Target) -> _Outcome:
    """The race has a thread of its own, which the caller's fake tensors, autocast and other modes do not reach."""

    def race() -> _Outcome:
        tensors = TrialTensors(dtype)
        step, atens = trial.contest(tensors)
        (built,) = target.build([Run((step,), tuple(tensors), (), (), {}, 0)], {})
        return _compare(functools.partial(built.launch, *tensors.values()), atens, margin)

    with ThreadPoolExecutor(1, "jitnb-race") as pool:
        try:
            outcome = pool.submit(race)
        except RuntimeError:  # no thread can be started, as when Python is exiting
            return _Outcome(is_ours=True, is_sure=False)
        return outcome.result()


def _compare(ours: Callable[[], object], atens: Callable[[], object], margin: float) -> _Outcome:
    """Noise only adds time, so each is judged by its best. ATen must stay ahead through all the rounds to win."""
    best, before = [math.inf, math.inf], _interruptions()
    for number in range(_MOST_ROUNDS + 1):
        for position, contender in enumerate((ours, atens)):
            start = perf_counter()
            contender()
            best[position] = min(best[position], perf_counter() - start)
        # The first round is one of page faults and set-up, most of all for ATen.
        if number >= _FEWEST_ROUNDS and best[0] <= best[1] * margin + _CALL_SECONDS:
            return _Outcome(is_ours=True, is_sure=True)
    # Our code slows down more when other programs take a core, so a loss on a busy machine says little.
    return _Outcome(is_ours=False, is_sure=_interruptions() - before <= _MOST_ROUNDS)


def _interruptions() -> int:
    """How often a thread of this process has had to give its core to another."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
