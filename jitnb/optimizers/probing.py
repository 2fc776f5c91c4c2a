"""Finds the arithmetic of an optimizer's next step for one parameter, by running torch's own Python.

torch's `step` is run for a single stand-in parameter, a *probe*, which computes nothing and notes each operator.
Counters such as `step` are real, so torch works out the bias corrections and takes its branches itself. For SGD with
momentum the result is

    t2.mul_(n0); t2.add_(t1, alpha=1); t0.add_(t2, alpha=n1)        with n0 = 0.9 and n1 = -0.01

Floats are kept apart from the operators, so that one kernel serves whatever a scheduler does.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer

from jitnb.optimizers.formulas import Counter, Formula, FormulaWriter, NotedFloat

T = TypeVar("T")

COUNTERS = frozenset({"step", "mu", "mu_product", "eta"})  # the entries of a state that hold one number

_PURE = ("abs", "add", "addcdiv", "addcmul", "clamp", "div", "lerp", "mul", "neg", "pow", "sign", "sqrt", "sub")
_OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r", "i")]
_ELEMENTWISE = frozenset(
    {
        *_PURE,
        *(f"{name}_" for name in _PURE),
        *_OPERATORS,
        "__neg__",
        "clone",
        "copy_",
        "detach",
        "eq",
        "gt",
        "lt",
        "maximum",
    }
)


class NotElementwise(Exception):
    """The step does something that one loop over a parameter's elements cannot."""


class Slot(NamedTuple):
    """An operand: the parameter, its gradient, a tensor of its state, a float, or the result of an earlier call."""

    kind: str  # "tensor", "number" or "result"
    place: int


class Call(NamedTuple):
    function: Callable[..., object]
    args: tuple[object, ...]  # slots and constants
    kwargs: tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class Arithmetic:
    """Equal for all steps that one kernel can make."""

    buffers: tuple[str, ...]  # the entries of the state that have an element for each of the parameter's
    calls: tuple[Call, ...]

    def __call__(self, *operands: object) -> object:
        """Takes the parameter, its gradient, the buffers and the numbers."""
        first_number = 2 + len(self.buffers)
        values = {"tensor": list(operands[:first_number]), "number": list(operands[first_number:]), "result": []}
        read = lambda each: values[each.kind][each.place] if type(each) is Slot else each
        for function, args, kwargs in self.calls:
            values["result"].append(function(*map(read, args), **{name: read(each) for name, each in kwargs}))
        return operands[0]


class Update(NamedTuple):
    """What the next step does to each parameter of a group that is at one point of its training."""

    arithmetic: Arithmetic
    numbers: Sequence[float]
    counters: Mapping[str, Any]  # as they are after the step
    new_buffers: Mapping[str, float]  # that a first step makes, with what they are filled with


@dataclass
class _Notes:
    tensors: int  # the slots that have been given out
    fills: list[float] = field(default_factory=list)  # of the last of them, which the step itself makes
    calls: list[Call] = field(default_factory=list)
    numbers: list[Any] = field(default_factory=list)

    def add(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> Slot:
        keywords = tuple((name, self._operand(each)) for name, each in kwargs.items())
        self.calls.append(Call(function, tuple(map(self._operand, args)), keywords))
        return Slot("result", len(self.calls) - 1)

    def new_buffer(self, fill: float) -> Slot:
        self.fills.append(fill)
        self.tensors += 1
        return Slot("tensor", self.tensors - 1)

    def _operand(self, value: object) -> object:
        if type(value) is _Probe:
            return value.slot
        if isinstance(value, torch.Tensor) and not value.ndim and value.is_cpu:  # a counter, or a learning rate
            value = value.item()
        if isinstance(value, float | NotedFloat):
            self.numbers.append(value if isinstance(value, NotedFloat) else float(value))
            return Slot("number", len(self.numbers) - 1)
        if value is None or isinstance(value, int | torch.memory_format):
            return value
        raise NotElementwise


class _Probe:
    is_sparse = False

    def __init__(self, notes: _Notes, slot: Slot, like: torch.Tensor | _Probe) -> None:
        self.notes, self.slot = notes, slot
        self.dtype: torch.dtype = like.dtype
        self.device: torch.device = like.device
        self.grad: _Probe | None = None

    def apply(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> _Probe:
        return _Probe(self.notes, self.notes.add(function, args, kwargs), self)

    def __getattr__(self, name: str) -> object:
        raise NotElementwise

    def __bool__(self) -> bool:
        raise NotElementwise

    def __setitem__(self, mask: _Probe, value: float) -> None:
        self.apply(torch.Tensor.masked_fill_, (self, mask, value), {})

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], _types: object, args: Sequence[object], kwargs: dict | None = None
    ) -> object:
        if function is torch.is_complex or function is torch.is_floating_point:
            return function is torch.is_floating_point
        if function.__name__.startswith("_foreach_"):  # on lists of one probe
            operands = [each[0] if isinstance(each, list) else each for each in args]
            return [getattr(operands[0], function.__name__.removeprefix("_foreach_"))(*operands[1:], **kwargs or {})]
        if function is torch.zeros_like or function is torch.full_like:
            like: _Probe = args[0]  # type: ignore[assignment]
            return _Probe(like.notes, like.notes.new_buffer(float(args[1]) if args[1:] else 0.0), like)  # type: ignore[arg-type]
        if function.__name__ not in _ELEMENTWISE or type(args[0]) is not _Probe:
            raise NotElementwise
        return args[0].apply(function, args, kwargs or {})


def _noting(method: Callable[..., object]) -> Callable[..., _Probe]:
    return lambda *args, **kwargs: args[0].apply(method, args, kwargs)


for _name in _ELEMENTWISE & set(dir(torch.Tensor)):
    setattr(_Probe, _name, _noting(getattr(torch.Tensor, _name)))


def altered(original: T, **attributes: object) -> T:
    """An object that shares all but these attributes with `original`. `copy.copy` would drop some of an optimizer's."""
    other = object.__new__(type(original))
    vars(other).update(vars(original), **attributes)
    return other


def arithmetic_of(function: Callable[..., object], like: torch.Tensor) -> tuple[Arithmetic, list[float]] | None:
    """Of a function that takes two tensors and updates the first, with its numbers. None if it is not elementwise."""
    notes = _Notes(2)
    try:
        function(*(_Probe(notes, Slot("tensor", index), like) for index in range(2)))
    except NotElementwise:
        return None
    return Arithmetic((), tuple(notes.calls)), notes.numbers


def formula_for(
    optimizer: Optimizer, group: Mapping[str, object], param: torch.Tensor, state: Mapping[str, object], update: Update
) -> Formula | None:
    """For the numbers of `update` and of later steps like it. None if the step does more to them than arithmetic."""
    writer, names = FormulaWriter(), [name for name in state if name in COUNTERS]
    counters = {name: writer.counter(place, state[name]) for place, name in enumerate(names)}  # type: ignore[arg-type]
    found = next_update(optimizer, writer.settings(group), param, {**state, **counters})
    if not found or found.arithmetic != update.arithmetic or found.new_buffers or list(found.counters) != names:
        return None
    after = list(found.counters.values())
    return writer.finish(found.numbers, after) if all(type(each) is Counter for each in after) else None


def next_update(
    optimizer: Optimizer, group: Mapping[str, object], param: torch.Tensor, state: Mapping[str, Any]
) -> Update | None:
    """None if the step is not elementwise. Nothing is changed."""
    if group.get("foreach") and group.get("nesterov"):  # unlike the probed step, that one writes to the gradients
        return None
    buffers = [name for name in state if name not in COUNTERS]
    notes = _Notes(2 + len(buffers))
    probe, grad, *held = (_Probe(notes, Slot("tensor", index), param) for index in range(notes.tensors))
    probe.grad = grad
    counters = {name: x.clone() if type(x) is torch.Tensor else x for name, x in state.items() if name in COUNTERS}
    stand_in = altered(optimizer, param_groups=[{**group, "params": [probe], "foreach": False}])
    stand_in.state = defaultdict(dict, {probe: counters | dict(zip(buffers, held))})
    try:
        inspect.unwrap(type(optimizer).step)(stand_in)
    except Exception:  # if the state or a setting is at fault, the real step will say so
        return None
    after = stand_in.state[probe]
    names = tuple(name for name in after if name not in COUNTERS)
    for place, name in enumerate(names, 2):
        if type(after[name]) is not _Probe:
            return None
        if after[name].slot.kind == "result" and place == notes.tensors:  # as SGD starts its momentum
            notes.add(torch.Tensor.copy_, (_Probe(notes, notes.new_buffer(0.0), param), after[name]), {})
        elif after[name].slot != Slot("tensor", place):
            return None
    if len(names) + 2 != notes.tensors:
        return None
    counters = {name: each for name, each in after.items() if name in COUNTERS}
    new_buffers = dict(zip(names[len(buffers) :], notes.fills))
    return Update(Arithmetic(names, tuple(notes.calls)), notes.numbers, counters, new_buffers)
