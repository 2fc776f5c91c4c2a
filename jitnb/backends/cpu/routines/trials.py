"""Makes a *trial* for timing a routine: a similar, smaller one on made-up tensors, and the equivalent ATen call.

Sizes are rounded, so that one trial stands for many routines.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import TypeAlias

import torch

from jitnb.backends.cpu.routines.geometry import AnyConvolution, tensors_of
from jitnb.loops import routines
from jitnb.loops.ir import Buffer, BufferView
from jitnb.loops.sizes import Hints, dense_strides, estimate

_MOST_EFFORT = 1 << 30  # multiply-adds, so that one round of a race takes milliseconds
_CHANNELS_LAST, _HEADS_INSIDE = (0, 2, 3, 1), (0, 2, 1, 3)

Contest: TypeAlias = tuple[routines.Routine, Callable[[], object]]


class TrialTensors(dict[Buffer, torch.Tensor]):
    """The operands of one trial. They hold a constant, so that no random number is drawn."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def new(self, shape: tuple[int, ...], order: Sequence[int] | None = None) -> BufferView:
        strides, device = dense_strides(shape, order), torch.device("cpu")
        buffer = Buffer(f"operand{len(self)}", self._dtype, math.prod(shape), device)
        self[buffer] = torch.empty_strided(shape, strides, dtype=self._dtype, device=device).fill_(0.125)
        return BufferView(buffer, shape, strides)


@dataclass(frozen=True)
class MatmulTrial:
    sizes: tuple[int, ...]  # batches, rows, depth, columns
    transposed: tuple[bool, ...]  # for each operand

    @property
    def work(self) -> int:
        return math.prod(self.sizes)

    @property
    def elements(self) -> int:
        batches, rows, depth, columns = self.sizes
        return batches * (rows * depth + depth * columns + rows * columns)

    def contest(self, tensors: TrialTensors) -> Contest:
        batches, rows, depth, columns = self.sizes
        left, right = (
            tensors.new((batches, *shape), (0, 2, 1) if is_transposed else None)
            for shape, is_transposed in zip([(rows, depth), (depth, columns)], self.transposed)
        )
        step = routines.Matmul(left, right, tensors.new((batches, rows, columns)))
        x, y, out = (tensor.squeeze(0) for tensor in tensors.values())
        return step, lambda: torch.matmul(x, y, out=out)


@dataclass(frozen=True)
class ConvolutionTrial:
    sizes: tuple[int, ...]  # of the result: images, height, width
    kind: type[AnyConvolution]
    weight: tuple[int, ...]
    window: routines.Window

    @property
    def work(self) -> int:
        return math.prod(self.sizes) * math.prod(self.weight)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self._shapes()))

    def _shapes(self) -> list[tuple[int, ...]]:
        """Of the image and the result. The image is not empty, however much of the result sees only padding."""
        (count, *extents), (outputs, inputs, *taps), (*spacing, groups) = self.sizes, self.weight, astuple(self.window)
        seen, made = [], []
        for extent, size, stride, padding, dilation in zip(extents, taps, *spacing):
            reach = dilation * (size - 1) + 1 - 2 * padding
            seen.append(max((extent - 1) * stride + reach, 1))
            made.append((seen[-1] - reach) // stride + 1)
        return [(count, inputs * groups, *seen), (count, outputs, *made)]

    def contest(self, tensors: TrialTensors) -> Contest:
        """ATen gets the layout that eager code most often has."""
        image, result = (tensors.new(shape, _CHANNELS_LAST) for shape in self._shapes())
        weight, (*spacing, groups) = tensors.new(self.weight), astuple(self.window)
        x, g, w = (tensor.contiguous() for tensor in tensors.values())
        settings = None, *spacing, False, (0, 0), groups
        if self.kind is routines.Convolution:
            return routines.Convolution(image, weight, result, self.window), lambda: torch.convolution(x, w, *settings)
        of_image = self.kind is routines.ConvolutionImageGradient
        step: routines.Routine = (
            routines.ConvolutionImageGradient(result, weight, image, self.window)
            if of_image
            else routines.ConvolutionWeightGradient(result, image, weight, self.window)
        )
        return step, lambda: torch.ops.aten.convolution_backward(g, x, w, *settings, [of_image, not of_image, False])


@dataclass(frozen=True)
class AttentionTrial:
    sizes: tuple[int, ...]  # heads, queries, keys
    features: int
    is_causal: bool
    is_gradient: bool

    @property
    def work(self) -> int:
        return math.prod(self.sizes) * self.features * (5 if self.is_gradient else 2)

    @property
    def elements(self) -> int:
        heads, queries, keys = self.sizes
        return 2 * heads * (queries + keys) * self.features

    def contest(self, tensors: TrialTensors) -> Contest:
        (heads, queries, keys), aten = self.sizes, torch.ops.aten

        def of_heads(*lengths: int) -> list[BufferView]:
            return [tensors.new((1, heads, length, self.features), _HEADS_INSIDE) for length in lengths]

        query, key, value, out = of_heads(queries, keys, keys, queries)
        sums = tensors.new((1, heads, queries), (0, 2, 1))
        forward = routines.Attention(query, key, value, None, out, sums, self.features**-0.5, self.is_causal)
        operands, settings = list(tensors.values()), (0.0, self.is_causal)
        if not self.is_gradient:
            return forward, lambda: aten._scaled_dot_product_flash_attention_for_cpu(*operands[:3], *settings)
        step = routines.AttentionGradient(forward, *of_heads(queries, queries, keys, keys))
        operands.insert(0, tensors[step.gradient.buffer])
        return step, lambda: aten._scaled_dot_product_flash_attention_for_cpu_backward(*operands, *settings)


Trial: TypeAlias = MatmulTrial | ConvolutionTrial | AttentionTrial


def effort(trial: Trial) -> int:
    """Its time in multiply-adds. Fetching one element from memory counts as 64 of them."""
    return max(trial.work, 64 * trial.elements)


def trial_for(routine: routines.Routine, hints: Hints) -> Trial:
    def shape(view: BufferView) -> list[int]:
        return [max(estimate(size, hints), 1) for size in view.shape]

    if isinstance(routine, routines.Matmul):
        transposed = tuple(view.strides[2] != 1 for view in (routine.left, routine.right))
        return _modest(MatmulTrial, [*shape(routine.left), shape(routine.out)[2]], transposed)
    if isinstance(routine, AnyConvolution):
        _, weight, (count, _, height, width) = map(shape, tensors_of(routine))
        return _modest(ConvolutionTrial, [count, height, width], type(routine), tuple(weight), routine.window)
    forward = routine.forward if isinstance(routine, routines.AttentionGradient) else routine
    assert isinstance(forward, routines.Attention)
    batches, heads, queries, features = shape(forward.query)
    sizes = [batches * heads, queries, shape(forward.key)[2]]
    return _modest(AttentionTrial, sizes, features, forward.is_causal, forward is not routine)


def _modest(kind: Callable[..., Trial], sizes: list[int], *settings: object) -> Trial:
    """With each size rounded down to its two leading bits, and the largest halved while the trial would take long."""
    sizes = [size >> (spare := max(size.bit_length() - 2, 0)) << spare for size in sizes]
    while True:
        trial = kind(tuple(sizes), *settings)
        if effort(trial) <= _MOST_EFFORT or max(sizes) == 1:
            return trial
        sizes[sizes.index(max(sizes))] //= 2
