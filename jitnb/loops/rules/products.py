"""Matmul, convolution and attention: offered to the target as routines, with bias and scaling left as formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from jitnb.loops import routines
from jitnb.loops.builder import CHEAP, Builder
from jitnb.loops.formulas import Decline, Formula, Scalar, Shape, axes_for, read, scalar, where
from jitnb.loops.indexing import index_of
from jitnb.loops.ir import Apply, BufferView, Load, Quotient, Size, all_values, axes_of
from jitnb.loops.rules import filters
from jitnb.loops.rules.padding import padded
from jitnb.loops.rules.promotion import number_as
from jitnb.loops.rules.table import rule
from jitnb.loops.rules.views import flip, roll
from jitnb.loops.sizes import dense_strides, product
from jitnb.loops.values import HALVES

_THIN = 4  # a product over so few terms is written out, and so fuses with its neighbours
_FEW_CHANNELS = 4  # fewer would leave most of a convolution's tile idle
_SMALLEST_PLANE = 64  # pixels, to fill the rows of a matmul
_TINY = 256  # multiplications in one matrix of a batch, below which a routine's set-up costs more than they do
_MAKE_ZEROS = {"relu", "threshold_backward"}
_KEEP_ZEROS = {
    "view",
    "_unsafe_view",
    "clone",
    "_to_copy",
    "mul",
    "pow",
    "native_dropout",
    "getitem",
    "constant_pad_nd",
}


def _is_sparse(node: object, reach: int = 5) -> bool:
    """Whether it comes from a ReLU or its gradient, so that about half its elements are likely to be zeros."""
    if not isinstance(node, fx.Node) or reach == 0:
        return False
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return name in _MAKE_ZEROS or (name in _KEEP_ZEROS and any(_is_sparse(each, reach - 1) for each in node.args))


def _half_of(x: Formula) -> torch.dtype | None:
    return x.dtype if x.dtype in HALVES else None


def _rounded(b: Builder, result: Formula) -> Formula:
    """A routine's float32 sums in the operator's half type. Stored now, this is its epilogue, and they never are."""
    loads = (value for value in all_values([result.value]) if isinstance(value, Load))
    is_of_routine = b.dtype in HALVES and any(load.buffer in b.products and load.dtype != b.dtype for load in loads)
    return b.store(result.to(b.dtype)) if is_of_routine else result


@rule("mm.default bmm.default", needs_memory=True)
def matmul(b: Builder, left: Formula, right: Formula) -> Formula:
    return _rounded(b, _product(b, left, right))


def _product(b: Builder, left: Formula, right: Formula) -> Formula:
    """In float32 for half types, since eager adds the bias before it rounds."""
    if left.dtype != right.dtype or left.dtype == torch.bool:
        raise Decline
    shape, terms = (*left.shape[:-1], right.shape[-1]), left.shape[-1]
    work = shape[-2] * shape[-1] * terms
    is_small = isinstance(work, int) and work <= _TINY and left.ndim == 3
    if is_small or shape[-2:] == (1, 1) or (isinstance(terms, int) and terms <= _THIN):
        products = b.store(left).widened().unsqueeze(-1) * b.store(right).widened().unsqueeze(-3)
        return b.sum(products, [-2]).reshape(shape)
    if (
        shape[-2] == 1 and not _before_rounding(right).as_view() and b.cost(right) <= CHEAP
    ):  # each element is read once: store none
        return b.sum(b.store(left).widened().unsqueeze(-1) * right.widened().unsqueeze(-3), [-2]).reshape(shape)
    batch = () if left.ndim == 3 else (1,)
    out = b.allocate((*batch, *shape), left.widened().dtype)
    left_view, right_view = (b.view(_before_rounding(x).reshape(batch + x.shape)) for x in (left, right))
    b.offer(routines.Matmul(left_view, right_view, out, half=_half_of(left), is_sparse=_is_sparse(b.node.args[-2])))
    return read(out).reshape(shape)


def _before_rounding(x: Formula) -> Formula:
    """The float32 memory that `x` is a cast of, as under autocast, or else `x`. The routine rounds what it reads."""
    if x.dtype in HALVES and isinstance(x.value, Apply) and x.value.op == "cast":
        source = Formula(x.shape, x.value.args[0])
        return source if source.as_view() else x
    return x


@rule("mv", needs_memory=True)
def matrix_vector(b: Builder, matrix: Formula, vector: Formula) -> Formula:
    return matmul(b, matrix, vector.unsqueeze(1)).reshape(matrix.shape[:1])


@rule("dot vdot")
def dot(b: Builder, x: Formula, y: Formula) -> Formula:
    return b.sum(x.widened() * y.widened(), [0])


@rule("linalg_cross")
def cross(b: Builder, x: Formula, y: Formula, dim: int) -> Formula:
    x, y = (b.reusable(operand).widened().expand(b.shape) for operand in (x, y))
    (x1, y1), (x2, y2) = ([roll(b, operand, [-by], [dim]) for operand in (x, y)] for by in (1, 2))
    return (x1 * y2).to(b.dtype).widened() - (x2 * y1).to(b.dtype).widened()  # eager rounds each product


def _scaled_sum(b: Builder, bias: Formula, product: Formula, beta: Scalar, alpha: Scalar) -> Formula:
    product = product.widened()
    product = product * number_as(b, alpha, product.dtype)
    if beta == 0:  # the bias is ignored, NaNs included; a beta that is an input may be 0 on any call
        return product
    factor = number_as(b, beta, product.dtype)
    total = product + bias.to(product.dtype) * factor
    return where(factor.eq(0), product, total)


def _require_product(alpha: Scalar) -> None:
    """With an alpha of 0, ATen ignores the product's NaNs for some types and sizes, and not for others."""
    if alpha == 0 or not isinstance(alpha, int | float):
        raise Decline


@rule("addmm.default baddbmm.default", needs_memory=True)
def add_matmul(b: Builder, bias: Formula, left: Formula, right: Formula, beta: Scalar, alpha: Scalar) -> Formula:
    _require_product(alpha)
    return _rounded(b, _scaled_sum(b, bias, _product(b, left, right), beta, alpha))


@rule("addmv", needs_memory=True)
def add_matrix_vector(
    b: Builder, bias: Formula, matrix: Formula, vector: Formula, beta: Scalar, alpha: Scalar
) -> Formula:
    _require_product(alpha)
    product = _product(b, matrix, vector.unsqueeze(1)).reshape(matrix.shape[:1])
    return _rounded(b, _scaled_sum(b, bias, product, beta, alpha))


@rule("addr")
def add_outer(b: Builder, bias: Formula, x: Formula, y: Formula, beta: Scalar, alpha: Scalar) -> Formula:
    return _scaled_sum(b, bias, x.to(b.dtype).widened().unsqueeze(1) * y.to(b.dtype).widened(), beta, alpha)


def _window(
    x: Formula,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    extra: Sequence[Size],
    groups: Size,
) -> routines.Window:
    """A 1-d convolution is a 2-d one over an image of height 1."""
    is_static = all(isinstance(n, int) for n in (*stride, *padding, *dilation, *extra, groups))
    if not is_static or max(extra) >= min(stride):
        raise Decline
    each = lambda given, neutral: (neutral, given[0]) if x.ndim == 3 else tuple(given) * ((x.ndim - 2) // len(given))
    return routines.Window(each(stride, 1), each(padding, 0), each(dilation, 1), groups)


def _planar(shape: Shape) -> Shape:
    return shape if len(shape) > 3 else (*shape[:2], 1, shape[2])


def _channels_last(shape: Shape) -> tuple[int, ...]:
    return (0, *range(2, len(_planar(shape))), 1)


def _image(b: Builder, x: Formula) -> BufferView:
    """A half type is widened by the kernel that lays the image out."""
    return b.view(x.widened().reshape(_planar(x.shape)), _channels_last(x.shape))


def _convolved(
    b: Builder, x: Formula, weight: Formula, shape: Shape, window: routines.Window, transposed: bool
) -> Formula:
    """A convolution and a transposed one are each other's gradient."""
    if x.dtype != weight.dtype:
        raise Decline
    out = b.allocate(_planar(shape), x.widened().dtype, dense_strides(_planar(shape), _channels_last(shape)))
    routine = routines.ConvolutionImageGradient if transposed else routines.Convolution
    operands = _image(b, x), b.view(weight.widened().reshape(_planar(weight.shape)))
    b.offer(routine(*operands, out, window, half=_half_of(x), is_sparse=_is_sparse(b.node.args[0])))
    return read(out).reshape(shape)


def _correlated(b: Builder, small: Formula, large: Formula, shape: Shape, window: routines.Window) -> Formula:
    """The gradient of a weight of this shape, whose outputs are the channels of `small`."""
    outputs, inputs, *taps = _planar(shape)
    if not all(isinstance(size, int) for size in shape):
        raise Decline
    if outputs < _FEW_CHANNELS <= inputs and max(window.stride) == window.groups == 1:  # the outputs are the lanes
        padding = tuple((size - 1) * gap - margin for size, gap, margin in zip(taps, window.dilation, window.padding))
        turned = _correlated(b, large, small, (inputs, outputs, *taps), replace(window, padding=padding))
        return flip(b, turned, range(2, turned.ndim)).transpose(0, 1).reshape(shape)
    if inputs < _FEW_CHANNELS and outputs != window.groups:  # with padding, a tile has the inputs of only one tap
        large = padded(large.reshape(_planar(large.shape)), [(margin, margin) for margin in window.padding])
        window = replace(window, padding=(0,) * len(taps))
    out = b.allocate(_planar(shape), small.widened().dtype)
    b.offer(routines.ConvolutionWeightGradient(_image(b, small), _image(b, large), out, window, half=_half_of(small)))
    return read(out).reshape(shape)


def _mixes_planes(b: Builder, x: Formula, weight: Formula, settings: Sequence[Any]) -> bool:
    """Whether it is 1 x 1, and of an image whose channels are large planes, which a matmul reads in place."""
    stride, padding, _, transposed, _, groups = settings
    if transposed or groups != 1 or any(padding) or {*stride, *weight.shape[2:]} != {1} or x.dtype in HALVES:
        return False
    is_large = b.symbols.estimate(product(x.shape[2:])) >= max(_SMALLEST_PLANE, *map(b.symbols.estimate, weight.shape))
    return is_large and not b.is_on_gpu and b.natural_order(x) == tuple(range(x.ndim))


def _planes(x: Formula) -> Formula:
    return x.reshape((*x.shape[:2], product(x.shape[2:])))


def _mixed(b: Builder, weight: Formula, x: Formula, shape: Shape) -> Formula:
    matrices = weight.reshape(weight.shape[:2]).expand((x.shape[0], *weight.shape[:2]))
    return matmul(b, matrices, _planes(x)).reshape(shape)


@rule("convolution", needs_memory=True)
def convolution(b: Builder, x: Formula, weight: Formula, bias: Formula | None, *settings: Any) -> Formula:
    stride, padding, dilation, transposed, extra, groups = settings
    if transposed and x.dtype in HALVES:  # without oneDNN, eager rounds its sums after every tap
        raise Decline
    if narrow := filters.as_filter(b, x, weight, b.shape, settings):
        result = filters.filtered(b, x, weight, narrow, b.shape)
    elif _mixes_planes(b, x, weight, settings):
        result = _mixed(b, weight, x, b.shape)
    else:
        result = _convolved(b, x, weight, b.shape, _window(x, stride, padding, dilation, extra, groups), transposed)
    if bias is not None:
        result = result.widened() + bias.widened().reshape((*bias.shape, *[1] * (x.ndim - 2)))
    return _rounded(b, result)


@rule("convolution_backward", needs_memory=True)
def convolution_backward(b: Builder, g: Formula, x: Formula, weight: Formula, _: object, *settings: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups, wanted = settings
    narrow = filters.as_filter(b, x, weight, g.shape, settings[:-1])
    if not narrow and _mixes_planes(b, x, weight, settings[:-1]):
        g = read(b.view(g, range(g.ndim)))
        by_image = matmul(b, _planes(g), _planes(x).transpose(1, 2))
        weight_gradient = b.sum(by_image, [0]).reshape(weight.shape)
        return _mixed(b, weight.transpose(0, 1), g, x.shape), weight_gradient, b.sum(_planes(g), [0, 2])
    window = partial(_window, x, stride, padding, dilation, extra, groups)
    # Tracing may record a gradient that was not asked for, which nothing then reads.
    image_gradient = weight_gradient = scalar(0, g.dtype)
    if wanted[0] and narrow and max(stride) == 1:
        image_gradient = filters.image_gradient(b, g, weight, narrow, x.shape)
    elif wanted[0]:
        image_gradient = _convolved(b, g, weight, x.shape, window(), not transposed)
    if wanted[1] and narrow:
        weight_gradient = filters.weight_gradient(b, g, x, narrow)
    elif wanted[1]:
        weight_gradient = _correlated(b, *((x, g) if transposed else (g, x)), weight.shape, window())
    bias_gradient = (
        b.sum(g, [0, *range(2, g.ndim)]) if narrow else b.sum(read(_image(b, g)), _channels_last(g.shape)[:-1])
    )
    return image_gradient, weight_gradient, bias_gradient


def _rows(b: Builder, x: Formula) -> BufferView:
    view = b.view(x)
    return (
        replace(view, strides=(*view.strides[:-1], 1)) if 1 in (view.strides[-1], x.shape[-1]) else b.view(x, range(4))
    )


def _new_heads(b: Builder, like: Formula) -> BufferView:
    """Laid out as (batch, place, head, feature), as the layers on either side of attention have it."""
    return b.allocate(like.shape, like.dtype, dense_strides(like.shape, (0, 2, 1, 3)))


def _attention(
    b: Builder, qkv: list[Formula], results: list[BufferView], settings: tuple[Any, ...]
) -> routines.Attention:
    dropout, is_causal, mask, scale = settings
    query, key, _ = qkv
    if dropout != 0 or not isinstance(query.shape[-1], int) or not isinstance(scale, int | float | None):
        raise Decline
    if query.ndim != 4 or query.shape[0] != key.shape[0] or (mask is not None and mask.dtype != query.dtype):
        raise Decline
    if len({x.dtype for x in qkv}) > 1:
        raise Decline
    bias = mask and b.view(mask.expand((*query.shape[:3], key.shape[2])))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)
    q, k, v = (_rows(b, x) for x in qkv)
    return routines.Attention(q, k, v, bias, results[0], results[1], scale, is_causal, half=_half_of(query))


def _without_repeats(key: Formula, value: Formula) -> list[Formula]:
    """If each head of both is repeated several times in a row, one of each. The routine shares it among the queries."""
    heads = axes_for(key.shape)[1]
    indices = [x.value.index for x in (key, value) if isinstance(x.value, Load) and not x.value.mask]
    atoms = {atom for index in indices for atom, _ in index.terms if heads in axes_of(atom)}
    if len(indices) == 2 and len(atoms) == 1 and key.shape == value.shape:
        (atom,) = atoms
        if isinstance(atom, Quotient) and atom.index is index_of(heads) and key.shape[1] % atom.divisor == 0:
            return [x.narrow(1, 0, x.shape[1] // atom.divisor, atom.divisor) for x in (key, value)]
    return [key, value]


@rule("_scaled_dot_product_flash_attention_for_cpu", needs_memory=True)
def attention(
    b: Builder, q: Formula, k: Formula, v: Formula, *settings: Any, attn_mask: Formula | None, scale: Scalar | None
) -> Any:
    sums = q.shape[:3]
    results = [_new_heads(b, q), b.allocate(sums, q.widened().dtype, dense_strides(sums, (0, 2, 1)))]
    b.offer(_attention(b, [q, *_without_repeats(k, v)], results, (*settings, attn_mask, scale)))
    return [read(view) for view in results]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward", needs_memory=True)
def attention_backward(b: Builder, g: Formula, *rest: Any, attn_mask: Formula | None, scale: Scalar | None) -> Any:
    *qkv, out, sums, dropout, is_causal = rest
    forward = _attention(b, qkv, [_rows(b, out), b.view(sums)], (dropout, is_causal, attn_mask, scale))
    gradients = [_new_heads(b, x) for x in qkv]
    b.offer(routines.AttentionGradient(forward, _rows(b, g), *gradients, half=forward.half))
    return [read(view) for view in gradients]
