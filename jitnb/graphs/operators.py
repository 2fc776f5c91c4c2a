"""Facts about ATen operators that several stages need: which draw random numbers, and which arguments they write."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from jitnb.torch_private import OpOverload, schema_of

aten = torch.ops.aten

# In training, batch norm updates its running statistics, though these operators' schemas do not say so.
HIDDEN_WRITES = dict.fromkeys(
    (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm), ("running_mean", "running_var")
)


def backward_follows(loss: torch.Tensor, *spent: torch.Tensor) -> None:
    """Ends a captured graph after which `loss.backward()` is called at once, and frees the history of `spent` too."""


def is_random(target: object) -> bool:
    """Whether it may draw from torch's generator. Attention counts, because of its dropout."""
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


@functools.cache
def declared_writes(op: OpOverload) -> tuple[str, ...]:
    """The names of the arguments that the schema marks as written."""
    return tuple(each.name for each in schema_of(op).arguments if each.alias_info and each.alias_info.is_write)


def hidden_writes(op: OpOverload) -> tuple[str, ...]:
    """The names of the other arguments that are written, when the argument `training` is true."""
    return HIDDEN_WRITES.get(op.overloadpacket, ())


def by_name(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """The arguments that a call passes, by their names in the schema."""
    return {**dict(zip((each.name for each in schema_of(op).arguments), args)), **kwargs}


def defaults_of(op: OpOverload) -> dict[str, Any]:
    """Every argument's name, in order, with its default or None."""
    return {each.name: each.default_value for each in schema_of(op).arguments}


@dataclass(frozen=True)
class Draw:
    """A random fill such as `bernoulli_`, on a new tensor.

    The numbers land in memory order, so the tensor has the strides that eager's had. The operators' own pure
    forms allocate a contiguous one, and would give another dropout mask for a transposed input.
    """

    op: OpOverload

    @property
    def __name__(self) -> str:
        return f"draw_{self.op.overloadpacket.__name__.strip('_')}"

    def __call__(
        self,
        size: list[int],
        stride: list[int],
        dtype: torch.dtype,
        device: torch.device,
        /,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        return self.op(torch.empty_strided(size, stride, dtype=dtype, device=device), *args, **kwargs)
