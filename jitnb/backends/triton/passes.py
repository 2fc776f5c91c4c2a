"""A kernel with reduction axes -> what each walk along them does, and what is left for the end of the row."""

from __future__ import annotations

from dataclasses import dataclass, field

from jitnb.loops.ir import Axis, Kernel, Load, Reduce, Store, Value, all_values, lookups_in, roots_of


@dataclass
class Pass:
    reductions: list[Reduce] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    checks: list[Value] = field(default_factory=list)

    def roots(self) -> list[Value]:
        stored = [value for store in self.stores for value in operands_of(store)]
        return [*(reduction.value for reduction in self.reductions), *stored, *self.checks]


def operands_of(store: Store) -> list[Value]:
    return [store.value, *lookups_in(store.index), *([store.mask] if store.mask else [])]


def axes_of(store: Store) -> frozenset[Axis]:
    return store.index.axes.union(store.collides, *(value.axes for value in operands_of(store)))


def split_into_passes(kernel: Kernel) -> tuple[list[Pass], Pass]:
    """The passes over the reduction axes, and the stores and checks that depend on none of those axes."""
    values = all_values(roots_of(kernel))
    ready: dict[Value, int] = {}  # how many passes must have finished before the value is known
    for value in values:
        ready[value] = max((ready[operand] for operand in value.operands), default=0) + isinstance(value, Reduce)

    passes: dict[int, Pass] = {}
    ending = Pass()

    def earliest(needs: list[Value], axes: frozenset[Axis]) -> Pass:
        if axes.isdisjoint(kernel.reduction_axes):
            return ending
        return passes.setdefault(max(ready[value] for value in needs), Pass())

    for value in values:
        if isinstance(value, Reduce):
            passes.setdefault(ready[value.value], Pass()).reductions.append(value)
    for check in kernel.checks:
        earliest([check], check.axes).checks.append(check)
    homes = [earliest(operands_of(store), axes_of(store)) for store in kernel.stores]
    read = {value.buffer for value in values if isinstance(value, Load)}
    for store, home in zip(kernel.stores, homes):
        overwrites = store.buffer in read and home is not ending  # every pass must still see the old contents
        (passes[max(passes)] if overwrites else home).stores.append(store)
    return [passes[number] for number in sorted(passes)], ending
