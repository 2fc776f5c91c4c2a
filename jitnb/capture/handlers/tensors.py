"""The bridge to the recorder: traced values in, calls on fake tensors out."""

from __future__ import annotations

import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture import limits
from jitnb.capture.breaks import Break
from jitnb.capture.bytecode.instructions import EMPTY, Op
from jitnb.capture.handlers import arrays, subclasses
from jitnb.capture.handlers.table import DECLINE
from jitnb.capture.handlers.world import lookup, new_dict, new_list
from jitnb.capture.ownership import is_library_file
from jitnb.capture.tracing.frames import TracedFrame
from jitnb.capture.tracing.sources import describe
from jitnb.capture.tracing.values import Method, Object, Value
from jitnb.recording import Refusal, Site
from jitnb.recording.rules import VIEW_ATTRIBUTES
from jitnb.recording.value_reads import CONVERSIONS

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

CHECK_AT_LINE = "the check at line"  # how the message of a graph's assertion starts
_CLEARED = "its gradient is cleared"  # in the tracer's memo, with the id of an input's fake
_BACKENDS_THAT_FIND_SIZES = ("auto", "cpu", "reference", "eager", "aot_eager")  # others may expect fixed shapes
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


class _NotAnOperand(Exception):
    def __init__(self, value: Any) -> None:
        self.value = value


@contextmanager
def refusals_as_breaks() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Break(refusal.kind) from None


def record(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply an operator or a query. A Python function whose arguments no graph could hold is declined, and inlined."""
    try:
        operands = [_operand(t, each) for each in args]
        keywords = {name: _operand(t, each) for name, each in kwargs.items()}
    except _NotAnOperand as problem:
        if arrays.is_numpy(problem.value):
            keywords = {name: arrays.as_operand(t, function, each) for name, each in kwargs.items()}
            return record(t, function, arrays.as_operand(t, function, args), keywords)
        if type(function) is types.FunctionType:
            return DECLINE
        if (result := subclasses.call(t, function, args, kwargs)) is not DECLINE:
            return result
        raise _break_for(problem.value) from None
    try:
        return _value(t, _call(t, function, operands, keywords))
    except Refusal as refusal:
        if refusal.kind == "tensor_value" and getattr(function, "__module__", "") == "torch.nn.functional":
            return DECLINE  # it may only be checking its arguments, which the graph can do
        if refusal.kind == "native_call" and type(function) is types.FunctionType:
            return DECLINE  # it calls something that the user has patched in
        raise Break(refusal.kind) from None


def _call(t: Tracer, function: object, operands: list[object], keywords: dict[str, object]) -> object:
    try:
        return t.recorder.call(function, operands, keywords, t.origin)
    except Refusal as refusal:
        is_number = refusal.kind == "tensor_value" and function in CONVERSIONS and len(operands) == 1
        site = (is_number or refusal.kind == "data_dependent_shape") and _site_for_data(t)
        if not site:
            raise
    return t.recorder.call_on_data(function, operands, keywords, t.origin, site)


def _site_for_data(t: Tracer) -> Site | None:
    """Where the graph may find a size or number in a tensor's data, unless this call has to be a break."""
    failure = f"{CHECK_AT_LINE} {t.origin.line} has failed"
    can_compile = t.options.dynamic is not False and t.options.backend in _BACKENDS_THAT_FIND_SIZES
    has_failed = t.lessons.failed_checks[failure] >= limits.FAILURES_OF_A_CHECK or t.place in t.lessons.data_breaks
    return Site(t.place, failure) if can_compile and not has_failed and not t.is_in_handler else None


def _break_for(value: Any) -> Break:
    kind = getattr(value, "kind", object)
    if issubclass(kind, torch.Tensor):
        return Break("unsupported_tensor")
    if issubclass(kind, torch.Generator):
        return Break("generator")
    return Break("native_call", f"an operator on {describe(value.real)}" if getattr(value, "source", None) else "")


def _operand(t: Tracer, value: Any) -> Any:
    value = t.outside.operand(value)
    kind = type(value)
    if kind is tuple:
        return tuple([_operand(t, each) for each in value])
    if kind is slice:
        return slice(_operand(t, value.start), _operand(t, value.stop), _operand(t, value.step))
    if kind is Object:
        if value.kind is list:
            return [_operand(t, each) for each in value.items.all()]
        if value.kind is dict:
            return {key: _operand(t, each) for key, each in value.table.all().items()}
        if issubclass(value.kind, tuple):
            return _operand(t, value.content)
    if isinstance(value, Value):
        raise _NotAnOperand(value)
    return value


def _value(t: Tracer, result: Any) -> Any:
    kind = type(result)
    if kind is list:
        return new_list(t, [_value(t, each) for each in result])
    if kind is dict:
        return new_dict(t, {key: _value(t, each) for key, each in result.items()})
    return tuple([_value(t, each) for each in result]) if kind is tuple else result


def test(t: Tracer, tensor: Any) -> bool:
    """A tensor's truth. If all that hangs on it is a `raise`, the graph asserts that there is none.

    A graph that raises is done again in Python, so the user still gets their own exception. That rules out a GPU,
    where a failed assertion is fatal, and a custom function's backward, which runs when it is too late.
    Nor does it pay for a check that keeps failing, since each failure runs the whole segment in Python.
    """
    try:
        return record(t, bool, (tensor,), {})
    except Break as cause:
        if cause.kind != "tensor_value":
            raise
    outcome = _outcome_that_goes_on(t.frames)
    if outcome is None or not tensor.is_cpu or t.outside.on_read or t.concrete(tensor.numel()) != 1:
        raise Break("tensor_branch")
    message = f"{CHECK_AT_LINE} {t.origin.line} has failed"
    if t.lessons.failed_checks[message] >= limits.FAILURES_OF_A_CHECK:
        raise Break("tensor_branch")
    holds = tensor if outcome else record(t, torch.logical_not, (tensor,), {})
    record(t, torch.ops.aten._assert_async.msg, (holds, message), {})
    return outcome


def _outcome_that_goes_on(frames: list[TracedFrame]) -> bool | None:
    """Follow the result of the `bool` that is being called, out of helpers that return it, to a jump that may raise."""
    is_truth = lambda step: step.op is Op.APPLY and step.arg[0] is bool
    for frame in reversed(frames):
        if frame.instruction.op is not Op.CALL and not is_truth(frame.instruction):
            break
        position = frame.position + 1 + is_truth(frame.decoded.instructions[frame.position + 1])
        if frame.decoded.instructions[position].op is not Op.RETURN:
            return frame.decoded.outcome_that_goes_on(position)
    return None


def find_attribute(t: Tracer, tensor: Any, name: str) -> Any:
    cls = t.recorder.type_of(tensor)
    if name == "__class__":
        return cls
    member = next((vars(each)[name] for each in cls.__mro__ if name in vars(each)), EMPTY)
    if type(member) is types.FunctionType and not is_library_file(member.__code__.co_filename):
        return Method(lookup(t, cls, name), tensor)  # the user has added it, and may edit it
    found = t.outside.origin_of(tensor)
    if type(member) in _METHODS and found and name in vars(found[0]):
        member = EMPTY  # this one tensor has its own
    if type(member) in _METHODS:
        t.recorder.patches.assume(cls, name)
        return Method(member, tensor)
    if name in VIEW_ATTRIBUTES and type(t.recorder.patches.assume(cls, name)) is not types.GetSetDescriptorType:
        raise Break("native_call")
    if name == "grad" and (_CLEARED, id(tensor)) in t.memo:
        return None
    if found and name == "grad" and (found[0].is_leaf or found[0].retains_grad):
        return t.outside.read(found[0].grad, "{0}.grad", found[1])
    if member is EMPTY:
        if not found:
            return EMPTY
        namespace = t.outside.checklist.derive("{0}.__dict__", (found[1],), "{0}")
        return t.outside.namespace(vars(found[0]), namespace, "{0}.{key}").get(name)
    with refusals_as_breaks():
        return _value(t, t.recorder.get_attribute(tensor, name, t.origin))


def set_attribute(t: Tracer, tensor: Any, name: str, value: Any) -> None:
    if name == "grad" and t.resolve(value) is None and t.outside.origin_of(tensor):
        t.memo[_CLEARED, id(tensor)] = True
        t.outside.add_effect("{0}.grad = None", tensor)
        return
    if not hasattr(torch.Tensor, name) or name == "grad" or value is EMPTY:
        raise Break("tensor_identity")
    try:
        operand = _operand(t, value)
    except _NotAnOperand:
        raise Break("raises") from None
    with refusals_as_breaks():
        t.recorder.set_attribute(tensor, name, operand, t.origin)
