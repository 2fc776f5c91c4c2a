"""What jitnb knows about each node of an fx graph. No other file reads or writes fx's untyped `node.meta`.

Two keys are public, because users' own compilers and partitioners read them: `meta["val"]`, the node's fake value,
and `meta["backward"]`. Everything else is one `Notes` record.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from jitnb.graphs.later import Later
from jitnb.graphs.readings import Reading
from jitnb.journal.origin import Origin
from jitnb.torch_private import statically_known_true


@dataclass(frozen=True)
class Role:
    """What an input or output of a graph means to the user.

    Inputs are of kind "user", "parameter", "buffer", "constant", "size", "number", "tangent" or "saved". Outputs are
    of kind "output", "mutation" (an input's new value), "base" (memory that outputs view), "size", "saved" or
    "gradient".
    """

    kind: str
    name: str  # such as "self.blocks[0].weight": the thing itself, or what it is the tangent, new value or gradient of

    def __str__(self) -> str:
        return f"{self.kind}{' of' if self.kind in ('tangent', 'mutation', 'gradient') else ''} {self.name}"


class Notes(NamedTuple):
    """Immutable, since fx shares it between a node and that node's copies."""

    # For reports. None of these changes what is computed.
    origin: Origin | None = None
    variable: str = ""  # the user's name for the result
    forward_node: fx.Node | None = None  # the forward node that this one differentiates or recomputes
    is_recomputed: bool = False
    output_roles: tuple[Role, ...] = ()  # on the output node
    type_text: str = ""  # in an exported program, whose nodes have no fake values

    # From capture to autograd.
    role: Role | None = None  # of an input
    checkpoint: int | None = None  # the number of the `torch.utils.checkpoint` call that the node is in
    python_dispatcher: bool | None = None  # whether to trace it through torch's Python operators; None: if symbolic
    readings: tuple[Reading, ...] = ()  # the sizes and numbers that the call finds in data, in order

    # Within autograd.
    is_symbol: bool = False  # the node that reads a size symbol from the inputs
    stage: int | None = None  # for an effect in the backward pass, the stage that runs it

    # From autograd to lowering.
    is_effect: bool = False  # it must run exactly once and in order, even if its result is unused


_BLANK = Notes()

# A transform's node calls a graph of its own. A stage that wants the notes of that graph's nodes sets this to run it.
RUN_INNER_GRAPH: ContextVar[Callable[..., Any] | None] = ContextVar("run_inner_graph", default=None)


def notes(node: fx.Node) -> Notes:
    return node.meta.get("jitnb", _BLANK)


def set_notes(node: fx.Node, new: Notes) -> None:
    node.meta["jitnb"] = new


def annotate(node: fx.Node, **changes: Any) -> None:
    """Change some fields of the node's `Notes`. An unknown field raises."""
    set_notes(node, notes(node)._replace(**changes))


def value_of(node: fx.Node) -> Any:
    """The fake tensor, symbolic number or tuple of them that the node gives, or None if it has none."""
    value = node.meta.get("val")
    return value.get() if type(value) is Later else value


def set_value(node: fx.Node, fake: object) -> None:
    node.meta["val"] = fake


def is_pinned_low(size: int | torch.SymInt) -> bool:
    """Whether a size is guarded to be 0 or 1, and so is empty or broadcasts, though written as `n - 2 * (n // 2)`."""
    return isinstance(size, torch.SymInt) and size.node.hint in (0, 1) and statically_known_true(size == size.node.hint)


def fill_in(node: fx.Node, fake: object, about: Notes) -> fx.Node:
    """Give a new node its value and its notes."""
    node.meta.update(val=fake, jitnb=about)
    return node


def origin_of(node: fx.Node) -> Origin | None:
    return notes(node).origin


def role_of(placeholder: fx.Node) -> Role:
    return notes(placeholder).role or Role("user", placeholder.name)


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("backward", False)


def set_backward(node: fx.Node, is_in_backward: bool = True) -> None:
    node.meta["backward"] = is_in_backward


def copy_node(graph: fx.Graph, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    """A copy of `node` in `graph`, which reads the `copies` of its arguments. It is quicker than fx's `node_copy`."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
    copy = graph.create_node(node.op, node.target, args, kwargs, node.name)
    copy.meta = dict(node.meta)
    return copy
