"""A captured graph in, a differentiable callable out: trace, partition, split, compile, wrap."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from jitnb.autograd import listing, nodes, philox
from jitnb.autograd.footprint import following_sizes
from jitnb.autograd.joint import trace_joint
from jitnb.autograd.partition import choose_saved, find_needs
from jitnb.autograd.peak import eager_peak
from jitnb.autograd.plan import Joint
from jitnb.autograd.replay import Replay
from jitnb.autograd.runtime import StageRunner
from jitnb.autograd.split import Split, split
from jitnb.autograd.wrapper import build_wrapper
from jitnb.compiling import compile_in_progress
from jitnb.errors import Unsupported, is_users
from jitnb.journal.clock import clock_stopped, this_thread
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.quoting import screened
from jitnb.options import Options, is_strict

GraphCompiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Sequence[Any]]]


@dataclass(frozen=True)
class Compilers:
    forward: GraphCompiler
    backward: GraphCompiler
    inference: GraphCompiler  # for a graph that has no backward
    keep_input_writes: bool = False  # whether a graph may end in `copy_` to its inputs
    decompositions: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    # Whether a compiled backward takes its inputs in a list that it empties, and so can free or overwrite them.
    takes_over_saved: bool = False


def compile_with_autograd(
    graph: fx.GraphModule, example_inputs: Sequence[Any], compilers: Compilers, options: Options, record: GraphRecord
) -> Callable[..., Any]:
    with record.timing("autograd"):
        record.listings["captured"] = listing.listing(graph, "captured")
        decompositions = {**(philox.DECOMPOSITIONS if options.rng == "philox" else {}), **compilers.decompositions}
        return compile_joint(trace_joint(graph, example_inputs, decompositions), compilers, options, record)


def compile_joint(joint: Joint, compilers: Compilers, options: Options, record: GraphRecord) -> Callable[..., Any]:
    saved: Collection[fx.Node] = ()
    if joint.stages:
        needs = find_needs(joint, options.memory_budget < 1)
        saved = choose_saved(joint, needs, options.partitioner, options.memory_budget)
        record.eager_saved_bytes = needs.eager_bytes
    parts = split(joint, saved, compilers.keep_input_writes)

    phase = "forward" if joint.stages else "inference"
    about: dict[str, Any] = {"name": record.name, "labels": joint.captured and joint.captured.meta.get("labels")}
    # One block's excess is a small part of a model's peak, and a cut to avoid it would cost time in every layer.
    about["eager_peak"] = None if options.is_one_of_many else eager_peak(joint)
    parts.forward.meta.update(about, phase=phase, **({"joint": joint.graph} if joint.stages else {}))
    for backward in parts.backwards:
        backward.graph.meta.update(about, phase="backward")
    record.listings[phase] = listing.listing(parts.forward, phase)
    if joint.stages:
        record.listings["backward"] = listing.backward_listing(parts.backwards)
        record.saved = listing.saved_tensors(parts.backwards)

    forward = getattr(compilers, phase)(parts.forward, _example_inputs(parts.forward))
    _pass_on_layouts(parts, getattr(forward, "orders", {}))
    if compilers.takes_over_saved:
        _hand_over(parts, getattr(forward, "orders", {}))

    def note_fallback(reason: str) -> None:
        if reason not in record.fallbacks:
            record.fallbacks.append(reason)

    # The engine runs a GPU's backward in a thread of its own, while the caller's waits.
    is_on_gpu = any(getattr(each, "is_cuda", False) for each in _example_inputs(parts.forward))
    waiting = this_thread.clock if is_on_gpu else None

    def compile_backward(graph: fx.GraphModule) -> Callable[[list[Any]], Any]:
        try:
            with clock_stopped(waiting), compile_in_progress():
                compiled = compilers.backward(graph, _example_inputs(graph))
            return compiled if compilers.takes_over_saved else lambda inputs: compiled(*inputs)
        except KeyboardInterrupt as error:  # where it met the compiler means nothing to the user
            raise error.with_traceback(None) from None
        except Exception as error:
            if not isinstance(error, Unsupported):
                if is_strict() or is_users(error):
                    raise
                cause = screened(repr(error))
                warnings.warn(f"jitnb could not compile the backward of {record.name}: {cause}", stacklevel=1)
            note_fallback(f"the backward graph runs uncompiled: {error}")
            return lambda inputs: graph(*inputs)

    replay = Replay(joint, note_fallback) if joint.stages else None
    pairs = zip(joint.stages, parts.backwards)
    runners = [StageRunner(*pair, compile_backward, replay, note_fallback) for pair in pairs if replay]
    run, record.wrapper = build_wrapper(joint, parts, forward, runners, replay)
    return following_sizes(run, joint, needs.eager, about["labels"] or {}, record) if joint.stages else run


def _example_inputs(graph: fx.GraphModule) -> list[Any]:
    return [nodes.value(node) for node in nodes.placeholders(graph.graph)]


def _pass_on_layouts(parts: Split, orders: Mapping[int, Sequence[int]]) -> None:
    """Tell the backward graphs which layouts the compiler chose for the saved tensors."""
    chosen = {parts.outputs[position]: order for position, order in orders.items()}
    for backward in parts.backwards:
        inputs = nodes.placeholders(backward.graph.graph)[len(backward.numbers) :]
        for node, placeholder in zip(backward.saved, inputs):
            if node in chosen:
                placeholder.meta["order"] = chosen[node]


def _hand_over(parts: Split, allocated: Collection[int]) -> None:
    """Tell each backward graph which of its inputs nothing else holds, and whether it may overwrite them.

    It may if the forward program `allocated` that output itself. What a library returns could be shared with anything.
    """
    stages_using = Counter(node for backward in parts.backwards for node in backward.saved)
    hidden = {parts.outputs[position]: position in allocated for position in parts.forward.meta["free_outputs"]}
    for backward in parts.backwards:
        saved = enumerate(backward.saved, start=len(backward.numbers))
        backward.graph.meta["handed_over"] = {i: hidden[n] for i, n in saved if n in hidden and stages_using[n] == 1}
