"""Predicts an operator's results from a trial in miniature, which is many times quicker than torch's fake operators.

Each distinct size gets a small number of its own, and eager's kernel is run on tensors of those sizes. For a product of
`(n * m, 768)` and `(768, 3072)`, that is `(3, 2) @ (2, 4)`, and its result `(3, 4)` reads back as `(n * m, 3072)`. If
the kernel accepts the miniature, it needs no two different sizes to be equal, so nothing has to be guarded.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from jitnb.recording.symbols import Size, example, identity, is_same
from jitnb.recording.trials import Layout, TrialCall, may_be_tried, try_call
from jitnb.torch_private import SYMBOLIC, Arguments, Keywords, OpOverload, schema_of

aten = torch.ops.aten
_MOST_ELEMENTS = 1 << 16

# Besides elementwise operators. Each size of their results is 1 or an operand's, and they compare sizes only by `==`.
_KEEP_SIZES = re.compile(
    "(add|b|baddb)?mm|_to_copy|clone|(zeros|ones)_like|embedding|index_(select|add)|native_layer_norm(_backward)?"
    "|sum|mean|amax|amin|any|all|cumsum|linalg_vector_norm|(_safe|_log)?_softmax(_backward_data)?|nll_loss_forward"
    "|gelu|(gelu|silu|elu|leaky_relu|threshold|nll_loss|mse_loss)_backward"
    "|(add)?mv|dot|arg(max|min)|std|var|mse_loss|binary_cross_entropy_with_logits|log_sigmoid_(for|back)ward|flip|roll"
    "|native_batch_norm(_backward)?|_native_batch_norm_legit(_functional|_no_training)?"
)
# The value of a number that they take has no say in the result's layout, or in whether they raise.
_TAKE_ANY_NUMBER = re.compile("(add|sub|mul|addcmul|addcdiv|lerp|eq|ne|lt|le|gt|ge)_?")
_INDEXINGS = (aten.index.Tensor, aten.index_put.default)  # the same is true of these, unless an index is a mask
_CAT = aten.cat.default  # and of this, but for one size, which is a sum


class Prediction(NamedTuple):
    shape: Sequence[Size]
    strides: Sequence[Size]
    dtype: torch.dtype


class _Unfit(Exception):
    """No miniature stands for this call."""


@functools.cache
def has_miniatures(op: OpOverload) -> bool:
    has_new_results = all(str(each.type) == "Tensor" and not each.alias_info for each in schema_of(op).returns)
    name = op.overloadpacket.__name__.removesuffix("_")
    keeps_sizes = torch.Tag.pointwise in op.tags or bool(_KEEP_SIZES.fullmatch(name)) or op in (*_INDEXINGS, _CAT)
    return keeps_sizes and (has_new_results or is_in_place(op)) and may_be_tried(op)


@functools.cache
def is_in_place(op: OpOverload) -> bool:
    """Whether it writes to its first operand and returns that."""
    schema = schema_of(op)
    written = [each.alias_info is not None for each in schema.arguments]
    return schema.is_mutable and written[0] and not any(written[1:]) and len(schema.returns) == 1


def predict(op: OpOverload, args: Arguments, kwargs: Keywords) -> list[Prediction | None] | None:
    """One for each result, or None if the miniature does not tell. Every size must be 1, or known to be more."""
    indices = [each for each in args[1] if each is not None] if op in _INDEXINGS else []
    if any(each.dtype is not torch.int64 for each in indices):
        return None
    if _TAKE_ANY_NUMBER.fullmatch(op.overloadpacket.__name__):
        args, kwargs = list(map(example, args)), {name: example(each) for name, each in kwargs.items()}
    try:
        operands = args[0] if op is _CAT else (*args, *indices, *kwargs.values())
        scale = _Scale([each for each in operands if isinstance(each, torch.Tensor)])
        small = [
            scale.sizes(each) if parameter.name == "normalized_shape" else scale.argument(each)
            for each, parameter in zip(args, schema_of(op).arguments)
        ]
        trial = try_call(TrialCall.of(op, small, {name: scale.argument(each) for name, each in kwargs.items()}))
        if trial.error or trial.warnings:
            return None
        if op is _CAT:
            return [_joined(operands, (*args[1:], *kwargs.values(), 0)[0], *trial.results)]
        return [scale.grown(each) if each else None for each in trial.results]
    except _Unfit:
        return None


def _joined(tensors: Sequence[torch.Tensor], dim: int, small: Layout | None) -> Prediction:
    """Each of the tensors has the same sizes as the others, but along `dim`."""
    assert small is not None
    shape = list[Size](tensors[0].shape)
    shape[dim] = sum(each.shape[dim] for each in tensors)
    return Prediction(shape, small.strides_for(shape), small.dtype)


class _Scale:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        sizes = {identity(size): size for tensor in tensors for size in tensor.shape} | {1: 1}
        if len({example(size) for size in sizes.values()}) < len(sizes):  # they may be equal for a reason
            raise _Unfit
        self._large = dict(enumerate(sorted(sizes.values(), key=example), start=1))
        self._small: dict[Hashable, int] = {identity(size): small for small, size in self._large.items()}
        if math.factorial(len(sizes)) > _MOST_ELEMENTS or any(tensor.dim() > 6 for tensor in tensors):
            raise _Unfit

    def sizes(self, sizes: Sequence[Size]) -> tuple[int, ...]:
        if not all(identity(size) in self._small for size in sizes):
            raise _Unfit
        return tuple(self._small[identity(size)] for size in sizes)

    def argument(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return self._layout(value)
        if isinstance(value, SYMBOLIC):
            raise _Unfit
        return list(map(self.argument, value)) if isinstance(value, list | tuple) else value

    def _layout(self, tensor: torch.Tensor) -> Layout:
        """Its strides keep their order, and have a gap wherever the tensor's have one."""
        sizes, strides = tensor.shape, tensor.stride()
        shape, small = self.sizes(sizes), [0] * len(sizes)
        extent: Size = 1
        small_extent = 1
        for dim in sorted(range(len(shape)), key=lambda dim: (example(strides[dim]), shape[dim])):
            if identity(strides[dim]) == 0:
                continue
            if not is_same(strides[dim], extent):
                if example(strides[dim]) <= example(extent) or not strides[dim] >= extent:
                    raise _Unfit
                small_extent += 1
            small[dim] = small_extent
            extent, small_extent = strides[dim] * sizes[dim], small_extent * shape[dim]
        return Layout(shape, tuple(small), tensor.dtype, tensor.device)

    def grown(self, small: Layout) -> Prediction:
        if small.shape == (0,):  # the statistics that a batch norm saves outside training
            return Prediction(small.shape, small.strides, small.dtype)
        if small.device.type != "cpu" or not all(size in self._large for size in small.shape):
            raise _Unfit
        shape, strides = [self._large[size] for size in small.shape], list[Size](small.strides)
        extent: Size = 1
        small_extent = 1
        for dim in sorted(range(len(shape)), key=lambda dim: (small.strides[dim], small.shape[dim])):
            if small.strides[dim] != small_extent:
                raise _Unfit
            strides[dim] = extent
            extent, small_extent = extent * shape[dim], small_extent * small.shape[dim]
        return Prediction(shape, strides, small.dtype)
