"""How much memory a graph takes: eager's peak, which is the planner's budget, and the saved tensors, for the report."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from jitnb.autograd import nodes
from jitnb.autograd.plan import Joint
from jitnb.autograd.split import Backward
from jitnb.deferred import sympy
from jitnb.graphs.listing import type_text
from jitnb.graphs.notes import notes, origin_of, role_of
from jitnb.journal.graphs import GraphRecord, SavedTensor


def eager_peak(joint: fx.Graph) -> int:
    """About how many bytes eager would hold at most, inputs aside. Each tensor lives until its last reader."""
    first: dict[fx.Node, int] = {}
    last: dict[fx.Node, int] = {}
    owners: dict[fx.Node, fx.Node] = {}
    for position, node in enumerate(joint.nodes):
        first[node] = first[node.args[0]] if node.target is operator.getitem else position
        owners[node] = owners[node.args[0]] if nodes.is_view(node) else node
        last.update((owners[used], position) for used in (node, *node.all_input_nodes))
    changes = [0] * (len(first) + 1)
    for node in last:
        if node.op == "call_function" and nodes.is_tensor(node):
            size = nodes.byte_count(nodes.value(node))
            changes[first[node]] += size
            changes[last[node] + 1] -= size
    return max(itertools.accumulate(changes))


def saved_tensors(backwards: Sequence[Backward], labels: Mapping[str, str]) -> list[SavedTensor]:
    consumers: dict[fx.Node, list[str]] = {}
    for backward in backwards:
        inputs = nodes.placeholders(backward.graph.graph)[len(backward.numbers) :]
        for node, placeholder in zip(backward.saved, inputs):
            consumers.setdefault(node, []).extend(user.name for user in placeholder.users)
    return [
        SavedTensor(
            name=role_of(node).name if node.op == "placeholder" else _users_name(node),
            node=node.name,
            type=type_text(nodes.value(node), labels),
            bytes=nodes.byte_count(nodes.value(node)),
            origin=origin_of(node),
            consumers=tuple(names),
            is_input=node.op == "placeholder",
        )
        for node, names in consumers.items()
    ]


def _users_name(node: fx.Node) -> str:
    """The variable that holds the tensor, or a view of it."""
    candidates = [node, *(user for user in node.users if nodes.is_view(user) and not nodes.is_backward(user))]
    return next(filter(None, (notes(candidate).variable for candidate in candidates)), node.name)


@dataclasses.dataclass(frozen=True)
class SavedBytes:
    """The bytes that are saved for backward, as formulas in the sizes that vary."""

    ours: dict[str, sympy.Expr]  # by the name of the node
    eager: sympy.Expr
    places: dict[sympy.Symbol, tuple[int, int | None]]  # an input, and its dimension if it is a tensor


def saved_bytes(joint: Joint, saved: Sequence[SavedTensor], kept_by_eager: Collection[fx.Node]) -> SavedBytes | None:
    """None unless they vary, and can be told from the inputs."""
    if not any(notes(node).is_symbol for node in joint.graph.nodes):
        return None
    names = {each.node for each in saved}
    ours = {node.name: _byte_formula(nodes.value(node)) for node in joint.graph.nodes if node.name in names}
    eager = sympy.Add(*(_byte_formula(nodes.value(node)) for node in kept_by_eager if node.op != "placeholder"))
    symbols = eager.free_symbols.union(*(formula.free_symbols for formula in ours.values()))
    places: dict[sympy.Symbol, tuple[int, int | None]] = {}
    tangents = min((index for stage in joint.stages for index in stage.tangents), default=None)  # they come last
    for index, fake in enumerate(map(nodes.value, nodes.placeholders(joint.graph)[:tangents])):
        for dimension, size in enumerate(fake.shape) if isinstance(fake, torch.Tensor) else [(None, fake)]:
            if isinstance(size, torch.SymInt) and size.node.expr in symbols:
                places.setdefault(size.node.expr, (index, dimension))
    if not symbols or len(places) < len(symbols) or len(ours) < len(names):
        return None
    return SavedBytes(ours, eager, places)


def following_sizes(
    run: Callable[..., object], formulas: SavedBytes, labels: Mapping[str, str], record: GraphRecord
) -> Callable[..., Any]:
    """Wrap `run` so that the record shows the saved bytes of the largest call so far."""
    ours, eager, places = formulas.ours, formulas.eager, formulas.places
    largest = 0

    def measuring(*inputs: Any) -> Any:
        nonlocal largest
        sizes = [inputs[index] if axis is None else inputs[index].shape[axis] for index, axis in places.values()]
        if math.prod(sizes) > largest:
            largest, values = math.prod(sizes), dict(zip(places, sizes))
            evaluate = functools.cache(functools.partial(_value_of, values))
            record.saved = [dataclasses.replace(each, bytes=evaluate(ours[each.node])) for each in record.saved]
            record.eager_saved_bytes = evaluate(eager)
            record.sizes = ", ".join(f"{labels.get(str(symbol), symbol)} = {size}" for symbol, size in values.items())
        return run(*inputs)

    return measuring


def _value_of(values: Mapping[sympy.Symbol, int], formula: sympy.Expr) -> int:
    """Sums and products are done in Python, which is far quicker than sympy."""
    if (formula.is_Add or formula.is_Mul) and all(part.is_integer for part in formula.args):
        parts = [_value_of(values, part) for part in formula.args]
        return sum(parts) if formula.is_Add else math.prod(parts)
    return int(formula.xreplace({symbol: sympy.Integer(values[symbol]) for symbol in formula.free_symbols}))


def _byte_formula(fake: object) -> sympy.Expr:
    if isinstance(fake, tuple | list):
        return sympy.Add(*map(_byte_formula, fake))
    if not isinstance(fake, torch.Tensor):
        return sympy.Integer(0)
    sizes = (size.node.expr if isinstance(size, torch.SymInt) else size for size in fake.shape)
    return sympy.sympify(math.prod(sizes) * fake.element_size())
