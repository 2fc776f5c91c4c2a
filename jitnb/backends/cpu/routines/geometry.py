"""Describes the tensors of a convolution or of its gradients in one way, which all the drivers share."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

from jitnb.backends.cpu.builder import Integer, Register, Type
from jitnb.backends.cpu.routines.copies import Dimension, rearrange
from jitnb.backends.cpu.routines.operands import Matrix, element_of
from jitnb.backends.cpu.step import StepBuilder
from jitnb.backends.cpu.sweeps import product
from jitnb.loops.ir import BufferView
from jitnb.loops.routines import Convolution, ConvolutionImageGradient, ConvolutionWeightGradient, Window
from jitnb.loops.sizes import dense_strides

AnyConvolution: TypeAlias = Convolution | ConvolutionImageGradient | ConvolutionWeightGradient


def tensors_of(step: AnyConvolution) -> tuple[BufferView, BufferView, BufferView]:
    """The image, the weight and the result of the forward pass; or the gradients that stand in their places."""
    if isinstance(step, Convolution):
        return step.image, step.weight, step.out
    if isinstance(step, ConvolutionImageGradient):
        return step.out, step.weight, step.gradient
    return step.image, step.out, step.gradient


class Stencil(NamedTuple):
    """What does not depend on the number or size of the images. Leaves may be specialised to it."""

    element: Type
    inputs: int  # channels, in one group
    outputs: int
    size: tuple[int, ...]
    window: Window

    @property
    def taps(self) -> int:
        return math.prod(self.size)


def stencil_of(step: AnyConvolution) -> Stencil:
    weight = tensors_of(step)[1]
    outputs, inputs, *size = map(int, weight.shape)
    return Stencil(element_of(weight), inputs, outputs // step.window.groups, tuple(size), step.window)


class Images(NamedTuple):
    """A dense channels-last tensor."""

    pixels: Matrix  # a row for each
    batch: Integer
    extents: tuple[Integer, ...]  # the depth if there is one, the height and the width

    @property
    def height(self) -> Integer:
        return self.extents[-2]

    @property
    def width(self) -> Integer:
        return self.extents[-1]

    @property
    def area(self) -> Integer:
        return product(self.extents)

    @property
    def strides(self) -> list[Integer]:
        """Of the batch and of each extent."""
        return [product([*self.extents[outer:], self.pixels.row_stride]) for outer in range(len(self.extents) + 1)]


class Weight(NamedTuple):
    pointer: Register
    element: Type
    shape: tuple[Integer, ...]  # (outputs, inputs, *taps)
    strides: tuple[int, ...]

    def part(self, dimension: int, start: Integer, extent: Integer) -> Weight:
        pointer = self.pointer.builder.offset(self.pointer, self.element, start * self.strides[dimension])
        return self._replace(pointer=pointer, shape=(*self.shape[:dimension], extent, *self.shape[dimension + 1 :]))

    def copy_to(self, b: StepBuilder, memory: Register, output: int, input: int, tap: int) -> None:
        """`output`, `input` and `tap` are the strides of the copy."""
        dimensions = map(Dimension, self.shape, self._copy_strides(output, input, tap), self.strides)
        rearrange(b, self.element, memory, self.pointer, list(dimensions))

    def copy_from(self, b: StepBuilder, memory: Register, output: int, input: int, tap: int) -> None:
        dimensions = map(Dimension, self.shape, self.strides, self._copy_strides(output, input, tap))
        rearrange(b, self.element, self.pointer, memory, list(dimensions))

    def _copy_strides(self, output: int, input: int, tap: int) -> list[int]:
        return [output, input, *(tap * stride for stride in dense_strides(self.shape[2:]))]


def operands_in(b: StepBuilder, step: AnyConvolution) -> tuple[Images, Weight, Images]:
    """As `tensors_of`, in registers."""

    def images(view: BufferView) -> Images:
        count, channels, *extents = map(b.size, view.shape)
        return Images(Matrix(b.pointer(view), element_of(view), channels), count, tuple(extents))

    image, weight, result = tensors_of(step)
    shape, strides = tuple(map(int, weight.shape)), tuple(map(int, weight.strides))
    return images(image), Weight(b.pointer(weight), element_of(weight), shape, strides), images(result)
