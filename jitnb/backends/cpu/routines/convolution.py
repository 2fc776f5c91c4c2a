"""Chooses the method for a convolution or one of its gradients."""

from __future__ import annotations

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.machine import Processor
from jitnb.backends.cpu.routines import depthwise, lines, patches
from jitnb.backends.cpu.routines.geometry import AnyConvolution, stencil_of, tensors_of
from jitnb.backends.cpu.routines.matmul import emit_matmul
from jitnb.backends.cpu.routines.operands import bytes_of
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.ir import BufferView
from jitnb.loops.routines import Convolution, ConvolutionImageGradient, ConvolutionWeightGradient, Matmul, Window
from jitnb.loops.sizes import Hints, estimate

_DRIVERS = {
    Convolution: (patches.emit_forward, depthwise.emit_filter),
    ConvolutionImageGradient: (patches.emit_image_gradient, depthwise.emit_filter),
    ConvolutionWeightGradient: (patches.emit_weight_gradient, depthwise.emit_weight_gradient),
}


def emit_convolution(b: StepBuilder, step: AnyConvolution) -> None:
    stencil = stencil_of(step)
    by_patches, by_channels = _DRIVERS[type(step)]
    if stencil.size == (1, 1) and stencil.window == Window((1, 1), (0, 0), stencil.window.dilation, 1):
        emit_matmul(b, _as_matmul(step))
    elif stencil.inputs == stencil.outputs == 1:
        by_channels(b, step)
    elif isinstance(step, Convolution) and _suits_lines(step, b.hints, b.machine):
        lines.emit_forward(b, step)
    else:
        by_patches(b, step)


def _suits_lines(step: Convolution, hints: Hints, machine: Processor) -> bool:
    """Each line of the result reads all the weights, so they must be in cache and the line not short."""
    stencil = stencil_of(step)
    weight_bytes = stencil.taps * stencil.inputs * stencil.outputs * bytes_of(stencil.element)
    is_plain = stencil.window.groups == stencil.window.dilation[1] == 1
    return (
        is_plain
        and weight_bytes <= machine.l2_bytes // 2
        and estimate(step.out.shape[3], hints) >= tuning.SHORTEST_LINE
    )


def _as_matmul(step: AnyConvolution) -> Matmul:
    """A 1x1 convolution of channels-last images is a product of matrices as it stands."""

    def by_pixel(view: BufferView) -> BufferView:
        count, channels, height, width = view.shape
        return BufferView(view.buffer, (1, count * height * width, channels), (0, channels, 1), view.offset)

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
