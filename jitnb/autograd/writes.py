"""Pure forms of the operators that write to their arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from jitnb.autograd.nodes import aten
from jitnb.autograd.views import copy_with_strides
from jitnb.graphs.operators import by_name, declared_writes, hidden_writes
from jitnb.torch_private import Keywords, OpOverload, pytree, schema_of


def written_names(op: OpOverload) -> tuple[str, ...]:
    return declared_writes(op) or hidden_writes(op)


def written_tensors(op: OpOverload, named: Keywords) -> list[torch.Tensor]:
    return [t for t in pytree.tree_leaves([named.get(name) for name in written_names(op)]) if t is not None]


@functools.cache
def pure_twin(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor` and for `add.out`: the overload that returns what `op` writes."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in schema_of(overload).arguments if not a.is_out]

    outs = tuple(a.name for a in schema_of(op).arguments if a.is_out)
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or written_names(op) != (outs or ("self",)) or not (outs or name.endswith("_")):
        return None
    packet = getattr(aten, name if outs else name[:-1], None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((o for o in overloads if not schema_of(o).is_mutable and signature(o) == signature(op)), None)


@dataclass(frozen=True)
class OnCopies:
    """Runs any writing operator on copies. Returns the copies, then those of its results that are new."""

    op: OpOverload

    @property
    def __name__(self) -> str:
        return f"{self.op.overloadpacket.__name__.strip('_')}_on_copies"

    def __call__(self, *args: object, **kwargs: object) -> tuple[Any, ...]:
        named = by_name(self.op, args, kwargs)
        for name in named.keys() & set(written_names(self.op)):
            named[name] = pytree.tree_map_only(torch.Tensor, copy_with_strides, named[name])
        copies = written_tensors(self.op, named)
        return (*copies, *new_results(self.op(**named), copies))


def new_results(results: object, written: list[torch.Tensor]) -> list[Any]:
    return [r for r in pytree.tree_leaves(results) if r is not None and not any(r is t for t in written)]


def undoing_writes(graph: Callable[..., Any], written: list[int]) -> Callable[..., Any]:
    """`graph`, made to leave its inputs as they were if it raises."""

    def run(*inputs: Any) -> Any:
        backups = [(inputs[each].data, inputs[each].data.clone()) for each in written]
        try:
            return graph(*inputs)
        except Exception:
            for tensor, backup in backups:
                tensor.copy_(backup)
            raise

    return run
