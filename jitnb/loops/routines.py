"""Steps that a target schedules by hand, because loop fusion alone cannot make them fast.

Lowering offers each to the target (`Target.accepts`), and calls ATen if the target declines. All operands of one
routine have one dtype, none is empty, and no result overlaps an operand.
"""

from __future__ import annotations

from dataclasses import dataclass

from jitnb.loops.ir import Kernel, Step, View


@dataclass(eq=False, kw_only=True)
class Routine(Step):
    # Pointwise work on the result while it is still in cache: a kernel with the axes (row, column), whose extents may
    # be 1 here, and no reduction axes, that reads the result as `Product`. Only `Matmul` and `Convolution` have one.
    # `out` is then working memory: the routine may leave anything in it, and the epilogue may store to it, each
    # point to its own element. The epilogue runs exactly once for each element.
    epilogue: Kernel | None = None


@dataclass(eq=False)
class Matmul(Routine):
    """`out = left @ right`. A row of the epilogue is `batch * M + m`."""

    left: View  # (batch, M, K), with any strides
    right: View  # (batch, K, N), with any strides
    out: View  # (batch, M, N), contiguous


@dataclass(frozen=True)
class Window:
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


@dataclass(eq=False)
class Convolution(Routine):
    """A 2-d convolution without bias. The epilogue has a row for each pixel, and a column for each channel."""

    image: View  # (N, C, H, W), dense and channels-last
    weight: View  # (out channels, C / groups, kh, kw), with any strides
    out: View  # dense and channels-last
    window: Window


@dataclass(eq=False)
class ConvolutionImageGradient(Routine):
    gradient: View  # of the convolution's result; dense and channels-last
    weight: View  # with any strides
    out: View  # dense and channels-last
    window: Window


@dataclass(eq=False)
class ConvolutionWeightGradient(Routine):
    gradient: View  # dense and channels-last
    image: View  # dense and channels-last
    out: View  # dense, with its dimensions in any order
    window: Window


@dataclass(eq=False)
class Attention(Routine):
    """`softmax(scale * query @ key.T + bias) @ value`, as ATen's flash attention for the CPU computes it.

    The last stride of each view but `bias` and `logsumexp` is 1; the others are arbitrary.
    """

    query: View  # (batch, heads, L, D)
    key: View  # (batch, heads or a divisor of it, S, D)
    value: View  # as `key`
    bias: View | None  # (batch, heads, L, S), broadcast by strides of 0
    out: View  # (batch, heads, L, D)
    logsumexp: View  # (batch, heads, L)
    scale: float
    is_causal: bool


@dataclass(eq=False)
class AttentionGradient(Routine):
    forward: Attention  # all of whose views are operands here
    gradient: View  # of `forward.out`
    query_gradient: View
    key_gradient: View
    value_gradient: View


@dataclass(eq=False)
class Scan(Routine):
    """Running sums or products down the rows, in order. Floats are accumulated in float64."""

    source: View  # (batch, rows, columns), contiguous; float32, float64 or int64
    out: View  # the same
    op: str  # "sum" or "prod"


def operands_of(routine: Routine) -> list[View]:
    """What the routine reads, its epilogue aside."""
    match routine:
        case Matmul():
            return [routine.left, routine.right]
        case Convolution():
            return [routine.image, routine.weight]
        case ConvolutionImageGradient():
            return [routine.gradient, routine.weight]
        case ConvolutionWeightGradient():
            return [routine.gradient, routine.image]
        case Scan():
            return [routine.source]
        case Attention():
            return [routine.query, routine.key, routine.value, *([routine.bias] if routine.bias else [])]
        case AttentionGradient():
            return [*operands_of(routine.forward), *results_of(routine.forward), routine.gradient]
    raise TypeError(f"not a routine: {routine!r}")


def results_of(routine: Routine) -> list[View]:
    """What the routine writes, its epilogue aside."""
    match routine:
        case Matmul() | Convolution() | ConvolutionImageGradient() | ConvolutionWeightGradient() | Scan():
            return [routine.out]
        case Attention():
            return [routine.out, routine.logsumexp]
        case AttentionGradient():
            return [routine.query_gradient, routine.key_gradient, routine.value_gradient]
    raise TypeError(f"not a routine: {routine!r}")
