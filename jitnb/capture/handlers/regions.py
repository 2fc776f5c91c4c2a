"""Which calls go to a region's shared code, and not into the caller's graph: marked ones, and large repeated blocks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture import limits
from jitnb.capture.breaks import RegionBreak
from jitnb.capture.handlers.table import DECLINE, Args, handles
from jitnb.capture.handlers.world import closure_of
from jitnb.capture.markers import RegionSettings
from jitnb.capture.tracing.values import Lazy, Object, Traced
from jitnb.journal.units import INLINED, RegionRecord
from jitnb.recording import guard_kinds as kinds
from jitnb.recording.symbols import example

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


def leave_for_region(t: Tracer, name: str, settings: RegionSettings, path: str) -> None:
    """If this returns, the call is inlined."""
    loops = [loop for frame in t.frames for _, loop in frame.open_loops() if loop.is_over_layers]
    laps = tuple(loop.passes for loop in loops)
    site = t.place, laps, settings.max_reuse_entries  # a call that found no room tries again under another limit
    name = name.rpartition("<locals>.")[2]
    if not t.calls_regions:
        return
    if not t.can_pause:
        if t.is_in_handler:  # or else the region is itself what is being compiled
            reason = f"{INLINED} it is called in a generator, property, checkpoint or autograd.Function"
            t.inlined_regions.append(RegionRecord(name, False, reason, t.origin))
    elif t.lessons.inlined_regions.isdisjoint((site, t.place)):
        is_one_of_many = any(len(loop.layers) >= limits.DEEP_MODEL for loop in loops)
        raise RegionBreak(name, settings, site, is_one_of_many, path)
    elif not all(each.is_finished for each in t.generators):  # a call that found no room has reported that itself
        t.inlined_regions.append(RegionRecord(name, False, f"{INLINED} a generator is half run", t.origin))


@handles("jitnb.capture.markers._marked.<locals>.marked")
def _call_marked(t: Tracer, marked: Object, /, *args: Traced, **kwargs: Traced) -> Any:
    if marked.source:  # one that the traced code has only just marked is inlined
        settings, checklist = marked.real.__jitnb_region__, t.outside.checklist
        sources, show = (marked.source, checklist.constant(settings)), lambda _: "other settings"
        condition, text = "{0}.__jitnb_region__ == {1}", "has the same settings"
        checklist.guard(kinds.CODE, condition, sources, text, "a region", show=show, is_routine=True)
        leave_for_region(t, marked.real.__qualname__, settings, t.frames[-1].module)
        (cell,) = closure_of(t, marked, marked.real.__code__)
        cell.source.name = marked.real.__name__  # what guards call the function inside
    return DECLINE


def share_repeated_block(t: Tracer, module: Object, args: Args, path: str) -> None:
    """Make a region of a module that is one of many alike in a loop, if it is large or the model is deep.

    This only chooses between two ways of getting the same result, so what it looks at needs no guard.
    """
    caller = next(each for each in reversed(t.frames) if each.decoded.code.co_name != "__call__")
    loops = [loop for _, loop in caller.open_loops()]
    wants_one_graph = t.options.fullgraph and not isinstance(t.options.backend, str)  # for a compiler of the user's
    copies = loops[-1].layers.count(module.kind.__name__) if loops else 0
    if wants_one_graph or copies < limits.REPEATED_BLOCKS:
        return
    if module.real is None or hasattr(module.kind.forward, "__jitnb_region__"):  # type: ignore[attr-defined]
        return
    inputs = (each.real if type(each) is Lazy else each for each in args)
    sizes = [example(size) for size in next((e.shape for e in inputs if isinstance(e, torch.Tensor)), ())]
    if len(sizes) > 3 and copies < limits.DEEP_MODEL:  # images would go back to eager's layout at each region's edge
        return
    # Each weight is used once for each place in the input: each token, or each pixel of a batch of images.
    places = math.prod(sizes[:1] + sizes[2:] if len(sizes) > 3 else sizes[:-1])
    weights, name = count_weights(module.real), module.kind.__qualname__.rpartition("<locals>.")[2]
    is_large = (places + limits.MULTIPLICATIONS_PER_READ) * weights >= limits.MULTIPLICATIONS_WORTH_A_REGION
    is_deep = copies >= limits.DEEP_MODEL and len(parameters_of(module.real)) >= limits.TENSORS_OF_A_BLOCK
    if is_large or is_deep:
        # A version for each layer that differs costs what inlining it would, and rounds the same on every call.
        most = min(max(copies, RegionSettings.max_reuse_entries), limits.SEGMENTS_KEPT)
        leave_for_region(t, name, RegionSettings(most), path)


def count_weights(module: torch.nn.Module) -> int:
    return sum(each.numel() for each in parameters_of(module))


def parameters_of(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Those that have a size. The module's own `parameters` may be the user's code, or a dict of settings."""
    return [each for _, each in torch.nn.Module.named_parameters(module) if not torch.nn.parameter.is_lazy(each)]
