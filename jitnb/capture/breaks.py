"""Every kind of graph break, in one table: its stable name, a plain reason, and a rewrite that avoids it."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass

from jitnb.capture.markers import RegionSettings


class Hint(enum.StrEnum):
    """Advice for one cause of a break, where that of its kind would be beside the point."""

    LIBRARY = "The cause is inside a library, so nothing need be done. The code around it is still compiled."
    LIBRARY_IN_ONE_GRAPH = "The cause is inside a library, so only code that leaves this call out can be one graph."
    VALIDATION = "Call torch.distributions.Distribution.set_default_validate_args(False) first."
    DEFINE_OUTSIDE = "Move the statement above the compiled code."
    USE_TORCH = "Use tensors and torch's operators in place of NumPy's."
    USE_A_TENSOR = "Keep the items in a tensor."
    REMOVE_CACHE = "Remove the cache from the function, and it is traced like any other."
    REMOVE_PEER = "Remove the call of torch.compile, and jitnb compiles it."
    NOT_REENTRANT = "Pass use_reentrant=False."
    PLAIN_CHECKPOINT = "Leave out context_fn, debug and preserve_rng_state."
    MATERIALIZE = "Remove the call of ctx.set_materialize_grads."
    PLAIN_FUNCTION = "Pass every argument by position, and return new tensors, alone or in a plain tuple."


@dataclass(frozen=True)
class Kind:
    example: str  # for the manual, whose tables are made from this one
    reason: str  # "{}" stands for the operation
    hint: str
    is_boundary: bool = False  # native by design, and no fault of the user's


def _boundary(example: str, reason: str) -> Kind:
    return Kind(example, reason, "Nothing to change.", is_boundary=True)


KINDS = {
    "print": Kind("`print(h.shape)`", "printing runs in Python", "Move it out of the compiled code."),
    "tensor_branch": Kind("`if x.sum() > 0:`", "the branch needs a tensor's value", "Try torch.where."),
    "assertion": Kind(
        "`assert loss.item() < 100`",
        "the check needs a tensor's value in Python",
        "Test a CPU tensor itself, with no item(), and it joins the graph unless it keeps failing.",
    ),
    "library_check": Kind(
        "A solver that tests whether it has converged",
        "{} branches on a tensor's values inside its library",
        Hint.LIBRARY,
    ),
    "tensor_value": Kind(
        "`losses.append(x.item())`, `x.tolist()`",
        "{} needs a tensor's value in Python",
        "Keep it a tensor, and read it after the call.",
    ),
    "data_dependent_shape": Kind(
        "`if len(x[x > 0]):`, `x.nonzero()[:5]`",
        "the shape of {} depends on a tensor's values",
        "Keep the shape fixed with a mask and torch.where.",
    ),
    "unsupported_operator": Kind(
        "An operator that PyTorch has no fake implementation of",
        "PyTorch cannot work out the shape of {} without running it",
        "Move it out of the compiled code. To export a custom operator, give it a fake implementation.",
    ),
    "unsupported_tensor": Kind(
        "A sparse, nested or quantized tensor",
        "{} takes a tensor that is sparse, nested or quantized, or has its own dispatch or `grad_dtype`",
        "Pass a plain dense tensor.",
    ),
    "tensor_identity": Kind(
        "`x.data_ptr()`, `x.retain_grad()`",
        "{} concerns a tensor's memory or autograd history",
        "Do it outside the compiled code.",
    ),
    "shared_memory": Kind(
        "Inputs that overlap in a way that no graph can hold",
        "{} takes tensors that overlap in a way that no graph can hold",
        "Clone one of them.",
    ),
    "input_metadata": Kind(
        "`x.unsqueeze_(0)` on an argument",
        "{} changes the shape or flags of a tensor from outside",
        "Use the out-of-place form of the operator.",
    ),
    "generator": Kind(
        "`torch.manual_seed(0)`, `generator=g`",
        "{} uses a random generator's state",
        "Seed or draw before the call, and pass the result in.",
    ),
    "global_state": Kind(
        "`torch.set_default_dtype(...)`", "{} reads or changes a global setting", "Do it before the call."
    ),
    "active_mode": Kind(
        "An export under a torch function mode or dispatch mode",
        "{} runs under a torch mode or a torch.func transform",
        "Leave the mode before calling the compiled code.",
    ),
    "native_call": Kind(
        "`random.choice(...)`, `time.time()`, a `class` statement",
        "{} runs in Python",
        "Move it out of the compiled code, and pass in any result that is needed.",
    ),
    "outside_iterator": Kind(
        "`for batch in loader:`",
        "{} gets its items in Python",
        "That is as it should be for a data loader or a progress bar. Otherwise pass a list, or loop outside.",
    ),
    "transform": Kind(
        "`torch.func.grad(f)(x)`, where `f` has a break or a side effect; `torch.func.linearize`",
        "a torch.func transform runs uncompiled, with the function that it is given",
        "Keep side effects out of the function, and call what vjp returns in the same compiled code.",
    ),
    "live_generator": Kind(
        "A generator that is returned, or is half run at another break",
        "the generator {} outlives its graph",
        "Build a list in its place.",
    ),
    "unsupported_code": Kind(
        "A function with `async`, `except*`, `eval`, `exec`, `locals()` or `set_trace()`",
        "{}",
        "Move the tensor code to a function of its own, and compile that.",
    ),
    "backward_hook": Kind(
        "`h.register_hook(f)`, or a module with a backward hook",
        "{} has Python code to run in the backward pass",
        "Remove the hook, or keep its module outside compiled code.",
    ),
    "custom_function": Kind(
        "An `autograd.Function` with side effects",
        "{} runs in Python",
        "Keep forward and backward free of side effects, and pass all that backward needs through ctx.",
    ),
    "checkpoint": Kind(
        "A checkpointed function with side effects",
        "{} runs in Python",
        "Keep side effects out of the checkpointed function.",
    ),
    "disabled": Kind(
        "`jitnb.disable`, `torch.compiler.disable`",
        "{} is marked as not to be compiled",
        "Remove the mark to compile it.",
    ),
    "requested": Kind(
        "`jitnb.graph_break()`, `torch._dynamo.graph_break()`",
        "a graph break was asked for",
        "Remove the call to join the graphs.",
    ),
    "varying": Kind(
        "`torch.stack(outs)` on a list that keeps growing, `torch.linspace(0, 1, n)` with ever another `n`",
        "{}",
        "Keep it the same from call to call: pad a sequence, or make a number a tensor.",
    ),
    "long_loop": Kind(
        "A loop too long to unroll",
        "the loop is too long to unroll, so each pass is a graph",
        "That costs little if a pass does much work. Otherwise use fewer passes of larger operators.",
    ),
    "limit": Kind(
        "Another of the [limits](capture.md#limits)",
        "{}",
        "Compile the body of the loop or recursion, and not the whole of it.",
    ),
    # The operation is expected to raise, so this is reported only if it turns out not to.
    "raises": Kind(
        "An operation that failed while tracing and works for real",
        "{} cannot be traced with these operands",
        "Call it outside the compiled code.",
    ),
    "lazy_module": _boundary("The first call of a lazy module", "a lazy module makes its parameters on its first call"),
    "recurrent": _boundary(
        "A recurrent layer over packed sequences, on a GPU, or over a long sequence under autocast",
        "a recurrent layer over packed sequences, under autocast or on a GPU runs in PyTorch's own kernel",
    ),
    "custom_operator": _boundary(
        "An operator defined with `torch.library`, or by an extension", "a custom operator runs between graphs"
    ),
    "control_flow": _boundary("The test of `torch.cond` or `while_loop`", "{} chooses which graph runs next"),
    "new_leaf": _boundary(
        "`x.requires_grad_()`, if `x` comes from outside the graph or outlives it",
        "a tensor starts to require grad between graphs",
    ),
    "inference_mode": _boundary(
        "Entering or leaving `torch.inference_mode`", "inference mode is switched between graphs"
    ),
    "region": _boundary(
        "A call of a [region](regions.md), which the report does not list as a break", "{} is compiled on its own"
    ),
    "distributed": _boundary(
        "A collective such as `all_reduce`, and what DDP and `fully_shard` do before and after a module",
        "{} talks to the other processes",
    ),
    "backward": _boundary(
        "`loss.backward()`, and a `torch.autograd.grad` that cannot join the graph",
        "{} runs in PyTorch's autograd engine",
    ),
    "optimizer": _boundary(
        "`step` and `zero_grad` of an optimizer, scheduler or module; `clip_grad_norm_`; `update_parameters`",
        "{} runs outside the graph",
    ),
}


# At these breaks, the modules that the native call runs are left as they are. At any other they are compiled.
UNWATCHED = frozenset({"disabled", "raises", "backward", "checkpoint", "lazy_module", "recurrent", "print"})


class Break(Exception):
    """The call that is being traced must run natively."""

    def __init__(self, kind: str, subject: str = "", why: str = "", hint: str = "") -> None:
        self.kind = kind
        self.subject = subject  # the tracer names the callee if this is empty
        self.why = why  # finishes the sentence "... runs in Python because it", if the kind does not say enough
        self.hint = hint or KINDS[kind].hint

    @property
    def reason(self) -> str:
        subject = self.subject or "the call"
        return (
            f"{subject} runs in Python because it {self.why}" if self.why else KINDS[self.kind].reason.format(subject)
        )

    def advice(self, needs_one_graph: bool) -> str:
        return str(Hint.LIBRARY_IN_ONE_GRAPH if needs_one_graph and self.hint is Hint.LIBRARY else self.hint)

    def of_outer_call(self) -> Break:
        """The break of a library call that runs natively as a whole, because this one is inside it."""
        if self.kind != "native_call":
            return self
        is_innermost = not self.why.startswith("reaches ")
        return native(f"reaches {self.subject}, which {self.why}" if is_innermost else self.why, self.hint)


def native(why: str, hint: str = "", subject: str = "") -> Break:
    """A break at Python that cannot be traced. `why` finishes the sentence "... runs in Python because it"."""
    return Break("native_call", subject, why, hint)


class RegionBreak(Break):
    """The call goes to the compiled code of a region, which other calls share."""

    def __init__(
        self, name: str, settings: RegionSettings, site: tuple[Hashable, ...], is_one_of_many: bool, module: str
    ) -> None:
        super().__init__("region", name)
        self.settings = settings
        self.site = site
        self.is_one_of_many = is_one_of_many
        self.module = module  # the path of the module that is called, or is running


@dataclass
class Restart(Exception):
    """Trace again, and if `step` is given run that step natively."""

    step: int | None = None
    cause: Break | None = None


class GraphBreakError(RuntimeError):
    """Raised under `fullgraph=True` by code that cannot be captured as one graph."""

    __module__ = "jitnb"
