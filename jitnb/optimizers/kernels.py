"""One kernel, compiled for flat tensors of any length, that is run for all of a model's parameters."""

from __future__ import annotations

import dataclasses
import statistics
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from jitnb.compiling import compile_in_progress
from jitnb.errors import Unsupported
from jitnb.frame_stack import call_with_room
from jitnb.graphs.contracts import CapturedGraph, RunForMany
from jitnb.journal.clock import clock_stopped
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.origin import Origin
from jitnb.journal.units import Unit, VariantRecord
from jitnb.options import Options, is_strict
from jitnb.recording import InputHistory, Recorder
from jitnb.torch_private import increment_versions

# Gives the graph's function, and if the back end has one, the same for many sets of tensors in one launch.
CompileForMany = Callable[[CapturedGraph, Options, GraphRecord], tuple[Callable[..., object], RunForMany | None]]

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_TYPICAL_LENGTH = 1 << 18  # the kernel is tuned for it


class Recipe(NamedTuple):
    """What a kernel does with one row of tensors, such as a parameter, its gradient and its state."""

    title: str
    function: Callable[..., object]  # of the vectors, the scalars and the numbers. It works in place
    vectors: tuple[str, ...]  # the names of the tensors that have one length
    scalars: tuple[str, ...] = ()  # and of those without dimensions
    numbers: int = 0


@dataclasses.dataclass(eq=False)
class FlatKernel:
    run: Callable[..., object]
    run_for_many: RunForMany | None
    width: int  # of a row
    written: Sequence[int]  # positions in a row
    variant: VariantRecord  # its hits are launches, each for many rows

    def launch(self, tensors: list[torch.Tensor], lengths: Sequence[int], numbers: Sequence[float]) -> None:
        """`tensors` holds row after row. The vectors of each must be `are_flat`."""
        width = self.width
        self.variant.hits += 1
        if self.run_for_many:
            self.run_for_many(tensors, lengths, numbers)
            for position in self.written:
                increment_versions(tensors[position::width])
            return
        with torch.no_grad():
            for row, length in enumerate(lengths):
                flat = lambda each, length=length: each.as_strided((length,), (1,)) if each.ndim else each
                self.run(*map(flat, tensors[row * width : (row + 1) * width]), *numbers)


class Site:
    """One line of the user's. It has kernels of its own, so that their times and places are that line's."""

    def __init__(self, compile_graph: CompileForMany, options: Options, unit: Unit, origin: Origin) -> None:
        self._compile_graph, self._origin = compile_graph, origin
        self._unit = weakref.proxy(unit)  # which keeps this site alive
        self._options = dataclasses.replace(options, observer=None, cuda_graphs=False)
        self._kernels: dict[Hashable, FlatKernel | None] = {}

    def kernel(self, recipe: Recipe, like: torch.Tensor, lengths: Sequence[int]) -> FlatKernel | None:
        """None if there is none for this device, say. The report then says why."""
        key = recipe, like.dtype, like.device
        if key not in self._kernels:
            self._kernels[key] = self._new_kernel(recipe, like, lengths)
        return self._kernels[key]

    def _new_kernel(self, recipe: Recipe, like: torch.Tensor, lengths: Sequence[int]) -> FlatKernel | None:
        record = GraphRecord(recipe.title, origin=self._origin, is_update=True)
        source = "# No Python is generated here: the graph is run once for each parameter."
        variant, width = VariantRecord(self._origin, graph=record, source=source), len(recipe.vectors + recipe.scalars)
        kernel: FlatKernel | None
        try:
            with clock_stopped(), compile_in_progress(), torch.no_grad():
                with record.timing("capture"):
                    captured, written = call_with_room(_capture, recipe, like, record)
                compiled = call_with_room(self._compile_graph, captured, self._options, record)
                kernel = FlatKernel(*compiled, width, written, variant)
        except Exception as error:
            if is_strict() and not isinstance(error, Unsupported):
                raise
            record.fallbacks.append(f"{recipe.title} runs uncompiled: {error}")
            kernel = None
        scale = statistics.fmean(lengths or [0]) / _TYPICAL_LENGTH  # the report's rates are of an average row
        for each in record.kernels:
            each.bytes_moved, each.flops = round(each.bytes_moved * scale), round(each.flops * scale)
        self._unit.variants.append(variant)
        self._unit.graphs.append(record)
        return kernel


def _capture(recipe: Recipe, like: torch.Tensor, record: GraphRecord) -> tuple[CapturedGraph, list[int]]:
    def step(*inputs: object) -> object:
        recipe.function(*inputs)
        return inputs[0]

    history = InputHistory()
    history.forecast.expect([_TYPICAL_LENGTH], {0: "the length of a row"})  # so that the vectors share one symbol
    recorder, origin = Recorder(history, dynamic=True), record.origin
    assert origin is not None
    # All are kept alive, since the recorder tells its inputs apart by their ids.
    examples = {name: like.new_empty(_TYPICAL_LENGTH) for name in recipe.vectors}
    examples |= {name: like.new_empty(()) for name in recipe.scalars}
    inputs = [recorder.add_tensor(example, name, name, "user", origin) for name, example in examples.items()]
    names = [f"n{index}" for index in range(recipe.numbers)]
    inputs += [recorder.add_number(0.5, name, name, origin, varies=True) for name in names]
    recorder.call(step, inputs, {}, origin)
    recording = recorder.finish([])
    record.ops = recording.ops
    return recording.captured(), recording.written


def is_plain(tensor: object) -> bool:
    """Whether a kernel may be trusted with it. If not, torch's own code works or says what is wrong."""
    is_tensor = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    return is_tensor and tensor.layout is torch.strided and tensor.dtype in _DTYPES  # type: ignore[attr-defined]


def are_flat(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether plain tensors of one shape are dense and laid out alike, and so can be walked in memory order."""
    first = tensors[0]
    if not first.numel() or len(set(map(torch.Tensor.data_ptr, tensors))) < len(tensors):
        return False
    if all(map(torch.Tensor.is_contiguous, tensors)):
        return True
    order = sorted(range(first.dim()), key=first.stride, reverse=True)
    return all(tensor.permute(order).is_contiguous() for tensor in tensors)
