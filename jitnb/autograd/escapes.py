"""Works out how the wrapper rebuilds each tensor that outlives the forward, from the inputs and the pure results.

A pure graph cannot promise that two results share memory and history. So it returns the memory's owner, and the
wrapper takes the same views of it that the program took.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd.function import BackwardCFunction

from jitnb.autograd.aliases import Alias, Allocation
from jitnb.autograd.nodes import is_view
from jitnb.autograd.plan import Detached, InputNow, Literal, Result, RetakenView, Value
from jitnb.autograd.tracer import AtenTracer
from jitnb.autograd.views import IDENTITIES, ViewCall
from jitnb.graphs.notes import Role, value_of
from jitnb.torch_private import SYMBOLIC, is_view_tensor


def _is_plain_view(alias: Alias) -> bool:
    """Whether taking the view again gives it the right history. A custom function's result has its own."""
    return (
        alias.parent is not None
        and is_view_tensor(alias.tensor)
        and not (alias.restrided or alias.parent.restrided)
        and not isinstance(alias.tensor.grad_fn, BackwardCFunction)
    )


def _bypasses_its_parent(alias: Alias) -> bool:
    """Once their base has been written to, autograd derives each view's history from the base alone."""
    assert alias.parent is not None
    node, parent = alias.tensor.grad_fn, alias.parent.tensor.grad_fn
    return node is not None and all(following is not parent for following, _ in node.next_functions)


def _anchor(alias: Alias) -> Alias:
    return next(link for link in alias.chain() if not _is_plain_view(link))


class Escapes:
    def __init__(self, tracer: AtenTracer, inputs: list[fx.Node], returned: Sequence[object]) -> None:
        self.results: list[Any] = []  # the first outputs of the joint graph
        self.roles: list[Role] = []
        self.views: dict[Alias, Value] = {}  # their history follows from their parent's
        self.anchors: dict[Alias, Value] = {}  # these need a stage to give them theirs
        self._tracer = tracer
        self._inputs = {node: InputNow(index) for index, node in enumerate(inputs)}
        self._calls: dict[ViewCall, ViewCall] = {}
        self._returned: dict[Allocation, dict[Alias, int]] = defaultdict(dict)
        for position, item in enumerate(returned):
            if isinstance(item, torch.Tensor):
                self._returned[tracer.alias(item).buffer].setdefault(tracer.alias(item), position)
        self.outputs = [self._output(item, str(position)) for position, item in enumerate(returned)]

    def result(self, node: fx.Node, role: Role) -> Result:
        if node not in self.results:
            self.results.append(node)
            self.roles.append(role)
        return Result(self.results.index(node))

    def tensor_result(self, alias: Alias, role: Role) -> Value:
        node = self._tracer.read(alias)
        # Autograd forbids writing to a view that was made inside a function, so the result is detached from its base.
        needs_cut = is_view(node) and alias.tensor.requires_grad
        return Detached(self.result(node, role)) if needs_cut else self.result(node, role)

    def sizes(self, item: object) -> Any:
        """`item`, with a result of the graph in place of each symbolic size."""

        def convert(size: object) -> Any:
            size = self._tracer.argument(size) if isinstance(size, SYMBOLIC) else size
            return self.result(size, Role("size", str(value_of(size)))) if isinstance(size, fx.Node) else size

        return fx.node.map_aggregate(item, convert)

    def _output(self, item: object, name: str) -> Value:
        if isinstance(item, torch.Tensor):
            return self._tensor(self._tracer.alias(item))
        number = self._tracer.argument(item) if isinstance(item, SYMBOLIC) else item
        return self.result(number, Role("output", name)) if isinstance(number, fx.Node) else Literal(number)

    def _tensor(self, alias: Alias) -> Value:
        if (known := self.views.get(alias) or self.anchors.get(alias)) is not None:
            return known
        seen = self._returned[alias.buffer]
        if alias.buffer.input is None and len(seen) == 1 and not alias.tensor.requires_grad and alias in seen:
            return self.result(self._tracer.read(alias), self._role(alias))
        if _is_plain_view(alias):
            assert alias.parent is not None
            parent = self._unseen_view(alias.parent) if _bypasses_its_parent(alias) else self._tensor(alias.parent)
            self.views[alias] = self._view_of(parent, alias)
            return self.views[alias]
        if alias.parent is None and alias.buffer.input is not None:
            return self._memory(alias)
        if alias.buffer.input is None and (alias.parent is None or {_anchor(other) for other in seen} == {alias}):
            data = self.tensor_result(alias, self._role(alias))
        else:
            data = Detached(self._memory(alias))
        is_new_leaf = alias.tensor.requires_grad and alias.tensor.grad_fn is None
        self.anchors[alias] = Detached(data, requires_grad=True) if is_new_leaf else data
        return self.anchors[alias]

    def _unseen_view(self, alias: Alias) -> Value:
        """The same views taken once more, so that a hook on those that the caller gets sees nothing of this one."""
        if alias.parent is None or not _is_plain_view(alias):
            return self._tensor(alias)
        view = self._view_of(self._unseen_view(alias.parent), alias)
        return dataclasses.replace(view, call=dataclasses.replace(view.call))

    def _memory(self, alias: Alias) -> Value:
        """A tensor over the same memory as `alias`, whatever its history."""
        if alias.parent is not None:
            assert alias.view is not None
            parent = self._memory(alias.parent)
            return parent if alias.view.op in IDENTITIES else self._view_of(parent, alias)
        if (node := alias.buffer.input) in self._tracer.constants:
            return Literal(self._tracer.constants[node])
        return self._inputs[node] if node else self.result(self._tracer.read(alias), self._role(alias))

    def _view_of(self, parent: Value, alias: Alias) -> RetakenView:
        call = alias.view
        assert call is not None
        if call not in self._calls:
            self._calls[call] = dataclasses.replace(call, args=self.sizes(call.args), kwargs=self.sizes(call.kwargs))
        return RetakenView(parent, self._calls[call], alias.piece)

    def _role(self, alias: Alias) -> Role:
        position = self._returned[alias.buffer].get(alias)
        return Role("base", self._tracer.read(alias).name) if position is None else Role("output", str(position))
