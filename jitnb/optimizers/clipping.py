"""`clip_grad_norm_` and `clip_grad_value_`, with one launch for all the gradients in place of calls for each.

On a GPU torch's own functions already take all the gradients at once.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from types import GeneratorType
from typing import Any, TypeAlias

import torch
from torch.nn.utils import clip_grad

from jitnb.optimizers.kernels import Recipe, Site, are_flat, is_plain
from jitnb.torch_private import increment_versions

Parameters: TypeAlias = torch.Tensor | Iterable[torch.Tensor]

_SCALE = Recipe("clip_grad_norm_", torch.Tensor.mul_, ("grad",), numbers=1)
_CLAMP = Recipe("clip_grad_value_", torch.Tensor.clamp_, ("grad",), numbers=2)
_TRAITS = attrgetter("layout", "is_cpu", "dtype")
_LARGEST_TAME_NORM = 1e18  # its square is a float32


def _measuring(order: float) -> Recipe:
    measure = lambda grad, norm: norm.copy_(torch.linalg.vector_norm(grad, order))
    return Recipe("clip_grad_norm_", measure, ("grad",), ("norm",))


# For each order of norm: what gives a gradient's, and what gives the total of those.
_NORMS: dict[float, tuple[Recipe, Callable[..., float]]] = {
    1: (_measuring(1), lambda *norms: sum(norms)),
    2: (_measuring(2), math.hypot),
    math.inf: (_measuring(math.inf), lambda *norms: max(norms)),
}


class _Scratch(threading.local):
    """Where the kernel leaves each gradient's norm. Making these tensors would take as long as measuring."""

    def __init__(self) -> None:
        self.norms: dict[tuple[torch.dtype, int], tuple[torch.Tensor, Sequence[torch.Tensor]]] = {}


_scratch = _Scratch()


def _gradients(parameters: Parameters) -> tuple[Any, list[torch.Tensor], list[int]]:
    """The parameters, to be walked again. Also the gradients and their lengths, unless torch is to clip them."""
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not listed and isinstance(parameters, GeneratorType):  # torch warns of an empty one
        return parameters, [], []
    grads: list[Any] = [grad for each in listed if (grad := getattr(each, "grad", False)) is not None]
    are_alike = len(set(map(type, grads))) == 1 and is_plain(grads[0]) and len(set(map(_TRAITS, grads))) == 1
    if not (are_alike and grads[0].is_cpu and all(lengths := list(map(torch.Tensor.numel, grads)))):
        return listed, [], []
    if not (all(map(torch.Tensor.is_contiguous, grads)) or all(are_flat([grad]) for grad in grads)):
        return listed, [], []
    return listed, grads, lengths


def clip_grad_norm_(
    site: Site,
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    parameters, grads, lengths = _gradients(parameters)
    is_usual = norm_type in (1, 2, math.inf) and isinstance(max_norm, (int, float)) and not error_if_nonfinite
    if not (grads and is_usual and (measure := site.kernel(_NORMS[norm_type][0], grads[0], lengths))):
        return clip_grad.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    if (key := (grads[0].dtype, len(grads))) not in _scratch.norms:
        norms = grads[0].new_empty(len(grads))
        _scratch.norms[key] = norms, norms.unbind()
    norms, places = _scratch.norms[key]
    rows = grads * 2
    rows[::2], rows[1::2] = grads, places
    measure.launch(rows, lengths, ())
    values = norms.tolist()
    if norms.itemsize >= 4 and sum(values) < _LARGEST_TAME_NORM:
        total = _NORMS[norm_type][1](*values)
        result, factor = norms.new_full((), total), max_norm / (total + 1e-6)
    else:  # with few digits, near the end of the range and past it, torch's rounding of each step shows
        result = torch.linalg.vector_norm(norms, norm_type)
        factor = (float(max_norm) / (result + 1e-6)).item()
    if factor >= 1:  # torch multiplies by 1
        increment_versions(grads)
    elif scale := site.kernel(_SCALE, norms, lengths):
        scale.launch(grads, lengths, (factor,))
    else:
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, result)
    return result


def clip_grad_value_(site: Site, parameters: Parameters, clip_value: float, foreach: bool | None = None) -> None:
    parameters, grads, lengths = _gradients(parameters)
    is_usual = grads and isinstance(clip_value, (int, float)) and 0 <= clip_value <= torch.finfo(grads[0].dtype).max
    if is_usual and (clamp := site.kernel(_CLAMP, grads[0], lengths)):
        return clamp.launch(grads, lengths, (-float(clip_value), float(clip_value)))
    return clip_grad.clip_grad_value_(parameters, clip_value, foreach)
