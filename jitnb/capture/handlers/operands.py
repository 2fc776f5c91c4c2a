"""Converts traced values to the recorder's operands, calls the recorder, and converts its result back."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture.breaks import Break, Restart, native
from jitnb.capture.handlers import arrays
from jitnb.capture.handlers.table import DECLINE, Args, Keywords
from jitnb.capture.handlers.world import new_dict, new_list
from jitnb.capture.tracing.sources import with_article
from jitnb.capture.tracing.values import Object, Traced, Value, is_tensor
from jitnb.recording import DataSite, Refusal
from jitnb.recording.gradients import shows_leaf
from jitnb.recording.value_reads import CONVERSIONS

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

CHECK_AT_LINE = "the check at line"  # how the message of a graph's assertion starts
_BACKENDS_THAT_FIND_SIZES = ("auto", "cpu", "reference", "eager", "aot_eager")  # others may expect fixed shapes


class NotAnOperand(Break):
    """An operator is given a value that no graph can hold."""

    def __init__(self, value: Value) -> None:
        kind = value.kind if isinstance(value, Object) else object
        self.is_numpy = arrays.is_numpy(value)
        if issubclass(kind, (torch.Tensor, torch.Generator)):
            super().__init__("unsupported_tensor" if issubclass(kind, torch.Tensor) else "generator")
        else:
            what = with_article(kind) if isinstance(value, Object) else "a method, a view or a generator"
            super().__init__("native_call", why=f"is an operator, and is given {what}")


def _break_for(refusal: Refusal) -> Break:
    if refusal.kind == "native_call":
        return native("uses a function of torch's that has been replaced")
    return Break(refusal.kind)


@contextmanager
def refusals_as_breaks() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise _break_for(refusal) from None


def record(t: Tracer, function: object, args: Args, kwargs: Keywords) -> Any:
    """Apply an operator or a query to plain tensors."""
    try:
        operands = [to_recorder(t, each) for each in args]
        keywords = {name: to_recorder(t, each) for name, each in kwargs.items()}
    except NotAnOperand as problem:
        if not problem.is_numpy:
            raise
        keywords = {name: arrays.as_operand(t, function, each) for name, each in kwargs.items()}
        return record(t, function, arrays.as_operand(t, function, args), keywords)
    try:
        return from_recorder(t, _call(t, function, operands, keywords))
    except Refusal as refusal:
        if refusal.kind == "tensor_value" and getattr(function, "__module__", "") == "torch.nn.functional":
            return DECLINE  # it may only be checking its arguments, which the graph can do
        if refusal.kind == "native_call" and type(function) is types.FunctionType:
            return DECLINE  # it calls something that the user has patched in
        raise _break_for(refusal) from None


def _call(t: Tracer, function: object, operands: list[object], keywords: dict[str, object]) -> object:
    try:
        return t.recorder.call(function, operands, keywords, t.origin)
    except Refusal as refusal:
        if refusal.kind == "new_leaf" and (function is torch.Tensor.requires_grad_ or keywords.get("requires_grad")):
            return _make_leaf(t, function, operands, keywords)
        is_number = refusal.kind == "tensor_value" and function in CONVERSIONS and len(operands) == 1
        site = (is_number or refusal.kind == "data_dependent_shape") and _site_for_data(t)
        if not site:
            raise
    return t.recorder.call_on_data(function, operands, keywords, t.origin, site)


def _make_leaf(t: Tracer, function: object, operands: list[Any], keywords: dict[str, object]) -> object:
    """`x.requires_grad_()`, or a call such as `torch.zeros(3, requires_grad=True)`."""
    if function is torch.Tensor.requires_grad_:
        leaf = operands[0]
    elif function is torch.asarray or "out" in keywords:  # these may give a tensor that exists already
        raise Break("new_leaf")
    else:
        others = {name: each for name, each in keywords.items() if name != "requires_grad"}
        if keywords["requires_grad"] is not True or not is_tensor(leaf := _call(t, function, operands, others)):
            raise Break("new_leaf")
    t.recorder.make_leaf(leaf, t.origin)
    undo_if(t, lambda results: shows_leaf(results, leaf), Break("new_leaf"))
    return leaf


def undo_if(t: Tracer, is_shown: Callable[[Sequence[Any]], bool], cause: Break) -> None:
    """Make the present step a break after all, if the graph's results turn out to show what must stay inside it."""
    step = t.step

    def check(results: Sequence[Any]) -> None:
        if is_shown(results):
            raise Restart(step, cause)

    t.recorder.before_finish.append(check)


def _site_for_data(t: Tracer) -> DataSite | None:
    """Where the graph may find a size or number in a tensor's data, unless this call has to be a break."""
    failure = f"{CHECK_AT_LINE} {t.origin.line} has failed"
    can_compile = t.options.dynamic is not False and t.options.backend in _BACKENDS_THAT_FIND_SIZES
    has_failed = failure in t.lessons.failed_checks or t.place in t.lessons.data_breaks
    return DataSite(t.place, failure) if can_compile and not has_failed and not t.is_in_handler else None


def to_recorder(t: Tracer, value: Traced) -> Any:
    value = t.outside.operand(value)
    if type(value) is tuple:
        return tuple([to_recorder(t, each) for each in value])
    if type(value) is slice:
        return slice(*to_recorder(t, (value.start, value.stop, value.step)))
    if type(value) is Object:
        if value.kind is list:
            return [to_recorder(t, each) for each in value.items.all()]
        if value.kind is dict:
            return {key: to_recorder(t, each) for key, each in value.table.all().items()}
        if issubclass(value.kind, tuple):
            return to_recorder(t, value.content)
    if isinstance(value, Value):
        raise NotAnOperand(value)
    return value


def from_recorder(t: Tracer, result: object) -> Any:
    if type(result) is list:
        return new_list(t, [from_recorder(t, each) for each in result])
    if type(result) is dict:
        return new_dict(t, {key: from_recorder(t, each) for key, each in result.items()})
    return tuple([from_recorder(t, each) for each in result]) if type(result) is tuple else result
