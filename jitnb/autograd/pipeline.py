"""The steps of this stage, in order: trace, partition, split, compile and wrap."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from jitnb.autograd import philox, tuning
from jitnb.autograd.footprint import SavedBytes, eager_peak, following_sizes, saved_bytes, saved_tensors
from jitnb.autograd.joint import trace_joint
from jitnb.autograd.partition import choose_saved, find_needs
from jitnb.autograd.passes import Setbacks
from jitnb.autograd.plan import Decompositions, Joint
from jitnb.autograd.runtime import GraphRuntime, StageRunner
from jitnb.autograd.split import Split, split
from jitnb.autograd.wrapper import build_wrapper
from jitnb.compiling import compile_in_progress
from jitnb.errors import Unsupported, is_users
from jitnb.frame_stack import call_with_room
from jitnb.graphs.contracts import AtenCompiler, AtenGraph, CapturedGraph, CompiledGraph, Contract, DimOrder, Phase
from jitnb.graphs.listing import backward_listing, listing
from jitnb.journal.clock import clock_stopped, this_thread
from jitnb.journal.graphs import GraphRecord, Listing, SavedTensor
from jitnb.journal.quoting import screened
from jitnb.options import Options, is_strict
from jitnb.torch_private import DisableAutocast, outside_modes, rename_node


@dataclass(frozen=True)
class Compilers:
    forward: AtenCompiler
    backward: AtenCompiler
    inference: AtenCompiler  # for a graph that has no backward
    keep_input_writes: bool = False  # whether a graph may end in `copy_` to its inputs
    decompositions: Decompositions = field(default_factory=dict)
    takes_over_saved: bool = False  # whether `backward` honours `Contract.handed_over`


@dataclass(frozen=True)
class Partitioned:
    """All that tracing and partitioning find, as plain data, which the disk cache can keep."""

    joint: Joint
    parts: Split
    eager_peak: int | None
    # For the report.
    listings: dict[str, Listing]
    saved: list[SavedTensor] = field(default_factory=list)
    eager_saved_bytes: int = 0
    saved_bytes: SavedBytes | None = None


class Assembled(NamedTuple):
    run: Callable[..., Any]  # does what the captured graph does
    forward: CompiledGraph  # which `run` calls


def compile_with_autograd(
    captured: CapturedGraph, compilers: Compilers, options: Options, record: GraphRecord
) -> Assembled:
    with record.timing("autograd"):
        list_captured(captured, record)
        return assemble(trace_and_partition(captured, compilers, options), captured, compilers, record)


def compile_joint(
    joint: Joint, captured: CapturedGraph, compilers: Compilers, options: Options, record: GraphRecord
) -> Callable[..., Any]:
    return assemble(_partition(joint, captured, compilers, options), captured, compilers, record).run


def decompositions_for(compilers: Compilers, options: Options) -> Decompositions:
    return {**(philox.DECOMPOSITIONS if options.rng == "philox" else {}), **compilers.decompositions}


def list_captured(captured: CapturedGraph, record: GraphRecord) -> None:
    """First of all, so that the report has this listing even if tracing fails."""
    record.listings["captured"] = listing(captured.module.graph, "captured", captured.labels)


def trace_and_partition(captured: CapturedGraph, compilers: Compilers, options: Options) -> Partitioned:
    joint = trace_joint(captured.module, captured.inputs, decompositions_for(compilers, options))
    return _partition(joint, captured, compilers, options)


def _partition(joint: Joint, captured: CapturedGraph, compilers: Compilers, options: Options) -> Partitioned:
    if is_strict():
        joint.verify()
    labels = captured.labels
    # One block's excess is a small part of a model's peak, and a cut to avoid it would cost time in every layer.
    slack = tuning.SLACK_OF_A_WHOLE_STEP if joint.is_backward_next else 0
    peak = lambda: None if captured.is_repeated else eager_peak(joint.graph) + slack
    if not joint.stages:
        parts = split(joint, (), compilers.keep_input_writes)
        return Partitioned(joint, parts, peak(), {"inference": listing(parts.forward.graph, "inference", labels)})
    needs = find_needs(joint, options.memory_budget < 1)
    chosen = choose_saved(joint, needs, options.partitioner, options.memory_budget)
    parts = split(joint, chosen, compilers.keep_input_writes)
    listings = {
        "forward": listing(parts.forward.graph, "forward", labels),
        "backward": backward_listing([each.graph.graph for each in parts.backwards], labels),
    }
    saved = saved_tensors(parts.backwards, labels)
    return Partitioned(joint, parts, peak(), listings, saved, needs.eager_bytes, saved_bytes(joint, saved, needs.eager))


def compile_checked(compiler: AtenCompiler, graph: AtenGraph) -> CompiledGraph:
    if is_strict():
        graph.verify()
    compiled = compiler(graph)
    if is_strict():
        compiled.verify(graph)
    return compiled


def assemble(
    found: Partitioned,
    captured: CapturedGraph,
    compilers: Compilers,
    record: GraphRecord,
    compile_with: Callable[[AtenCompiler, AtenGraph], CompiledGraph] = compile_checked,
) -> Assembled:
    """Compile the forward graph now and each backward graph when it is first needed, and wrap them."""
    joint, parts, peak = found.joint, found.parts, found.eager_peak
    record.listings.update(found.listings)
    record.saved, record.eager_saved_bytes = found.saved, found.eager_saved_bytes
    listed = [each.graph.graph for each in parts.backwards]
    phase: Phase = "forward" if joint.stages else "inference"
    contract, whole = Contract(parts.free_outputs, eager_peak=peak), joint.graph if joint.stages else None
    graph = AtenGraph(parts.forward, phase, contract, record.name, captured.labels, whole)
    forward = compile_with(compilers.forward if joint.stages else compilers.inference, graph)

    def note_fallback(reason: str) -> None:
        if reason not in record.fallbacks:
            record.fallbacks.append(reason)

    # The engine runs a GPU's backward in a thread of its own, while the caller's waits.
    devices = {each.device.type for each in captured.inputs if isinstance(each, torch.Tensor)}
    waiting = this_thread.clock if "cuda" in devices else None

    @contextmanager
    def timed() -> Iterator[None]:
        with clock_stopped(waiting), record.timing("autograd"):
            yield

    def compile_backward(graph: AtenGraph) -> CompiledGraph:
        """The result takes its inputs in one list, whatever the contract."""
        try:
            with timed(), compile_in_progress(), DisableAutocast(), torch.no_grad():
                compiled = call_with_room(compile_with, compilers.backward, graph)
            if compilers.takes_over_saved:
                return compiled
        except KeyboardInterrupt as error:  # where it met the compiler means nothing to the user
            raise error.with_traceback(None) from None
        except Exception as error:
            if not isinstance(error, Unsupported):
                if is_strict() or is_users(error):
                    raise
                cause = screened(repr(error))
                warnings.warn(f"jitnb could not compile the backward of {record.name}: {cause}", stacklevel=1)
            note_fallback(f"the backward graph runs uncompiled: {error}")
            compiled = CompiledGraph(graph.module)
        return CompiledGraph(lambda inputs: compiled.run(*inputs))

    def compile_pass(module: fx.GraphModule, orders: dict[int, DimOrder]) -> CompiledGraph:
        for node in module.graph.nodes:  # reports find the nodes of all backward graphs in one list, by name
            rename_node(node, f"{node.name}_pass{len(listed) - len(parts.backwards) + 1}")
        listed.insert(0, module.graph)
        record.listings["backward"] = backward_listing(listed, captured.labels)
        contract = Contract((), orders, {} if compilers.takes_over_saved else None)
        with outside_modes():
            return compile_backward(AtenGraph(module, "backward", contract, record.name, captured.labels))

    runtime, runners = None, []
    if joint.stages:
        runtime = GraphRuntime(joint, compile_pass, Setbacks(note_fallback, timed))
        contracts = _backward_contracts(parts, forward, compilers.takes_over_saved, peak)
        for index, (backward, contract) in enumerate(zip(parts.backwards, contracts)):
            graph = AtenGraph(backward.graph, "backward", contract, record.name, captured.labels)
            orders = {position - len(backward.numbers): order for position, order in contract.input_orders.items()}
            runners.append(StageRunner(runtime, index, backward, orders, partial(compile_backward, graph)))
    run, record.wrapper = build_wrapper(joint, parts, forward.run, runners, runtime)
    if found.saved_bytes:
        run = following_sizes(run, found.saved_bytes, captured.labels, record)
    return Assembled(run, forward)


def _backward_contracts(parts: Split, forward: CompiledGraph, hands_over: bool, peak: int | None) -> Iterator[Contract]:
    """Tell each backward graph the layouts that the forward chose, and which saved tensors are its alone.

    It may overwrite those that the forward program allocated. What a library returns could be shared with anything.
    """
    orders = {parts.outputs[position]: order for position, order in forward.output_orders.items()}
    hidden = {parts.outputs[position] for position in parts.free_outputs}
    stages_using = Counter(node for backward in parts.backwards for node in backward.saved)
    for backward in parts.backwards:
        saved = list(enumerate(backward.saved, start=len(backward.numbers)))
        own = {i: node in orders for i, node in saved if node in hidden and stages_using[node] == 1}
        yield Contract((), {i: orders[node] for i, node in saved if node in orders}, own if hands_over else None, peak)
