"""What a trace did outside itself in; out, the assignments that a program repeats. The user is warned of lost state."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn

from jitnb.capture.tracing.outside import Outside
from jitnb.capture.tracing.storage import Table
from jitnb.capture.tracing.values import Number, is_tensor


def assigned_buffers(outside: Outside, modules: list[nn.Module]) -> list[tuple[torch.Tensor, Any]]:
    """Each buffer that is replaced by a tensor of its own shape and type, with the fake of that tensor."""
    registries = {id(module._buffers) for module in modules}
    tables = [each for each in outside.storage if isinstance(each, Table) and id(each.real) in registries]
    assigned, repeated = [], set[int]()
    for table in tables:
        for key, stored in dict(table.writes).items():
            buffer, value = table.real.get(key), outside.resolve(stored)
            if buffer is not None and is_tensor(value) and _fits(value, buffer):
                repeated.update(id(each) for written, each in table.writes if written == key)
                real, _ = outside.origin_of(value) or (None, None)
                if real is not buffer:  # `self.count += 1` stores what was there
                    assigned.append((buffer, value))
    lost = (value for effect in outside.effects for value in effect.operands if id(value) not in repeated)
    if any(_is_computed(value, outside) for value in lost):
        warnings.warn(
            "the exported code stores a result in an attribute or container, which the program will not do. "
            "To keep state between calls, register a buffer, and keep its shape and dtype.",
            stacklevel=6,
        )
    return assigned


def _fits(fake: torch.Tensor, buffer: torch.Tensor) -> bool:
    is_fixed = all(isinstance(size, int) for size in fake.shape)
    return is_fixed and (fake.shape, fake.dtype, fake.device) == (buffer.shape, buffer.dtype, buffer.device)


def _is_computed(value: Any, outside: Outside) -> bool:
    if type(value) is Number:
        return bool(value.inputs)
    return is_tensor(value) and outside.recorder.key_of(value) is None
