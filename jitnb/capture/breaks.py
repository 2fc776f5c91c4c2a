"""Every kind of graph break, in one table: its stable name, a plain reason, and a rewrite that avoids it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jitnb.capture.markers import RegionSettings


@dataclass(frozen=True)
class Kind:
    reason: str  # "{}" stands for the operation
    hint: str
    is_boundary: bool = False  # native by design, and no fault of the user's


KINDS = {
    "print": Kind("printing runs in Python", "Move it out of the compiled code."),
    "tensor_branch": Kind("the branch needs a tensor's value", "Try torch.where."),
    "library_check": Kind(
        "{} branches on a tensor's values inside its library",
        "Turn its checks off if it allows that (validate_args=False), or call it outside the compiled code.",
    ),
    "tensor_value": Kind("{} needs a tensor's value in Python", "Keep it a tensor, and read it after the call."),
    "data_dependent_shape": Kind(
        "the shape of {} depends on a tensor's values", "Keep the shape fixed with a mask and torch.where."
    ),
    "unsupported_operator": Kind(
        "PyTorch cannot work out the shape of {} without running it",
        "Move it out of the compiled code, or give a custom operator a fake implementation.",
    ),
    "unsupported_tensor": Kind(
        "{} takes a tensor that is sparse, nested, quantized or has its own dispatch", "Pass a plain dense tensor."
    ),
    "tensor_identity": Kind("{} concerns a tensor's memory or autograd history", "Do it outside the compiled code."),
    "shared_memory": Kind("{} takes tensors that overlap in a way that no graph can hold", "Clone one of them."),
    "input_metadata": Kind(
        "{} changes the shape or flags of a tensor from outside", "Use the out-of-place form of the operator."
    ),
    "generator": Kind("{} uses a random generator's state", "Seed or draw before the call, and pass the result in."),
    "global_state": Kind("{} reads or changes a global setting", "Do it before the call."),
    "active_mode": Kind(
        "{} runs under a torch mode or a torch.func transform", "Leave the mode before calling the compiled code."
    ),
    "native_call": Kind("{} runs in Python", "Call it outside the compiled code, and pass the result in."),
    "outside_iterator": Kind(
        "{} advances an iterator from outside the graph", "Make it a list before the call, or loop outside."
    ),
    "live_generator": Kind("the generator {} outlives its graph", "Build a list in its place."),
    "unsupported_code": Kind("{}", "Move the tensor code to a function of its own, and compile that."),
    "backward_hook": Kind(
        "{} has Python code to run in the backward pass", "Remove the hook, or keep its module outside compiled code."
    ),
    "custom_function": Kind(
        "{}", "Keep forward and backward free of side effects, and pass all that backward needs through ctx."
    ),
    "checkpoint": Kind("{}", "Pass use_reentrant=False, and keep side effects out of the checkpointed function."),
    "disabled": Kind("{} is marked as not to be compiled", "Remove the mark to compile it."),
    "requested": Kind("a graph break was asked for", "Remove the call to join the graphs."),
    "varying": Kind("{} keeps changing", "Pass it as a tensor, or keep it the same from call to call."),
    "long_loop": Kind("the loop is too long to unroll, so each pass is a graph", "Compile the body of the loop."),
    "limit": Kind("{}", "Compile the body of the loop or recursion, and not the whole of it."),
    # The operation is expected to raise, so this is reported only if it turns out not to.
    "raises": Kind("{} cannot be traced with these operands", "Call it outside the compiled code."),
    "lazy_module": Kind("a lazy module makes its parameters on its first call", "Nothing to change.", is_boundary=True),
    "recurrent": Kind(
        "a recurrent layer over packed sequences, under autocast or on a GPU runs in PyTorch's own kernel",
        "Nothing to change.",
        is_boundary=True,
    ),
    "control_flow": Kind("{} chooses which graph runs next", "Nothing to change.", is_boundary=True),
    "inference_mode": Kind("inference mode is switched between graphs", "Nothing to change.", is_boundary=True),
    "region": Kind("{} is compiled on its own", "Nothing to change.", is_boundary=True),  # never listed as a break
    "distributed": Kind("{} talks to the other processes", "Nothing to change.", is_boundary=True),
    "backward": Kind("{} runs in PyTorch's autograd engine", "Nothing to change.", is_boundary=True),
    "optimizer": Kind("{} runs outside the graph", "Nothing to change.", is_boundary=True),
}


class Break(Exception):
    """The call that is being traced must run natively."""

    def __init__(self, kind: str, subject: str = "") -> None:
        self.kind = kind
        self.subject = subject  # the tracer names the callee if this is empty

    @property
    def reason(self) -> str:
        return KINDS[self.kind].reason.format(self.subject)


class RegionBreak(Break):
    """The call goes to the compiled code of a region, which other calls share."""

    def __init__(self, name: str, settings: RegionSettings, site: Any) -> None:
        super().__init__("region", name)
        self.settings = settings
        self.site = site


class GraphBreakError(RuntimeError):
    """Raised under `fullgraph=True` by code that cannot be captured as one graph."""

    __module__ = "jitnb"
