"""Runs of loop-IR kernels -> Triton kernels: on the GPU for CUDA tensors, and in the interpreter for CPU tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from jitnb.backends.triton.devices import Device, Gpu, Interpreter
from jitnb.backends.triton.offline import listings
from jitnb.backends.triton.runs import CompiledRun
from jitnb.errors import Unsupported
from jitnb.loops.routines import Routine
from jitnb.loops.target import BuiltRun, BuiltStep, Hints, Run
from jitnb.options import Options

OLDEST_CAPABILITY = (7, 0)


class TritonTarget:
    name = "triton"

    def __init__(self, options: Options) -> None:
        self._options = options
        self._devices: dict[torch.device, Device] = {}

    def handles(self, device: torch.device) -> bool:
        if device.type == "cuda":
            return torch.cuda.get_device_capability(device) >= OLDEST_CAPABILITY
        return device.type == "cpu"

    def note(self, device: torch.device) -> str | None:
        """What the report should say of a graph on this device."""
        if device.type == "cpu":
            return "These Triton kernels run on CPU tensors, in Triton's interpreter. That is for study, not for speed."
        if not self.handles(device):
            return f"Triton cannot generate code for the device {device}, so its operators run through ATen."
        return None

    def accepts(self, routine: Routine, hints: Hints) -> bool:
        return False  # cuBLAS, cuDNN and flash attention are hard to beat

    def build(self, runs: Sequence[Run], hints: Hints) -> list[BuiltRun]:
        built = []
        for run in runs:
            device = self._device_of(run)
            compiled = CompiledRun(run, hints, device, self._options.autotune)
            steps = [
                BuiltStep(clock.read, listings(kernel, hints, device.processors, device.capability))
                for kernel, clock in zip(compiled.kernels, compiled.clocks)
            ]
            built.append(BuiltRun(compiled, tuple(steps)))
        return built

    def _device_of(self, run: Run) -> Device:
        places = {buffer.device for buffer in (*run.tensors, *run.arena)} or {torch.device("cpu")}
        if len(places) > 1:
            raise Unsupported(f"a kernel would use tensors on {' and '.join(sorted(map(str, places)))}")
        (place,) = places
        if place not in self._devices:
            self._devices[place] = Gpu(place) if place.type == "cuda" else Interpreter(place)
        return self._devices[place]
