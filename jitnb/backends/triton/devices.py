"""The two places where a Triton function can run, behind one interface: a GPU, and Triton's interpreter.

Both take plain addresses for pointers, so everything above them is the same code, and is tested without a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import torch

from jitnb.backends.triton.clocks import CaptureLog, EventClock
from jitnb.backends.triton.compiling import CompileRequest, compile_request
from jitnb.backends.triton.installed import unavailable_reason
from jitnb.backends.triton.offline import TYPICAL_CAPABILITY
from jitnb.backends.triton.tiling import TYPICAL_PROCESSORS, Tiling, for_interpreter
from jitnb.loops.target import WallClock

Launcher: TypeAlias = Callable[[int, Sequence[int | float]], None]  # how many programs, and the run-time arguments

OLDEST_CAPABILITY = (7, 0)


def obstacle_on(gpu: torch.device) -> str | None:
    """Why Triton cannot launch kernels on this GPU, if it cannot."""
    if missing := unavailable_reason():
        return missing
    if torch.cuda.get_device_capability(gpu) < OLDEST_CAPABILITY:
        return f"Triton needs a GPU of compute capability {OLDEST_CAPABILITY[0]} or later"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # the first use builds a Python extension
    except Exception as error:
        needs = "It needs a C compiler (gcc or clang on PATH, or else CC) and Python's header files"
        return f"Triton could not start ({str(error).partition(chr(10))[0][:200]}). {needs}"
    return None


class Interpreter:
    """It is given the text that a typical GPU would get."""

    processors = TYPICAL_PROCESSORS
    capability = TYPICAL_CAPABILITY

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def new_clock(self) -> WallClock:
        return WallClock()

    def selected(self) -> AbstractContextManager[object]:
        return nullcontext()

    def adapt(self, tiling: Tiling) -> Tiling:
        return for_interpreter(tiling)

    def load(self, request: CompileRequest) -> Launcher:
        from jitnb.backends.triton import interpreter  # imports Triton

        return interpreter.load(request)


class Gpu:
    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device = device
        self.name = properties.name
        self.processors = properties.multi_processor_count
        self.capability = 10 * properties.major + properties.minor
        self.log = CaptureLog()
        self._loaded: dict[CompileRequest, Launcher] = {}

    def new_clock(self) -> EventClock:
        return EventClock(self.log)

    def selected(self) -> AbstractContextManager[object]:
        """Triton loads and launches on the current device, and on that device's current stream."""
        return torch.cuda.device(self.device.index)

    def adapt(self, tiling: Tiling) -> Tiling:
        return tiling

    def load(self, request: CompileRequest) -> Launcher:
        if request not in self._loaded:
            compiled = compile_request(request)
            compiled[1, 1, 1]  # loads the binary now, so that a failure comes before anything has been written
            constants = [value for _, value in request.constants]  # the launcher expects them, and skips them
            self._loaded[request] = lambda programs, arguments: compiled[programs, 1, 1](*arguments, *constants)
        return self._loaded[request]


Device: TypeAlias = Interpreter | Gpu
