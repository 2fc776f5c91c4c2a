"""Records all the launches of a compiled graph, library calls included, and replays them as one CUDA graph.

A CUDA graph has its addresses built in. Rather than copy inputs to fixed places, there is a recording for each set of
addresses that comes twice: parameters stay put, and in a loop PyTorch's allocator soon repeats itself. Results are
copied out of the recording's memory, so a later call never overwrites them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from jitnb.backends.triton.clocks import EventClock
from jitnb.backends.triton.devices import Gpu
from jitnb.graphs.notes import notes
from jitnb.torch_private import OpOverload

RECORDINGS_KEPT = 4  # each holds the memory of one call
MOST_RECORDINGS = 16  # ever made of one graph; after that, new addresses are launched as usual
KEYS_REMEMBERED = 64


def not_replayed(reason: str) -> str:
    return f"This graph is not replayed as a CUDA graph: {reason}."


def obstacle_in(graph: fx.GraphModule) -> str | None:
    """A replay runs no Python, and the host cannot look at a tensor during one."""
    for node in graph.graph.nodes:
        if node.op != "call_function":
            continue
        if isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims"):
            if torch.Tag.data_dependent_output in node.target.tags:
                return f"{node.target} reads a tensor's values on the host"
        elif notes(node).is_effect or getattr(node.target, "__module__", "") not in ("_operator", "math", "torch"):
            return f"{getattr(node.target, '__name__', node.target)} may run Python"
    return None


class _NotReplayable(Exception):
    pass


@dataclass(frozen=True)
class _Placed:
    """A result, by where it lies: in the storage of an input, or in one that the recording owns."""

    in_input: bool
    owner: int
    dtype: torch.dtype
    offset: int  # from the input's first element, or from the start of the storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class _ReturnedInput:
    position: int


class _CudaGraph:
    def __init__(self, call: Callable[..., Sequence[Any]], inputs: Sequence[Any], gpu: Gpu) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.clocks: list[EventClock] = []
        self.storages: list[torch.UntypedStorage] = []
        gpu.log.clocks, gpu.log.is_open = self.clocks, True
        try:
            # The outer context puts the stream back even when ending a spoilt capture raises.
            with torch.cuda.stream(torch.cuda.current_stream()):  # noqa: SIM117
                with torch.cuda.graph(self.graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                    results = call(*inputs)
        except RuntimeError as error:
            raise _NotReplayable(f"capturing it failed ({str(error).partition(chr(10))[0]})") from error
        finally:
            gpu.log.clocks, gpu.log.is_open = [], False
        self.results = [self._describe(result, inputs) for result in results]
        # A tensor that is returned twice is one tensor in a replay too.
        self.firsts = [next(n for n, other in enumerate(results) if other is result) for result in results]

    def _describe(self, result: object, inputs: Sequence[Any]) -> Any:
        """Nothing here may keep an input alive."""
        if not isinstance(result, torch.Tensor):
            return result
        tensors = [(position, given) for position, given in enumerate(inputs) if isinstance(given, torch.Tensor)]
        for position, given in tensors:
            if given is result:
                return _ReturnedInput(position)
        if result.layout != torch.strided or result.is_conj() or result.is_neg():
            raise _NotReplayable("a result is not a plain strided tensor")
        storage, geometry = result.untyped_storage(), (tuple(result.shape), result.stride())
        for position, given in tensors:
            if given.untyped_storage() is storage:
                if given.dtype != result.dtype:
                    raise _NotReplayable("a result views an input as another type")
                return _Placed(
                    True, position, result.dtype, result.storage_offset() - given.storage_offset(), *geometry
                )
        if not any(storage is known for known in self.storages):
            self.storages.append(storage)
        owner = next(n for n, known in enumerate(self.storages) if known is storage)
        return _Placed(False, owner, result.dtype, result.storage_offset(), *geometry)

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        self.graph.replay()
        for clock in self.clocks:
            clock.calls += 1
        copies = [storage.clone() for storage in self.storages]
        results = [_rebuild(result, inputs, copies) for result in self.results]
        return [results[first] for first in self.firsts]


def _rebuild(result: object, inputs: Sequence[Any], copies: list[torch.UntypedStorage]) -> Any:
    if isinstance(result, _ReturnedInput):
        return inputs[result.position]
    if not isinstance(result, _Placed):
        return result
    if result.in_input:
        given = inputs[result.owner]
        return given.as_strided(result.shape, result.strides, given.storage_offset() + result.offset)
    storage = copies[result.owner]
    return torch.empty(0, dtype=result.dtype, device=storage.device).set_(
        storage, result.offset, result.shape, result.strides
    )


class Replayer:
    def __init__(self, call: Callable[..., Sequence[Any]], gpu: Gpu, notes: list[str]) -> None:
        self._call, self._gpu, self._notes = call, gpu, notes
        self._seen: set[tuple[Any, ...]] = set()
        self._recordings: dict[tuple[Any, ...], _CudaGraph] = {}
        self._allowance = MOST_RECORDINGS
        self._lock = threading.Lock()  # from a replay until its results are copied

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        with self._gpu.selected(), self._lock:
            if (self._allowance or self._recordings) and not torch.cuda.is_current_stream_capturing():
                key = (torch.cuda.current_stream().cuda_stream, *map(_key_of, inputs))
                recording = self._recordings.get(key) or self._record(key, inputs)
                if recording:
                    return recording.replay(inputs)
            return self._call(*inputs)

    def _record(self, key: tuple[object, ...], inputs: Sequence[Any]) -> _CudaGraph | None:
        """The first call with a key is run as usual, which also compiles and warms up whatever it needs."""
        if key not in self._seen or not self._allowance:
            if len(self._seen) >= KEYS_REMEMBERED:
                self._seen.clear()
            self._seen.add(key)
            return None
        self._allowance -= 1
        try:
            recording = _CudaGraph(self._call, inputs, self._gpu)
        except _NotReplayable as reason:
            self._allowance = 0
            self._notes.append(not_replayed(str(reason)))
            return None
        if len(self._recordings) >= RECORDINGS_KEPT:
            del self._recordings[next(iter(self._recordings))]
        self._recordings[key] = recording
        return recording


def _key_of(value: object) -> Any:
    return (value.data_ptr(), value.shape, value.stride()) if isinstance(value, torch.Tensor) else repr(value)
