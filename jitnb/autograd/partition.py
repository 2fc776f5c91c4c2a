"""Chooses the forward tensors to save. The backward recomputes whatever else it reads.

A value that the backward needs is either saved, at the price of its bytes, or recomputed from its arguments, at a
price that stands for the time. The cheapest choice is a minimum cut. Eager's own choice is one of the cuts and
recomputes nothing, so the minimum never saves more bytes than eager does.

The caller can write to inputs and results before the backward runs, and through `.data` or NumPy nothing shows it.
So the backward reads their memory exactly where eager's does. To recompute a value from one, it saves a copy.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import fx

from jitnb.autograd import mincut, nodes, recompute, tuning
from jitnb.autograd.nodes import aten, byte_count, storage_owner, value
from jitnb.autograd.plan import Joint
from jitnb.autograd.split import saved_new_values
from jitnb.errors import as_users_code
from jitnb.graphs.notes import Notes, fill_in, notes, origin_of, role_of


@dataclass(frozen=True)
class Needs:
    """What the backward reads of the forward, and what may be kept for it."""

    read: list[fx.Node]
    eager: set[fx.Node]  # the owners of the memory that eager autograd would keep
    off_limits: set[fx.Node]  # the caller is free to overwrite these before calling `backward()`
    exposed: set[fx.Node]  # the caller can write to these, so only a copy serves to recompute from
    overwritten: set[fx.Node]  # the inputs that the forward itself writes to
    pinned: set[fx.Node]  # these are never recomputed

    @property
    def eager_bytes(self) -> int:
        return sum(_own_bytes(node) for node in self.eager)


@dataclass(frozen=True)
class _Copy:
    """An exposed tensor as the forward saw it."""

    of: fx.Node


_Choice: TypeAlias = fx.Node | _Copy


def _own_bytes(node: _Choice) -> int:
    if isinstance(node, _Copy):
        return byte_count(value(node.of))
    return 0 if node.op == "placeholder" else byte_count(value(node))


def find_needs(joint: Joint, is_on_a_budget: bool) -> Needs:
    """Under a memory budget nothing is copied: the backward reads the parameters again, as a checkpoint does."""
    results = nodes.outputs(joint.graph)
    backward = [node for node in joint.graph.nodes if nodes.is_backward(node)]
    sources = [source for node in backward for source in node.all_input_nodes] + results[joint.result_count :]
    sources += [node for stage in joint.stages for node in stage.reserves]
    read = [n for n in dict.fromkeys(sources) if n is not None and not (nodes.is_backward(n) or nodes.is_number(n))]

    region_inputs, region_outputs = _checkpoint_borders(joint.graph)
    eager = set()
    for owner in map(storage_owner, read):
        region = notes(owner).checkpoint
        eager |= {owner} if region is None else region_inputs[region]

    inputs = nodes.placeholders(joint.graph)
    visible = [node for node in inputs if not (is_on_a_budget and role_of(node).kind == "parameter")]
    visible += [n for n, role in zip(results, joint.output_roles) if role.kind in ("output", "base")]
    written = [write.index for write in joint.writes]
    overwritten = {inputs[index] for index in (*written, *(joint.overlapping if written else ()))}
    reachable = {*map(storage_owner, visible), *overwritten} - {inputs[index] for index in joint.constants}
    reachable |= saved_new_values(joint).keys()
    off_limits = reachable - eager
    # A result that is off limits is recomputed, which makes it private. A checkpoint reads its inputs again in eager.
    exposed = set() if is_on_a_budget else {node for node in reachable if node in eager or node.op == "placeholder"}

    # `amax` finds its winners by comparing for equality, which a value that is rounded differently would fail.
    compared = [node for node in backward if node.target in (aten.eq.Tensor, aten.ne.Tensor)]
    pinned = {storage_owner(source) for node in compared for source in node.all_input_nodes} | region_outputs
    return Needs(read, eager, off_limits, exposed, overwritten - eager, (pinned - off_limits) | exposed)


def _checkpoint_borders(graph: fx.Graph) -> tuple[dict[int, set[fx.Node]], set[fx.Node]]:
    """The inputs of each checkpointed region, and the outputs of all: recomputation stops at those."""
    inputs: dict[int, set[fx.Node]] = defaultdict(set)
    outputs = set()
    for node in graph.nodes:
        if node.op == "call_function" and not nodes.is_backward(node):
            region = notes(node).checkpoint
            for owner in map(storage_owner, filter(nodes.is_tensor, node.all_input_nodes)):
                if notes(owner).checkpoint != region:
                    if region is not None:
                        inputs[region].add(owner)
                    if notes(owner).checkpoint is not None:
                        outputs.add(owner)
    return inputs, outputs


def save_all(needs: Needs) -> set[_Choice]:
    """Save what eager saves."""
    return _cut(needs, lambda node: math.inf)


def min_cut(needs: Needs, memory_budget: float) -> set[_Choice]:
    """Recompute what is cheap. Under a budget, scale the price of time down, by bisection, until the bytes fit."""
    saved = _cut(needs, lambda node: recompute.price(node, math.inf))
    if memory_budget >= 1:
        return saved
    allowed = memory_budget * sum(map(_own_bytes, saved))
    # Later nodes cost a little more, so that equal layers give way one at a time, and not all at once.
    everything = list(needs.read[0].graph.nodes) if needs.read else []
    lateness = {node: 1 + position / len(everything) for position, node in enumerate(everything)}

    def cut_at(exponent: float) -> set[_Choice]:
        return _cut(needs, lambda node: recompute.price(node, tuning.LIBRARY_PRICE) * lateness[node] * 2**exponent)

    dear, cheap = 0.0, tuning.LOWEST_PRICE_EXPONENT
    saved = cut_at(cheap)
    for _ in range(tuning.BUDGET_SEARCH_STEPS):
        middle = (dear + cheap) / 2
        candidate = cut_at(middle)
        if sum(map(_own_bytes, candidate)) <= allowed:
            saved, cheap = candidate, middle
        else:
            dear = middle
    return saved


def choose_saved(joint: Joint, needs: Needs, partitioner: str | Callable[..., object], budget: float) -> set[fx.Node]:
    if callable(partitioner):
        return _complete(needs, set(as_users_code(partitioner)(nodes.as_module(joint.graph))), joint.graph)
    chosen = save_all(needs) if partitioner == "save_all" else min_cut(needs, budget)
    copied = {each.of for each in chosen if isinstance(each, _Copy)}
    copies = [add_copy(node) for node in list(joint.graph.nodes) if node in copied]
    return {*copies, *(each for each in chosen if isinstance(each, fx.Node))}


def add_copy(node: fx.Node) -> fx.Node:
    """Put a copy of `node` in the graph, and make whatever could be recomputed from it read that."""
    readers = [user for user in node.users if _reads_a_copy(user) and recompute.is_fused(user)]
    with node.graph.inserting_before(min(readers)):
        copy = node.graph.create_node("call_function", aten.clone.default, (node,), name=f"{node.name}_copy")
    name = role_of(node).name if node.op == "placeholder" else notes(node).variable or node.name
    fill_in(copy, nodes.cloned_value(node), Notes(origin_of(min(readers)), f"copy of {name}"))
    for reader in readers:
        reader.replace_input_with(node, copy)
    return copy


def _reads_a_copy(node: fx.Node) -> bool:
    return not (nodes.is_backward(node) or nodes.is_view(node) or notes(node).checkpoint is not None)


def _is_dense(fake: torch.Tensor) -> bool:
    """Whether a copy has the same strides."""
    dims = [dim for dim in range(fake.dim()) if not nodes.surely_equal([fake.shape[dim]], [1])]
    dims.sort(key=lambda dim: nodes.hint(fake.stride(dim)))
    extents = itertools.accumulate((fake.shape[dim] for dim in dims), operator.mul, initial=1)
    return nodes.surely_equal([fake.stride(dim) for dim in dims], list(extents)[:-1])


def _complete(needs: Needs, chosen: set[fx.Node], graph: fx.Graph) -> set[fx.Node]:
    """A user's choice, with what cannot be recomputed added to it: inputs and random draws."""
    for node in chosen:
        if (
            not isinstance(node, fx.Node)
            or node.graph is not graph
            or nodes.is_backward(node)
            or not nodes.is_tensor(node)
        ):
            raise ValueError(f"the partitioner chose {node!r}, which is not a tensor of the joint graph's forward part")
    chosen = set(map(storage_owner, chosen))

    def is_saved(node: fx.Node) -> bool:
        drawn = node.args[0] if node.target is operator.getitem else node
        return nodes.is_tensor(node) and (node in chosen or node.op == "placeholder" or nodes.has_effect(drawn))

    saved = set(filter(is_saved, nodes.ancestors(needs.read, lambda n: () if is_saved(n) else recompute.sources(n))))
    if stale := saved & needs.overwritten:
        raise ValueError(f"the partitioner's choice needs the input {stale.pop()}, which the forward overwrites")
    return saved


def _cut(needs: Needs, price_of: Callable[[fx.Node], float]) -> set[_Choice]:
    """A node is two vertices. Cutting the edge into the first recomputes it, and the edge between them saves it."""

    def recompute_price(node: _Choice) -> float:
        if isinstance(node, _Copy) or node.op == "placeholder" or node in needs.pinned or nodes.has_effect(node):
            return math.inf
        is_pick = node.target is operator.getitem and not recompute.is_normalised(node)
        if nodes.is_view(node) or is_pick or notes(node).checkpoint is not None:
            return 0
        return price_of(node)

    def save_price(node: _Choice) -> float:
        if isinstance(node, _Copy):
            return _own_bytes(node) if _is_dense(value(node.of)) else math.inf
        # A view keeps all of its base alive, so it is the base that is saved.
        if not nodes.is_tensor(node) or nodes.is_view(node) or node in needs.off_limits:
            return math.inf
        return _own_bytes(node)

    def sources(node: fx.Node) -> Iterator[_Choice]:
        for source in recompute.sources(node):
            if not nodes.is_number(source):
                yield _Copy(source) if storage_owner(source) in needs.exposed and _reads_a_copy(node) else source

    # Whole numbers keep the flow exact.
    def capacity(price: float) -> float:
        return price if price == math.inf else math.ceil(price * 2**16)

    vertices: dict[_Choice, int] = {node: 2 + 2 * index for index, node in enumerate(needs.read)}
    edges = [(vertex + 1, mincut.SINK, math.inf) for vertex in vertices.values()]
    pending = list(vertices)
    while pending:
        node = pending.pop()
        vertex, price = vertices[node], recompute_price(node)
        edges += [(mincut.SOURCE, vertex, capacity(price)), (vertex, vertex + 1, capacity(save_price(node)))]
        for source in sources(node) if price < math.inf else ():
            if source not in vertices:
                vertices[source] = 2 + 2 * len(vertices)
                pending.append(source)
            edges.append((vertices[source] + 1, vertex, math.inf))
    behind = mincut.sink_side(2 + 2 * len(vertices), edges)
    return {node for node, vertex in vertices.items() if vertex + 1 in behind and vertex not in behind}
