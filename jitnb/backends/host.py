"""Compiles a pure ATen graph for a target to a Python callable, and enters each of its kernels in the journal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jitnb.backends.driver import generate_driver
from jitnb.graphs.contracts import AtenGraph, CompiledGraph, DimOrder
from jitnb.graphs.later import Later
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.kernels import KernelRecord
from jitnb.loops import work
from jitnb.loops.ir import Step
from jitnb.loops.lower import lower
from jitnb.loops.memory import plan
from jitnb.loops.printer import step_text
from jitnb.loops.program import LibraryCall
from jitnb.loops.sizes import Hints
from jitnb.loops.target import BuiltStep, Run, StoredStep, Target
from jitnb.torch_private import unset_fake_temporarily
from jitnb.writing import FunctionWriter

MoreListings = Callable[[Step, Hints], dict[str, Callable[[], str]]]


@dataclass(frozen=True)
class Snapshot:
    """A compiled graph as plain data, from which `restore_aten` makes it again without lowering anything."""

    source: str  # of the driver
    shared: dict[str, object]  # the driver's globals, but for those that the target gives:
    runs: dict[str, Run]  # a launcher for each of these, whose steps are `StoredStep`s,
    replaced: dict[str, LibraryCall]  # and a faster function for each of these
    # A generated kernel's clock and listings come with its code, so its record here has only blanks for them.
    kernels: list[tuple[KernelRecord, StoredStep | None]]
    hints: Hints
    output_orders: Mapping[int, DimOrder]
    overwrites: tuple[int, ...]


def compile_aten(
    graph: AtenGraph,
    target: Target,
    record: GraphRecord,
    more_listings: MoreListings = lambda step, hints: {},
) -> CompiledGraph:
    phase = graph.phase
    with record.timing("fusion"):
        program = lower(graph, target)
        stages = plan(program)
    hints = program.symbols.hints
    with record.timing("codegen"), unset_fake_temporarily():
        runs = {position: stage for position, stage in enumerate(stages) if isinstance(stage, Run)}
        built = dict(zip(runs, target.build(list(runs.values()), hints) if runs else []))
        launchers = {position: run.launch for position, run in built.items()}
        clocks, replaced = {}, {}
        for call in (stage for stage in stages if isinstance(stage, LibraryCall)):
            if (function := target.function_for(call)) is not call.function:
                replaced[id(function)] = replace(call)
            call.function, clocks[call] = function, target.clock_for(call)
        driver = generate_driver(program, stages, launchers, clocks, phase)
    kernels: list[tuple[KernelRecord, StoredStep | None]] = []
    stored_runs = {}
    for position, stage in enumerate(stages):
        if isinstance(stage, Run):
            stored: dict[Step, Any] = {}
            for step, made in zip(stage.steps, built[position].steps, strict=True):
                entry, listings = _entry(step, "generated", phase, hints), _listings(step, made, hints, more_listings)
                stored[step] = StoredStep(made.code, Later.of(step))
                kernels.append((replace(entry, listings=dict.fromkeys(listings, str)), stored[step]))
                record.kernels.append(replace(entry, clock=made.clock, listings=listings))
            indivisible = frozenset(stored[step] for step in stage.steps if step in stage.indivisible)
            stored_runs[id(launchers[position])] = replace(stage, steps=(*stored.values(),), indivisible=indivisible)
        else:
            text = step_text(stage)  # now, since the arguments may hold tensors
            entry = _entry(stage, "library", phase, hints)
            entry.clock, entry.listings = driver.clocks[stage], {"python": partial(str, text)}
            kernels.append((entry, None))
            record.kernels.append(entry)
    overwrites = tuple(i for i, item in enumerate(program.inputs) if item and item.buffer in program.overwritten)
    snapshot = None
    if not any(clocks.values()) and all(made.code for run in built.values() for made in run.steps):
        names = {name: value for name, value in driver.function.__globals__.items() if name != "__builtins__"}
        by_name = lambda table: {name: table[id(names.pop(name))] for name in list(names) if id(names[name]) in table}
        given = by_name(stored_runs), by_name(replaced)
        snapshot = Snapshot(driver.source, names, *given, kernels, hints, program.orders, overwrites)
    function = target.finish(driver.function, graph.module, record)
    return CompiledGraph(function, program.orders, overwrites, driver.source, snapshot)


def restore_aten(
    snapshot: Snapshot, graph: AtenGraph, target: Target, record: GraphRecord, more_listings: MoreListings
) -> CompiledGraph:
    """Raises `MissingCode`, with the record as it was, if the target has lost some of the code."""
    runs, hints, writer = list(snapshot.runs.values()), snapshot.hints, FunctionWriter()
    with unset_fake_temporarily():
        built = target.build(runs, hints) if runs else []
        writer.globals = snapshot.shared | {name: run.launch for name, run in zip(snapshot.runs, built)}
        writer.globals |= {name: target.function_for(call) for name, call in snapshot.replaced.items()}
    function = writer.define(graph.phase, snapshot.source, f"<jitnb {graph.phase}>")
    loaded: dict[Step, BuiltStep] = {}
    for run, done in zip(runs, built):
        loaded.update(zip(run.steps, done.steps, strict=True))

    def listing(step: StoredStep, made: BuiltStep, language: str) -> str:
        return _listings(step.original.get(), made, hints, more_listings)[language]()

    for entry, step in snapshot.kernels:
        if step:
            made = loaded[step]
            entry.clock = made.clock
            entry.listings = {language: partial(listing, step, made, language) for language in entry.listings}
        record.kernels.append(entry)
    function = target.finish(function, graph.module, record)
    return CompiledGraph(function, snapshot.output_orders, snapshot.overwrites, snapshot.source)


def _listings(step: Step, made: BuiltStep, hints: Hints, more: MoreListings) -> dict[str, Callable[[], str]]:
    loops = {"loops": partial(step_text, step)}
    # A Triton kernel's source is its Triton; for machine code, the loops say more than LLVM's text does.
    listings = made.listings | loops if "triton" in made.listings else loops | made.listings
    return listings | (more(step, hints) | listings)


def _entry(step: Step, kind: str, phase: str, hints: Hints) -> KernelRecord:
    moved, flops = work.bytes_moved(step, hints), work.flops(step, hints)
    return KernelRecord(step.name, kind, phase, step.origins, step.nodes, _not_run, {}, moved, flops, step.boundary)


def _not_run() -> tuple[int, float]:
    return 0, 0.0
