"""Finds the compilers of ATen graphs that the `backend` option names."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from jitnb.autograd import Compilers
from jitnb.backends import triton
from jitnb.backends.cpu import CpuTarget
from jitnb.backends.debugging import GRAPH_COMPILERS
from jitnb.backends.reference import ReferenceTarget
from jitnb.backends.snapshots import Snapshot, restore_aten
from jitnb.graphs.contracts import AtenGraph, CompiledGraph
from jitnb.journal.graphs import GraphRecord
from jitnb.loading import load_for_compile
from jitnb.loops.ir import Kernel, Step
from jitnb.loops.sizes import Hints
from jitnb.loops.target import Target, devices_of
from jitnb.options import Options, default_backend

CAPTURE_ONLY = "eager"  # runs the captured graph as it is, before autograd
_GENERATORS = ("auto", "cpu", "triton", "reference")


def backend_names() -> list[str]:
    return [*_GENERATORS, CAPTURE_ONLY, *GRAPH_COMPILERS]


def resolve(backend: object) -> Any:
    """The back end that `backend` stands for: a known name, a callable or a `Compilers`."""
    origin = "backend"
    if backend == "auto":
        backend, origin = default_backend(), "JITNB_BACKEND"
    if not (backend in backend_names() or callable(backend) or isinstance(backend, Compilers)):
        raise ValueError(
            f"{origin} is {backend!r}, which is neither a callable nor one of {', '.join(backend_names())}"
        )
    return backend


def compilers_for(options: Options, record: GraphRecord) -> Compilers:
    backend = resolve(options.backend)
    if isinstance(backend, Compilers):
        return backend
    if backend in GRAPH_COMPILERS:
        compiler = GRAPH_COMPILERS[backend]
        return Compilers(compiler, compiler, compiler, keep_input_writes=False)
    generate = partial(_generate, backend, options, record)
    # A CUDA graph reads its inputs where they were when it was recorded, so they must stay there.
    return Compilers(generate, generate, generate, keep_input_writes=True, takes_over_saved=not options.cuda_graphs)


def restore(snapshot: Snapshot, graph: AtenGraph, options: Options, record: GraphRecord) -> CompiledGraph:
    """What `_generate` once gave for a graph on the CPU. No other target takes snapshots."""
    target = CpuTarget(options)
    record.backend = target.name
    return restore_aten(snapshot, graph, target, record, _triton_listings)


def _generate(backend: str, options: Options, record: GraphRecord, graph: AtenGraph) -> CompiledGraph:
    with record.timing("fusion"):
        host = load_for_compile("jitnb.backends.host")
    devices = devices_of(graph.module)
    target, notes = _target_for(backend, options, devices)
    record.backend = target.name
    record.notes += [note for note in notes if note and note not in record.notes]
    if (reason := why_no_kernels(options, devices)) and reason not in record.fallbacks:
        record.fallbacks.append(reason)
    return host.compile_aten(graph, target, record, _triton_listings)


def why_no_kernels(options: Options, devices: set[torch.device]) -> str | None:
    """Why the back end cannot generate the code that it is meant to, for tensors on these devices."""
    backend = resolve(options.backend)
    if backend not in _GENERATORS:
        return None
    target, _ = _target_for(backend, options, devices)
    for device in sorted([each for each in devices if each.type != "cpu"] or devices, key=str):
        if not target.handles(device):
            wants_triton = device.type == "cuda" and backend in ("auto", "triton")
            why = wants_triton and triton.obstacle_on(device) or f"the {target.name} back end has no kernels for it"
            return f"operators on {device.type} run one by one, as in eager: {why}"
    return None


def _target_for(backend: str, options: Options, devices: set[torch.device]) -> tuple[Target, list[str | None]]:
    if backend == "reference":
        return ReferenceTarget(), []
    if backend == "triton" or (backend == "auto" and any(device.type == "cuda" for device in devices)):
        if missing := triton.unavailable_reason():
            return CpuTarget(options), [f"The CPU back end stands in for Triton: {missing}"]
        target = triton.TritonTarget(options, interpret=backend == "triton")
        return target, [target.note(device) for device in devices]
    return CpuTarget(options), []


def _triton_listings(step: Step, hints: Hints) -> dict[str, Callable[[], str]]:
    return triton.listings(step, hints) if isinstance(step, Kernel) else {}
