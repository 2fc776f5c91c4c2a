"""Builds a graph without writes from operators that write to fake tensors and their views.

Each piece of memory is a `Allocation` whose content is a graph node, and each tensor is an `Alias` of a buffer. A write
gives the buffer a new node, and an alias that is read afterwards replays its views on that node.
"""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.autograd.function import BackwardCFunction

from jitnb.autograd import views
from jitnb.autograd.nodes import aten, surely_equal, value
from jitnb.autograd.sizes import Sizes
from jitnb.errors import Unsupported
from jitnb.graphs.notes import Notes, annotate, fill_in, origin_of, set_backward, set_value
from jitnb.torch_private import (
    SYMBOLIC,
    Arguments,
    FakeTensor,
    Keywords,
    current_autograd_node,
    next_sequence_number,
    sequence_number_of,
)


@dataclass(eq=False)
class Allocation:
    version: int = 0
    input: fx.Node | None = None
    written: bool = False  # through one of its own aliases
    neighbours: list[Alias] = field(default_factory=list)  # the inputs in its storage, if there are several


@dataclass(eq=False)
class Alias:
    tensor: torch.Tensor
    buffer: Allocation
    node: fx.Node  # its value, as of `version`
    version: int = 0
    parent: Alias | None = None
    view: views.ViewCall | None = None
    piece: int | None = None  # which result of `view`, if it has several
    restrided: bool = False  # one side of an in-place view such as `t_()`

    def __post_init__(self) -> None:
        self.first_version = self.version

    def overlapping(self) -> list[Alias]:
        others = (other for other in self.buffer.neighbours if other is not self)
        return [other for other in others if views.may_overlap(self.tensor, other.tensor)]

    def chain(self) -> list[Alias]:
        """This alias, the one that it views, and so on up to the one that owns the buffer."""
        return [self, *self.parent.chain()] if self.parent else [self]


class PureGraph:
    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.sizes = Sizes(self.graph)
        self.constants: dict[fx.Node, torch.Tensor] = {}
        self.notes = Notes()  # given to every new node
        self.in_backward = False
        self.backward_effects: dict[fx.Node, Any] = {}  # with the autograd node that was running
        self.in_custom_backward: set[fx.Node] = set()
        self.aliases: dict[int, Alias] = {}
        self._valued: dict[int, list[fx.Node]] = defaultdict(list)  # nodes, by the id of their fake value
        self._last_input: fx.Node | None = None
        # Autograd numbers its nodes in order, so a number leads back to the forward operator that made the node.
        self._sequence_numbers: list[int] = []
        self._causes: list[fx.Node] = []
        self.forward_nodes: list[fx.Node] = []

    # --- tensors and their nodes

    def add_input(self, name: str, fake: object) -> fx.Node:
        last = self._last_input
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            node = self._last_input = self.graph.create_node("placeholder", name, name=name)
        node.target = node.name
        fill_in(node, fake, self.notes)
        set_backward(node, self.in_backward)
        if isinstance(fake, torch.Tensor):
            self.aliases[id(fake)] = Alias(fake, Allocation(input=node), node)
        return node

    def alias(self, tensor: torch.Tensor) -> Alias:
        if id(tensor) not in self.aliases:
            if isinstance(tensor, FakeTensor):
                raise Unsupported("an operator reads a tensor that is neither an input nor computed in the graph")
            self._add_constant(tensor)
        return self.aliases[id(tensor)]

    def _add_constant(self, tensor: torch.Tensor) -> None:
        node = self.add_input("constant", torch.empty_strided(**layout_of(tensor)))
        self.constants[node] = tensor
        self.aliases[id(tensor)] = self.aliases[id(value(node))]

    def read(self, alias: Alias) -> fx.Node:
        if alias.version != alias.buffer.version:
            assert alias.parent is not None and alias.view is not None
            self.check_strided_view(alias.view, alias.buffer)
            view, node = alias.view, self.read(alias.parent)
            if alias.piece is not None:
                node = self.call(operator.getitem, self.call(view.op, node, *view.args, **view.kwargs), alias.piece)
            elif view.op not in views.IDENTITIES:
                node = self.emit(view.op, (node, *view.args), view.kwargs, alias.tensor)
            alias.node, alias.version = node, alias.buffer.version
        return alias.node

    def argument(self, item: object) -> Any:
        """`item`, with nodes in place of its tensors and symbolic numbers."""
        if isinstance(item, torch.Tensor):
            return self.read(self.alias(item))
        if isinstance(item, (list, tuple)):
            parts = [self.argument(part) for part in item]
            return parts if isinstance(item, list) else tuple(parts)
        return self.sizes.argument(item) if isinstance(item, SYMBOLIC) else item

    def emit(self, target: Callable[..., object], args: Arguments, kwargs: Keywords, result: object) -> fx.Node:
        args, kwargs = self.argument(args), {name: self.argument(item) for name, item in kwargs.items()}
        name = getattr(target, "overloadpacket", target).__name__.strip("_")
        node = self.graph.create_node("call_function", target, args, kwargs, name)
        fill_in(node, result, self.notes)
        self._valued[id(result)].append(node)
        if self.in_backward:
            self._link_to_forward(node)
        else:
            self._sequence_numbers.append(next_sequence_number())
            self._causes.append(node)
            self.forward_nodes.append(node)
        return node

    def emit_effect(self, target: Callable[..., object], args: Arguments, kwargs: Keywords, result: object) -> fx.Node:
        node = self.emit(target, args, kwargs, result)
        annotate(node, is_effect=True)
        if self.in_backward:
            self.backward_effects[node] = current_autograd_node()
        return node

    def call(self, op: Callable[..., object], *args: object, **kwargs: object) -> fx.Node:
        """Append an operator that the program did not call. Its arguments may be nodes or tensors."""
        return self.emit(op, args, kwargs, op(*fx.node.map_arg(args, value), **kwargs))

    def _link_to_forward(self, node: fx.Node) -> None:
        set_backward(node)
        if (running := current_autograd_node()) is not None and self.forward_nodes:
            at = bisect.bisect_right(self._sequence_numbers, sequence_number_of(running))
            forward = self._causes[min(at, len(self._causes) - 1)]
            annotate(node, origin=origin_of(forward), forward_node=forward)
            if torch.is_grad_enabled():  # its own derivative belongs to the same line
                self._sequence_numbers.append(next_sequence_number())
                self._causes.append(forward)
        if isinstance(running, BackwardCFunction):
            self.in_custom_backward.add(node)

    def track(self, result: object, node: fx.Node) -> Any:
        """Note that the new tensors in `result` are computed by `node`."""
        if isinstance(result, torch.Tensor):
            if result.layout != torch.strided:
                raise Unsupported(f"{node.target} gives a tensor of layout {result.layout}")
            self.aliases[id(result)] = Alias(result, Allocation(), node)
        elif isinstance(result, (tuple, list)):
            for index, part in enumerate(result):
                if part is not None:
                    self.track(part, self.emit(operator.getitem, (node, index), {}, part))
        return result

    # --- writes

    def write(self, tensor: torch.Tensor, new: fx.Node) -> None:
        """Make `new` the content of `tensor`, and so change all that shares its memory."""
        *through, owner = self.alias(tensor).chain()
        buffer = owner.buffer
        if buffer.input is not None and (self.in_backward or buffer.input in self.constants):
            raise Unsupported("a constant is written to, or the backward pass writes to an input")
        if value(new).dtype != tensor.dtype or not surely_equal(value(new).shape, tensor.shape):
            new = self.cast_for(tensor, new)
        if all(alias.view.op in views.INVERSES for alias in through):  # type: ignore[union-attr]
            for alias in through:
                assert alias.parent is not None and alias.view is not None
                back = views.WriteBack(self.call, self.read(alias.parent), alias.view, alias.piece, new)
                new = views.INVERSES[alias.view.op](back)
        else:
            new = self._write_strided(tensor, through, owner, new)
        if not surely_equal(value(new).stride(), owner.tensor.stride()):
            new = self._laid_out_like(owner.tensor, new)
        for other in owner.overlapping():
            if other.tensor.dtype != owner.tensor.dtype:
                raise Unsupported("an input is written to, and shares memory with an input of another dtype")
            args = (other.buffer.input, other.node, buffer.input, new)
            self._set_content(other, self.emit(views.write_overlap, args, {}, fresh_like(other.tensor)))
        buffer.written = True
        self._set_content(owner, new)

    def _set_content(self, owner: Alias, node: fx.Node) -> None:
        owner.buffer.version += 1
        owner.node, owner.version = node, owner.buffer.version

    def _laid_out_like(self, tensor: torch.Tensor, source: torch.Tensor | fx.Node) -> fx.Node:
        layout = layout_of(tensor)
        blank = self.call(aten.empty_strided.default, layout.pop("size"), layout.pop("stride"), **layout)
        return self.emit(aten.copy.default, (blank, source), {}, fresh_like(tensor))

    def cast_for(self, tensor: torch.Tensor, source: torch.Tensor | fx.Node) -> fx.Node:
        """`source` in the shape and dtype of `tensor`. A view's strides may have gaps, and need not be kept."""
        like = torch.empty_like(tensor) if self.alias(tensor).parent else tensor
        fake = value(source) if isinstance(source, fx.Node) else source
        is_plain_cast = isinstance(fake, FakeTensor) and fake.dtype != like.dtype and fake.device == like.device
        if is_plain_cast and surely_equal((*fake.shape, *fake.stride()), (*like.shape, *like.stride())):
            return self.call(aten._to_copy.default, source, dtype=like.dtype)
        return self._laid_out_like(like, source)

    def _write_strided(self, tensor: torch.Tensor, through: list[Alias], owner: Alias, new: fx.Node) -> fx.Node:
        for alias in through:
            assert alias.view is not None
            self.check_strided_view(alias.view, owner.buffer)
        if any(t.is_conj() or t.is_neg() for t in (tensor, owner.tensor)):
            raise Unsupported("a conjugated view is written to")
        start = owner.tensor.storage_offset() * owner.tensor.element_size() // tensor.element_size()
        args = (owner.node, new, list(tensor.stride()), tensor.storage_offset() - start)
        return self.emit(views.write_strided, args, {}, fresh_like(owner.tensor))

    def check_strided_view(self, view: views.ViewCall, buffer: Allocation) -> None:
        if view.op is aten.as_strided.default and buffer.input is not None:
            raise Unsupported("as_strided may reach outside an input that is written to")

    def retire(self, tensor: torch.Tensor) -> Alias:
        """Hand the alias and nodes of `tensor`, whose shape is about to change, to a snapshot of it."""
        old = self.alias(tensor)
        if old.buffer.input is not None and old.parent is None:
            raise Unsupported("the shape or strides of an input are changed in place")
        old.tensor, old.restrided = aten.detach.default(tensor), True
        self.aliases[id(old.tensor)] = old
        for node in self._valued.pop(id(tensor), ()):
            for holder in (node, node.args[0]) if node.target is operator.getitem else (node,):
                set_value(holder, fx.node.map_aggregate(value(holder), lambda t: old.tensor if t is tensor else t))
        return old


def placement_of(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "device": tensor.device}


def layout_of(tensor: torch.Tensor) -> dict[str, Any]:
    return {"size": list(tensor.shape), "stride": list(tensor.stride()), **placement_of(tensor)}


def fresh_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(**layout_of(tensor))
