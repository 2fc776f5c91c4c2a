"""The Triton target. It runs kernels on the GPU for CUDA tensors, and in Triton's interpreter for CPU tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jitnb.backends.triton.cuda_graphs import Replayer, not_replayed, obstacle_in
from jitnb.backends.triton.devices import Device, Gpu, Interpreter, obstacle_on
from jitnb.backends.triton.offline import listings
from jitnb.backends.triton.runs import CompiledRun
from jitnb.errors import Unsupported
from jitnb.journal.graphs import GraphRecord
from jitnb.loops.program import LibraryCall, reads, writes
from jitnb.loops.routines import Routine
from jitnb.loops.sizes import Hints
from jitnb.loops.target import BuiltRun, BuiltStep, DeviceClock, Run, Target, devices_of
from jitnb.options import Options


class TritonTarget(Target):
    name = "triton"

    def __init__(self, options: Options, interpret: bool = True) -> None:
        """Without `interpret`, operators on CPU tensors are left to ATen."""
        self._options, self._interpret = options, interpret
        self._devices: dict[torch.device, Device] = {}
        self._obstacle_on = functools.cache(obstacle_on)

    def handles(self, device: torch.device) -> bool:
        if device.type == "cuda":
            return self._obstacle_on(device) is None
        return device.type == "cpu" and self._interpret

    def is_gpu(self, device: torch.device) -> bool:
        return isinstance(self._device(device), Gpu)

    def note(self, device: torch.device) -> str | None:
        """What the report should say of a graph on this device."""
        if device.type == "cpu" and self._interpret:
            return "These Triton kernels run on CPU tensors, in Triton's interpreter. That is for study, not for speed."
        return None

    def implements(self, routine: Routine, hints: Hints) -> bool:
        return False  # cuBLAS, cuDNN and flash attention are hard to beat

    def build(self, runs: Sequence[Run], hints: Hints) -> list[BuiltRun]:
        built = []
        for run in runs:
            device = self._device(_place_of(run))
            compiled = CompiledRun(run, hints, device, self._options.autotune)
            steps = [
                BuiltStep(clock.read, listings(kernel, hints, device.processors, device.capability))
                for kernel, clock in zip(compiled.kernels, compiled.clocks)
            ]
            built.append(BuiltRun(compiled, tuple(steps)))
        return built

    def clock_for(self, call: LibraryCall) -> DeviceClock | None:
        place = next((buffer.device for buffer in writes(call) + reads(call) if buffer.device.type == "cuda"), None)
        return self._device(place).new_clock() if place else None

    def finish(self, call: Callable[..., Any], graph: fx.GraphModule, record: GraphRecord) -> Callable[..., Any]:
        """The callable for the whole of `graph`, replayed as a CUDA graph if the options ask for that."""
        if not self._options.cuda_graphs:
            return call
        places = devices_of(graph)
        gpu = self._device(next(iter(places))) if len(places) == 1 else None
        if not isinstance(gpu, Gpu):
            record.notes.append(not_replayed("its tensors are not all on one GPU"))
        elif reason := obstacle_in(graph):
            record.notes.append(not_replayed(reason))
        else:
            return Replayer(call, gpu, record.notes)
        return call

    def _device(self, place: torch.device) -> Device:
        if place not in self._devices:
            self._devices[place] = Gpu(place) if place.type == "cuda" else Interpreter(place)
        return self._devices[place]


def _place_of(run: Run) -> torch.device:
    places = {buffer.device for buffer in (*run.tensors, *run.arena)} or {torch.device("cpu")}
    if len(places) > 1:
        raise Unsupported(f"a kernel would use tensors on {' and '.join(sorted(map(str, places)))}")
    return places.pop()
