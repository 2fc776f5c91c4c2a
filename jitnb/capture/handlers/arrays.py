"""NumPy arrays and scalars.

NumPy's own arithmetic stays NumPy's, since its rules of promotion and rounding are not torch's. A call with no side
effect is done by the segment before its graph, like arithmetic on outside numbers, and so breaks nothing. What it
gives is one more outside value; an array that is handed to torch becomes an input of the graph.
"""

from __future__ import annotations

import operator
import types
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from jitnb.capture.breaks import Break, Hint, native
from jitnb.capture.handlers import folding
from jitnb.capture.handlers.table import DECLINE, Args, Callee, Keywords, handles, handles_each
from jitnb.capture.handlers.world import iterate, new_list
from jitnb.capture.tracing.values import SYMBOLS, Object, Traced, is_constant, is_tensor
from jitnb.recording import guard_kinds as kinds
from jitnb.recording.inputs import address_span, intersect
from jitnb.recording.sources import Source

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


_words = str.split

# Pure when given no more than this many positional arguments; the next one is, or may be, `out`.
_REDUCTIONS = _words("sum prod mean std var min max argmin argmax all any cumsum cumprod")
_SHARED = dict.fromkeys(_REDUCTIONS, 2) | {"round": 2, "clip": 3, "dot": 2, "argsort": 2, "repeat": 3, "copy": 1}
_SHARED |= dict.fromkeys(_words("reshape transpose squeeze ravel swapaxes nonzero"), 9)
_FUNCTIONS = _SHARED | dict.fromkeys(_words("concatenate stack outer median sort diff"), 2)
_FUNCTIONS |= dict.fromkeys(
    _words("""array asarray ascontiguousarray arange linspace logspace zeros ones full eye zeros_like ones_like where
    full_like tril triu tile expand_dims flip roll meshgrid hstack vstack isscalar ndim shape size dtype finfo float16
    float32 float64 int32 int64 uint8 bool_"""),
    9,
)
_METHODS = _SHARED | dict.fromkeys(_words("astype flatten item tolist"), 9)
_METHODS |= {
    f"__{prefix}{name}__": 2
    for name in _words("add sub mul truediv floordiv mod pow matmul and or xor")
    for prefix in ("", "r")
}
_METHODS |= {
    f"__{name}__": 2 for name in _words("eq ne lt le gt ge neg pos abs invert bool int float index len getitem")
}

_PURE = {getattr(np, name): most for name, most in _FUNCTIONS.items()}
_CONVERSIONS = (torch.from_numpy, torch.as_tensor, torch.tensor, torch.asarray, torch.Tensor, torch.FloatTensor)
_NUMPY = (np.ndarray, np.generic)


def is_numpy(value: Traced) -> bool:
    return type(value) is Object and issubclass(value.kind, _NUMPY) and value.kind.__module__ == "numpy"


class _Spelling:
    """Arguments as real values for the trace, and as Python source for the segment."""

    def __init__(self, t: Tracer) -> None:
        self.t = t
        self.sources: list[Source] = []

    def spell(self, value: Traced) -> tuple[Any, str]:
        t = self.t
        value = t.resolve(value)
        if type(value) is tuple or (type(value) is Object and value.kind is list):
            parts = [self.spell(each) for each in iterate(t, value)]
            reals, text = [real for real, _ in parts], "".join(f"{text}, " for _, text in parts)
            return (tuple(reals), f"({text})") if type(value) is tuple else (reals, f"[{text}]")
        found = None if is_tensor(value) else t.outside.origin_of(value)
        if found and (type(value) is not Object or value.kind.__module__.partition(".")[0] == "numpy"):
            real, source = found
        elif is_constant(real := t.concrete(value) if type(value) in (*SYMBOLS, slice, torch.Size) else value):
            source = t.outside.checklist.literal(real)
        else:
            raise native("is given something other than arrays, numbers and constants", Hint.USE_TORCH)
        if isinstance(real, np.ndarray) and real.dtype == object:  # its items could run any code
            raise native("is given an array of objects", Hint.USE_TORCH)
        if isinstance(real, np.ndarray):
            _guard_unwritten(t, real, source)
        self.sources.append(source)
        return real, f"{{{len(self.sources) - 1}}}"


def _guard_unwritten(t: Tracer, array: np.ndarray, source: Source) -> None:
    """The call will run ahead of the graph, so it must not read what the graph has written by this point."""
    written = [t.outside.inputs[key] for key in t.recorder.written_inputs]  # type: ignore[index]
    if not written:
        return
    is_shared = shares_memory(array, *(each.real for each in written))
    checklist = t.outside.checklist
    sources = (source, checklist.constant(shares_memory), *(each.source for each in written))
    call = "{1}({0}, " + ", ".join(f"{{{index}}}" for index in range(2, len(sources))) + ")"
    states = ("separate", "shared with a tensor that is written")
    old, show = states[is_shared], lambda _: states[not is_shared]
    name = f"the memory of {source.name}"
    checklist.guard(kinds.IDENTITY, f"{call} is {is_shared}", sources, f"is {old}", old, name=name, show=show)
    if is_shared:
        raise native("reads an array whose memory the graph has written", Hint.USE_TORCH)


def shares_memory(array: np.ndarray, *tensors: torch.Tensor) -> bool:
    first, reaches = array.ctypes.data, [(size - 1) * step for size, step in zip(array.shape, array.strides)]
    span = range(first + sum(min(0, n) for n in reaches), first + sum(max(0, n) for n in reaches) + array.itemsize)
    return any(intersect(span, address_span(tensor.untyped_storage())) for tensor in tensors)


def _compute(t: Tracer, function: Callee, args: Args, kwargs: Keywords) -> Any:
    if "out" in kwargs:
        raise native("writes to an array", Hint.USE_TORCH)
    spelling = _Spelling(t)
    spelling.sources.append(t.outside.checklist.constant(function, function.__name__))
    positional, named = [spelling.spell(each) for each in args], {k: spelling.spell(v) for k, v in kwargs.items()}
    reals, named_reals = [each for each, _ in positional], {name: each for name, (each, _) in named.items()}
    with warnings.catch_warnings(record=True):  # under the user's filters, which may make one an error
        try:
            real = function(*reals, **named_reals)
        except Exception:
            raise Break("raises") from None
    call = (
        "{0}(" + ", ".join([text for _, text in positional] + [f"{k}={text}" for k, (_, text) in named.items()]) + ")"
    )
    # Two equal calls must not be taken for one, since each makes an array of its own.
    t.memo[_compute] = t.memo.get(_compute, 0) + 1
    template = f"({call}, {t.memo[_compute]})[0]" if isinstance(real, (np.ndarray, torch.Tensor, list, tuple)) else call
    return t.outside.read(real, template, *spelling.sources, label=call)


def call(t: Tracer, function: Callee, args: Args, kwargs: Keywords) -> Any:
    """A method of an array or scalar, or a pure builtin such as `math.sqrt` given a scalar; else DECLINE."""
    if not any(is_numpy(t.resolve(each)) for each in args):
        return DECLINE
    is_method = type(function) in (types.MethodDescriptorType, types.WrapperDescriptorType)
    if is_method and is_numpy(t.resolve(args[0])) and len(args) <= _METHODS.get(function.__name__, 0):
        return _compute(t, function, args, kwargs)
    return _compute(t, function, args, kwargs) if folding.is_pure(function) else DECLINE


@handles_each(*_PURE)
def _call_function(t: Tracer, function: Callee, /, *args: Traced, **kwargs: Traced) -> Any:
    if len(args) > (function.nin if isinstance(function, np.ufunc) else _PURE[function]):
        raise native("may write to an array", Hint.USE_TORCH)
    return _compute(t, function, args, kwargs)


@handles(np.ufunc.__call__, type(np.sum).__call__)
def _call_object(t: Tracer, callee: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    """Most of NumPy's functions are instances of a class, so they arrive here as objects."""
    callee = t.resolve(callee)
    function = callee.real
    if function not in _PURE and not (isinstance(function, np.ufunc) and vars(np).get(function.__name__) is function):
        raise native("is not known to be free of side effects", Hint.USE_TORCH)
    t.outside.guard_identity(callee.source, function)
    return _call_function(t, function, *args, **kwargs)


def _holds_numpy(t: Tracer, value: Traced) -> bool:
    value = t.resolve(value)
    if type(value) is tuple or (type(value) is Object and value.kind is list):
        return any(_holds_numpy(t, each) for each in iterate(t, value))
    return is_numpy(value)


@handles_each(*_CONVERSIONS)
def _convert(t: Tracer, function: Callee, /, *args: Traced, **kwargs: Traced) -> Any:
    return _compute(t, function, args, kwargs) if args and _holds_numpy(t, args[0]) else DECLINE


def as_operand(t: Tracer, function: object, value: Traced) -> Any:
    """What a torch operator makes of NumPy arguments: a scalar is a number, and an index array is a tensor."""
    value = t.resolve(value)
    if type(value) is tuple:
        return tuple(as_operand(t, function, each) for each in value)
    if type(value) is slice:
        return slice(*as_operand(t, function, (value.start, value.stop, value.step)))
    if type(value) is Object and value.kind is list:
        return new_list(t, [as_operand(t, function, each) for each in iterate(t, value)])
    if not is_numpy(value):
        return value
    if issubclass(value.kind, (np.integer, np.floating)):
        return _compute(t, float if issubclass(value.kind, np.floating) else int, (value,), {})
    if function in (operator.getitem, torch.Tensor.__getitem__) and value.kind is np.ndarray:
        return _compute(t, torch.as_tensor, (value,), {})
    raise native("mixes a tensor with a NumPy array", Hint.USE_TORCH)
