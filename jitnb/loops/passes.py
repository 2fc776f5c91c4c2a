"""Splits a kernel into *passes*, which are its loops over the reduction axes.

A softmax has three: one finds the maximum, one sums the exponentials, and one stores the quotients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from jitnb.loops.ir import Kernel, Load, Reduce, Store, Value, values_in


@dataclass
class Pass:
    reduces: list[Reduce] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    checks: list[Value] = field(default_factory=list)

    @property
    def roots(self) -> list[Value]:
        stored = [value for store in self.stores for value in store.operands]
        return [*(reduce.value for reduce in self.reduces), *stored, *self.checks]


def passes_of(kernel: Kernel) -> tuple[list[Pass], Pass]:
    """The passes, and the ending: the stores and checks that depend on no reduction axis."""
    values = values_in(kernel)
    ready: dict[Value, int] = {}  # the number of passes that must be over before it can be worked out
    for value in values:
        ready[value] = max((ready[operand] for operand in value.operands), default=0) + isinstance(value, Reduce)
    passes, ending = [Pass() for _ in range(max(ready.values(), default=0) + 1)], Pass()
    for value in values:
        if isinstance(value, Reduce):
            passes[ready[value] - 1].reduces.append(value)
    for check in kernel.checks:
        (ending if check.axes.isdisjoint(kernel.reduction_axes) else passes[ready[check]]).checks.append(check)

    inner = [store for store in kernel.stores if not store.axes.isdisjoint(kernel.reduction_axes)]
    ending.stores = [store for store in kernel.stores if store not in inner]
    earliest = [max(ready[value] for value in store.operands) for store in inner]
    last = max([*earliest, *(number for number, work in enumerate(passes) if work.roots)], default=0)
    read = {value.buffer for value in values if isinstance(value, Load)}
    for store, number in zip(inner, earliest):  # every pass must see the old values of a buffer that is overwritten
        passes[last if store.buffer in read else number].stores.append(store)
    return [work for work in passes if work.roots], ending


def reachable(roots: Iterable[Value], stop: Callable[[Value], bool]) -> list[Value]:
    """`roots` and what they need, but not what is needed only by a value at which to `stop`."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        value = pending.pop()
        if not stop(value):
            fresh = [operand for operand in dict.fromkeys(value.operands) if operand not in found]
            found.update(dict.fromkeys(fresh))
            pending += fresh
    return list(found)
