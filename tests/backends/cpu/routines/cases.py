"""Routine steps built by hand around real tensors, each with the ATen call that it stands for."""

from collections.abc import Callable
from dataclasses import dataclass, field

import sympy
import torch

from jitnb.backends.cpu import CpuTarget
from jitnb.loops import routines
from jitnb.loops.ir import Apply, Axis, Buffer, BufferView, Index, Kernel, Load, Product, Store
from jitnb.loops.target import Run
from jitnb.loops.values import HALVES
from jitnb.loops.values import cast as converted
from jitnb.options import Options

aten = torch.ops.aten


@dataclass
class Case:
    """`allocate(count, dtype)` gives each tensor's memory. A size in `symbolic` is a symbol wherever it occurs."""

    dtype: torch.dtype = torch.float32
    symbolic: tuple[int, ...] = ()
    allocate: Callable = lambda count, dtype: torch.empty(count, dtype=dtype)
    tensors: dict = field(default_factory=dict)
    # Filled in by one of the functions below.
    step: routines.Routine = None
    results: list = None
    reference: Callable = None  # of a function that it applies to each operand
    flops: int = 0

    @property
    def half(self):
        return self.dtype if self.dtype in HALVES else None

    @property
    def wide(self):
        return torch.float32 if self.half else self.dtype

    def tensor(self, shape, order=None, gap=0, dtype=None):
        """Random numbers, with the dimensions in `order`, outermost first, and `gap` unused elements after each row."""
        order = order or range(len(shape))
        strides, step = [0] * len(shape), 1
        for position, dimension in enumerate(reversed(order)):
            strides[dimension] = step
            step = step * shape[dimension] + (gap if position == 0 else 0)
        span = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides))
        return self.allocate(span, dtype or self.dtype).normal_().as_strided(shape, strides)

    def size(self, value):
        return sympy.Symbol(f"s{value}", integer=True) if value in self.symbolic else value

    def view(self, tensor, may_vary=True):
        buffer = Buffer(
            f"b{len(self.tensors)}", tensor.dtype, tensor.untyped_storage().nbytes() // tensor.itemsize, tensor.device
        )
        self.tensors[buffer] = tensor
        size = self.size if may_vary else int
        return BufferView(buffer, tuple(map(size, tensor.shape)), tuple(map(size, tensor.stride())))

    def adding(self, out, rows, columns):
        """An epilogue that adds a new tensor to `out`, and so is wrong unless it runs once; and that tensor."""
        addend = self.tensor((rows, columns), dtype=self.wide)
        row, column = Axis("row", self.size(rows)), Axis("column", self.size(columns))
        index = Index(((row, self.size(columns)), (column, 1)), 0)
        total = Apply("add", (Product(row, column, self.wide), Load(self.view(addend).buffer, index, None)), self.wide)
        return Kernel((row, column), (), (Store(out.buffer, index, converted(total, out.buffer.dtype)),)), addend

    @property
    def hints(self):
        return {self.size(value): value for value in self.symbolic}

    def build(self, machine=None, hints=None):
        """A function of no arguments that runs the step."""
        run = Run((self.step,), tuple(self.tensors), tuple(self.hints), (), {}, 0)
        (built,) = CpuTarget(Options(), machine).build([run], hints or self.hints)
        arguments = *self.tensors.values(), *self.symbolic
        return lambda: built.launch(*arguments)


def with_zeros(case):
    """The first operand becomes a ReLU's result, and the routine is told so."""
    case.tensors[case.step.operands[0].buffer].relu_()
    case.step.is_sparse = True
    return case


def matmul(case, batch, rows, depth, columns, layout="NT", gap=0, epilogue=False):
    """`layout` has a letter for each operand: N(ormal), T(ransposed), S(trided both ways) or B(roadcast)."""

    def operand(letter, *shape):
        if letter == "B":
            return case.tensor((*shape[:2], 1)).expand(shape)
        return (
            case.tensor((*shape, 2))[..., 1]
            if letter == "S"
            else case.tensor(shape, (0, 2, 1) if letter == "T" else None, gap)
        )

    left, right = operand(layout[0], batch, rows, depth), operand(layout[1], batch, depth, columns)
    out = case.tensor((batch, rows, columns), dtype=case.wide)
    case.step, case.results = routines.Matmul(*map(case.view, (left, right, out)), half=case.half), [out]
    case.flops = 2 * batch * rows * depth * columns
    case.reference = lambda cast: [cast(left) @ cast(right)]
    if epilogue:
        case.results = [case.tensor(out.shape) if case.half else out]
        case.step.epilogue, addend = case.adding(
            case.view(*case.results) if case.half else case.step.out, batch * rows, columns
        )
        case.reference = lambda cast: [cast(left) @ cast(right) + addend.view(out.shape)]
    return case


def convolution(
    case,
    which,
    image_shape,
    outputs,
    size=3,
    stride=1,
    padding=1,
    dilation=1,
    groups=1,
    weight_order=None,
    epilogue=False,
):
    """`which` is "forward", "image" or "weight"."""
    rank = len(image_shape) - 2
    size, *sides = ((side,) * rank if isinstance(side, int) else side for side in (size, stride, padding, dilation))
    window, channels_last = routines.Window(*sides, groups), (0, *range(2, rank + 2), 1)
    count, inputs, *extents = image_shape
    extents = [(e + 2 * p - d * (k - 1) - 1) // s + 1 for e, k, s, p, d in zip(extents, size, *sides)]
    image, result = case.tensor(image_shape, channels_last), case.tensor((count, outputs, *extents), channels_last)
    weight = case.tensor((outputs, inputs // groups, *size), weight_order)
    case.flops = 2 * result.numel() * weight[0].numel()
    image_view, weight_view, result_view = case.view(image), case.view(weight, may_vary=False), case.view(result)
    arguments = None, *sides, False, (0,) * rank, groups

    def gradient(cast, position):
        wanted = [position == index for index in range(3)]
        return [aten.convolution_backward(cast(result), cast(image), cast(weight), *arguments, wanted)[position]]

    if which == "image":
        case.step = routines.ConvolutionImageGradient(result_view, weight_view, image_view, window)
        case.results, case.reference = [image], lambda cast: gradient(cast, 0)
    elif which == "weight":
        case.step = routines.ConvolutionWeightGradient(result_view, image_view, weight_view, window)
        case.results, case.reference = [weight], lambda cast: gradient(cast, 1)
    else:
        case.step, case.results = routines.Convolution(image_view, weight_view, result_view, window), [result]
        plain = case.reference = lambda cast: [aten.convolution(cast(image), cast(weight), *arguments)]
        if epilogue:
            case.step.epilogue, addend = case.adding(result_view, result.numel() // outputs, outputs)
            case.reference = lambda cast: [plain(cast)[0] + addend.view(count, *extents, -1).movedim(-1, 1)]
    return case


def attention(case, which, batch, heads, queries, keys, features, is_causal=False, bias=None, key_heads=None):
    """`which` is "forward" or "backward". `bias` is a tensor that broadcasts to the scores."""

    def of_heads(heads, length):
        return case.tensor((batch, heads, length, features), (0, 2, 1, 3))

    query, out = of_heads(heads, queries), of_heads(heads, queries)
    key, value = (of_heads(key_heads or heads, keys) for _ in range(2))
    logsumexp = case.tensor((batch, heads, queries), (0, 2, 1), dtype=case.wide)
    bias = bias if bias is None else bias.to(case.dtype).expand(batch, heads, queries, keys)
    scale, bias_view = features**-0.5, None if bias is None else case.view(bias)
    views = *map(case.view, (query, key, value)), bias_view, case.view(out), case.view(logsumexp)
    case.step, case.results = routines.Attention(*views, scale, is_causal, half=case.half), [out, logsumexp]
    case.flops = 4 * batch * heads * queries * keys * features // (1 + is_causal)

    def call(operator, cast, *operands):
        mask = bias if bias is None else cast(bias)
        return operator(*map(cast, operands), 0.0, is_causal, attn_mask=mask, scale=scale)

    case.reference = lambda cast: call(aten._scaled_dot_product_flash_attention_for_cpu, cast, query, key, value)
    if which == "backward":
        for result, computed in zip(case.results, case.reference(lambda tensor: tensor)):
            result.copy_(computed)
        gradient = of_heads(heads, queries)
        case.results = [of_heads(*like.shape[1:3]) for like in (query, key, value)]
        case.step = routines.AttentionGradient(case.step, *map(case.view, (gradient, *case.results)))
        operator, operands = (
            aten._scaled_dot_product_flash_attention_for_cpu_backward,
            (query, key, value, out),
        )
        case.reference = lambda cast: call(operator, cast, gradient, *operands, logsumexp)
        case.flops = case.flops * 5 // 2
    return case
