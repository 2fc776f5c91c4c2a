"""Steps that a target schedules by hand, because loop fusion alone cannot make them fast.

Lowering offers each to the target (`Target.implements`), and calls ATen if the target declines. No operand is empty,
and no result overlaps an operand. They all have one dtype, unless the routine has a `half` type.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from jitnb.loops.ir import BufferView, Kernel, Step


@dataclass(eq=False, kw_only=True)
class Routine(Step):
    written: ClassVar[tuple[str, ...]] = ("out",)  # the fields that it writes; it reads its other views
    # Pointwise work on the result while it is still in cache: a kernel with the axes (row, column), whose extents may
    # be 1 here, and no reduction axes, that reads the result as `Product`. Only `Matmul` and `Convolution` have one.
    # `out` is then working memory: the routine may leave anything in it, and the epilogue may store to it, each
    # point to its own element. The epilogue runs exactly once for each element.
    epilogue: Kernel | None = None
    # The operator's type, if that is float16 or bfloat16. Sums are then taken in float32, and so are results that
    # have yet to be rounded. An operand that is float32 stands for its values rounded to this type.
    half: torch.dtype | None = None
    is_sparse: bool = False  # a hint that many elements of the first operand are zeros, as after a ReLU

    @property
    def operands(self) -> list[BufferView]:
        """What the routine reads, apart from its epilogue."""
        return [view for name, view in vars(self).items() if isinstance(view, BufferView) and name not in self.written]

    @property
    def results(self) -> list[BufferView]:
        return [getattr(self, name) for name in self.written]


@dataclass(eq=False)
class Matmul(Routine):
    """`out = left @ right`. A row of the epilogue is `batch * M + m`."""

    left: BufferView  # (batch, M, K), with any strides
    right: BufferView  # (batch, K, N), with any strides
    out: BufferView  # (batch, M, N), contiguous; float32 if there is a `half` type

    @property
    def results(self) -> list[BufferView]:
        """`out` needs no memory if the epilogue stores nothing to it."""
        is_kept = self.epilogue is None or any(store.buffer is self.out.buffer for store in self.epilogue.stores)
        return [self.out] if is_kept else []


@dataclass(eq=False)
class JointMatmul(Routine):
    """Products that have one `left` and no epilogues, computed at once."""

    parts: tuple[Matmul, ...]

    @property
    def operands(self) -> list[BufferView]:
        return [self.parts[0].left, *(part.right for part in self.parts)]

    @property
    def results(self) -> list[BufferView]:
        return [part.out for part in self.parts]


@dataclass(frozen=True)
class Window:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


@dataclass(eq=False)
class Convolution(Routine):
    """A 2-d or 3-d convolution without bias. The epilogue has a row for each pixel, and a column for each channel."""

    image: BufferView  # (N, C, *extents), dense and channels-last
    weight: BufferView  # (out channels, C / groups, *taps), with any strides
    out: BufferView  # dense and channels-last
    window: Window


@dataclass(eq=False)
class ConvolutionImageGradient(Routine):
    gradient: BufferView  # of the convolution's result; dense and channels-last
    weight: BufferView  # with any strides
    out: BufferView  # dense and channels-last
    window: Window


@dataclass(eq=False)
class ConvolutionWeightGradient(Routine):
    gradient: BufferView  # dense and channels-last
    image: BufferView  # dense and channels-last
    out: BufferView  # dense, with its dimensions in any order
    window: Window


@dataclass(eq=False)
class Attention(Routine):
    """`softmax(scale * query @ key.T + bias) @ value`, as ATen's flash attention for the CPU computes it.

    The last stride of each view but `bias` and `logsumexp` is 1; the others are arbitrary.
    """

    query: BufferView  # (batch, heads, L, D)
    key: BufferView  # (batch, heads or a divisor of it, S, D)
    value: BufferView  # as `key`
    bias: BufferView | None  # (batch, heads, L, S), broadcast by strides of 0
    out: BufferView  # (batch, heads, L, D)
    logsumexp: BufferView  # (batch, heads, L); the only view that is not of the `half` type, if there is one
    scale: float
    is_causal: bool
    written = ("out", "logsumexp")


@dataclass(eq=False)
class AttentionGradient(Routine):
    forward: Attention  # all of whose views are operands here
    gradient: BufferView  # of `forward.out`
    query_gradient: BufferView
    key_gradient: BufferView
    value_gradient: BufferView
    written = ("query_gradient", "key_gradient", "value_gradient")

    @property
    def operands(self) -> list[BufferView]:
        return [*self.forward.operands, *self.forward.results, self.gradient]


@dataclass(eq=False)
class Scan(Routine):
    """Running sums or products down the rows, in order. Half types are accumulated in float32, others in float64."""

    source: BufferView  # (batch, rows, columns), contiguous; floats or int64
    out: BufferView  # the same
    op: str  # "sum" or "prod"


@dataclass(eq=False)
class Recurrence(Routine):
    """A recurrent layer's loop over time, for any sizes. It is part of a library call, and no step of a program."""

    cell: str  # the name of torch's function
    gates: int
    is_backward: bool
    sizes: BufferView  # int64: the steps, batch, hidden units and input features, and whether to keep each step's gates
    tensors: tuple[BufferView, ...]  # as the target's code for it describes them
    written = ()


@dataclass(eq=False)
class Ranking(Routine):
    """The places of each row's smallest keys. Equal keys come in the order that eager's `sort` or `topk` gives them."""

    keys: BufferView  # (rows, length), contiguous; int32 or int64
    out: BufferView  # (rows, count), contiguous; int64
    method: str  # "sort", for whole rows; "select and sort"; or "select", which leaves them in no useful order
