"""Real tensors and numbers go in, fakes stand in for them, and the calls made on the fakes come out as a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from jitnb.journal.origin import Origin
from jitnb.journal.units import Change, GuardRecord

Spell = Callable[[Hashable], str]  # an input's key -> the local variable that holds it in the generated segment
Bind = Callable[[Any, str], str]  # (an object, a name to suggest) -> the global that holds it in the generated segment


def is_handled(function: Any) -> bool:
    """Whether calls of `function` go to `Recorder.call`. Other Python functions of torch are to be inlined."""
    raise NotImplementedError


def is_traceable(value: Any) -> bool:
    """Whether `Recorder.add_tensor` accepts `value`."""
    raise NotImplementedError


class History:
    """The sizes and numbers that one resume point has seen, by input key. It only ever widens."""


@dataclass
class Recording:
    graph: fx.GraphModule | None  # None if no operator was recorded
    example_inputs: list[Any]
    ops: int
    draws_random: bool  # the generator's state must be saved before the graph runs
    can_raise: bool  # on some values, such as a bad index


@dataclass
class Guards:
    conditions: list[str]  # Python expressions, to be tested in order; one that raises has failed
    records: list[GuardRecord]
    arguments: list[str]  # a Python expression for each input of the graph
    epilogue: list[str]  # statements to run after the graph: the modes that the segment leaves changed, warnings

    def differences(self, read: Callable[[Hashable], Any]) -> list[tuple[Hashable, Change]]:
        """After a miss: what changed, with the input's key (None for a mode). `read` gives an input's new value."""
        raise NotImplementedError


class Recorder:
    """Records one segment. It changes no global state, so it can be dropped at any time."""

    def __init__(self, history: History, dynamic: bool | None = None) -> None:
        """Note the ambient modes. Under one that cannot be traced, every later call is refused."""

    def add_tensor(self, tensor: torch.Tensor, key: Hashable, name: str, kind: str, origin: Origin | None) -> Any:
        """The guarded fake of an outside tensor. One tensor under two keys gives the same fake."""
        raise NotImplementedError

    def add_number(self, value: float, key: Hashable, name: str, origin: Origin | None, varies: bool = False) -> Any:
        """A SymInt or SymFloat if the policy or `varies` says so, else `value`. It is guarded either way."""
        raise NotImplementedError

    def key_of(self, fake: Any) -> Hashable | None:
        """The key of the input that this very fake stands for, if any."""
        raise NotImplementedError

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], origin: Origin) -> Any:
        """Apply an operator, query or mode switch to pytrees of fakes, symbols and constants, or raise `Refusal`."""
        raise NotImplementedError

    def get_attribute(self, fake: Any, name: str, origin: Origin) -> Any:
        """A data attribute of `torch.Tensor`, such as `shape` or `T`."""
        raise NotImplementedError

    def set_attribute(self, fake: Any, name: str, value: Any, origin: Origin) -> None:
        raise NotImplementedError

    def type_of(self, fake: Any) -> type:
        """The class that the real tensor has."""
        raise NotImplementedError

    def name_result(self, fake: Any, variable: str) -> None:
        """Note the variable that a result was first assigned to."""

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Python's arithmetic (`operator`, `math`, `int`, `min`, ...) on numbers of which some are symbolic."""
        raise NotImplementedError

    def specialize(self, number: Any) -> Any:
        """The present value of a SymInt, SymFloat or SymBool, guarded. Anything else is returned as it is."""
        raise NotImplementedError

    def example(self, number: Any) -> Any:
        """The present value of a symbolic number, unguarded."""
        raise NotImplementedError

    def source(self, number: Any, spell: Spell, bind: Bind) -> str:
        """A Python expression for a symbolic number, to be evaluated before or after the graph."""
        raise NotImplementedError

    @property
    def ops(self) -> int:
        raise NotImplementedError

    def finish(self, outputs: Sequence[Any]) -> Recording:
        """Close the graph, with these fakes as its results."""
        raise NotImplementedError

    def guards(self, spell: Spell, bind: Bind) -> Guards:
        """Call it after the graph is compiled, since that may add conditions on sizes."""
        raise NotImplementedError
