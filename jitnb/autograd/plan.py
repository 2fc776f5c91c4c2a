"""The joint graph, and the instructions by which the wrapper turns its pure results into what eager would return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from jitnb.autograd import nodes
from jitnb.autograd.views import ViewCall
from jitnb.graphs.contracts import check
from jitnb.graphs.listing import listing
from jitnb.graphs.notes import Role, role_of

Decompositions = Mapping[object, Callable[..., Any]]  # from an ATen operator to the function that replaces it

# --- values that exist while a call runs


@dataclass(frozen=True)
class InputNow:
    index: int


@dataclass(frozen=True)
class InputBefore:
    """An input with the history that it had before the graph wrote to it."""

    index: int


@dataclass(frozen=True)
class Result:
    position: int  # among the outputs of the joint graph


@dataclass(frozen=True, eq=False)
class RetakenView:
    """A view that is taken outside the graph, so that it shares memory and history as it does in eager mode."""

    parent: Value
    call: ViewCall  # with a `Result` in place of each symbolic size
    piece: int | None


@dataclass(frozen=True, eq=False)
class Detached:
    source: Value
    requires_grad: bool = False


@dataclass(frozen=True, eq=False)
class Spent:
    """A result whose history is freed before the caller can use it. Differentiating it raises, as in eager."""

    source: Value
    name: str  # of eager's last node
    inputs: tuple[int, ...]  # that the node leads to
    addends: tuple[int, ...]  # inputs that were only added to it, and that a gradient can still reach


@dataclass(frozen=True, eq=False)
class StandIn:
    """A tensor without data. It carries the gradient of an intermediate that two stages share and nobody sees."""

    shape: tuple[int | Result, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True, eq=False)
class Literal:
    value: Any


Value = InputNow | InputBefore | Result | RetakenView | Detached | Spent | StandIn | Literal


# --- what the wrapper does with them


@dataclass(frozen=True)
class Write:
    index: int  # of the input
    new: Value
    tracked: bool  # autograd saw the write, so the input takes the history of its new value
    counted: bool  # the input's version goes up, which it does not for `x.data` or batch norm's statistics


class Saver(NamedTuple):
    """One of eager's nodes that saves tensors. A bit is set for each output and input of its stage that it links."""

    outputs: int
    inputs: int


@dataclass(eq=False)
class Stage:
    """One node of the autograd graph at run time, standing for a group of eager's nodes."""

    name: str  # of eager's last node
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    gradients: list[int] = field(default_factory=list)  # for each input, a position among the joint graph's outputs
    tangents: list[int] = field(default_factory=list)  # for each output, a position among the joint graph's inputs
    savers: frozenset[Saver] = frozenset()
    reserves: list[fx.Node] = field(default_factory=list)  # saved, though the ordinary pass does not read them
    zero_fills: bool = True  # whether eager, too, puts zeros in place of a tangent that does not arrive


@dataclass(eq=False)
class Joint:
    """Forward and backward as one pure ATen graph.

    Its inputs are the captured graph's, the constants and the tangents, each with a `Role`. Its outputs are
    the results and then the gradients. Nodes of the backward have `meta["backward"]`.
    """

    captured: fx.GraphModule | None  # None once `graph` has been edited, and so computes something else
    examples: Sequence[object]  # of its inputs
    graph: fx.Graph
    traced: list[fx.Node]  # the forward's operators as the tracer met them, dead ones included
    output_roles: list[Role]
    result_count: int
    constants: dict[int, torch.Tensor]  # by position among the inputs
    outputs: list[Value]  # what the caller gets
    writes: list[Write]
    stages: list[Stage]  # each after those that feed it
    overlapping: frozenset[int]  # inputs that share their storage with another
    # What custom functions keep as attributes of `ctx` and nothing saves. Eager lets the caller overwrite these.
    unchecked: list[InputNow | Result]
    grad_enabled: bool  # the modes in which the graph is called
    autocast: bool
    decompositions: Decompositions
    is_backward_next: bool = False  # the caller calls `backward()` on the one result that has a history, at once

    def __str__(self) -> str:
        roles = "".join(f"#   {position}: {role}\n" for position, role in enumerate(self.output_roles))
        return f"{listing(self.graph, 'joint').text}# returns\n{roles}"

    def verify(self) -> None:
        self.graph.lint()
        inputs, results = nodes.placeholders(self.graph), nodes.outputs(self.graph)
        check(len(results) == len(self.output_roles), "the joint graph has an output without a role")
        forward = [node for node in self.graph.nodes if node.op != "output" and not nodes.is_backward(node)]
        read = [*results[: self.result_count], *(source for node in forward for source in node.all_input_nodes)]
        for node in read:
            check(nodes.is_number(node) or not nodes.is_backward(node), f"the forward reads {node} of the backward")
        for stage in self.stages:
            check(len(stage.gradients) == len(stage.inputs), f"{stage.name} lacks a gradient")
            kinds = [role_of(inputs[position]).kind for position in stage.tangents]
            check(kinds == ["tangent"] * len(stage.outputs), f"{stage.name} lacks a tangent")
