"""Makes objects from the rows that `packing.py` wrote, each when it is first asked for."""

from __future__ import annotations

import functools
import importlib
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jitnb.autograd import nodes
from jitnb.caching.packing import PACKAGES, Unpackable, package_of
from jitnb.deferred import sympy
from jitnb.graphs.later import Later
from jitnb.graphs.notes import Notes, fill_in, set_backward
from jitnb.torch_private import DisableAutocast, FakeTensorMode, SymNode, negated_view, outside_modes

_ABSENT: Any = object()
_KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Unpacker:
    def __init__(self, given: Sequence[object], rows: list[Any], mode: FakeTensorMode | None) -> None:
        """`rows` continue those that the `given` objects of this process have. New fakes and sizes belong to `mode`."""
        self._rows, self._first = rows, len(given)
        self._mode: Any = mode
        # A report keeps this object for its listings, and must not keep the whole captured graph through it.
        used = set(itertools.chain.from_iterable(row for row in rows if type(row) is list))
        self._made: list[Any] = [each if position in used else None for position, each in enumerate(given)]
        self._made += [_ABSENT if type(row) is list else row for row in rows]

    def unpack(self, position: int) -> Any:
        made, pending = self._made, [position]
        while pending:
            if made[top := pending[-1]] is not _ABSENT:
                pending.pop()
                continue
            kind, *parts = self._rows[top - self._first]
            if kind == "later":
                made[top] = self._later(parts[0])
                continue
            value = parts.pop(1) if kind == "node" else None  # a fake tensor is slow to make, and seldom needed
            if missing := [part for part in parts if made[part] is _ABSENT]:
                pending += missing
            elif value is not None:
                made[top] = _node(self._later(value), *[made[part] for part in parts])
            elif kind in _MAKERS:
                made[top] = _MAKERS[kind](*[made[part] for part in parts])
            else:
                made[top] = getattr(self, f"_{kind}")(*[made[part] for part in parts])
        return made[position]

    def _later(self, position: int) -> Later[Any]:
        return Later(functools.partial(self.unpack, position))

    def _storage(self, device: torch.device) -> list[torch.Tensor]:
        """A tensor on it, in a list, as the packer has for a storage that is given."""
        with outside_modes(), torch.inference_mode(False), self._mode:
            return [nodes.ample_storage(device)]

    def _fake(self, storage: list[torch.Tensor], dtype: torch.dtype, *rest: Any) -> torch.Tensor:
        *layout, is_conj, is_neg, requires_grad = rest
        environment = self._mode.shape_env
        unguarded = environment.suppress_guards() if environment else torch.no_grad()
        with outside_modes(), torch.inference_mode(False), DisableAutocast(), self._mode, unguarded:
            fake = storage[0].detach()
            fake = fake.conj() if fake.is_conj() else fake
            fake = negated_view(fake) if fake.is_neg() else fake
            if fake.dtype is not dtype:
                fake = fake.as_strided((0,), (1,), 0).view(dtype)
            fake = fake.as_strided(*layout)
            fake = fake.conj() if is_conj else fake
            fake = negated_view(fake) if is_neg else fake
            return fake.detach().requires_grad_() if requires_grad else fake

    def _symbolic(self, cls: type, expression: sympy.Basic, hint: float) -> object:
        return cls(SymNode(expression, self._mode.shape_env, _KINDS[cls], hint))


def _named(module: str, path: str) -> object:
    if package_of(module) not in PACKAGES:
        raise Unpackable(f"a name in {module}")
    return functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))


def _call(cls: type, *parts: object) -> object:
    return cls(*parts)


def _object(cls: type, *state: Any) -> object:
    thing: object = object.__new__(cls)
    for name, value in zip(state[::2], state[1::2]):
        object.__setattr__(thing, name, value)
    return thing


def _tensor(items: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with outside_modes(), torch.inference_mode(False):
        return torch.tensor(items, dtype=dtype, device=device)


def _node(
    value: Later[object],
    last: fx.Graph | fx.Node,
    op: str,
    target: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    name: str,
    about: Notes,
    is_in_backward: bool,
) -> fx.Node:
    graph = last.graph if isinstance(last, fx.Node) else last
    node = fill_in(graph.create_node(op, target, name=name), value, about)
    node.name = name
    if args:  # `create_node` would search them for symbols, slowly
        node.args = args
    if kwargs:
        node.kwargs = kwargs
    if is_in_backward:
        set_backward(node)
    return node


_MAKERS: dict[str, Callable[..., object]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "dict": lambda *parts: dict(zip(parts[::2], parts[1::2])),
    "float": lambda digits: struct.unpack(">d", bytes.fromhex(digits))[0],
    "named": _named,
    "attribute": getattr,
    "call": _call,
    "object": _object,
    "partial": lambda function, args, keywords: functools.partial(function, *args, **keywords),
    "tensor": _tensor,
    "symbol": lambda name, assumptions: sympy.Symbol(name, **dict(assumptions)),
    "blank graph": fx.Graph,
    "graph": lambda last: last.graph if isinstance(last, fx.Node) else last,
    "module": nodes.as_module,
}
