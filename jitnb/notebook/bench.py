"""`--bench`: times whole calls of a function, compiled and eager, and keeps the seconds in its `Trial`.

Capture knows what a call changes. One that changes nothing but the notebook's variables is repeated at once in both
forms, as `%timeit` would, with those variables and the random state put back. Any other call must run exactly once.
So the user's own next calls take turns at running eagerly and compiled.
"""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from jitnb.ambient import RandomState
from jitnb.capture.running.diversions import calls_left_alone
from jitnb.journal.book import Journal
from jitnb.journal.clock import running_time
from jitnb.journal.timesheet import off_the_record
from jitnb.journal.units import BreakRecord, Unit
from jitnb.journal.versions import counters, uncounted

_SECONDS = 0.3  # for each function, unless its fewest calls take longer
_REPEATS = range(3, 2000)
_TURNS = range(3, 10)
_BURST = 20  # calls of one form in a row, so that each finds the processor's caches as a loop would
_ABSENT = object()
# Breaks that are known to change nothing: those of these kinds, and those at these operations.
_HARMLESS_KINDS = {"requested", "long_loop"}
_HARMLESS_CALLEES = {"the test", "int()", "float()", "item()", "tolist()", "numpy()", "nonzero()", "unique()"}


class Bench:
    """A unit's `detour`."""

    def __init__(self, unit: Unit, journal: Journal, namespace: dict[str, Any]) -> None:
        self._unit, self._journal, self._namespace = unit, journal, namespace

    def __call__(self, compiled: Callable[..., Any], original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True  # IPython leaves this frame out
        unit, trial = self._unit, self._unit.trial
        unit.detour = None
        try:
            if trial.takes_turns:
                # Eager, compiled, compiled, eager: if the calls alternate between two inputs, each form meets both.
                is_eager = (len(trial.eager) + len(trial.compiled)) % 4 in (0, 3)
                with self._eagerly(is_eager):
                    start = _clock()
                    result = (original if is_eager else compiled)(*args, **kwargs)
                    (trial.eager if is_eager else trial.compiled).append(_clock() - start)
                return result
            variables, random_state = dict(self._namespace), RandomState.save()
            counts, eager_runs = counters(unit), unit.eager_runs
            result = compiled(*args, **kwargs)
            ran = [record for record, now in counters(unit).items() if now[0] != counts.get(record, (0,))[0]]
            if unit.eager_runs == eager_runs and not any(map(_has_effects, ran)):
                calls = [functools.partial(each, *args, **kwargs) for each in (original, compiled)]
                self._repeat(calls, variables, random_state)
            else:
                unit.trial.takes_turns = True
            return result
        finally:
            done = len(unit.trial.compiled)
            is_enough = not unit.trial.takes_turns or done >= _TURNS.stop or sum(unit.trial.eager) > _SECONDS
            unit.detour = None if done >= _TURNS.start and is_enough else self

    def _repeat(self, calls: Sequence[Callable[[], Any]], before: dict[str, Any], random_state: RandomState) -> None:
        after = dict(self._namespace)
        changed = [name for name in before | after if before.get(name, _ABSENT) is not after.get(name, _ABSENT)]

        def put_back(variables: dict[str, Any]) -> None:
            for name in changed:
                if name in variables:
                    self._namespace[name] = variables[name]
                else:
                    self._namespace.pop(name, None)

        seconds: tuple[list[float], list[float]] = [], []
        deadline, burst = time.perf_counter() + _SECONDS, 1
        try:
            with (
                off_the_record(),
                calls_left_alone(),
                uncounted(self._unit),
                random_state.in_force(),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                while len(seconds[0]) < (_REPEATS.stop if time.perf_counter() < deadline else _REPEATS.start):
                    for is_eager, call, samples in zip((True, False), calls, seconds):
                        with self._eagerly(is_eager):
                            for _ in range(burst):
                                put_back(before)
                                random_state.restore()
                                start = _clock()
                                call()
                                samples.append(_clock() - start)
                    burst = _BURST if seconds[0][-1] + seconds[1][-1] < _SECONDS / _BURST / _REPEATS.start else 1
        except Exception:  # such as a lack of memory. The user's own call has gone well, and must not fail for it
            self._unit.trial.takes_turns = True
        else:
            self._unit.trial.eager, self._unit.trial.compiled = seconds
        finally:
            put_back(after)

    @contextmanager
    def _eagerly(self, is_eager: bool) -> Iterator[None]:
        """The original may call other compiled functions, which must not run compiled either."""
        detours = {unit: unit.detour for unit in self._journal.units} if is_eager else {}
        for unit in detours:
            unit.detour = _call_original
        try:
            with calls_left_alone() if is_eager else nullcontext():
                yield
        finally:
            for unit, detour in detours.items():
                unit.detour = detour


def _call_original(_compiled: Callable[..., Any], original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    return original(*args, **kwargs)


def _has_effects(record: object) -> bool:
    if isinstance(record, BreakRecord):
        return record.kind not in _HARMLESS_KINDS and record.callee.rpartition(".")[2] not in _HARMLESS_CALLEES
    return getattr(record, "has_effects", False)


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return running_time()
