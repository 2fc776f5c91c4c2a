"""Describes the tensors of a convolution or of its gradients in one way, which all the drivers share."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.builder import Integer, Register, Type
from jitnb.backends.cpu.routines.copies import Dimension, rearrange
from jitnb.backends.cpu.routines.operands import Matrix, each_task, element_of, round_up, unravel
from jitnb.backends.cpu.routines.tiles import panel_width
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.ir import BufferView
from jitnb.loops.routines import Convolution, ConvolutionImageGradient, ConvolutionWeightGradient, Window
from jitnb.loops.sizes import ceil_div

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
    size: tuple[int, int]
    window: Window

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]


def stencil_of(step: AnyConvolution) -> Stencil:
    weight = tensors_of(step)[1]
    outputs, inputs, height, width = map(int, weight.shape)
    return Stencil(element_of(weight), inputs, outputs // step.window.groups, (height, width), step.window)


class Images(NamedTuple):
    """A dense channels-last tensor."""

    pixels: Matrix  # a row for each
    batch: Integer
    height: Integer
    width: Integer

    @property
    def area(self) -> Integer:
        return self.height * self.width


class Weight(NamedTuple):
    pointer: Register
    element: Type
    shape: tuple[Integer, ...]  # (outputs, inputs, height, width)
    strides: tuple[int, ...]

    def part(self, dimension: int, start: Integer, extent: Integer) -> Weight:
        pointer = self.pointer.builder.offset(self.pointer, self.element, start * self.strides[dimension])
        return self._replace(pointer=pointer, shape=(*self.shape[:dimension], extent, *self.shape[dimension + 1 :]))

    def copy_to(self, b: StepBuilder, memory: Register, output: int, input: int, tap: int) -> None:
        """`output`, `input` and `tap` are the strides of the copy."""
        dimensions = map(Dimension, self.shape, (output, input, tap * self.shape[3], tap), self.strides)
        rearrange(b, self.element, memory, self.pointer, list(dimensions))

    def copy_from(self, b: StepBuilder, memory: Register, output: int, input: int, tap: int) -> None:
        dimensions = map(Dimension, self.shape, self.strides, (output, input, tap * self.shape[3], tap))
        rearrange(b, self.element, self.pointer, memory, list(dimensions))


class PackedWeight:
    """The weight as the right side of a product: each group's panels of outputs, with a row for each (tap, input)."""

    def __init__(self, b: StepBuilder, weight: Weight, stencil: Stencil) -> None:
        self._builder, self._weight, self._stencil = b, weight, stencil
        self.width = min(panel_width(b, weight.element), round_up(stencil.outputs, b.lanes(weight.element)))
        self.panels = ceil_div(stencil.outputs, self.width)
        self.panel_stride = stencil.taps * stencil.inputs * self.width
        self.size = stencil.window.groups * self.panels * self.panel_stride

    def pack(self, memory: Register) -> Matrix:
        b, stencil, width = self._builder, self._stencil, self.width
        packed = Matrix(memory, stencil.element, width)
        with each_task(b, stencil.window.groups * self.panels, self.size >= tuning.THREADED_COPY) as (task, _):
            group, panel = unravel(task, self.panels)
            columns = b.minimum(stencil.outputs - panel * width, width)
            part = self._weight.part(0, group * stencil.outputs + panel * width, columns)
            part.copy_to(
                b, packed.moved(task * self.panel_stride).pointer, output=1, input=width, tap=stencil.inputs * width
            )
        return packed


def operands_in(b: StepBuilder, step: AnyConvolution) -> tuple[Images, Weight, Images]:
    """As `tensors_of`, in registers."""

    def images(view: BufferView) -> Images:
        count, channels, height, width = map(b.size, view.shape)
        return Images(Matrix(b.pointer(view), element_of(view), channels), count, height, width)

    image, weight, result = tensors_of(step)
    shape, strides = tuple(map(int, weight.shape)), tuple(map(int, weight.strides))
    return images(image), Weight(b.pointer(weight), element_of(weight), shape, strides), images(result)
