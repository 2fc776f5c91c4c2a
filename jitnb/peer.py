"""jitnb's back half, for graphs that PyTorch's own compiler has captured: `torch.compile(backend="jitnb")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jitnb import api
from jitnb.errors import KernelError, Unsupported
from jitnb.graphs.contracts import CapturedGraph
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.origin import Origin
from jitnb.journal.units import FallbackRecord, Unit, VariantRecord
from jitnb.options import Options
from jitnb.torch_private import FakeTensor, TracingContext


def compile_for_dynamo(graph: fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
    unit = Unit("torch.compile", Origin("<torch.compile>", 0))
    record = GraphRecord(unit.name, sum(node.op.startswith("call") for node in graph.graph.nodes))
    api.JOURNAL.add(unit)
    try:
        compiled = api.compile_graph(CapturedGraph(graph, _fakes(example_inputs)), Options(), record)
    except Unsupported as error:
        unit.add_fallback(FallbackRecord("unsupported", str(error)))
        return graph.forward
    unit.add_variant(VariantRecord(unit.origin, graph=record))

    def run(*inputs: object) -> Any:
        unit.calls += 1
        try:
            return compiled(*inputs)
        except KernelError:
            return graph.forward(*inputs)  # which raises eager's own exception

    return run


def _fakes(inputs: Sequence[object]) -> list[Any]:
    """The inputs as they were before the graph ran, with the sizes that the peer chose to make symbolic."""
    context = TracingContext.get()
    return [
        context.fake_mode.from_tensor(item, symbolic_context=context.tensor_to_context.get(item))
        if isinstance(item, torch.Tensor) and not isinstance(item, FakeTensor)
        else item
        for item in inputs
    ]
