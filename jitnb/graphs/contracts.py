"""What crosses each boundary between stages, with a printer (`str`) and a verifier for each.

    capture --CapturedGraph--> autograd --AtenGraph--> a back end --CompiledGraph--> autograd's wrapper

For `y = x.sin().exp()` in training, the `CapturedGraph` has the two method calls. The forward `AtenGraph` has
`aten.sin` and `aten.exp`, and returns `y` and whatever the backward needs. Its contract says which of those outputs the
user never sees, and the `CompiledGraph` answers with the memory layouts that the back end chose for them.

The verifiers find bugs in jitnb, not in the user's program, so they run only under `JITNB_STRICT=1`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import fx

from jitnb.graphs.listing import listing
from jitnb.graphs.notes import value_of
from jitnb.graphs.operators import declared_writes
from jitnb.torch_private import OpOverload

Phase = Literal["forward", "backward", "inference"]
DimOrder = tuple[int, ...]  # a dense memory layout: a tensor's dimensions, from the largest stride to the smallest


def check(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(f"a stage of jitnb broke its contract: {fault}")


@dataclass(frozen=True)
class CapturedGraph:
    """Calls of torch's functions and methods as the user wrote them, in-place ones included."""

    module: fx.GraphModule
    inputs: Sequence[object]  # a fake tensor or a number for each placeholder
    labels: Mapping[str, str] = field(default_factory=dict)  # the name that reports give to each size symbol
    is_repeated: bool = False  # it is part of a block that a deep model calls once for each layer
    # What each of torch's names stands for that these calls go through, as `F.relu` does `torch.relu`. None if unknown.
    names: Mapping[tuple[object, str], object] | None = None

    def __str__(self) -> str:
        return listing(self.module.graph, "captured", self.labels).text

    def verify(self) -> None:
        graph = self.module.graph
        graph.lint()
        count = len(graph.find_nodes(op="placeholder"))
        check(
            count == len(self.inputs), f"the captured graph takes {count} inputs, and has {len(self.inputs)} examples"
        )
        check(isinstance(graph.output_node().args[0], tuple | list), "the captured graph does not return a tuple")


@dataclass(frozen=True)
class Contract:
    """What a back end may and must do with an ATen graph's tensors. By default, all is laid out as in eager mode."""

    free_outputs: tuple[int, ...] = ()  # only the backward reads these, so the back end may choose their layouts
    input_orders: Mapping[int, DimOrder] = field(default_factory=dict)  # inputs whose layouts were chosen in that way
    # Unless this is None, the inputs come in one list, which the compiled code empties. Nothing else holds those at
    # these positions, so each is freed after its last use. The flag says whether it may be overwritten too.
    handed_over: Mapping[int, bool] | None = None
    eager_peak: int | None = None  # the bytes that eager mode would hold, inputs aside: the memory plan's budget


@dataclass(frozen=True)
class AtenGraph:
    """Pure ATen operators, each with its fake result. The only writes are calls of `copy_` on inputs, at the end."""

    module: fx.GraphModule
    phase: Phase = "inference"
    contract: Contract = Contract()
    # For reports and debugging only.
    name: str = "graph"
    labels: Mapping[str, str] = field(default_factory=dict)
    joint: fx.Graph | None = None  # the graph that a forward graph was split from

    @property
    def inputs(self) -> list[Any]:
        return [value_of(node) for node in self.module.graph.nodes if node.op == "placeholder"]

    def __str__(self) -> str:
        terms = [f"# {name}: {term}\n" for name, term in vars(self.contract).items() if term]
        return "".join(terms) + listing(self.module.graph, self.phase, self.labels).text

    def verify(self) -> None:
        graph, contract, has_written = self.module.graph, self.contract, False
        graph.lint()
        for node in graph.nodes:
            check(node.op in ("placeholder", "call_function", "output"), f"{node.name} is a {node.op} node")
            if node.target is torch.ops.aten.copy_.default:
                check(node.args[0].op == "placeholder", f"{node.name} writes to a tensor that is no input")
                has_written = True
            elif node.op == "call_function":
                check(not has_written, f"{node.name} comes after a write to an input")
                check(not (isinstance(node.target, OpOverload) and declared_writes(node.target)), f"{node} is not pure")
        ranks = _ranks(self.inputs)
        check(ranks.keys() >= set(contract.handed_over or ()), "an input that is handed over is no tensor")
        check(_output_ranks(graph).keys() >= set(contract.free_outputs), "a free output is no tensor")
        _check_orders(contract.input_orders, ranks)


@dataclass(frozen=True)
class CompiledGraph:
    """A back end's answer to an `AtenGraph`: the function, and the use that it made of the contract."""

    run: Callable[..., Any]
    output_orders: Mapping[int, DimOrder] = field(default_factory=dict)  # of the free outputs that it allocates itself
    overwrites: tuple[int, ...] = ()  # the inputs that it destroys, so a caller who needs them again must pass copies
    source: str = ""  # of `run`, if that is generated
    snapshot: object = None  # plain data from which the back end can make all this again, in any process

    def __str__(self) -> str:
        return f"# output_orders: {self.output_orders}\n# overwrites: {self.overwrites}\n{self.source or self.run}"

    def verify(self, graph: AtenGraph) -> None:
        contract = graph.contract
        check(self.output_orders.keys() <= set(contract.free_outputs), "a layout was chosen for a visible output")
        _check_orders(self.output_orders, _output_ranks(graph.module.graph))
        for position in self.overwrites:
            check((contract.handed_over or {}).get(position), f"input {position} is overwritten without permission")


# Runs a graph for many rows of tensors in one launch. It takes them row after row, each row's length, and the floats.
RunForMany = Callable[[Sequence[torch.Tensor], Sequence[int], Sequence[float]], None]


@dataclass(frozen=True)
class RowOrder:
    """Which of a row's tensors and which of the floats a launcher takes, in its own order."""

    width: int  # of a row
    floats: int
    tensors: Sequence[int]
    numbers: Sequence[int]


AtenCompiler = Callable[[AtenGraph], CompiledGraph]
# What users write: from a module and its fake inputs to a function of the real inputs.
GraphCompiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


def without_contract(compiler: GraphCompiler) -> AtenCompiler:
    """For a compiler that keeps eager's layouts and leaves its inputs alone."""
    return lambda graph: CompiledGraph(compiler(graph.module, graph.inputs))


def _ranks(values: Sequence[object]) -> dict[int, int]:
    return {position: value.dim() for position, value in enumerate(values) if isinstance(value, torch.Tensor)}


def _output_ranks(graph: fx.Graph) -> dict[int, int]:
    return _ranks(fx.node.map_arg(graph.output_node().args[0], value_of))


def _check_orders(orders: Mapping[int, DimOrder], ranks: Mapping[int, int]) -> None:
    for position, order in orders.items():
        fits = position in ranks and sorted(order) == list(range(ranks[position]))
        check(fits, f"{order} is no order of the dimensions of tensor {position}")
