"""What lowering produces: steps over buffers, and how the graph's inputs and outputs map onto those buffers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from jitnb.deferred import sympy
from jitnb.loops.ir import Buffer, BufferView, Kernel, Step, loads_in
from jitnb.loops.routines import Routine
from jitnb.loops.symbols import Symbols
from jitnb.torch_private import pytree


@dataclass(frozen=True)
class Handle:
    """A value that only library calls can use: a sparse or empty tensor, say. The buffer only names it."""

    buffer: Buffer


@dataclass(eq=False)
class LibraryCall(Step):
    """An operator left to ATen. In the arguments and results, a tensor is a `BufferView` or a `Handle`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # shaped as the function's result is
    is_ordered: bool  # it draws random numbers, or has some other effect
    is_needed: bool  # it runs even if nothing reads its results

    @property
    def finds_symbol(self) -> bool:
        """Whether its result is a size or number that later steps use, so that none may move ahead of it."""
        return isinstance(self.results, sympy.Symbol)


@dataclass(frozen=True)
class ProgramOutput:
    view: BufferView
    is_base: bool  # the tensor that owns the buffer, rather than one more view of it


@dataclass
class Program:
    inputs: list[BufferView | Handle | None]  # None for a number
    steps: list[Step]
    outputs: list[Any]  # `ProgramOutput`s, `Handle`s, sizes and constants
    symbols: Symbols
    constants: dict[BufferView | Handle, torch.Tensor] = field(default_factory=dict)
    orders: dict[int, tuple[int, ...]] = field(default_factory=dict)  # the layout chosen for each free output
    pieced: set[Buffer] = field(default_factory=set)  # written by several kernels, each to a part of its own
    # If this is a set, the caller passes its inputs in a list, and has let go of these: dropping one frees it.
    handed_over: set[Buffer] | None = None
    spare: set[Buffer] = field(default_factory=set)  # those of them that may be overwritten
    overwritten: set[Buffer] = field(default_factory=set)  # those that are
    eager_peak: int | None = None  # in bytes, inputs aside

    @property
    def given(self) -> set[Buffer]:
        """The memory of the inputs and constants."""
        return {item.buffer for item in [*self.inputs, *self.constants] if item is not None}

    @property
    def callers(self) -> set[Buffer]:
        """The given memory that the caller still uses afterwards."""
        return self.given - (self.handed_over or set())

    @property
    def returned(self) -> set[Buffer]:
        views = [item.view if isinstance(item, ProgramOutput) else item for item in self.outputs]
        return {item.buffer for item in tensors_in(views)}


def tensors_in(structure: object) -> list[BufferView | Handle]:
    return [leaf for leaf in pytree.tree_leaves(structure) if isinstance(leaf, BufferView | Handle)]


def reads(step: Step) -> list[Buffer]:
    if isinstance(step, Kernel):
        found = [load.buffer for load in loads_in(step)] + [store.buffer for store in step.stores if store.accumulate]
    elif isinstance(step, Routine):
        found = [view.buffer for view in step.operands] + (reads(step.epilogue) if step.epilogue else [])
    else:
        assert isinstance(step, LibraryCall)
        found = [item.buffer for item in tensors_in((step.args, step.kwargs))]
    return list(dict.fromkeys(found))


def writes(step: Step) -> list[Buffer]:
    if isinstance(step, Kernel):
        found = [store.buffer for store in step.stores]
    elif isinstance(step, Routine):
        found = [view.buffer for view in step.results] + (writes(step.epilogue) if step.epilogue else [])
    else:
        assert isinstance(step, LibraryCall)
        found = [item.buffer for item in tensors_in(step.results)]
    return list(dict.fromkeys(found))


def can_raise(step: Step) -> bool:
    return isinstance(step, LibraryCall) or (isinstance(step, Kernel) and bool(step.checks))
