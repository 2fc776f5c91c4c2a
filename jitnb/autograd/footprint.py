"""A compiled graph with symbolic sizes in; one that keeps its record's saved bytes at the largest sizes so far out."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import sympy
import torch
from torch import fx

from jitnb.autograd import nodes
from jitnb.autograd.plan import Joint
from jitnb.journal.graphs import GraphRecord


def following_sizes(
    run: Callable[..., Any],
    joint: Joint,
    kept_by_eager: Collection[fx.Node],
    labels: Mapping[str, str],
    record: GraphRecord,
) -> Callable[..., Any]:
    names = {each.node for each in record.saved}
    ours = {node.name: _byte_formula(nodes.value(node)) for node in joint.graph.nodes if node.name in names}
    eager = sympy.Add(*(_byte_formula(nodes.value(node)) for node in kept_by_eager if node.op != "placeholder"))
    symbols = eager.free_symbols.union(*(formula.free_symbols for formula in ours.values()))
    places: dict[sympy.Symbol, tuple[int, int | None]] = {}  # an input, and its dimension if it is a tensor
    tangents = min((index for stage in joint.stages for index in stage.tangents), default=None)  # they come last
    for index, fake in enumerate(map(nodes.value, nodes.placeholders(joint.graph)[:tangents])):
        for dimension, size in enumerate(fake.shape) if isinstance(fake, torch.Tensor) else [(None, fake)]:
            if isinstance(size, torch.SymInt) and size.node.expr in symbols:
                places.setdefault(size.node.expr, (index, dimension))
    if not symbols or len(places) < len(symbols) or len(ours) < len(names):
        return run
    largest = 0

    def measuring(*inputs: Any) -> Any:
        nonlocal largest
        sizes = [inputs[index] if axis is None else inputs[index].shape[axis] for index, axis in places.values()]
        if math.prod(sizes) > largest:
            largest, values = math.prod(sizes), dict(zip(places, map(sympy.Integer, sizes)))
            evaluate = functools.cache(lambda formula: int(formula.xreplace(values)))
            record.saved = [dataclasses.replace(each, bytes=evaluate(ours[each.node])) for each in record.saved]
            record.eager_saved_bytes = evaluate(eager)
            record.sizes = ", ".join(f"{labels.get(str(symbol), symbol)} = {size}" for symbol, size in values.items())
        return run(*inputs)

    return measuring


def _byte_formula(fake: object) -> sympy.Expr:
    if isinstance(fake, tuple | list):
        return sympy.Add(*map(_byte_formula, fake))
    if not isinstance(fake, torch.Tensor):
        return sympy.Integer(0)
    sizes = (size.node.expr if isinstance(size, torch.SymInt) else size for size in fake.shape)
    return sympy.sympify(math.prod(sizes) * fake.element_size())
