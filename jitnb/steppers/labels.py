"""What the boxes of a picture say: values as short text, and names that each mean one thing."""

from __future__ import annotations

import itertools

import torch

from jitnb.graphs.listing import type_text


def value_text(value: object) -> str:
    """A few numbers as they are, and any more as their type."""
    if isinstance(value, (tuple, list)) and len(value) <= 4:
        return f"({', '.join(map(value_text, value))})"
    if isinstance(value, (int, float)):
        return f"{value:.4g}" if isinstance(value, float) else str(value)
    if not isinstance(value, torch.Tensor) or value.numel() > 4 or value.dim() > 1:
        return type_text(value)
    if value.layout != torch.strided or value.is_meta:
        return type_text(value)
    numbers = value.detach().reshape(-1).tolist()
    text = ", ".join(str(number) if isinstance(number, int) else f"{number:.4g}" for number in numbers)
    return f"[{text}]" if value.dim() else text


def new_name(wish: str, taken: set[str]) -> str:
    """`x`, or else the first free one of `x_1`, `x_2` and so on, as in a graph. It is added to `taken`."""
    candidates = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(1)))
    name = next(each for each in candidates if each not in taken)
    taken.add(name)
    return name


def memory_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two tensors that show the same elements. Autograd hands on such twins in place of the tensor itself."""
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.layout == torch.strided else (id(tensor),)
