"""Counts what a function's compiled code does, so that the policy can say whether it pays.

A lone `nn.Linear(4, 4)` runs one segment, some 60 guards and one graph in place of one operator. After a few hundred
calls that is found to be a loss, and the function is run by `Resting` until its code or its inputs change.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from jitnb.capture import limits
from jitnb.capture.bytecode.instructions import content_key
from jitnb.capture.handlers.regions import parameters_of
from jitnb.capture.ownership import is_library_file
from jitnb.capture.policy import Work
from jitnb.capture.running.segments import Draft
from jitnb.graphs.notes import value_of
from jitnb.graphs.operators import backward_follows
from jitnb.journal.units import Unit, VariantRecord
from jitnb.torch_private import has_symbolic_sizes


def work_of(draft: Draft, guards: int, has_native_call: bool) -> Work:
    """For one run of a segment."""
    graph, operators = draft.recording.graph, draft.recording.ops
    nodes = list(graph.graph.nodes) if graph else []
    values = [(node.op, value_of(node)) for node in nodes]
    tensors = [(op, each) for op, each in values if isinstance(each, torch.Tensor)]
    taped = sum(op != "placeholder" and each.requires_grad for op, each in tensors)
    is_unbounded = lambda fake: has_symbolic_sizes(fake) or fake.device.type != "cpu"
    elements = sum(math.inf if is_unbounded(each) else each.numel() for _, each in tensors)
    results = [value_of(node) for node in nodes[-1].all_input_nodes] if nodes else []
    is_on_tape = not any(node.target is backward_follows for node in nodes)
    return Work(
        segments=1,
        guards=guards,
        native_calls=has_native_call,
        graphs=graph is not None,
        backward_graphs=is_on_tape * sum(getattr(each, "requires_grad", False) for each in results),
        python_steps=draft.tracer.calls,
        operators=operators,
        backward_operators=taped,
        elements=elements,
    )


class Ledger:
    """The work of one run of each variant of a function, its regions' included."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._each: dict[VariantRecord, Work] = {}

    def enter(self, variant: VariantRecord, work: Work) -> None:
        self._each = {each: self._each[each] for each in self._unit.variants if each in self._each} | {variant: work}

    def mark(self) -> dict[VariantRecord, int]:
        return {each: each.hits for each in self._each}

    def since(self, mark: dict[VariantRecord, int]) -> Work:
        total = Work()
        for variant, work in self._each.items():
            total = total.plus(work, variant.hits - mark.get(variant, 0))
        return total


class Resting:
    """The calls of a function that does not pay. Looking for a change costs more than a call, so it is done seldom."""

    def __init__(self, guards_hold: Callable[..., bool]) -> None:
        self._guards_hold = guards_hold
        self._surroundings: Hashable = None
        self.calls = self.next_look = 0

    def has_changed(self, *state: object) -> bool:
        self.next_look = self.calls + min(8 * self.calls + 1, limits.CALLS_BETWEEN_LOOKS)
        before = self._surroundings
        self.note_surroundings(state[0])
        return before not in (None, self._surroundings) or not self._guards_hold(*state)

    def note_surroundings(self, function: object) -> None:
        """The guards at a function's start know nothing of the globals that it uses after a break, so list those."""
        found: dict[str, Hashable] = {}
        pending = [function]
        for each in pending:
            if type(each) is not types.FunctionType or is_library_file(each.__code__.co_filename):
                continue
            for name in _names_in(each.__code__):
                if name not in found and name in each.__globals__:
                    found[name] = _outline(each.__globals__[name])
                    pending.append(each.__globals__[name])
        self._surroundings = frozenset((name, outline) for name, outline in found.items() if outline)


def _names_in(code: types.CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _outline(value: Any) -> Hashable:
    """A function's code, or the order of magnitude of data that is large enough to matter."""
    if type(value) is types.FunctionType:
        return content_key(value.__code__)
    tensors = parameters_of(value) if issubclass(type(value), nn.Module) else [value]
    elements = sum(each.numel() for each in tensors if type(each) in (torch.Tensor, nn.Parameter))
    return (elements // limits.ELEMENTS_THAT_MATTER).bit_length()
