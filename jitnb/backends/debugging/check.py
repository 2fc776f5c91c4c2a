"""Interprets an ATen graph, and compares each result's dtype, shape and strides with what tracing predicted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jitnb.autograd import nodes
from jitnb.graphs.listing import operator_name
from jitnb.graphs.notes import origin_of


def checked(graph: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        values = dict(zip(nodes.placeholders(graph.graph), arguments, strict=True))
        symbols = _bind_symbols(values)
        for node in graph.graph.nodes:
            if node.op == "output":
                return fx.node.map_arg(node.args[0], values.__getitem__)
            if node.op != "placeholder":
                values[node] = nodes.run_node(node, values)
            if problem := _difference(nodes.value(node), values[node], symbols):
                origin = origin_of(node)
                where = f" ({origin.file}, line {origin.line})" if origin else ""
                raise AssertionError(f"{node.name} = {operator_name(node)}{where}: {problem}")

    return run


def _bind_symbols(inputs: dict[fx.Node, Any]) -> dict[Any, int]:
    symbols: dict[Any, int] = {}
    for node, real in inputs.items():
        fake = nodes.value(node)
        is_tensor = isinstance(fake, torch.Tensor)
        pairs = zip((*fake.shape, *fake.stride()), (*real.shape, *real.stride())) if is_tensor else [(fake, real)]
        for size, actual in pairs:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                symbols.setdefault(size.node.expr, actual)
    return symbols


def _difference(fake: Any, real: Any, symbols: dict[Any, int]) -> str:
    if isinstance(fake, (tuple, list)):
        if not isinstance(real, (tuple, list)) or len(real) != len(fake):
            return f"predicted {len(fake)} results, got {len(real) if isinstance(real, (tuple, list)) else 1}"
        return next(filter(None, (_difference(*pair, symbols) for pair in zip(fake, real))), "")
    if not isinstance(fake, torch.Tensor) or real is None:  # a backward operator leaves out what it was not asked for
        return ""
    if fake.dtype != real.dtype:
        return f"predicted dtype {fake.dtype}, got {real.dtype}"
    for what, predicted, actual in (("shape", fake.shape, real.shape), ("strides", fake.stride(), real.stride())):
        sizes = [size.node.expr.xreplace(symbols) if isinstance(size, torch.SymInt) else size for size in predicted]
        # A stride says nothing where there is no second element to step to.
        matters = [what == "shape" or (size > 1 and real.numel() > 0) for size in real.shape]
        if len(sizes) != len(actual) or any(a != b for a, b, counts in zip(sizes, actual, matters) if counts):
            evaluated = "" if all(isinstance(size, int) for size in predicted) else f" = {tuple(sizes)}"
            return f"predicted {what} {tuple(predicted)}{evaluated}, got {tuple(actual)}"
    return ""
