"""Finds a call's side effects, such as writes and random draws, from the ATen operators that it runs on the fakes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from jitnb.graphs.operators import by_name, declared_writes, defaults_of, hidden_writes, is_random
from jitnb.recording.inputs import Inputs, Memory
from jitnb.recording.overlap import overlap
from jitnb.recording.refusal import Refusal
from jitnb.torch_private import (
    Arguments,
    FakeTensor,
    Keywords,
    OpOverload,
    autograd_history,
    last_node,
    pytree,
    saved_values,
    sequence_number_of,
    storage_id,
)

_CHECK_FLOAT_VALUES = ("linalg", "cholesky", "assert", "binary_cross_entropy", "hist", "quantile", "ctc")
_ELEMENTWISE_WITHOUT_THE_TAG = ("copy_", "masked_fill_", "where")
_DRAW_FOR_ANY_VALUES = ("_scaled_dot_product", "native_dropout")


@dataclass(frozen=True)
class _Traits:
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that is written
    updated: frozenset[int]  # the positions of the arguments that are made to be read and then written
    is_elementwise: bool
    is_foreach: bool
    is_random: bool
    checks_floats: bool
    checks_integers: bool


@functools.cache
def _traits(op: OpOverload) -> _Traits:
    name = op.overloadpacket.__name__
    names = declared_writes(op) + hidden_writes(op)
    written = [(position, each) for position, each in enumerate(defaults_of(op)) if each in names]
    is_custom = op.namespace not in ("aten", "prims")
    may_draw = is_custom or is_random(op)
    may_reject = may_draw and not any(word in name for word in _DRAW_FOR_ANY_VALUES)
    checks_floats = may_reject or any(word in name for word in _CHECK_FLOAT_VALUES)
    # With `out=` its first argument, an operator does what its in-place form does.
    updated = {position for position, _ in written} | ({0} if hasattr(torch.ops.aten, name + "_") else set())
    is_foreach = name.startswith("_foreach")
    is_elementwise = is_foreach or torch.Tag.pointwise in op.tags or name in _ELEMENTWISE_WITHOUT_THE_TAG
    return _Traits(
        tuple(written), frozenset(updated), is_elementwise, is_foreach, may_draw, checks_floats, not op.is_view
    )


def _is_attention_without_dropout(op: OpOverload, args: Arguments, kwargs: Keywords) -> bool:
    rate = (defaults_of(op) | by_name(op, args, kwargs)).get("dropout_p")
    return op.namespace == "aten" and type(rate) is float and rate == 0


def _written_tensors(op: OpOverload, args: Arguments, kwargs: Keywords) -> Iterator[torch.Tensor]:
    if hidden_writes(op) and not args[5]:
        return
    for position, name in _traits(op).written:
        value = args[position] if position < len(args) else kwargs.get(name)
        yield from (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor))


def _check_overlap(op: OpOverload, written: torch.Tensor, args: Arguments) -> None:
    traits = _traits(op)
    if traits.is_foreach:  # it works on one row of its lists at a time
        rows = zip(*(arg if isinstance(arg, list | tuple) else itertools.repeat(arg) for arg in args))
        args = next((row for row in rows if any(each is written for each in row)), ())
    for position, arg in enumerate(args):
        for other in arg if isinstance(arg, list | tuple) else (arg,):
            if isinstance(other, torch.Tensor) and storage_id(other) == storage_id(written):
                may_coincide = traits.is_elementwise or position in traits.updated
                if not (may_coincide and other is written) and overlap(written, other, may_coincide):
                    raise Refusal("shared_memory", "the written tensor overlaps an operand")


def stops_saving_before(sequence_number: int, values: list[object]) -> bool:
    """Whether autograd saves tensors for these fakes, but none in a node of this number or a later one."""

    def saves(node: torch.autograd.graph.Node) -> bool:
        try:
            return any(isinstance(value, FakeTensor) for value in saved_values(node))
        except RuntimeError:
            return True

    history = autograd_history(map(last_node, pytree.tree_leaves(values)))
    made = [node for node in history if node.next_functions]  # a leaf's node has the highest number of all
    last = next(filter(saves, sorted(made, key=sequence_number_of, reverse=True)), None)
    return last is not None and sequence_number_of(last) < sequence_number


@dataclass
class Effects:
    """Collected while the call runs, and kept only if it succeeds."""

    inputs: Inputs
    operands: list[Any]  # the call's fakes and symbols
    operators: int = 0
    draws_random: bool = False
    can_raise: bool = False
    writes: list[tuple[Memory, bool]] = field(default_factory=list)  # and whether autograd records the write
    written_storages: list[int] = field(default_factory=list)  # those of intermediates too
    reshaped: list[tuple[Any, Any, Any]] = field(default_factory=list)  # a fake, with its old sizes and strides

    def observe(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> None:
        traits = _traits(op)
        self.operators += 1
        self.draws_random |= traits.is_random and not _is_attention_without_dropout(op, args, kwargs)
        self.can_raise |= traits.checks_floats or (traits.checks_integers and self._may_reject_integers())
        for tensor in _written_tensors(op, args, kwargs) if traits.written else ():
            self.written_storages.append(storage_id(tensor))
            _check_overlap(op, tensor, args)
            if torch.Tag.inplace_view in op.tags:
                self._note_reshape(tensor)
            elif memory := self.inputs.memories.get(storage_id(tensor)):
                involved = [*self.operands, *(sharer.fake for sharer in memory.tensors)]
                with_history = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in involved)
                self.inputs.check_write(memory, with_history)
                self.writes.append((memory, with_history))

    def _may_reject_integers(self) -> bool:
        """An accelerator raises nothing for a bad index or divisor. At most it asserts, after the call has returned."""
        # Outside its mode, a fake's `is_cpu` goes through the dispatcher, which then imports DTensor: 0.3 s.
        if any(isinstance(x, torch.Tensor) and x.device.type != "cpu" for x in self.operands):
            return False
        return any(not isinstance(x, torch.Tensor) or not x.dtype.is_floating_point for x in self.operands)

    def _note_reshape(self, tensor: torch.Tensor) -> None:
        if source := self.inputs.by_fake.get(id(tensor)):
            raise Refusal("input_metadata", source.name)
        if any(tensor is operand for operand in self.operands):
            self.reshaped.append((tensor, tensor.shape, tensor.stride()))
