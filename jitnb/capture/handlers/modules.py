"""`nn.Module`, the boundaries of a training step, and the calls by which code asks about the compiler."""

from __future__ import annotations

import builtins
import contextlib
import re
import sys
import typing
import warnings
from collections import OrderedDict, deque
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from jitnb.capture import markers
from jitnb.capture.breaks import Break, Hint, native
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.handlers import attributes, distributed, operands, regions, stand_ins, tensors
from jitnb.capture.handlers.table import DECLINE, handles, handles_each
from jitnb.capture.handlers.world import attributes_of, error
from jitnb.capture.ownership import is_torch_file
from jitnb.capture.tracing.frames import TracedFrame
from jitnb.capture.tracing.storage import Table
from jitnb.capture.tracing.values import Lazy, Object, Traced
from jitnb.recording import guard_kinds as kinds
from jitnb.torch_private import HOOK_TABLES, MEMBER_TABLES, call_module, get_tracing_state, log_api_usage_once

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

NO_HOOKS = "not (" + " or ".join(f"{{0}}['{name}']" for name in HOOK_TABLES) + ")"
NO_GLOBAL_HOOKS = NO_HOOKS.replace("['", "['_global")
_MODULE_GLOBALS = vars(sys.modules[nn.Module.__module__])


@handles(nn.Module.__call__)
def _call_module(t: Tracer, module: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    module = t.resolve(module)
    path = _path_of(t, module)
    distributed.divide_replica(t, module, path)
    if _has_no_hooks(t, module):
        regions.share_repeated_block(t, module, (*args, *kwargs.values()), path)
        result = t.call(attributes.get_attribute(t, module, "forward"), *args, **kwargs)
    else:
        own = attributes_of(t, module)
        if any(t.concrete(t.invoke(bool, own.get(name))) for name in HOOK_TABLES[2:]):
            raise Break("backward_hook")
        distributed.share_sharded_block(t, module, path)
        result = t.call(call_module, module, *args, **kwargs)
    if type(result) is TracedFrame:
        result.is_forward, result.module = True, path
    return result


def _path_of(t: Tracer, module: Object) -> str:
    """For the report, and so unguarded: its name in the outermost running module that holds it, or else its own."""
    for frame in t.frames:
        owner = frame.slots[0].real if type(frame.slots[0]) in (Lazy, Object) else None
        if issubclass(type(owner), nn.Module) and (path := _path_in(t, owner, frame.module, module.real)) is not None:
            return path
    if module.source is None or module.real is None:
        return t.frames[-1].module
    path = re.sub(r"\[(\d+)\]", r".\1", module.source.name)
    return _path_in(t, module.real, path, module.real) or path


def _path_in(t: Tracer, owner: Traced, prefix: str, module: object) -> str | None:
    """The walk goes breadth first, and no further than it must: a deep model is traced once between each two layers."""
    paths, pending = t.memo.setdefault((_path_in, id(owner), prefix), ({}, deque([(prefix, owner)])))
    while pending and id(module) not in paths:
        path, each = pending.popleft()
        if id(each) not in paths and each is not None:
            paths[id(each)], t.module_classes[path] = path, type(each).__name__
            members = object.__getattribute__(each, "__dict__").get("_modules")
            if type(members) in (dict, OrderedDict):
                pending += [(f"{path}.{name}".lstrip("."), member) for name, member in members.items()]
    return paths.get(id(module))


def _has_no_hooks(t: Tracer, module: Object) -> bool:
    """One guard for all four kinds of hook, since this is asked of every module on every call."""
    own, checklist = attributes_of(t, module), t.outside.checklist
    if any(_MODULE_GLOBALS["_global" + name] for name in HOOK_TABLES):
        return False
    everywhere, show = (checklist.constant(_MODULE_GLOBALS, "every module"),), lambda _: "a hook"
    checklist.guard(kinds.ABSENCE, NO_GLOBAL_HOOKS, everywhere, "has no hooks", "no hook", show=show)
    if own.source is None or any(name in own.entries for name in HOOK_TABLES):
        return not any(own.get(name) is EMPTY or t.resolve(own.get(name)).table.all() for name in HOOK_TABLES)
    if not all(name in own.real for name in HOOK_TABLES):
        raise Break("raises")
    if any(own.real[name] for name in HOOK_TABLES):
        return False
    checklist.guard(kinds.ABSENCE, NO_HOOKS, (own.source,), "has no hooks", "no hook", show=show, is_routine=True)
    return True


@handles(nn.Module.__getattr__)
def _find_member(t: Tracer, module: Traced, name: Traced) -> Any:
    module, name = t.resolve(module), t.concrete(name)
    own = attributes_of(t, module)
    if own.source and not own.writes:
        # `nn.Module` keeps a name in one table only, so the others need no guard.
        for table in MEMBER_TABLES:
            if name in own.real.get(table, ()) and (found := members_of(t, own, table).get(name)) is not EMPTY:
                return found
    for table in MEMBER_TABLES:
        if own.get(table) is not EMPTY and (found := members_of(t, own, table).get(name)) is not EMPTY:
            return found
    raise error(t, AttributeError, f"{module.kind.__name__!r} object has no attribute {name!r}")


def members_of(t: Tracer, own: Table, name: str) -> Table:
    members = own.get(name)
    if type(members) is Lazy and type(members.real) is dict:
        return t.outside.namespace(members.real, members.source, "")
    members = t.resolve(members)
    if not isinstance(members.content, Table):
        raise native("looks into a module whose tables of members are not dictionaries")
    return members.table


# --- calls that always run natively

_NATIVE = {
    print: "print",
    markers.graph_break: "requested",
    "torch._dynamo.decorators.graph_break": "requested",
    torch.autograd.backward: "backward",
    torch.Tensor.register_hook: "backward_hook",
    torch.Tensor.register_post_accumulate_grad_hook: "backward_hook",
    "torch.utils.data.dataloader.DataLoader.__iter__": "outside_iterator",
    "torch.nn.utils.clip_grad._no_grad.<locals>._no_grad_wrapper": "optimizer",  # `clip_grad_norm_` and its like
    stand_ins.step: "optimizer",
    "torch.optim.optimizer.Optimizer.profile_hook_step.<locals>.wrapper": "optimizer",
}


@handles_each(*_NATIVE)
def _break(t: Tracer, callee: object, /, *args: Traced, **kwargs: Traced) -> None:
    raise Break(_NATIVE[callee])


@handles(warnings.warn)
def _warn(t: Tracer, /, *args: Traced, **kwargs: Traced) -> None:
    raise native("shows a warning")


@handles(nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook, RemovableHandle.remove)
def _change_hooks(t: Tracer, /, *args: Traced, **kwargs: Traced) -> None:
    """Each hook has a serial number, which a graph would be tied to."""
    raise native("adds or removes a hook")


@handles(vars(builtins)["__build_class__"])
def _build_class(t: Tracer, /, *args: Traced, **kwargs: Traced) -> None:
    raise native("makes a class", Hint.DEFINE_OUTSIDE, "the class statement")


@handles(torch.autograd.grad)
def _differentiate(t: Tracer, /, *args: Traced, **kwargs: Traced) -> Any:
    """It is part of the graph where `recording/gradients.py` allows, and otherwise a boundary."""
    creates_graph = t.concrete(args[4] if len(args) > 4 else kwargs.get("create_graph")) is True
    if creates_graph or t.options.memory_budget == 1:  # only a backward graph of its own can keep to a budget
        with contextlib.suppress(Break):
            if (result := tensors.record(t, torch.autograd.grad, args, kwargs)) is not DECLINE:
                if not creates_graph and torch.autograd.grad not in t.memo:
                    t.memo[torch.autograd.grad] = True
                    operands.undo_if(t, t.recorder.shows_freed_history, Break("backward"))
                return result
    raise Break("backward")


@handles(torch.profiler.record_function.__enter__, torch.profiler.record_function.__exit__)
def _skip_profiler_range(t: Tracer, scope: Traced, *exception: Traced) -> Any:
    """Kernels are fused across such a range, so it has nothing to measure."""
    return None if exception else scope


# --- questions with a fixed answer

_ANSWERS = {
    torch.jit.is_scripting: False,
    torch.jit.is_tracing: False,
    torch.compiler.is_exporting: False,
    "torch._jit_internal.is_scripting": False,
    get_tracing_state: None,
    log_api_usage_once: None,
    # torch.compile, once used, adds a call of this to Module.__init__. Later releases rename its class.
    **dict.fromkeys(f"torch._dynamo.mutation_guard.{prefix}GenerationTracker.tag" for prefix in ("", "_")),
}


@handles_each(*_ANSWERS)
def _answer(t: Tracer, callee: object, *args: Traced) -> bool | None:
    return _ANSWERS[callee]


@handles(torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, "torch._dynamo.external_utils.is_compiling")
def _is_compiling(t: Tracer) -> bool:
    """True, so that libraries take their traceable paths. torch's own layers are told no: theirs change results."""
    t.has_asked_if_compiled |= t.frames[-1].is_users
    return not is_torch_file(t.frames[-1].decoded.code.co_filename)


@handles(typing.cast, torch.jit.annotate)
def _cast(t: Tracer, annotation: Traced, value: Traced) -> Any:
    return value


@handles("torch._compile._disable_dynamo.<locals>.inner")
def _call_past_torchs_mark(t: Tracer, marked: Object, /, *args: Traced, **kwargs: Traced) -> Any:
    wrapped = attributes_of(t, marked).get("__wrapped__")
    return DECLINE if wrapped is EMPTY else t.call(wrapped, *args, **kwargs)


# --- torch's own layers, where they do something that no graph can hold


@handles("torch.nn.modules.transformer._detect_is_causal_mask")
def _detect_is_causal_mask(t: Tracer, mask: Traced, is_causal: Traced = None, size: Traced = None) -> bool:
    """torch reads the mask to find out whether it may be left out. Applying it gives the same result."""
    return t.resolve(is_causal) is True


@handles("torch.nn.modules.lazy.LazyModuleMixin._infer_parameters")
def _infer_parameters(t: Tracer, /, *args: Traced, **kwargs: Traced) -> None:
    for frame in t.frames[-2:]:  # the module's `__call__` goes on to its `forward`, which is to be traced
        frame.is_forward = True
    raise Break("lazy_module")
