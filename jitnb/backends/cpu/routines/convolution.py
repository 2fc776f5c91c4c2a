"""Chooses the method for a convolution or one of its gradients."""

from __future__ import annotations

from jitnb.backends.cpu.routines import depthwise
from jitnb.backends.cpu.routines.direct import FilterDriver, WeightGradientDriver
from jitnb.backends.cpu.routines.geometry import AnyConvolution, stencil_of, tensors_of
from jitnb.backends.cpu.routines.matmul import emit_matmul
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.ir import BufferView
from jitnb.loops.routines import Convolution, ConvolutionImageGradient, ConvolutionWeightGradient, Matmul
from jitnb.loops.sizes import product


def emit_convolution(b: StepBuilder, step: AnyConvolution) -> None:
    stencil, is_of_weight = stencil_of(step), isinstance(step, ConvolutionWeightGradient)
    window = stencil.window
    if stencil.taps == window.groups == max(window.stride) == 1 and not any(window.padding):
        emit_matmul(b, _as_matmul(step))
    elif stencil.inputs == stencil.outputs == 1:
        (depthwise.emit_weight_gradient if is_of_weight else depthwise.emit_filter)(b, step)
    else:
        (WeightGradientDriver if is_of_weight else FilterDriver)(b, step).emit()


def _as_matmul(step: AnyConvolution) -> Matmul:
    """A 1x1 convolution of channels-last images is a product of matrices as it stands."""

    def by_pixel(view: BufferView) -> BufferView:
        count, channels, *extents = view.shape
        return BufferView(view.buffer, (1, count * product(extents), channels), (0, channels, 1), view.offset)

    def transposed(view: BufferView) -> BufferView:
        (_, rows, columns), (_, row_stride, column_stride) = view.shape, view.strides
        return BufferView(view.buffer, (1, columns, rows), (0, column_stride, row_stride), view.offset)

    image, weight, result = tensors_of(step)
    image, result = by_pixel(image), by_pixel(result)
    weight = BufferView(weight.buffer, (1, *weight.shape[:2]), (0, *weight.strides[:2]), weight.offset)
    if isinstance(step, Convolution):
        return Matmul(image, transposed(weight), result, epilogue=step.epilogue)
    if isinstance(step, ConvolutionImageGradient):
        return Matmul(result, weight, image)
    if weight.strides[2] == 1 or weight.shape[2] == 1:
        return Matmul(transposed(result), image, weight)
    return Matmul(transposed(image), result, transposed(weight))
