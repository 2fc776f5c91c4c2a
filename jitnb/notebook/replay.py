"""`--check` and `--bench`: runs a graph as captured and as compiled, and records their `Comparison`.

A graph's first call in each run of its cell only leaves copies of its inputs. Once the cell is over, both forms run
on copies of those with the random state put back. A graph holds tensor operations alone, so no side effect repeats.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from jitnb import api
from jitnb.journal.comparison import Comparison
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.quoting import screened
from jitnb.journal.versions import uncounted

Runnable = Callable[..., Sequence[Any]]

_BENCH_SECONDS = 0.3  # for each graph
_BENCH_ROUNDS = range(3, 200)
# A share of a tensor's largest value. Sums taken in another order differ by much more than one rounding.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclass(eq=False)
class Replays:
    """The replays that wait for the end of the cell."""

    waiting: list[Replay] = field(default_factory=list)

    def run(self) -> None:
        while self.waiting:
            replay = self.waiting.pop(0)
            unit = next((unit for unit in api.JOURNAL.units if replay.record in unit.graphs), None)
            with uncounted(unit) if unit else contextlib.nullcontext():
                replay.compare()


@dataclass(frozen=True)
class Observer:
    """`Options.observer`. Equal flags make equal observers, so running a cell again compiles nothing."""

    replays: Replays
    check: bool
    bench: bool

    def __call__(self, graph: Runnable, compiled: Runnable, record: GraphRecord) -> Runnable:
        def observed(*inputs: object) -> Sequence[Any]:
            if record.comparison is None:  # as it is again whenever the cell is run
                if all(map(_can_copy, _tensors(inputs))):
                    self.replays.waiting.append(Replay(graph, compiled, inputs, record, self))
                    record.comparison = Comparison()
                else:
                    record.comparison = Comparison(problem=f"graph {record.name} has inputs that cannot be copied")
            return compiled(*inputs)

        return observed


class Replay:
    def __init__(
        self, eager: Runnable, compiled: Runnable, inputs: Sequence[object], record: GraphRecord, flags: Observer
    ) -> None:
        self._eager, self._compiled, self.record, self._flags = eager, compiled, record, flags
        self._inputs = _copies(inputs)
        self._differentiable = [index for index, value in enumerate(inputs) if getattr(value, "requires_grad", False)]
        self._device = next((value.device.type for value in _tensors(inputs) if value.device.type != "cpu"), "cpu")
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = torch.get_autocast_dtype(self._device), torch.is_autocast_enabled(self._device)

    def compare(self) -> None:
        found = Comparison()
        self.record.comparison = None  # so that, after an interrupt, the next call tries again
        try:
            if self._flags.check:
                self._check(found)
            if self._flags.bench:
                self._bench(found)
        except Exception as error:  # the graph may have failed on these very inputs, which the user has been shown
            cause = screened(f"{type(error).__name__}: {error}")
            found.problem = f"graph {self.record.name} could not be replayed ({cause})"
        self.record.comparison = found

    def _check(self, found: Comparison) -> None:
        (expected, _), (actual, _) = self._run(self._eager), self._run(self._compiled)
        found.matches, found.max_error = True, 0.0
        # A gradient that is zero but for rounding, as of a bias before a norm, is judged beside the others.
        gradient_scale = max((_largest(value) for name, value in expected.items() if "gradient" in name), default=0.0)
        for name, wanted in expected.items():
            error, allowed = _difference(actual.get(name), wanted, gradient_scale if "gradient" in name else 0.0)
            found.max_error = max(found.max_error, error)
            if error > allowed and found.matches:
                found.matches = False
                found.problem = f"{name} of graph {self.record.name} is off by {error:.3g}"

    def _bench(self, found: Comparison) -> None:
        """The two take turns, so that both meet the same noise."""
        eager, compiled = [], []
        self._run(self._eager), self._run(self._compiled)  # the first backward may compile
        deadline = time.perf_counter() + _BENCH_SECONDS
        for done in range(_BENCH_ROUNDS.stop):
            if done >= _BENCH_ROUNDS.start and time.perf_counter() > deadline:
                break
            eager.append(self._run(self._eager)[1])
            compiled.append(self._run(self._compiled)[1])
        found.eager_seconds, found.compiled_seconds = statistics.median(eager), statistics.median(compiled)

    def _run(self, function: Runnable) -> tuple[dict[str, torch.Tensor], float]:
        """Every tensor that one call and its backward give or change, by name, and the seconds that they took."""
        with torch.inference_mode(False), torch.enable_grad():
            inputs = _copies(self._inputs)
            # The graph may write to its inputs, which autograd forbids for a leaf; so each is one step from a leaf.
            leaves = [inputs[index].detach().requires_grad_() for index in self._differentiable]
            for index, leaf in zip(self._differentiable, leaves):
                inputs[index] = _Alias.apply(leaf)
        with self._modes():
            start = self._clock()
            outputs = function(*inputs)
            seconds = self._clock() - start
        values = {f"output {index}": value for index, value in enumerate(outputs)}
        values.update((f"input {index}", value) for index, value in enumerate(inputs))
        if roots := [output for output in _tensors(outputs) if output.requires_grad]:
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(root.shape, generator=generator).to(root) for root in roots]
            start = self._clock()
            gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if leaves else ()
            seconds += self._clock() - start
            values.update((f"the gradient of input {i}", value) for i, value in zip(self._differentiable, gradients))
        return {name: value.detach() for name, value in values.items() if isinstance(value, torch.Tensor)}, seconds

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        devices = [] if self._device == "cpu" else range(torch.get_device_module(self._device).device_count())
        with (
            torch.random.fork_rng(devices, device_type="cuda" if self._device == "cpu" else self._device),
            torch.inference_mode(self._inference),
            torch.set_grad_enabled(self._grad),
            torch.autocast(self._device, *self._autocast),
        ):
            yield

    def _clock(self) -> float:
        if self._device != "cpu":
            torch.get_device_module(self._device).synchronize()
        return time.perf_counter()


class _Alias(torch.autograd.Function):
    """The same memory, as a tensor that is neither a leaf nor a view."""

    @staticmethod
    def forward(_context: object, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(_context: object, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def _tensors(values: Sequence[object]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _can_copy(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized)


def _copies(values: Sequence[object]) -> list[Any]:
    """Copies with the same strides, which share memory with each other as the originals do."""
    storages: dict[int, Any] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())

    return [copy(value) if isinstance(value, torch.Tensor) else value for value in values]


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().nan_to_num(0.0, 0.0).max()) if tensor.numel() else 0.0


def _difference(actual: torch.Tensor | None, wanted: torch.Tensor, least_scale: float) -> tuple[float, float]:
    """The largest absolute difference, and how large it may be."""
    if actual is None or (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return float("inf"), 0.0
    differs = (actual != wanted) & ~(actual.isnan() & wanted.isnan())
    if not differs.any():
        return 0.0, 0.0
    wide = torch.complex128 if wanted.is_complex() else torch.float64
    gaps = (actual[differs].cpu().to(wide) - wanted[differs].cpu().to(wide)).abs()
    error = float(gaps.nan_to_num(float("inf"), float("inf")).max())
    tolerance = _TOLERANCES.get(wanted.real.dtype if wanted.is_complex() else wanted.dtype)
    if tolerance is None:
        return max(error, 1.0), 0.0
    return error, tolerance * max(_largest(wanted), least_scale, 1e-2)
