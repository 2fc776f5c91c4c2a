"""The CPU target, which compiles each run of a program to a native function."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from jitnb.backends.cpu.machine import Processor, host_machine
from jitnb.backends.cpu.native import Compilation, Library, assembly
from jitnb.backends.cpu.openmp import NO_POOL, is_outnumbered
from jitnb.backends.cpu.runtime import NativeStep, SharedCode, StepCode, load_runtime, make_launch, release_memory
from jitnb.errors import Unsupported
from jitnb.graphs.operators import Draw
from jitnb.journal.graphs import GraphRecord
from jitnb.loading import load, load_for_compile
from jitnb.loops.ir import Kernel, Step
from jitnb.loops.program import LibraryCall
from jitnb.loops.routines import Routine
from jitnb.loops.sizes import Hints, estimate, points_of
from jitnb.loops.target import BuiltRun, BuiltStep, Run, StoredStep, Target
from jitnb.options import Options

if TYPE_CHECKING:
    from jitnb.backends.cpu.modules import StepModule

# ATen gives a thread at least 32,768 elements. From this many, several of them outrun one thread's fused kernel.
_MOST_POINTS_ALONE = 1 << 18
# The address of each shared function, and what keeps it in memory. There are only so many, so they stay.
_LOADED: dict[SharedCode, tuple[int, Library]] = {}


class CpuTarget(Target):
    name = "cpu"
    scatter_reductions = ("sum", "max", "min")
    takes_addresses = True

    def __init__(self, options: Options, machine: Processor | None = None) -> None:
        self._machine = machine or host_machine()

    def handles(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def implements(self, routine: Routine, hints: Hints) -> bool:
        return _generator().is_implemented(routine, hints, self._machine)

    def function_for(self, call: LibraryCall) -> Callable[..., Any]:
        if call.function in (torch.ops.jitnb.whole_call.default, torch.ops.jitnb.whole_call_backward.default):
            layers = load_for_compile("jitnb.backends.cpu.recurrent").RecurrentLayers(self._machine, self.build)
            return getattr(layers, call.function.__name__.removesuffix(".default"))
        if not isinstance(call.function, Draw):
            return call.function
        return load("jitnb.backends.cpu.twister").faster_draw(call.function, call.args[0])

    def finish(self, call: Callable[..., Any], graph: fx.GraphModule, record: GraphRecord) -> Callable[..., Any]:
        note = f"kernels run on one thread, and big products are left to ATen: {NO_POOL}"
        if is_outnumbered() and note not in record.notes:
            record.notes.append(note)
        return call

    def build(self, runs: Sequence[Run], hints: Hints) -> list[BuiltRun]:
        if is_outnumbered() and any(_is_big_kernel(step, hints) for run in runs for step in run.steps):
            raise Unsupported(f"its big tensors are left to ATen's threads: {NO_POOL}")
        machine = self._machine
        steps = list(dict.fromkeys(step for run in runs for step in run.steps))
        codes: dict[Step, StepCode] = {step: step.code for step in steps if isinstance(step, StoredStep)}
        written: dict[Step, StepModule] = {}
        with Compilation(machine) as compilation:
            if new := [step for step in steps if step not in codes]:
                for step, module, code in _generator().start_on(new, compilation, machine, hints, _LOADED):
                    written[step], codes[step] = module, code
            used = dict.fromkeys(key for code in codes.values() for key in code.arguments if type(key) is SharedCode)
            shared = [key for key in used if key not in _LOADED]
            load_runtime()
            library = compilation.load(codes[step].name for step in steps)
            weakref.finalize(library, release_memory)  # the arena may have grown for this program's sake alone
            if shared:
                lasting = compilation.load(key.name for key in shared)
                for key in shared:
                    _LOADED.setdefault(key, (lasting.address(key.name), lasting))

        def listings(step: Any) -> dict[str, Callable[[], str]]:
            module, is_optimised = written.get(step), codes[step].is_optimised
            original: Any = None if module else step.original

            def listing(language: str) -> str:
                whole = module or _generator().module_alone(original.get(), machine, hints)
                return whole.llvm(is_optimised) if language == "llvm" else assembly(whole.text, machine, is_optimised)

            return {language: functools.partial(listing, language) for language in ("llvm", "assembly")}

        def built(run: Run) -> BuiltRun:
            natives = [_native(codes[step], library) for step in run.steps]
            launch, clocks = make_launch(run, natives, library)
            return BuiltRun(launch, tuple(map(BuiltStep, clocks, map(listings, run.steps), map(codes.get, run.steps))))

        return [built(run) for run in runs]


def _generator() -> Any:
    """`modules.py`, which a graph that is found on disk does without."""
    return load_for_compile("jitnb.backends.cpu.modules")


def _native(code: StepCode, library: Library) -> NativeStep:
    arguments = [_LOADED[key][0] if isinstance(key, SharedCode) else key for key in code.arguments]
    return NativeStep(library.address(code.name), arguments, code.may_use_threads, code.shifts)


def _is_big_kernel(step: Kernel | Routine, hints: Hints) -> bool:
    return isinstance(step, Kernel) and estimate(points_of(step.axes + step.reduction_axes), hints) > _MOST_POINTS_ALONE
