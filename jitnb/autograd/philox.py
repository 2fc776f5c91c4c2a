"""Random operators as arithmetic that fuses, for `rng="philox"`.

Each draw takes only a key from torch's generator. An element's number is then the Philox 2x32-10 cipher of its
position (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from jitnb.autograd.nodes import aten

_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 10
_WORD = 0xFFFFFFFF  # ATen has little arithmetic on unsigned integers, so a word is the low half of an int64


def philox(left: torch.Tensor, right: torch.Tensor, key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    for number in range(_ROUNDS):
        product = left * _MULTIPLIER
        left, right = (aten.bitwise_right_shift(product, 32) ^ (key + number * _KEY_STEP) ^ right) & _WORD, product
    return left, right & _WORD


def _words(shape: torch.Size, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    key = torch.randint(_WORD + 1, (2,), device=device)
    position = torch.arange(math.prod(shape), device=device).view(shape)
    return philox(position & _WORD, aten.bitwise_right_shift(position, 32) + key[1], key[0])


def _fraction(word: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A number in [0, 1), with no more bits than `dtype` holds, since rounding could give 1."""
    bits = min(32, 1 - round(math.log2(torch.finfo(dtype).eps)))
    return aten.bitwise_right_shift(word, 32 - bits).to(torch.promote_types(dtype, torch.float32)) * 2.0**-bits


def _uniform(x: torch.Tensor, low: float = 0.0, high: float = 1.0) -> torch.Tensor:
    return x.copy_(_fraction(_words(x.shape, x.device)[0], x.dtype) * (high - low) + low)


def _normal(x: torch.Tensor, mean: float = 0.0, deviation: float = 1.0) -> torch.Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    radius, turn = (_fraction(word, dtype) for word in _words(x.shape, x.device))
    return x.copy_((-2 * (1 - radius).log()).sqrt() * (2 * math.pi * turn).cos() * deviation + mean)


def _bernoulli(x: torch.Tensor, probability: float = 0.5) -> torch.Tensor:
    return x.copy_(_fraction(_words(x.shape, x.device)[0], torch.float32) < probability)


def _dropout(x: torch.Tensor, rate: float, training: bool | None) -> Any:
    if training is False or rate in (0, 1):
        return NotImplemented
    mask = _bernoulli(torch.empty_like(x, dtype=torch.bool), 1 - rate)
    return x * mask * (1 / (1 - rate)), mask


def _filling(fill: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def rule(x: torch.Tensor, *args: float, generator: torch.Generator | None = None) -> Any:
        return fill(x, *args) if generator is None and x.is_floating_point() else NotImplemented

    return rule


def _making(allocate: Callable[..., torch.Tensor], fill: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda like, **placement: _filling(fill)(allocate(like, **placement))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.bernoulli_.float: _filling(_bernoulli),
    aten.uniform_.default: _filling(_uniform),
    aten.normal_.default: _filling(_normal),
    aten.rand.default: _making(torch.empty, _uniform),
    aten.randn.default: _making(torch.empty, _normal),
    aten.rand_like.default: _making(torch.empty_like, _uniform),
    aten.randn_like.default: _making(torch.empty_like, _normal),
    aten.native_dropout.default: _dropout,
}
