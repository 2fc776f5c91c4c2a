"""Code that changes how autograd treats a stretch of the program: `autograd.Function` and `checkpoint`.

Both run Python during the backward pass, which a graph would freeze. So each is traced only if the trace shows that
running it again would change nothing and see nothing new. Otherwise it is called natively.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import once_differentiable

from jitnb.ambient import has_dual_level
from jitnb.capture.breaks import KINDS, Break, Hint, RegionBreak
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.bytecode.machine import Raised
from jitnb.capture.handlers import attributes, tensors
from jitnb.capture.handlers.operands import refusals_as_breaks
from jitnb.capture.handlers.table import Args, handles
from jitnb.capture.handlers.world import attributes_of, code_of, real_class
from jitnb.capture.ownership import is_library_file
from jitnb.capture.tracing import storage
from jitnb.capture.tracing.values import Lazy, Object, Traced, is_tensor
from jitnb.recording import TracedFunction
from jitnb.torch_private import last_node, set_grad_enabled

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, staticmethod, classmethod, property)


class Context:
    """Stands in for the `ctx` of a custom function. It is interpreted like the user's own code."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()
        self.dirty_tensors: tuple[Any, ...] = ()
        self.materialize_grads = True

    def save_for_backward(self, *saved: object) -> None:
        self.saved_tensors = saved

    def save_for_forward(self, *saved: object) -> None:
        """Only forward-mode differentiation reads these, and nothing is traced under it."""

    def mark_non_differentiable(self, *results: object) -> None:
        self.non_differentiable = results

    def mark_dirty(self, *written: object) -> None:
        self.dirty_tensors = written

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value


@dataclass
class _Untraceable(Exception):
    why: str  # finishes the sentence "... runs in Python because it"
    hint: str = ""


@contextmanager
def _or_natively(t: Tracer, kind: str, name: str) -> Iterator[None]:
    if t.recorder.is_transformed:
        raise Break(kind, name, "is called under a torch.func transform")
    try:
        with refusals_as_breaks():
            yield
    except _Untraceable as problem:
        raise Break(kind, name, problem.why, problem.hint) from None
    except Raised:
        raise Break(kind, name, "raises an exception") from None
    except RegionBreak:  # the region's body is then this whole call
        raise
    except Break as cause:
        if cause.kind == "custom_operator":  # a boundary, with all that is around it
            raise
        cause.subject = cause.subject or "a call in it"
        hint = "" if KINDS[cause.kind].is_boundary else cause.hint
        raise Break(kind, name, cause.why or f"has a break inside: {cause.reason}", hint) from None


def _is_grad_enabled(t: Tracer) -> bool:
    return tensors.record(t, torch.is_grad_enabled, (), {})


_APPLY = vars(torch.autograd.Function)["apply"]  # a classmethod; in later releases, one written in C
_ONCE_DIFFERENTIABLE = once_differentiable(print).__code__


@handles(getattr(_APPLY, "__func__", _APPLY))
def _apply(t: Tracer, cls: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    cls = t.resolve(cls)
    with _or_natively(t, "custom_function", f"{real_class(cls).__name__}.apply"):
        if kwargs:
            raise _Untraceable("is passed keyword arguments", Hint.PLAIN_FUNCTION)
        if has_dual_level():
            raise _Untraceable("is applied where tensors may have tangents")
        args = tuple(map(t.resolve, args))
        if any(type(each) is Object and issubclass(each.kind, torch.Tensor) for each in args):
            raise Break("unsupported_tensor")
        needs_grad = tuple(is_tensor(each) and each.requires_grad for each in args)
        was_enabled = _is_grad_enabled(t)
        if any(needs_grad) and was_enabled:
            if t.outside.on_read:  # its own backward may apply the first function again, and so on without end
                raise _Untraceable("is applied in the backward pass of another")
            return _apply_with_history(t, cls, args, needs_grad)
        tensors.record(t, set_grad_enabled, (False,), {})
        result, _ = _forward(t, cls, args, needs_grad)
        tensors.record(t, set_grad_enabled, (was_enabled,), {})

        def finish(value: Traced) -> Any:
            is_old = is_tensor(value) and (any(value is each for each in args) or (was_enabled and value.requires_grad))
            return tensors.record(t, torch.Tensor.detach, (value,), {}) if is_old else value

        return tuple(map(finish, result)) if type(result) is tuple else finish(result)


def _forward(t: Tracer, cls: Traced, args: Args, needs_grad: tuple[bool, ...]) -> tuple[Any, Object]:
    context = t.invoke(Context, needs_grad)
    forward, set_up = (t.resolve(attributes.get_attribute(t, cls, name)) for name in ("forward", "setup_context"))
    if set_up is torch.autograd.Function.setup_context:
        result = t.invoke(forward, context, *args)
    else:
        if getattr(getattr(forward, "real", forward), "__defaults__", None) and (
            code_of(t, forward).co_argcount != len(args)
        ):
            raise _Untraceable("leaves an argument to its default", Hint.PLAIN_FUNCTION)
        result = t.invoke(forward, *args)
        t.invoke(set_up, context, args, result)
    if attributes_of(t, context).get("dirty_tensors"):
        raise _Untraceable("writes to its arguments", Hint.PLAIN_FUNCTION)
    result = t.resolve(result)
    return tuple(map(t.resolve, result)) if type(result) is tuple else result, context


def _apply_with_history(t: Tracer, cls: Traced, args: Args, needs_grad: tuple[bool, ...]) -> Any:
    with t.watching_effects() as has_effects:
        region = t.recorder.region()
        with t.recorder.function_body(is_backward=False):
            result, context = _forward(t, cls, args, needs_grad)
        results = result if type(result) is tuple else (result,)
        if any(type(each) is Object and issubclass(each.kind, (torch.Tensor, tuple)) for each in results):
            raise _Untraceable("returns an object of a class of its own", Hint.PLAIN_FUNCTION)
        if not all(map(is_tensor, results)) and any(type(each) in (Object, tuple) for each in results):
            raise _Untraceable("returns a container", Hint.PLAIN_FUNCTION)
        state = dict(attributes_of(t, context).all())
        outputs = list(filter(is_tensor, results))
        if len(outputs) > 1 and not t.concrete(state["materialize_grads"]):
            raise _Untraceable("asks to be told of missing gradients", Hint.MATERIALIZE)
        method = t.resolve(attributes.get_attribute(t, cls, "backward"))
        is_once = getattr(getattr(method, "real", method), "__code__", None) is _ONCE_DIFFERENTIABLE
        uses = t.recorder.grad_mode_uses
        backward, kept = _trace_backward(t, method, context, args, results, with_grad=False)
        backward_with_grad = None
        if t.recorder.grad_mode_uses > uses and not is_once:  # under `create_graph=True` it would take another course
            backward_with_grad, more = _trace_backward(t, method, context, args, results, with_grad=True)
            kept += more
        if has_effects():
            raise _Untraceable("has side effects")
    forward, outer = region.cut([*outputs, *kept])
    saved, marked = ({id(t.resolve(each)) for each in state[name]} for name in ("saved_tensors", "non_differentiable"))
    function = TracedFunction(
        real_class(cls).__name__,
        forward,
        backward,
        backward_with_grad,
        is_once_differentiable=is_once,
        results=len(outputs),
        is_saved=tuple(id(each) in saved for each in kept),
        non_differentiable=tuple(index for index, each in enumerate(outputs) if id(each) in marked),
    )
    applied = iter(t.recorder.call(function.as_callable(), [tuple(outer), *filter(is_tensor, args)], {}, t.origin))
    results = tuple(next(applied) if is_tensor(each) else each for each in results)
    return results if type(result) is tuple else results[0]


def _trace_backward(
    t: Tracer,
    backward: Traced,
    context: Object,
    args: Args,
    results: Args,
    *,
    with_grad: bool,
) -> tuple[torch.fx.GraphModule, list[Any]]:
    """The graph of `backward`, and the values from the forward pass that it reads."""
    region = t.recorder.region()
    seeds = [
        region.add_parameter(each, "gradient", with_grad and (each.is_floating_point() or each.is_complex()))
        if is_tensor(each)
        else None
        for each in results
    ]
    with t.recorder.function_body(is_backward=True, with_grad=with_grad), _reading_no_state(t):
        returned = t.resolve(t.invoke(backward, context, *seeds))
    if region.writes_outside or region.draws_random:
        raise _Untraceable("writes to a tensor or draws random numbers in the backward pass")
    gradients = [t.resolve(each) for each in (returned if type(returned) is tuple else (returned,))]
    while len(gradients) > len(args) and gradients[-1] is None:
        gradients.pop()
    if len(gradients) != len(args) or not all(map(_fits, gradients, args)):
        raise _Untraceable("returns gradients that do not match its arguments")
    return region.cut([gradient for gradient, argument in zip(gradients, args) if is_tensor(argument)])


def _fits(gradient: Traced, argument: Traced) -> bool:
    """Autograd sums a gradient down to its argument's shape."""
    if gradient is None:
        return True
    if not (is_tensor(gradient) and is_tensor(argument)):
        return False
    pairs = zip(reversed(argument.shape), reversed(gradient.shape))
    return not argument.requires_grad or (gradient.dim() >= argument.dim() and all(a == g or a == 1 for a, g in pairs))


@contextmanager
def _reading_no_state(t: Tracer) -> Iterator[None]:
    """Guards run before the forward pass, so they cannot vouch for data that the backward pass reads."""

    def check(table: storage.Table, key: object) -> None:
        entry = table.entries.get(key, EMPTY)
        kind = type(entry.real) if type(entry) is Lazy else getattr(entry, "kind", type(entry))
        if entry is not EMPTY and not issubclass(kind, _CODE) and not _is_settled(t, table):
            name = entry.source.name if type(entry) is Lazy else key
            raise _Untraceable(f"reads {name} in the backward pass, by when that may have changed")

    earlier, t.outside.on_read = t.outside.on_read, check
    try:
        yield
    finally:
        t.outside.on_read = earlier


def _is_settled(t: Tracer, table: storage.Table) -> bool:
    """Whether a table holds a function's own parts, or a library's constants."""
    if table.access in (storage.FUNCTION, storage.CELL):
        return table.access is storage.FUNCTION or not t.frames[-1].is_users
    file = table.real.get("__file__") if type(table.real) is dict else None
    return is_library_file(file) if isinstance(file, str) else bool(table.source and table.source.is_routine)


@handles("torch.utils.checkpoint.checkpoint")
def _checkpoint(t: Tracer, function: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    """The function is inlined, and the partitioner is asked to recompute it."""
    options = {name: t.concrete(kwargs.pop(name)) for name in _CHECKPOINT_OPTIONS if name in kwargs}
    with _or_natively(t, "checkpoint", "checkpoint"):
        is_reentrant = options.get("use_reentrant")
        if is_reentrant is None or (is_reentrant and kwargs):
            raise _Untraceable("is not given use_reentrant, or is reentrant with keywords", Hint.NOT_REENTRANT)
        if "context_fn" in options or options.get("debug"):
            raise _Untraceable("is given context_fn or debug", Hint.PLAIN_CHECKPOINT)
        if is_reentrant and not any(is_tensor(each) and each.requires_grad for each in map(t.resolve, args)):
            raise _Untraceable("is reentrant, and no argument requires grad", Hint.NOT_REENTRANT)
        if not _is_grad_enabled(t):
            return t.call(function, *args, **kwargs)
        region = t.recorder.region()
        uses = t.recorder.grad_mode_uses
        with t.watching_effects(allows_undone=True) as has_effects, t.recorder.recomputed():
            result = t.invoke(function, *args, **kwargs)
            if has_effects() or region.writes_outside:
                raise _Untraceable("has side effects, which eager repeats in the backward pass")
        if is_reentrant:
            if t.recorder.grad_mode_uses > uses:
                raise _Untraceable("is reentrant, and so has another grad mode when it runs again", Hint.NOT_REENTRANT)
            _check_reentrant_result(t, result, args)
        if region.draws_random and not options.get("preserve_rng_state", True):
            raise _Untraceable("draws new random numbers in the backward pass", Hint.PLAIN_CHECKPOINT)
        return result


def _check_reentrant_result(t: Tracer, result: Traced, args: Args) -> None:
    """It is a custom function's: each tensor at the top level gets a new history, and none inside a container does."""
    result = t.resolve(result)
    for each in map(t.resolve, result if type(result) is tuple else (result,)):
        if type(each) in (Object, tuple):
            raise _Untraceable("is reentrant, and returns a container", Hint.NOT_REENTRANT)
        if not (is_tensor(each) and (each.is_floating_point() or each.is_complex())):
            continue
        if last_node(each) is None or t.recorder.key_of(each) is not None or any(each is t.resolve(a) for a in args):
            raise _Untraceable(
                "is reentrant, and returns an argument or a tensor that has no history", Hint.NOT_REENTRANT
            )


_CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")
