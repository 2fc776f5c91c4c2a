"""Runs an ATen operator once on dummy tensors, to see what eager's kernel does with those layouts: a *trial*.

The answer is remembered for all later traces. A large call is first tried with small sizes, which shows dtype errors
and the order of the result's strides without using much memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from jitnb.graphs.operators import is_random
from jitnb.recording import operator_warnings
from jitnb.recording.modes import CONVOLUTION_KERNELS
from jitnb.recording.symbols import example
from jitnb.strides import span
from jitnb.torch_private import Arguments, Keywords, OpOverload, no_dispatch, schema_of

_MAX_ELEMENTS = 1 << 23  # past this, the call is tried in miniature
_MAX_ELEMENTS_CONVOLVED = 1 << 15  # the same for a convolution of contiguous tensors, whose result always is too
_MINIATURE_SIZE = 8
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
# Dummy values would not suit these. Each stays a call of ATen's own kernel, which makes its checks on the real ones.
_UNFIT = ("empty", "unsafe", "lift", "_lu_", "ldl_", "ctc", "embedding_bag", "repeat_interleave", "segment_reduce")


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        shape, strides = (tuple(map(example, sizes)) for sizes in (tensor.shape, tensor.stride()))
        return Layout(shape, strides, tensor.dtype, tensor.device)

    @property
    def extent(self) -> int:
        return span(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        return self.extent == math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """In the strict sense: the stride of a dimension of size 1 counts too."""
        return self.strides == tuple(math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))

    def strides_for(self, shape: Sequence[int]) -> list[Any]:
        """Dense strides for other sizes, in the same order. A dimension of size 1 keeps its place in that order."""
        strides: list[Any] = list(self.strides)
        extents: dict[int, Any] = {0: 0, 1: 1}  # a stride here -> the stride for `shape`
        extent: Any = 1
        for dim in sorted(range(len(shape)), key=self.strides.__getitem__):
            if self.shape[dim] > 1 and self.strides[dim]:
                strides[dim] = extents[self.strides[dim]] = extent
                extent = extents[self.strides[dim] * self.shape[dim]] = extent * shape[dim]
        return [new if n > 1 else extents.get(old, old) for n, old, new in zip(self.shape, self.strides, strides)]

    def resized(self, shape: tuple[int, ...]) -> Layout:
        return replace(self, shape=shape, strides=tuple(self.strides_for(shape)))


@dataclass(frozen=True)
class TrialResult:
    results: tuple[Layout | None, ...] = ()
    error: str = ""
    warnings: tuple[tuple[str, type[Warning]], ...] = ()


@dataclass(frozen=True)
class _Constant:
    type: type  # tells 1 from 1.0 and True
    value: Any


Leaf = Layout | _Constant
Frozen = Leaf | tuple["Frozen", ...]


@dataclass(frozen=True)
class TrialCall:
    """A call as plain data: a tensor is a `Layout`, a list a tuple, and anything else a `_Constant`."""

    op: OpOverload
    values: tuple[Any, ...]
    keywords: tuple[str, ...]  # the names of the last values
    default_dtype: torch.dtype
    switches: tuple[bool, ...]  # by which ATen chooses a kernel

    @staticmethod
    def of(op: OpOverload, args: Arguments, kwargs: Keywords) -> TrialCall:
        switches = tuple(setting.read() for setting in CONVOLUTION_KERNELS)
        return TrialCall(op, _freeze((*args, *kwargs.values())), tuple(kwargs), torch.get_default_dtype(), switches)

    @property
    def layouts(self) -> list[Layout]:
        return list(_layouts_in(self.values))

    def with_leaves(self, change: Callable[[Leaf], Leaf]) -> TrialCall:
        return replace(self, values=_map_leaves(change, self.values))


def _freeze(value: object) -> Any:
    if isinstance(value, Layout):
        return value
    if isinstance(value, torch.Tensor):
        return Layout.of(value)
    if isinstance(value, list | tuple):
        return tuple(map(_freeze, value))
    value = example(value)
    return _Constant(type(value), value)


def _layouts_in(frozen: Frozen) -> Iterator[Layout]:
    if isinstance(frozen, Layout):
        yield frozen
    elif isinstance(frozen, tuple):
        for item in frozen:
            yield from _layouts_in(item)


def _map_leaves(change: Callable[[Leaf], Leaf], frozen: Frozen) -> Any:
    return tuple(_map_leaves(change, item) for item in frozen) if isinstance(frozen, tuple) else change(frozen)


def as_sequence(result: object) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else (result,)


@functools.cache
def may_be_tried(op: OpOverload) -> bool:
    """Whether running it has no effect but its result, and dummy values are safe to give it."""
    unfit = {torch.Tag.inplace_view, torch.Tag.data_dependent_output}
    name = op.overloadpacket.__name__
    return (
        op.namespace == "aten"
        and not (op.is_view or is_random(op))
        and not unfit.intersection(op.tags)
        and any("Tensor" in str(result.type) for result in schema_of(op).returns)
        and not any(word in f"_{name}" for word in _UNFIT)
        and name != "cholesky"  # a matrix of ones is singular
        and not ("backward" in name and ("pool" in name or "rnn" in name))  # they trust their indices and workspace
    )


def try_any_size(call: TrialCall, predicted: Sequence[Layout | None], wants_errors: bool) -> TrialResult:
    """Shrinking may itself break a rule, as of `groups`, so only a trial at full size can find fault with a call."""
    layouts = [*call.layouts, *filter(None, predicted)]
    is_convolution = "convolution" in call.op.__name__
    is_plain = is_convolution and all(each.is_contiguous and each.device.type == "cpu" for each in layouts)
    if sum(layout.extent for layout in layouts) <= (_MAX_ELEMENTS_CONVOLVED if is_plain else _MAX_ELEMENTS):
        return try_call(call)
    large = {size for layout in layouts for size in layout.shape if size > _MINIATURE_SIZE}
    small = try_call(call.with_leaves(functools.partial(_shrunk, large)))
    if small.error or small.warnings:
        return try_call(call) if wants_errors else TrialResult()
    if is_convolution:  # its kernel, and with that its layout, is chosen by size
        return TrialResult()
    return TrialResult(tuple(map(_regrown, small.results, predicted)))


def _shrunk(large: set[int], leaf: Leaf) -> Leaf:
    if isinstance(leaf, Layout):
        return leaf.resized(tuple(min(size, _MINIATURE_SIZE) for size in leaf.shape))
    return _Constant(int, _MINIATURE_SIZE) if leaf.type is int and leaf.value in large else leaf


def _regrown(small: Layout | None, guess: Layout | None) -> Layout | None:
    outline = lambda layout: [min(size, 2) for size in layout.shape]
    return small.resized(guess.shape) if small and guess and outline(small) == outline(guess) else None


@functools.lru_cache(maxsize=4096)
def try_call(call: TrialCall) -> TrialResult:
    """On an accelerator a bad index is a fatal assertion, so dummy indices are first put to the CPU's kernel."""
    has_indices = any(not (each.dtype.is_floating_point or each.dtype.is_complex) for each in call.layouts)
    is_on_cpu = all(each.device.type == "cpu" for each in call.layouts)
    may_assert = has_indices and not is_on_cpu and torch.Tag.pointwise not in call.op.tags
    if may_assert and (error := _run(call.with_leaves(_on_cpu)).error):
        return TrialResult() if "'CPU' backend" in error else TrialResult(error=error)
    return _run(call)


def _on_cpu(leaf: Leaf) -> Leaf:
    return replace(leaf, device=torch.device("cpu")) if isinstance(leaf, Layout) else leaf


def _dummy(frozen: Frozen, divides: bool) -> Any:
    if isinstance(frozen, _Constant):
        return frozen.value
    if isinstance(frozen, tuple):
        return [_dummy(item, divides) for item in frozen]
    # Zero is a valid index, and one is a valid divisor and probability.
    fill = torch.ones if divides or frozen.dtype.is_floating_point else torch.zeros
    return fill(frozen.extent, dtype=frozen.dtype, device=frozen.device).as_strided(frozen.shape, frozen.strides)


def _run(call: TrialCall) -> TrialResult:
    divides = call.op.overloadpacket.__name__.rstrip("_").removeprefix("_foreach_") in _DIVISIONS
    with no_dispatch(), torch.no_grad(), operator_warnings.collected() as caught:
        values, count = _dummy(call.values, divides), len(call.values) - len(call.keywords)
        args, kwargs = values[:count], dict(zip(call.keywords, values[count:]))
        try:
            result = call.op(*args, **kwargs)
        except Exception as error:
            return TrialResult(error=f"{type(error).__name__}: {error}")
        layouts = [
            Layout.of(item) if isinstance(item, torch.Tensor) and item.layout is torch.strided else None
            for item in as_sequence(result)
        ]
    return TrialResult(tuple(layouts), warnings=tuple((str(warning.message), warning.category) for warning in caught))
