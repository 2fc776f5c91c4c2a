"""How a tool that wants a call's graph, such as export or a stepper, differs from `jitnb.compile`."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from jitnb.recording import Export


@dataclass(frozen=True)
class Tool:
    """With any tool, capture no longer stands in for the function: it ignores debuggers and finalizers."""

    inlines_regions: bool = False
    export: Export | None = None
    varying_int: type[int] | None = None  # a class whose instances become symbols
    # By function, or else by the callee's class: `(tracer, callee, args, kwargs) -> result or DECLINE`.
    handlers: Mapping[object, Callable[..., object]] = field(default_factory=dict)
    on_instruction: Callable[..., None] | None = None  # (tracer, frame), before each instruction
    on_stop: Callable[..., None] | None = None  # (tracer, stop), when a trace has ended
    on_key: Callable[[torch.Tensor], None] | None = None  # a tensor is hashed, and so its identity matters

    def handler_for(self, callee: object) -> Callable[..., object] | None:
        is_function = type(callee) in (types.FunctionType, types.BuiltinFunctionType)
        return self.handlers.get(callee if is_function else type(callee))
