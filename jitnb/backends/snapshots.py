"""A compiled graph as plain data, and the way back from that, which needs neither lowering nor a code generator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from jitnb.graphs.contracts import AtenGraph, CompiledGraph, DimOrder
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.kernels import KernelRecord
from jitnb.loops.ir import Step
from jitnb.loops.printer import step_text
from jitnb.loops.program import LibraryCall
from jitnb.loops.sizes import Hints, same_layout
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
        return listings_of(step.original.get(), made, hints, more_listings)[language]()

    for entry, step in snapshot.kernels:
        if step:
            made = loaded[step]
            entry.clock = made.clock
            entry.listings = {language: partial(listing, step, made, language) for language in entry.listings}
        record.kernels.append(entry)
    function = target.finish(function, graph.module, record)
    return CompiledGraph(function, snapshot.output_orders, snapshot.overwrites, snapshot.source)


def listings_of(step: Step, made: BuiltStep, hints: Hints, more: MoreListings) -> dict[str, Callable[[], str]]:
    loops = {"loops": partial(step_text, step)}
    # A Triton kernel's source is its Triton; for machine code, the loops say more than LLVM's text does.
    listings = made.listings | loops if "triton" in made.listings else loops | made.listings
    return listings | (more(step, hints) | listings)


# Snapshots name these functions, which are here so that reading one imports nothing more.


def not_run() -> tuple[int, float]:
    """The clock of a kernel that has no code yet."""
    return 0, 0.0


def read_timer(counters: list[float]) -> tuple[int, float]:
    return int(counters[0]), counters[1]


def conform_result(
    tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """A library's result in the layout that tracing predicted, and that the kernels after it were built for."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise RuntimeError(f"tracing predicted {dtype}{list(shape)}, but ATen gave {tensor.dtype}{list(tensor.shape)}")
    if same_layout(shape, strides, tensor.stride()):
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)
