"""Compiles a pure ATen graph for a target to a Python callable, and enters each of its kernels in the journal."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from jitnb.backends.driver import generate_driver
from jitnb.backends.snapshots import MoreListings, Snapshot, listings_of, not_run
from jitnb.graphs.contracts import AtenGraph, CompiledGraph
from jitnb.graphs.later import Later
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.kernels import KernelRecord
from jitnb.loops import work
from jitnb.loops.ir import Step
from jitnb.loops.lower import lower
from jitnb.loops.memory import plan
from jitnb.loops.printer import step_text
from jitnb.loops.program import LibraryCall, can_raise
from jitnb.loops.sizes import Hints
from jitnb.loops.target import Run, StoredStep, Target
from jitnb.torch_private import unset_fake_temporarily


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
        driver = generate_driver(program, stages, launchers, clocks, phase, target.takes_addresses)
    kernels: list[tuple[KernelRecord, StoredStep | None]] = []
    stored_runs = {}
    for position, stage in enumerate(stages):
        if isinstance(stage, Run):
            stored: dict[Step, Any] = {}
            for step, made in zip(stage.steps, built[position].steps, strict=True):
                entry, listings = _entry(step, "generated", phase, hints), listings_of(step, made, hints, more_listings)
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


def _entry(step: Step, kind: str, phase: str, hints: Hints) -> KernelRecord:
    moved, flops = work.bytes_moved(step, hints), work.flops(step, hints)
    return KernelRecord(
        step.name, kind, phase, step.origins, step.nodes, not_run, {}, moved, flops, step.boundary, can_raise(step)
    )
