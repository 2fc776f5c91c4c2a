"""Convolutions with few channels in a group, such as blurs and stencils, as plain sums of products.

A routine's lanes are channels, and would be mostly idle. A kernel's lanes run along the rows of the image.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jitnb.loops import indexing
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Formula, Shape, indices_for, read
from jitnb.loops.rules.padding import padded
from jitnb.loops.rules.views import flip

_FEW_CHANNELS = 4  # in a group
_ENOUGH_GROUPS = 8  # to fill the lanes of a depthwise routine
_SHORTEST_ROW = 12  # pixels, to fill the lanes of a kernel


class FilterWindow(NamedTuple):
    shape: tuple[int, ...]  # of the weight
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


def as_filter(b: Builder, x: Formula, weight: Formula, result: Shape, settings: Sequence[Any]) -> FilterWindow | None:
    """`settings` are those of ATen's convolution."""
    *spacing, transposed, _, groups = settings
    stride, padding, dilation = (list(given) * ((x.ndim - 2) // len(given)) for given in spacing)
    is_static = all(isinstance(n, int) for n in (*weight.shape, *stride, *padding, *dilation, groups))
    is_float = x.dtype.is_floating_point and x.dtype == weight.dtype
    if transposed or not is_static or not is_float or b.device.type != "cpu":
        return None
    channels = max(weight.shape[0] // groups, weight.shape[1])
    suits_routine = channels == 1 and groups >= _ENOUGH_GROUPS and b.natural_order(x)[-1] != x.ndim - 1
    if channels > _FEW_CHANNELS or suits_routine or stride[-1] > 2 or b.symbols.estimate(result[-1]) < _SHORTEST_ROW:
        return None
    return FilterWindow(weight.shape, stride, padding, dilation, groups)


def _patches(b: Builder, x: Formula, window: FilterWindow, result: Shape) -> Formula:
    """What each product reads of `x`, by (image, group, output, *pixel, input, *tap)."""
    (outputs, inputs, *taps), rank = window.shape, x.ndim - 2
    x = read(b.view(padded(x, [(margin, margin) for margin in window.padding]), range(x.ndim)))
    shape = (result[0], window.groups, outputs // window.groups, *result[2:], inputs, *taps)
    image, group, _, *others = indices_for(shape)
    steps = zip(others[:rank], window.stride, others[rank + 1 :], window.dilation)
    seen = [indexing.combine([(pixel, stride), (tap, dilation)]) for pixel, stride, tap, dilation in steps]
    return Formula(shape, x.at([image, indexing.combine([(group, inputs), (others[rank], 1)]), *seen])).widened()


def filtered(b: Builder, x: Formula, weight: Formula, window: FilterWindow, shape: Shape) -> Formula:
    patches, rank = _patches(b, x, window, shape), x.ndim - 2
    weights = weight.reshape((*patches.shape[1:3], *[1] * rank, *weight.shape[1:])).widened()
    return b.sum(patches * weights, range(-rank - 1, 0)).reshape(shape)


def weight_gradient(b: Builder, g: Formula, x: Formula, window: FilterWindow) -> Formula:
    patches, rank = _patches(b, x, window, g.shape), x.ndim - 2
    g = read(b.view(g, range(g.ndim))).reshape((*patches.shape[: rank + 3], *[1] * (rank + 1))).widened()
    return b.sum(patches * g, [0, *range(3, rank + 3)]).reshape(window.shape)


def image_gradient(b: Builder, g: Formula, weight: Formula, window: FilterWindow, shape: Shape) -> Formula:
    """For a stride of 1: the gradient, filtered by the weight turned about and with its channels exchanged."""
    (outputs, inputs, *taps), groups = window.shape, window.groups
    turned = flip(b, weight, range(2, weight.ndim)).reshape((groups, outputs // groups, inputs, *taps)).transpose(1, 2)
    turned = b.store(turned).reshape((groups * inputs, outputs // groups, *taps))
    padding = [dilation * (size - 1) - margin for dilation, size, margin in zip(window.dilation, taps, window.padding)]
    return filtered(b, g, turned, window._replace(shape=turned.shape, padding=padding), shape)
