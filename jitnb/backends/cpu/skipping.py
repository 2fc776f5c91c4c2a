"""Finds the arms of a kernel's `where`s that are costly enough to skip, by a branch, when no lane needs them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TypeAlias

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.costs import operation_cost
from jitnb.loops.ir import Apply, Kernel, Load, Product, Reduce, Value, roots_of, values_in

# (a `where`, the position of its arm) -> the values that the arm shares with others, and so cannot skip
OptionalArms: TypeAlias = Mapping[tuple[Value, int], tuple[Value, ...]]


def optional_arms(kernel: Kernel) -> OptionalArms:
    """Only a choice that depends on position alone, as in a concatenation, goes one way for many lanes on end."""
    values, uses = values_in(kernel), Counter(roots_of(kernel))
    reads_memory: set[Value] = set()
    for value in values:
        uses.update(value.operands)
        if isinstance(value, Load | Reduce | Product) or not reads_memory.isdisjoint(value.operands):
            reads_memory.add(value)
    found: dict[tuple[Value, int], tuple[Value, ...]] = {}
    for value in values:
        if isinstance(value, Apply) and value.op == "where" and value.args[0] not in reads_memory:
            for arm in (1, 2):
                own, shared = _used_only_by(value.args[arm], uses)
                if sum(map(operation_cost, own)) >= tuning.WORTH_SKIPPING and len(own) < tuning.LARGEST_ARM:
                    found[value, arm] = shared
    return found


def _used_only_by(root: Value, uses: Counter[Value]) -> tuple[list[Value], tuple[Value, ...]]:
    """What would be needless without one use of `root`, and what that needs besides."""
    own: list[Value] = []
    dropped: Counter[Value] = Counter()
    pending = [root]
    while pending and len(own) < tuning.LARGEST_ARM:
        dropped[value := pending.pop()] += 1
        if dropped[value] == uses[value] and not isinstance(value, Reduce):
            own.append(value)
            pending += value.operands
    needless = set(own)
    return own, tuple(value for value in dropped if value not in needless)
