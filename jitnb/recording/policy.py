"""Which sizes and numbers become symbols: what has been seen to change, and what the user has marked.

In: each value that a trace meets, under its key. Out: whether it is a constant or a symbol in that trace.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

_MARKS = "_jitnb_marks"
_SHAPES_FORESEEN = 512
_SHORT_ROW, _MANY_ROWS = 4, 256
INT64_MAX = 2**63 - 1


@dataclass(frozen=True)
class Range:
    """The sizes that one symbol stands for. Sizes 0 and 1 broadcast and stride differently, so they never do."""

    lower: int = 2
    upper: int | None = None


def mark_dynamic(
    tensor: torch.Tensor, dim: int | Sequence[int], *, min: int | None = None, max: int | None = None
) -> None:
    """Compile for every size of `tensor` along `dim` at once, or for those from `min` to `max`.

    A later size outside the range is no error: it costs one more compile.
    """
    for index in _dimensions("mark_dynamic", tensor, dim):
        size = tensor.shape[index]
        for name, bound in (("min", min), ("max", max)):
            if bound is not None and type(bound) is not int:
                raise TypeError(f"mark_dynamic: {name} must be an int, not {type(bound).__name__}")
        if min is not None and size < min:
            raise ValueError(f"mark_dynamic: dimension {index} has size {size}, which is below min={min}")
        if max is not None and size > max:
            raise ValueError(f"mark_dynamic: dimension {index} has size {size}, which is above max={max}")
        _mark(tensor, index, (min if min is not None and min > 2 else 2, max))


def mark_static(tensor: torch.Tensor, dim: int | Sequence[int] | None = None) -> None:
    """Compile for the present size of `tensor` along `dim`, or along every dimension, even if it varies."""
    for index in _dimensions("mark_static", tensor, dim):
        _mark(tensor, index, None)


def _mark(tensor: torch.Tensor, dim: int, bounds: tuple[int, int | None] | None) -> None:
    # Plain data, because `torch.save` stores a tensor's attributes and `torch.load` accepts no other classes.
    setattr(tensor, _MARKS, {**getattr(tensor, _MARKS, {}), dim: bounds})


def _dimensions(caller: str, tensor: torch.Tensor, dim: int | Sequence[int] | None) -> list[int]:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{caller} takes a tensor, not {type(tensor).__name__}")
    rank = tensor.dim()
    dims = range(rank) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    for index in dims:
        if type(index) is not int:
            raise TypeError(f"{caller}: a dimension must be an int, not {type(index).__name__}")
        if not -rank <= index < rank:
            raise IndexError(f"{caller}: dimension {index} is out of range for a tensor with {rank} dimensions")
    return [index % rank for index in dims]


def _is_short_row(tensor: torch.Tensor, dim: int) -> bool:
    """Such as a point's coordinates. Their number seldom changes, and kernels that know it are much faster."""
    return (
        dim == tensor.dim() - 1 and 0 < tensor.shape[dim] <= _SHORT_ROW and math.prod(tensor.shape[:dim]) >= _MANY_ROWS
    )


def _marks_of(tensor: torch.Tensor) -> dict[int, Range | None]:
    """By dimension: a range if it is marked dynamic, None if static. PyTorch's own marks count too."""
    attributes = vars(tensor)
    marks: dict[int, Range | None] = dict.fromkeys(attributes.get("_dynamo_static_indices", ()))
    for name in ("_dynamo_weak_dynamic_indices", "_dynamo_dynamic_indices"):
        marks.update(dict.fromkeys(attributes.get(name, ()), Range()))
    marks.update({dim: bounds and Range(*bounds) for dim, bounds in attributes.get(_MARKS, {}).items()})
    return marks


@dataclass
class Forecast:
    """The sizes that are expected to vary in one compiled function, though a resume point may not have seen them do so.

    A tensor is known by its whole shape, which stays with it across breaks and into regions.
    """

    # For each varying dimension, a name for what it measures. Sizes of one name can share a symbol.
    shapes: dict[tuple[int, ...], dict[int, Hashable]] = field(default_factory=dict)
    batch_sizes: set[int] = field(default_factory=set)  # of loaders whose last batch may be short
    counters: set[tuple[Hashable, int]] = field(default_factory=set)  # a cache's own counts, by name and value

    def expect(self, shape: Sequence[int], dims: Mapping[int, Hashable]) -> None:
        self.shapes[tuple(shape)] = dict(dims) | self.shapes.pop(tuple(shape), {})
        if len(self.shapes) > _SHAPES_FORESEEN:
            del self.shapes[next(iter(self.shapes))]

    def varying(self, tensor: torch.Tensor, kind: str) -> dict[int, Hashable]:
        """A weight or a buffer may have such a shape by chance. But a cache that a layer picks is a "buffer"."""
        shape, is_data = tensor.shape, kind == "user" and not (tensor.requires_grad and tensor.is_leaf)
        if not is_data and len(shape) < 3:
            return {}
        is_batch = is_data and bool(shape) and shape[0] in self.batch_sizes
        return ({0: "the rows of a batch"} if is_batch else {}) | self.shapes.get(tuple(shape), {})


@dataclass
class InputHistory:
    """The sizes and numbers that one resume point has seen, by input key. It only ever widens."""

    forecast: Forecast = field(default_factory=Forecast)
    _seen: dict[Hashable, list[Hashable]] = field(default_factory=dict)
    _changed: set[Hashable] = field(default_factory=set)
    needs_fixed_sizes: bool = False  # a `torch.func` transform has met a rule of torch's that takes no symbols

    def note(self, key: Hashable, value: Hashable) -> tuple[Hashable, ...]:
        """Add a value, and return all that have been seen under its key, oldest first."""
        seen = self._seen.setdefault(key, [])
        if value not in seen:
            seen.append(value)
        return tuple(seen)

    def expect_change(self, key: Hashable) -> None:
        """Take a Python value for one that has changed, with no need to see it do so."""
        self._changed.add(key)

    def has_changed(self, key: Hashable) -> bool:
        return key in self._changed

    def has_seen(self, key: Hashable) -> bool:
        return key in self._seen or key in self._changed


@dataclass(frozen=True)
class Varying:
    """The decision to make a size symbolic."""

    range: Range
    past: tuple[Hashable, ...]  # the sizes that it has had
    measure: Hashable = None  # its name in the forecast


@dataclass(frozen=True)
class Policy:
    history: InputHistory
    dynamic: bool | None

    def sizes(self, tensor: torch.Tensor, key: Hashable, kind: str) -> list[Varying | None]:
        """For each dimension: how it varies, or None if it is a constant."""
        marks = _marks_of(tensor)
        is_parameter = kind == "parameter" or isinstance(tensor, torch.nn.Parameter)
        rank_varies = len(self.history.note((key, "rank"), tensor.dim())) > 1
        foreseen = {} if is_parameter else self.history.forecast.varying(tensor, kind)
        decisions: list[Varying | None] = []
        for dim, size in enumerate(tensor.shape):
            past = self.history.note((key, "size", dim), size)
            if dim in foreseen:
                self.history.expect_change((key, "size", dim))
            varies = len(past) > 1 or self.history.has_changed((key, "size", dim))
            varies = (
                varies or rank_varies or (self.dynamic is True and kind == "user" and not _is_short_row(tensor, dim))
            )
            by_default = Range() if varies and not is_parameter and self.dynamic is not False else None
            allowed = None if self.history.needs_fixed_sizes else marks.get(dim, by_default)
            fits = allowed is not None and allowed.lower <= size <= (allowed.upper or size)
            decisions.append(Varying(allowed, past, foreseen.get(dim)) if allowed and fits else None)
        return decisions

    def stride_varies(self, key: Hashable, dim: int, stride: int) -> bool:
        """Asked only of a stride that the sizes do not explain, such as that of a slice of a longer row."""
        if stride < 2 or self.dynamic is False or self.history.needs_fixed_sizes:
            return False
        return len(self.history.note((key, "stride", dim), stride)) > 1 or self.dynamic is True

    def number_varies(self, key: Hashable, value: float, is_known_to: bool) -> bool:
        seen = self.history.note((key, type(value).__name__), repr(value))
        if not can_be_symbol(value):
            return False
        return is_known_to or (len(seen) > 1 if self.dynamic is None else self.dynamic)


def can_be_symbol(value: object) -> bool:
    """Symbolic reasoning assumes finite floats, and kernels take 64-bit ints."""
    return (type(value) is int and abs(value) <= INT64_MAX) or (type(value) is float and math.isfinite(value))
