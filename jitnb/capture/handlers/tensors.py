"""Operators on tensors, their truth, and their attributes."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture.breaks import Break, Restart, native
from jitnb.capture.bytecode.instructions import EMPTY, Op
from jitnb.capture.handlers import operands, subclasses
from jitnb.capture.handlers.operands import CHECK_AT_LINE, NotAnOperand, refusals_as_breaks
from jitnb.capture.handlers.table import DECLINE, Args, Callee, Keywords
from jitnb.capture.handlers.world import lookup
from jitnb.capture.ownership import is_library_file
from jitnb.capture.tracing.frames import TracedFrame
from jitnb.capture.tracing.values import Method, Traced
from jitnb.recording.rules import VIEW_ATTRIBUTES
from jitnb.torch_private import FakeTensor

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_CLEARED = "its gradient is cleared"  # in the tracer's memo, with the id of an input's fake
CLEARED_AT = "the step of a zero_grad()"  # in the memo too
HAS_READ_GRAD = "a gradient has been read"
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def record(t: Tracer, function: Callee, args: Args, kwargs: Keywords) -> Any:
    """Apply an operator or a query. A Python function whose arguments no graph could hold is declined, and inlined."""
    try:
        return operands.record(t, function, args, kwargs)
    except NotAnOperand:
        if type(function) is types.FunctionType:
            return DECLINE
        if (result := subclasses.call(t, function, args, kwargs)) is DECLINE:
            raise
        return result


def test(t: Tracer, tensor: FakeTensor) -> bool:
    """A tensor's truth. If it only decides whether to raise, the graph asserts that it does not.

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
    if message in t.lessons.failed_checks:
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


def find_attribute(t: Tracer, tensor: Traced, name: str) -> Any:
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
        raise native("reads an attribute of tensors that has been replaced")
    if name == "grad" and (_CLEARED, id(tensor)) in t.memo:
        return None
    if name == "grad" and CLEARED_AT in t.memo:  # it must have taken place by now
        raise Restart(t.memo[CLEARED_AT], Break("optimizer"))
    if found and name == "grad" and (found[0].is_leaf or found[0].retains_grad):
        t.memo[HAS_READ_GRAD] = True
        return t.outside.read(found[0].grad, "{0}.grad", found[1])
    if member is EMPTY:
        if not found:
            return EMPTY
        namespace = t.outside.checklist.derive("{0}.__dict__", (found[1],), "{0}")
        return t.outside.namespace(vars(found[0]), namespace, "{0}.{key}").get(name)
    with refusals_as_breaks():
        return operands.from_recorder(t, t.recorder.get_attribute(tensor, name, t.origin))


def set_attribute(t: Tracer, tensor: Traced, name: str, value: Traced) -> None:
    if name == "grad" and t.resolve(value) is None and t.outside.origin_of(tensor):
        t.memo[_CLEARED, id(tensor)] = True
        t.outside.add_effect("{0}.grad = None", tensor)
        return
    if name == "requires_grad" and value is not EMPTY and t.resolve(value) is True:
        record(t, torch.Tensor.requires_grad_, (tensor,), {})
        return
    if not hasattr(torch.Tensor, name) or name == "grad" or value is EMPTY:
        raise Break("tensor_identity")
    try:
        operand = operands.to_recorder(t, value)
    except NotAnOperand:
        raise Break("raises") from None
    with refusals_as_breaks():
        t.recorder.set_attribute(tensor, name, operand, t.origin)
