"""`clip_grad_norm_` and `clip_grad_value_`, with one launch for all the gradients in place of calls for each.

On a GPU torch's own functions already take all the gradients at once.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import GeneratorType
from typing import Any, TypeAlias

import torch
from torch.nn.utils import clip_grad

from jitnb.optimizers.kernels import Recipe, Site, are_flat, is_plain
from jitnb.torch_private import increment_versions

Parameters: TypeAlias = torch.Tensor | Iterable[torch.Tensor]

_SCALE = Recipe("clip_grad_norm_", torch.Tensor.mul_, ("grad",), ("factor",))
_CLAMP = Recipe("clip_grad_value_", torch.Tensor.clamp_, ("grad",), numbers=2)


@functools.cache
def _measure(order: float) -> Recipe:
    measure = lambda grad, norm: norm.copy_(torch.linalg.vector_norm(grad, order))
    return Recipe("clip_grad_norm_", measure, ("grad",), ("norm",))


def _is_flat(grad: torch.Tensor) -> bool:
    return grad.numel() > 0 and (grad.is_contiguous() or are_flat([grad]))


def _gradients(parameters: Parameters) -> tuple[Any, list[torch.Tensor]]:
    """The parameters in a form that can be walked again, and their gradients unless torch is to clip them."""
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not listed and isinstance(parameters, GeneratorType):  # torch warns of an empty one
        return parameters, []
    grads: list[Any] = [grad for each in listed if (grad := getattr(each, "grad", False)) is not None]
    are_alike = all(is_plain(grad) and grad.is_cpu and grad.dtype is grads[0].dtype for grad in grads)
    return listed, grads if are_alike and all(map(_is_flat, grads)) else []


def clip_grad_norm_(
    site: Site,
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    parameters, grads = _gradients(parameters)
    is_usual = norm_type in (1, 2, torch.inf) and isinstance(max_norm, int | float) and not error_if_nonfinite
    lengths = list(map(torch.Tensor.numel, grads))
    with torch.no_grad():
        if not (grads and is_usual and (measure := site.kernel(_measure(norm_type), grads[0], lengths))):
            return clip_grad.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
        norms = grads[0].new_empty(len(grads))
        rows = [each for row in zip(grads, norms.unbind()) for each in row]
        measure(rows, lengths, ())
        total = torch.linalg.vector_norm(norms, norm_type)
        factor = float(max_norm) / (total + 1e-6)
        if factor.item() >= 1:  # torch multiplies by 1
            increment_versions(grads)
        elif scale := site.kernel(_SCALE, norms, lengths):
            rows[1::2] = [factor] * len(grads)
            scale(rows, lengths, ())
        else:
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total


def clip_grad_value_(site: Site, parameters: Parameters, clip_value: float, foreach: bool | None = None) -> None:
    parameters, grads = _gradients(parameters)
    is_usual = grads and isinstance(clip_value, int | float) and 0 <= clip_value <= torch.finfo(grads[0].dtype).max
    lengths = list(map(torch.Tensor.numel, grads))
    with torch.no_grad():
        if is_usual and (clamp := site.kernel(_CLAMP, grads[0], lengths)):
            return clamp(grads, lengths, (-float(clip_value), float(clip_value)))
    return clip_grad.clip_grad_value_(parameters, clip_value, foreach)
