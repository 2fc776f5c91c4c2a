"""Joins a program's small steps into fewer, larger kernels.

Steps are taken in order. Each joins any earlier group that it shares a buffer with, if `merging.py` allows it and no
third step has to run between the two. For example, `t[i] = x[i] * 2` and `y[i] = exp(t[i])` become
`y[i] = exp(x[i] * 2)`, and `t` is dropped unless another step reads it.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from jitnb.loops import indexing
from jitnb.loops.arranging import in_memory_order, with_final_axes, without_divisions
from jitnb.loops.ir import Axis, Buffer, Kernel, Product, Step, Store
from jitnb.loops.merging import BufferFacts, CannotFuse, is_scatter, merge, merge_into_epilogue, merge_into_scatter
from jitnb.loops.program import LibraryCall, Program, can_raise, reads, writes
from jitnb.loops.routines import Convolution, Matmul
from jitnb.loops.sizes import estimate, product

_SIBLING_REACH = 24  # steps. Joining distant readers of one tensor would keep their results alive for long.


@dataclass(eq=False)
class _FusedGroup:
    step: Step  # the first of its steps, or its routine
    kernel: Kernel | None  # all its pointwise work and reductions
    first: int  # positions among the original steps
    last: int
    members: int  # a bit for each original step
    reads: list[Buffer]
    writes: list[Buffer]
    ancestors: int = 0  # a bit for each step that must run before it
    needs: dict[_FusedGroup, None] = field(
        default_factory=dict
    )  # dicts as ordered sets, so that results are repeatable
    needed_by: dict[_FusedGroup, None] = field(default_factory=dict)
    joined: _FusedGroup | None = None

    def current(self) -> _FusedGroup:
        group = self
        while group.joined:
            group = group.joined
        return group


def fuse(program: Program) -> None:
    fuser = _Fuser(program)
    for group in fuser.groups:
        fuser.place(group)
    program.steps = [_finished(group, fuser.memory) for group in _in_order(fuser.groups)]


class _Fuser:
    def __init__(self, program: Program) -> None:
        hints = program.symbols.hints
        self.groups = [_group_for(step, position, hints) for position, step in enumerate(program.steps)]
        writers = Counter(buffer for group in self.groups for buffer in group.writes)
        rewritten = {buffer for buffer, count in writers.items() if count > 1}
        self.memory = BufferFacts(program.given, program.pieced, rewritten, hints)
        self.visible = program.returned | program.given
        self.readers: dict[Buffer, list[_FusedGroup]] = defaultdict(list)
        self.placed_readers: dict[Buffer, list[_FusedGroup]] = defaultdict(list)
        self.position = 0
        self._link()

    def _link(self) -> None:
        """Order the steps by their reads and writes, their effects, and the rule that inputs are written last."""
        writers: dict[Buffer, list[_FusedGroup]] = defaultdict(list)
        risky: list[_FusedGroup] = []
        last_effect: list[_FusedGroup] = []
        last_finding: list[_FusedGroup] = []
        for position, group in enumerate(self.groups):
            before = [writer for buffer in group.reads for writer in writers[buffer]] + last_finding
            for buffer in group.writes:
                before += self.readers[buffer] + ([] if buffer in self.memory.pieced else writers[buffer])
            is_library = isinstance(group.step, LibraryCall)
            if any(buffer in self.memory.given for buffer in group.writes):
                before += self.groups[:position] if is_library else risky
            elif can_raise(group.step):
                risky.append(group)
            if isinstance(group.step, LibraryCall) and group.step.is_ordered:
                before, last_effect = before + last_effect, [group]
                last_finding = [group] if group.step.finds_symbol else last_finding
            for other in before:
                group.needs[other] = other.needed_by[group] = None
            for buffer in group.reads:
                self.readers[buffer].append(group)
            for buffer in group.writes:
                writers[buffer] = [*writers[buffer], group] if buffer in self.memory.pieced else [group]

    def place(self, group: _FusedGroup) -> None:
        self.position = group.first
        for other in group.needs:
            group.ancestors |= other.ancestors | other.members
        siblings = [other for buffer in group.reads for other in self.placed_readers[buffer][-3:]]
        for buffer in group.reads:
            self.placed_readers[buffer].append(group)
        if group.kernel is None or not isinstance(group.step, Kernel):
            return
        producers = sorted(group.needs, key=lambda other: (-self._shared_bytes(other, group), -other.last))
        nearby = [other for other in reversed(siblings) if other.current().last + _SIBLING_REACH >= self.position]
        for other in dict.fromkeys(candidate.current() for candidate in producers + nearby):
            self._try_joining(other.current(), group.current())

    def _shared_bytes(self, producer: _FusedGroup, consumer: _FusedGroup) -> int:
        shared = set(producer.writes).intersection(consumer.reads)
        return sum(estimate(buffer.length, self.memory.hints) * buffer.dtype.itemsize for buffer in shared)

    def _try_joining(self, first: _FusedGroup, second: _FusedGroup) -> None:
        if first is second or first.kernel is None or second.kernel is None:
            return
        if first.ancestors & second.members:
            first, second = second, first
        try:
            self._join(first, second, self._merged(first, second))
        except CannotFuse as reason:
            if first in second.needs and not first.step.boundary:
                first.step.boundary = str(reason)

    def _merged(self, first: _FusedGroup, second: _FusedGroup) -> Kernel:
        assert first.kernel and second.kernel
        if any(other is not first and other.ancestors & first.members for other in second.needs):
            raise CannotFuse("another step must run in between")
        if is_scatter(first.kernel) or is_scatter(second.kernel):
            return merge_into_scatter(first.kernel, second.kernel, self.memory)
        if not isinstance(second.step, Kernel):
            raise CannotFuse("a matmul or convolution reads its operands from memory")
        if isinstance(first.step, Matmul | Convolution):
            operands = {view.buffer for view in first.step.operands}
            if first not in second.needs or operands.intersection(second.writes):
                raise CannotFuse("it does not follow from the product")
            return merge_into_epilogue(first.kernel, second.kernel, self.memory)
        return merge(first.kernel, second.kernel, self.memory)

    def _join(self, first: _FusedGroup, second: _FusedGroup, kernel: Kernel) -> None:
        second.joined = first
        first.first, first.last = min(first.first, second.first), max(first.last, second.last)
        first.members |= second.members
        first.ancestors = (first.ancestors | second.ancestors) & ~first.members
        first.step.nodes = tuple(dict.fromkeys(first.step.nodes + second.step.nodes))
        first.step.origins = tuple(dict.fromkeys(first.step.origins + second.step.origins))
        first.step.boundary = second.step.boundary
        for other in second.needs:
            del other.needed_by[second]
            if other is not first:
                first.needs[other] = other.needed_by[first] = None
        for other in second.needed_by:
            del other.needs[second]
            if other is not first:
                first.needed_by[other] = other.needs[first] = None
        first.kernel = replace(kernel, stores=tuple(s for s in kernel.stores if self._is_read_outside(s.buffer, first)))
        first.reads = list(dict.fromkeys(first.reads + second.reads))
        first.writes = [store.buffer for store in first.kernel.stores]
        self._pass_down_ancestors(first)

    def _is_read_outside(self, buffer: Buffer, group: _FusedGroup) -> bool:
        return buffer in self.visible or any(reader.current() is not group for reader in self.readers[buffer])

    def _pass_down_ancestors(self, group: _FusedGroup) -> None:
        inherited, stack = group.ancestors | group.members, list(group.needed_by)
        while stack:
            other = stack.pop()
            if other.first <= self.position and inherited & ~other.ancestors:
                other.ancestors |= inherited
                stack += other.needed_by


def _group_for(step: Step, position: int, hints: dict) -> _FusedGroup:
    kernel = None
    if isinstance(step, Kernel):
        kernel = in_memory_order(without_divisions(step), hints)
    elif isinstance(step, Matmul | Convolution):
        kernel = _plain_epilogue(step)
    return _FusedGroup(step, kernel, position, position, 1 << position, reads(step), writes(step))


def _plain_epilogue(routine: Matmul | Convolution) -> Kernel:
    """The epilogue that only stores the product."""
    shape = list(routine.out.shape)
    columns = shape.pop(-1 if isinstance(routine, Matmul) else 1)
    row, column = Axis("row", product(shape)), Axis("column", columns)
    place = indexing.combine([(axis, step) for axis, step in ((row, columns), (column, 1)) if axis.extent != 1])
    buffer = routine.out.buffer
    return Kernel((row, column), (), (Store(buffer, place, Product(row, column, buffer.dtype)),))


def _in_order(groups: list[_FusedGroup]) -> list[_FusedGroup]:
    waiting = {group: len(group.needs) for group in groups if group.joined is None}
    ready = [(group.first, group) for group, count in waiting.items() if count == 0]
    heapq.heapify(ready)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for other in order[-1].needed_by:
            waiting[other] -= 1
            if waiting[other] == 0:
                heapq.heappush(ready, (other.first, other))
    assert len(order) == len(waiting), "fusion made a cycle"
    return order


def _finished(group: _FusedGroup, memory: BufferFacts) -> Step:
    step, kernel = group.step, group.kernel
    if not step.boundary:
        is_operand = any(not isinstance(other.step, Kernel) for other in group.needed_by)
        step.boundary = "a matmul, convolution or library call reads it from memory" if is_operand else ""
    if isinstance(step, Kernel) and kernel:
        final = with_final_axes(in_memory_order(kernel, memory.hints))
        return replace(final, nodes=step.nodes, origins=step.origins, boundary=step.boundary)
    if isinstance(step, Matmul | Convolution) and kernel and kernel.stores != (plain := _plain_epilogue(step).stores):
        step.epilogue = kernel
        # The routine needs working memory the size of the product. A result that is laid out alike serves for it.
        layout = lambda store: (store.index, store.buffer.dtype, store.buffer.length)
        homes = [s.buffer for s in kernel.stores if layout(s) == layout(plain[0]) and s.buffer not in memory.rewritten]
        if homes and step.out.buffer not in homes:
            step.out = replace(step.out, buffer=homes[0])
    return step
