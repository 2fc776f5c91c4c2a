"""Decides where to cut a program's steps into runs. A *run* is a sequence of steps that one native call executes.

A run's tensors are all allocated before it starts. One long run is the fastest, but a backward pass would then hold
every saved tensor and every gradient at once. At a cut, the host frees dead tensors and allocates only what the next
run writes. We make the fewest cuts that keep peak memory within eager's.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_SMALL_PEAK = 1 << 20  # bytes, below which time matters more than memory
_SLACK = 1.02  # a peak so close to the least possible one is not worth more cuts


@dataclass(frozen=True)
class Lifetime:
    bytes: int
    first: int  # the position of a step; -1 for an input
    last: int  # the number of steps, for a result


def choose_cuts(lifetimes: Sequence[Lifetime], steps: int, forced: Collection[int], budget: int) -> list[int]:
    """The position of each run's first step. `forced` has those at which a run must start anyway."""
    timeline = _Timeline(lifetimes, steps, forced)
    # No plan can do with less than what is alive at one step.
    budget = max(budget, _SMALL_PEAK, int(timeline.least_peak * _SLACK))
    plans = [timeline.cut(1 << 62, 1 << 62)]
    if plans[0].peak > budget:  # try several ways to share the budget between the arena and the tensors
        most = min(plans[0].arena, 4 * (budget - timeline.least_peak))
        plans += [timeline.cut(budget - arena, arena) for arena in (most >> halvings for halvings in range(5))]
    return min(plans, key=lambda plan: (max(plan.peak, budget), len(plan.cuts))).cuts


class _Cuts(NamedTuple):
    peak: int
    arena: int  # the arena's part of the peak
    cuts: list[int]


class _Timeline:
    def __init__(self, lifetimes: Sequence[Lifetime], steps: int, forced: Collection[int]) -> None:
        self.steps, self.forced = steps, forced
        self.born = [0] * steps
        self.dying: list[list[Lifetime]] = [[] for _ in range(steps + 1)]
        for life in lifetimes:
            self.dying[life.last].append(life)
            if life.first >= 0:
                self.born[life.first] += life.bytes
        self.alive = [sum(life.bytes for life in lifetimes if life.first < 0)]  # just before each step
        for born, dying in zip(self.born, self.dying):
            self.alive.append(self.alive[-1] + born - sum(life.bytes for life in dying))
        self.least_peak = max((alive + born for alive, born in zip(self.alive, self.born)), default=0)

    def cut(self, most_in_tensors: int, most_in_arena: int) -> _Cuts:
        """Each run is as long as these limits allow."""
        cuts, start, tensors, arena = [], 0, 0, 0
        while start < self.steps:
            cuts.append(start)
            start, in_tensors, in_arena = self._longest_run(start, most_in_tensors, most_in_arena)
            tensors, arena = max(tensors, in_tensors), max(arena, in_arena)
        return _Cuts(tensors + arena, arena, cuts)

    def _longest_run(self, start: int, most_in_tensors: int, most_in_arena: int) -> tuple[int, int, int]:
        tensors, arena, longest = self.alive[start], 0, None
        in_arena: list[int] = []  # at each step of the run
        for end in range(start, self.steps):
            tensors += self.born[end]
            in_arena.append(0)
            # A buffer that is born and dies within the run is no tensor after all.
            for life in (life for life in self.dying[end] if life.first >= start):
                tensors -= life.bytes
                for position in range(life.first - start, len(in_arena)):
                    in_arena[position] += life.bytes
                    arena = max(arena, in_arena[position])
            if longest is None or (tensors <= most_in_tensors and arena <= most_in_arena):
                longest = end + 1, tensors, arena
            if end + 1 in self.forced or arena > most_in_arena or tensors > most_in_tensors + most_in_arena:
                break
        assert longest
        return longest
