"""Compiles a pure ATen graph for a target to a Python callable, and enters each of its kernels in the journal."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from jitnb.backends.driver import generate_driver
from jitnb.graphs.contracts import AtenGraph, CompiledGraph
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.kernels import KernelRecord
from jitnb.loops import work
from jitnb.loops.ir import Step
from jitnb.loops.lower import lower
from jitnb.loops.memory import plan
from jitnb.loops.printer import step_text
from jitnb.loops.program import LibraryCall
from jitnb.loops.sizes import Hints
from jitnb.loops.target import BuiltStep, Run, Target
from jitnb.torch_private import unset_fake_temporarily

MoreListings = Callable[[Step, Hints], dict[str, Callable[[], str]]]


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
        clocks = {}
        for call in (stage for stage in stages if isinstance(stage, LibraryCall)):
            call.function, clocks[call] = target.function_for(call), target.clock_for(call)
        driver = generate_driver(program, stages, launchers, clocks, phase)
    for position, stage in enumerate(stages):
        if isinstance(stage, Run):
            for step, made in zip(stage.steps, built[position].steps, strict=True):
                loops = {"loops": partial(step_text, step)}
                # A Triton kernel's source is its Triton; for machine code, the loops say more than LLVM's text does.
                listings = made.listings | loops if "triton" in made.listings else loops | made.listings
                made = BuiltStep(made.clock, listings | (more_listings(step, hints) | listings))
                record.kernels.append(_entry(step, "generated", phase, made, hints))
        else:
            text = step_text(stage)  # now, since the arguments may hold tensors
            made = BuiltStep(driver.clocks[stage], {"python": partial(str, text)})
            record.kernels.append(_entry(stage, "library", phase, made, hints))
    overwrites = tuple(i for i, item in enumerate(program.inputs) if item and item.buffer in program.overwritten)
    return CompiledGraph(
        target.finish(driver.function, graph.module, record), program.orders, overwrites, driver.source
    )


def _entry(step: Step, kind: str, phase: str, made: BuiltStep, hints: Hints) -> KernelRecord:
    moved, flops = work.bytes_moved(step, hints), work.flops(step, hints)
    return KernelRecord(
        step.name, kind, phase, step.origins, step.nodes, made.clock, made.listings, moved, flops, step.boundary
    )
