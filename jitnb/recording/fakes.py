"""The fake tensor mode of one trace. It sees each ATen operator, and corrects the fakes against eager's kernels.

Fake operators skip many of eager's checks (of dtypes above all) and now and then give other strides. So an operator
that is not plainly safe is also run once for real, on dummy values; the answer is remembered for all later traces.
"""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from jitnb.recording.refusal import Refusal
from jitnb.recording.rewrites import RESAMPLERS
from jitnb.recording.symbols import example, specialize
from jitnb.torch_private import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    ShapeEnv,
    UnsupportedOperatorException,
    no_dispatch,
    pause_saved_tensor_hooks,
    pytree,
)

aten = torch.ops.aten
Observer = Callable[[OpOverload, Sequence[Any], dict[str, Any]], None]  # told of each operator, and may refuse it
_FAKE_LOG = logging.getLogger(FakeTensorMode.__module__)
_MAX_TRIAL_ELEMENTS = 1 << 23  # past this, a trial costs too much time and memory, and the fake is trusted
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> _Layout:
        shape, strides = (tuple(map(example, sizes)) for sizes in (tensor.shape, tensor.stride()))
        return _Layout(shape, strides, tensor.dtype, tensor.device)

    @property
    def extent(self) -> int:
        return 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides))


@dataclass(frozen=True)
class _Trial:
    """What eager did with dummy values."""

    results: tuple[_Layout | None, ...] = ()
    error: str = ""
    warnings: tuple[tuple[str, type[Warning]], ...] = ()


def _freeze(value: Any, layouts: list[_Layout]) -> Any:
    if isinstance(value, torch.Tensor):
        layouts.append(_Layout.of(value))
        return layouts[-1]
    if isinstance(value, list | tuple):
        return tuple(_freeze(item, layouts) for item in value)
    value = example(value)
    return _Constant(type(value), value)


@dataclass(frozen=True)
class _Constant:
    type: type  # tells 1 from 1.0 and True
    value: Any


def _dummy(frozen: Any, divides: bool) -> Any:
    if isinstance(frozen, _Constant):
        return frozen.value
    if isinstance(frozen, tuple):
        return [_dummy(item, divides) for item in frozen]
    # Zero is a valid index, and one is a valid divisor and probability.
    fill = torch.ones if divides or frozen.dtype.is_floating_point else torch.zeros
    return fill(frozen.extent, dtype=frozen.dtype, device=frozen.device).as_strided(frozen.shape, frozen.strides)


@functools.lru_cache(maxsize=4096)
def _run_trial(op: OpOverload, args: Any, names: tuple[str, ...], values: Any, default_dtype: torch.dtype) -> _Trial:
    divides = op.overloadpacket.__name__.rstrip("_") in _DIVISIONS
    with no_dispatch(), torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = op(*_dummy(args, divides), **dict(zip(names, _dummy(values, divides))))
        except Exception as error:
            return _Trial(error=f"{type(error).__name__}: {error}")
        layouts = [
            _Layout.of(item) if isinstance(item, torch.Tensor) and item.layout is torch.strided else None
            for item in _as_sequence(result)
        ]
    return _Trial(tuple(layouts), warnings=tuple((str(warning.message), warning.category) for warning in caught))


def _as_sequence(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else (result,)


@functools.cache
def _may_be_tried(op: OpOverload) -> bool:
    """Whether running it has no effect but its result, and dummy values are safe to give it."""
    unfit = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view, torch.Tag.data_dependent_output}
    name = op.overloadpacket.__name__
    return (
        op.namespace == "aten"
        and not op.is_view
        and not unfit.intersection(op.tags)
        and any("Tensor" in str(result.type) for result in op._schema.returns)
        and not any(word in name for word in ("empty", "unsafe", "lift", "lu_", "ldl_", "ctc", "embedding_bag"))
        and not ("backward" in name and ("pool" in name or "rnn" in name))  # they trust their indices and workspace
    )


def _is_plainly_safe(op: OpOverload, layouts: list[_Layout]) -> bool:
    return (
        torch.Tag.pointwise in op.tags
        and len({layout.dtype for layout in layouts}) == 1
        and layouts[0].dtype in (torch.float32, torch.float64)
        and "bitwise" not in op.__name__
        and not op._schema.is_mutable
        and all(list(layout.strides) == sorted(layout.strides, reverse=True) for layout in layouts)
    )


def _differs_in_strides(real: _Layout, fake: _Layout) -> bool:
    return 0 not in real.shape and any(n > 1 and a != b for n, a, b in zip(real.shape, real.strides, fake.strides))


class RecordingMode(FakeTensorMode):
    """Later stages trace under this mode too, and so get the same strides."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        super().__init__(shape_env=shape_env, allow_fallback_kernels=False, static_shapes=True)
        self.observer: Observer | None = None
        self._is_nested = False

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Run the user's call. PyTorch would log a traceback for each of the user's mistakes, so its log is muted."""
        was_muted, _FAKE_LOG.disabled, self.observer = _FAKE_LOG.disabled, True, observer
        were_paused = pause_saved_tensor_hooks(True)  # the user's hooks must not be handed fakes
        try:
            with self:
                yield
        finally:
            pause_saved_tensor_hooks(were_paused)
            _FAKE_LOG.disabled, self.observer = was_muted, None

    def dispatch(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_nested or not isinstance(func, OpOverload) or _is_metadata_query(func):
            return super().dispatch(func, types, args, kwargs)
        if self.observer:
            self.observer(func, args, kwargs)
        self._is_nested = True
        try:
            if func in _SHAPE_RULES and self.shape_env.backed_var_to_val:
                result = _SHAPE_RULES[func](self, func, *args, **kwargs)
            else:
                result = super().dispatch(func, types, args, kwargs)
            if result is NotImplemented or not _may_be_tried(func):
                return result
            return self._corrected(func, args, kwargs, result)
        except UnsupportedOperatorException:
            if func is aten.fractional_max_pool3d_backward.default:  # no trial: it trusts its indices
                with self:
                    return args[1].new_empty(args[1].shape)
            if (result := self._from_trial(func, args, kwargs)) is None:
                raise
            return result
        finally:
            self._is_nested = False

    def _from_trial(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The results of an operator that has no fake version, for these very sizes; None if data could change them."""
        if not _may_be_tried(op) or torch.Tag.dynamic_output_shape in op.tags or op._schema.is_mutable:
            return None
        trial = _run_trial(
            op, _freeze(args, []), tuple(kwargs), _freeze(tuple(kwargs.values()), []), torch.get_default_dtype()
        )
        if self.observer:
            _report(op, trial, [])
        reals = [real for real in trial.results if real]
        if not reals or len(reals) != len(op._schema.returns):
            return None
        for leaf in pytree.tree_leaves((args, kwargs)):
            for number in leaf.shape if isinstance(leaf, torch.Tensor) else (leaf,):
                specialize(number)
        fakes = tuple(self.like(real.shape, real) for real in reals)
        return fakes if len(fakes) > 1 else fakes[0]

    def _corrected(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        fakes = _as_sequence(result)
        if not all(fake is None or (isinstance(fake, FakeTensor) and fake.layout is torch.strided) for fake in fakes):
            return result
        layouts: list[_Layout] = []
        frozen_args, frozen_kwargs = _freeze(args, layouts), _freeze(tuple(kwargs.values()), layouts)
        predicted = [None if fake is None else _Layout.of(fake) for fake in fakes]
        size = sum(layout.extent for layout in (*layouts, *predicted) if layout)
        if not layouts or size > _MAX_TRIAL_ELEMENTS or _is_plainly_safe(op, layouts):
            return result
        trial = _run_trial(op, frozen_args, tuple(kwargs), frozen_kwargs, torch.get_default_dtype())
        if self.observer:
            _report(op, trial, predicted)
        if op._schema.returns[0].alias_info or len(trial.results) != len(fakes):
            return result
        fixed = [
            self.like(fake.shape, real)
            if real and guess and real.shape == guess.shape and _needs_correcting(real, guess)
            else fake
            for fake, guess, real in zip(fakes, predicted, trial.results)
        ]
        return fixed if isinstance(result, list) else tuple(fixed) if isinstance(result, tuple) else fixed[0]

    def like(self, shape: Sequence[Any], real: _Layout) -> Any:
        """A dense fake whose dimensions lie in memory in the same order as those of `real`."""
        strides: list[Any] = [1] * len(shape)
        extent: Any = 1
        for dim in sorted(reversed(range(len(shape))), key=lambda dim: (real.strides[dim], real.shape[dim] > 1)):
            strides[dim] = extent
            extent = extent * shape[dim] if shape[dim] > 0 else extent
        with self:
            return torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)


def _needs_correcting(real: _Layout, guess: _Layout) -> bool:
    is_dense = real.extent == torch.Size(real.shape).numel()
    return is_dense and (real.dtype != guess.dtype or _differs_in_strides(real, guess))


def _report(op: OpOverload, trial: _Trial, predicted: list[_Layout | None]) -> None:
    if "index_put" in op.__name__ and "shape mismatch" in trial.error:  # with the dummy mask, which selects nothing
        raise Refusal("data_dependent_shape", str(op))
    if trial.error:
        raise Refusal("raises", trial.error)
    # Later results are often scratch space, whose size nothing depends on.
    for real, guess in zip(trial.results[:1], predicted):
        if real and guess and real.shape != guess.shape:
            raise Refusal("unsupported_operator", str(op))
    for message, category in trial.warnings:
        warnings.warn(message, category, stacklevel=1)


@functools.cache
def _is_metadata_query(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    return op.namespace == "prim" or name.startswith("sym_") or name in ("size", "stride", "dim", "is_contiguous")


# PyTorch's fake convolution picks one of its own kernels and guards on the choice (`batch < 16`), and some of its fake
# resamplers take no symbols. These rules take the layout from the present sizes, and guard only what the shape needs.


def _with_example_sizes(mode: RecordingMode, op: OpOverload, args: Sequence[Any]) -> Any:
    def static(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            layout = _Layout.of(value)
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)
        return [static(item) for item in value] if isinstance(value, list | tuple) else example(value)

    with mode:
        return op(*static(args))


def _convolution(mode: RecordingMode, op: OpOverload, *args: Any) -> Any:
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = args
    layout = _Layout.of(_with_example_sizes(mode, op, args))
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    required = [x.shape[1] == (weight.shape[0] if transposed else weight.shape[1] * groups)]
    required += [] if bias is None else [bias.shape[0] == channels]
    required += [weight.shape[0] % groups == 0]
    shape = [x.shape[0], channels]
    for axis, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:])):
        step, gap, more = (int(values[axis % len(values)]) for values in (stride, dilation, extra))
        pad = padding[axis % len(padding)]
        reach = gap * (kernel - 1) + 1
        shape.append((size - 1) * step - 2 * pad + reach + more if transposed else (size + 2 * pad - reach) // step + 1)
        required += [pad >= 0, shape[-1] > 0]
    if not all(required) or tuple(map(example, shape)) != layout.shape:
        raise RuntimeError("the convolution's sizes do not fit")
    return mode.like(shape, layout)


def _convolution_backward(mode: RecordingMode, op: OpOverload, *args: Any) -> Any:
    gradient, x, weight = args[:3]
    results = _with_example_sizes(mode, op, args)
    shapes = (x.shape, weight.shape, gradient.shape[1:2])
    return tuple(None if got is None else mode.like(shape, _Layout.of(got)) for got, shape in zip(results, shapes))


def _resample(mode: RecordingMode, op: OpOverload, *args: Any) -> Any:
    layout = _Layout.of(_with_example_sizes(mode, op, args))
    shape = args[2] if "backward" in op.__name__ else (*args[0].shape[:2], *args[1])
    if not all(size > 0 for size in shape[1:]):
        raise RuntimeError("a size to resample is not positive")
    return mode.like(shape, layout)


_SHAPE_RULES: dict[OpOverload, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    **{getattr(aten, name + end).default: _resample for name in RESAMPLERS.values() for end in ("", "_backward")},
}
