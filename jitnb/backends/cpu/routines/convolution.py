"""Chooses the method for a convolution or its gradients. A 1x1 convolution and a matmul may stand for each other."""

from __future__ import annotations

from jitnb.backends.cpu import tuning
from jitnb.backends.cpu.routines import depthwise
from jitnb.backends.cpu.routines.direct import FilterDriver, WeightGradientDriver
from jitnb.backends.cpu.routines.geometry import AnyConvolution, stencil_of, tensors_of
from jitnb.backends.cpu.routines.matmul import emit_matmul
from jitnb.backends.cpu.routines.operands import first_that_holds
from jitnb.backends.cpu.routines.sparse import SparseDriver, can_skip_zeros
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.ir import BufferView
from jitnb.loops.routines import Convolution, ConvolutionImageGradient, ConvolutionWeightGradient, Matmul, Window
from jitnb.loops.sizes import estimate, product


def emit_product(b: StepBuilder, step: Matmul) -> None:
    """A matmul that could skip zeros is computed as a 1x1 convolution, if it has enough rows."""
    convolution, rows = _as_convolution(step), step.left.shape[1]
    if convolution is None or not can_skip_zeros(b, convolution):
        emit_matmul(b, step)
        return
    is_tall = estimate(rows, dict.fromkeys(b.hints, 1)) >= tuning.SPARSE_ROWS or b.size(rows) >= tuning.SPARSE_ROWS
    first_that_holds(b, [(is_tall, lambda: SparseDriver(b, convolution).emit())], lambda: emit_matmul(b, step))


def emit_convolution(b: StepBuilder, step: AnyConvolution) -> None:
    stencil, is_of_weight = stencil_of(step), isinstance(step, ConvolutionWeightGradient)
    window = stencil.window
    if stencil.taps == window.groups == max(window.stride) == 1 and not any(window.padding):
        emit_product(b, _as_matmul(step))
    elif can_skip_zeros(b, step):
        SparseDriver(b, step).emit()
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
        return Matmul(image, transposed(weight), result, epilogue=step.epilogue, is_sparse=step.is_sparse)
    if isinstance(step, ConvolutionImageGradient):
        return Matmul(result, weight, image, is_sparse=step.is_sparse)
    if weight.strides[2] == 1 or weight.shape[2] == 1:
        return Matmul(transposed(result), image, weight)
    return Matmul(transposed(image), result, transposed(weight))


def _as_convolution(step: Matmul) -> Convolution | None:
    """Of one image that is one row of pixels. None unless that is dense, and the weight has a constant layout."""
    left, right, out = step.left, step.right, step.out
    (batch, rows, _), (_, depth, columns) = left.shape, right.shape  # the others may have symbols for these
    is_constant = all(isinstance(size, int) for size in (*right.shape, *right.strides[1:]))
    if step.half or not step.results or not is_constant or batch != 1 or left.strides[1:] != (depth, 1):
        return None
    image, result = (
        BufferView(view.buffer, (1, channels, 1, rows), (0, 1, 0, channels), view.offset)
        for view, channels in ((left, depth), (out, columns))
    )
    weight = BufferView(right.buffer, (columns, depth, 1, 1), (right.strides[2], right.strides[1], 1, 1), right.offset)
    window = Window((1, 1), (0, 0), (1, 1), 1)
    return Convolution(image, weight, result, window, epilogue=step.epilogue, is_sparse=step.is_sparse)
