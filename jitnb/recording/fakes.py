"""The fake tensor mode of one trace. It sees each ATen operator, and corrects the fakes against eager's kernels.

Fake operators skip many of eager's checks (of dtypes above all) and now and then give other strides. So an operator
that is not plainly safe also gets a trial: it is run once for real, on dummy values.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from jitnb.ambient import has_dual_level
from jitnb.deferred import sympy
from jitnb.graphs.tangents import NumberTangents
from jitnb.recording.miniatures import Prediction, has_miniatures, is_in_place, predict
from jitnb.recording.policy import INT64_MAX
from jitnb.recording.refusal import NEEDS_VALUES, Refusal
from jitnb.recording.rewrites import RESAMPLERS
from jitnb.recording.symbols import Scalar, example, expression, identity, specialize
from jitnb.recording.trials import Layout, TrialCall, TrialResult, as_sequence, may_be_tried, try_any_size, try_call
from jitnb.recording.view_rules import VIEW_RULES, parts_of
from jitnb.torch_private import (
    Arguments,
    BelowViewTracking,
    FakeTensor,
    FakeTensorMode,
    Keywords,
    OpOverload,
    ShapeEnv,
    UnsupportedOperatorException,
    add_guard,
    fake_log,
    in_kernel_invocation_manager,
    pause_saved_tensor_hooks,
    pytree,
    schema_of,
    statically_known_true,
)

aten = torch.ops.aten
Observer = Callable[[OpOverload, Sequence[Any], dict[str, Any]], None]  # told of each operator, and may refuse it
_DEVICE_QUERY = torch.ops.prim.device.default
_CPU = torch.device("cpu")


def _is_plainly_safe(op: OpOverload, layouts: list[Layout]) -> bool:
    return (
        torch.Tag.pointwise in op.tags
        and len({layout.dtype for layout in layouts}) == 1
        and layouts[0].dtype in (torch.float32, torch.float64)
        and "bitwise" not in op.__name__
        and not schema_of(op).is_mutable
        and all(map(_is_row_major, layouts))
    )


def _is_row_major(layout: Layout) -> bool:
    if 1 in layout.shape:  # the stride of such a dimension is free, and yet has a say in the result's
        return layout.is_contiguous
    return list(layout.strides) == sorted(layout.strides, reverse=True)


def _holds(dtype: torch.dtype, number: Scalar) -> bool:
    """Whether the dtype can hold a number. For a symbol the answer is guarded."""
    if dtype in (torch.bool, torch.float64, torch.complex128):
        return True
    is_float = dtype.is_floating_point or dtype.is_complex
    limits = torch.finfo(dtype) if is_float else torch.iinfo(dtype)
    if isinstance(number, torch.SymInt):
        return limits.max >= INT64_MAX or bool(int(limits.min) <= number <= int(limits.max))
    if isinstance(number, torch.SymFloat):
        if not limits.min <= example(number) <= limits.max:
            return bool(float(limits.min) <= number <= float(limits.max))
        # Comparing the symbol would add the same guards, after 10 ms of trying to prove them.
        add_guard(number.node.shape_env, sympy.Ge(number.node.expr, float(limits.min), evaluate=False))
        add_guard(number.node.shape_env, sympy.Le(number.node.expr, float(limits.max), evaluate=False))
        return True
    return limits.min <= number <= limits.max or (is_float and not math.isfinite(number))


@functools.cache
def _scalar_parameters(op: OpOverload) -> list[tuple[int, str]]:
    """Eager converts these to the result's dtype, and may raise. The number in `x * 1e40` is a tensor parameter."""
    return [(i, each.name) for i, each in enumerate(schema_of(op).arguments) if "number" in str(each.type)]


class RecordingMode(FakeTensorMode):
    """Later stages trace under this mode too, and so get the same strides."""

    def __init__(self, shape_env: ShapeEnv, guards_overflow: bool = True) -> None:
        super().__init__(shape_env=shape_env, allow_fallback_kernels=False, static_shapes=True)
        self.guards_overflow = guards_overflow  # whether a symbol may be assumed to fit the dtype it is converted to
        self.read_from: dict[sympy.Basic, torch.dtype] = {}  # for the result of `item()`: its tensor's dtype
        self.observer: Observer | None = None
        self.takes_shortcuts = True
        self._over_one: set[Hashable] = set()  # the symbolic sizes that are known to be
        self.example_layouts: dict[TrialCall, list[Layout | None]] = {}  # see `_with_example_sizes`
        self._number_tangents = NumberTangents()
        self._is_nested = False
        self._bug: Exception | None = None

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if func is _DEVICE_QUERY and type(args[0]) is FakeTensor:
            return args[0].device
        return self.dispatch(func, types, args, kwargs)

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Run the user's call. PyTorch would log a traceback for each of the user's mistakes, so its log is muted."""
        was_muted, fake_log.disabled, self.observer = fake_log.disabled, True, observer
        were_paused = pause_saved_tensor_hooks(True)  # the user's hooks must not be handed fakes
        try:
            with self:
                yield
        finally:
            pause_saved_tensor_hooks(were_paused)
            fake_log.disabled, self.observer = was_muted, None
            bug, self._bug = self._bug, None
            if bug:
                raise bug

    def _run_ours(self, function: Callable[..., object], *args: object) -> Any:
        """Keep any error of our own for later, since PyTorch may swallow it or make it look like the user's."""
        try:
            return function(*args)
        except Exception as error:
            if self.observer and not isinstance(error, (Refusal, *NEEDS_VALUES)):
                self._bug = error
            raise

    def dispatch(self, func: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None) -> Any:
        kwargs = kwargs or {}
        if self._is_nested or not isinstance(func, OpOverload) or _is_metadata_query(func):
            return super().dispatch(func, types, args, kwargs)
        if has_dual_level() and (zero := self._number_tangents.real_zero(func, args, kwargs)) is not None:
            return zero
        if func is aten._efficientzerotensor.default:  # a missing tangent, whose own kernels take no fakes
            func = aten.zeros.default
        if self.observer:
            self._run_ours(self.observer, func, args, kwargs)
        # With symbols, PyTorch's cache of fake results costs more than it saves, and gives sizes of its slower kind.
        self.cache_enabled = not self.shape_env.backed_var_to_val
        self._is_nested = True
        try:
            if self.takes_shortcuts and (result := self._run_ours(self._shortcut, func, args, kwargs)) is not None:
                return result
            if func in _SHAPE_RULES and self.shape_env.backed_var_to_val:
                result = _SHAPE_RULES[func](self, func, *args, **kwargs)
            else:
                result = super().dispatch(func, types, args, kwargs)
            if result is NotImplemented or not may_be_tried(func):
                return result
            return self._run_ours(self._corrected, func, args, kwargs, result)
        except UnsupportedOperatorException:
            if func is aten.fractional_max_pool3d_backward.default:  # no trial: it trusts its indices
                with self:
                    return args[1].new_empty(args[1].shape)
            if (result := self._run_ours(self._from_trial, func, args, kwargs)) is None:
                raise
            return result
        finally:
            self._is_nested = False

    def _shortcut(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """The results of a common call, without torch's fake operators. Otherwise None."""
        if not (op in VIEW_RULES or has_miniatures(op)) or not self._are_ordinary((*args, *kwargs.values())):
            return None
        if op in VIEW_RULES:
            return None if kwargs else self._views(op, args[0], args[1:])
        predictions = predict(op, args, kwargs)
        if not predictions or (
            self.observer and predictions[0] and self._overflows(op, args, kwargs, predictions[0].dtype)
        ):
            return None
        if is_in_place(op):
            return args[0]
        fakes = tuple(each and self._new_fake(each) for each in predictions)
        return fakes if len(fakes) > 1 else fakes[0]

    def _views(self, op: OpOverload, x: FakeTensor, arguments: Arguments) -> FakeTensor | list[FakeTensor] | None:
        parts = parts_of(op, x, arguments)
        if not parts or not self._are_ordinary([axis.size for part in parts for axis in part.axes]):
            return None
        views, start = [], x.storage_offset()
        with in_kernel_invocation_manager(self), BelowViewTracking():  # which would make torch import DTensor
            for axes, offset in parts:
                shape, strides = [each.size for each in axes], [each.stride for each in axes]
                views.append(FakeTensor(self, aten.as_strided.default(x, shape, strides, start + offset), _CPU))
        return views if op in (aten.split.Tensor, aten.unbind.int) else views[0]

    def _new_fake(self, like: Prediction) -> FakeTensor:
        with in_kernel_invocation_manager(self), self.shape_env.suppress_guards():
            return FakeTensor(
                self, torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device="meta"), _CPU
            )

    def _are_ordinary(self, values: Sequence[object]) -> bool:
        """Whether each tensor is a plain one on the CPU that has elements, and no symbolic size could be 0 or 1."""
        for x in values:
            if isinstance(x, torch.Tensor):
                is_ours = type(x) is FakeTensor and x.fake_mode is self and x.constant is None and x.fake_device == _CPU
                is_plain = is_ours and x.layout is torch.strided and not (x.is_conj() or x.is_neg() or x.is_quantized)
                if not is_plain or not self._are_ordinary(x.shape) or 0 in map(identity, x.shape):
                    return False
            elif isinstance(x, list | tuple) and not self._are_ordinary(x):
                return False
            elif isinstance(x, torch.SymInt) and type(key := identity(x)) is not int and key not in self._over_one:
                if x.node.hint is None or not statically_known_true(x >= 2):
                    return False
                self._over_one.add(key)
        return True

    def _from_trial(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """Fake results, from a trial, for an operator that has no fake version. None if their sizes depend on data."""
        if not may_be_tried(op) or torch.Tag.dynamic_output_shape in op.tags or schema_of(op).is_mutable:
            return None
        trial = try_call(TrialCall.of(op, args, kwargs))
        if self.observer:
            _report(op, trial, [])
        reals = [real for real in trial.results if real]
        if not reals or len(reals) != len(schema_of(op).returns):
            return None
        for leaf in pytree.tree_leaves((args, kwargs)):
            for number in leaf.shape if isinstance(leaf, torch.Tensor) else (leaf,):
                specialize(number)
        fakes = tuple(self.like(real.shape, real) for real in reals)
        return fakes if len(fakes) > 1 else fakes[0]

    def _corrected(self, op: OpOverload, args: Arguments, kwargs: Keywords, result: FakeTensor) -> Any:
        fakes = as_sequence(result)
        if not all(fake is None or (isinstance(fake, FakeTensor) and fake.layout is torch.strided) for fake in fakes):
            return result
        is_users = self.observer is not None  # and not a later stage's
        overflows = is_users and isinstance(result, FakeTensor) and self._overflows(op, args, kwargs, result.dtype)
        call = TrialCall.of(op, args, kwargs)
        if not overflows and (not call.layouts or _is_plainly_safe(op, call.layouts)):
            return result
        predicted = [None if fake is None else Layout.of(fake) for fake in fakes]
        trial = try_any_size(call, predicted, wants_errors=is_users)
        if is_users:
            _report(op, trial, predicted)
        if schema_of(op).returns[0].alias_info or len(trial.results) != len(fakes):
            return result
        fixed = [
            self.like(fake.shape, real)
            if real and guess and real.shape == guess.shape and _needs_correcting(real, guess)
            else fake
            for fake, guess, real in zip(fakes, predicted, trial.results)
        ]
        return fixed if isinstance(result, list) else tuple(fixed) if isinstance(result, tuple) else fixed[0]

    def _overflows(self, op: OpOverload, args: Arguments, kwargs: Keywords, dtype: torch.dtype) -> bool:
        """Whether a number is too large for the result's dtype. It is then made a constant, for the trial to judge."""
        given = [args[i] if i < len(args) else kwargs.get(name) for i, name in _scalar_parameters(op)]
        kinds = (int, float, torch.SymInt, torch.SymFloat) if self.guards_overflow else (int, float)
        numbers = [number for number in given if type(number) in kinds]
        if self.read_from:
            numbers = [number for number in numbers if self.read_from.get(expression(number)) is not dtype]
        return bool([specialize(number) for number in numbers if not _holds(dtype, number)])

    def like(self, shape: Sequence[int], real: Layout) -> Any:
        """A dense fake whose dimensions lie in memory in the same order as those of `real`."""
        strides = real.strides_for(shape)
        if real.device == _CPU:
            return self._new_fake(Prediction(shape, strides, real.dtype))
        with self:
            return torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)


def _needs_correcting(real: Layout, guess: Layout) -> bool:
    return real.is_dense and (real.dtype != guess.dtype or (real.extent > 0 and real.strides != guess.strides))


def _report(op: OpOverload, trial: TrialResult, predicted: list[Layout | None]) -> None:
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


def _with_example_sizes(mode: RecordingMode, op: OpOverload, args: Arguments) -> list[Any]:
    """The layout of each result."""

    def static(value: object) -> Any:
        if isinstance(value, torch.Tensor):
            layout = Layout.of(value)
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)
        return [static(item) for item in value] if isinstance(value, list | tuple) else example(value)

    if (call := TrialCall.of(op, args, {})) not in mode.example_layouts:
        with mode:
            results = as_sequence(op(*static(args)))
        mode.example_layouts[call] = [None if each is None else Layout.of(each) for each in results]
    return mode.example_layouts[call]


def _convolution(mode: RecordingMode, op: OpOverload, *args: Any) -> Any:
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = args
    (layout,) = _with_example_sizes(mode, op, args)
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
    return tuple(None if got is None else mode.like(shape, got) for got, shape in zip(results, shapes))


def _resample(mode: RecordingMode, op: OpOverload, *args: Any) -> Any:
    (layout,) = _with_example_sizes(mode, op, args)
    shape = args[2] if "backward" in op.__name__ else (*args[0].shape[:2], *args[1])
    if not all(size > 0 for size in shape[1:]):
        raise RuntimeError("a size to resample is not positive")
    return mode.like(shape, layout)


_SHAPE_RULES: dict[OpOverload, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    **{getattr(aten, name + end).default: _resample for name in RESAMPLERS.values() for end in ("", "_backward")},
}
