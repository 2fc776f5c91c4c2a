"""Makes an optimizer's step with one kernel, compiled for flat tensors of any length, that serves every parameter."""

from __future__ import annotations

import dataclasses
import inspect
import statistics
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from jitnb.compiling import compile_in_progress
from jitnb.errors import Unsupported
from jitnb.graphs.contracts import CapturedGraph
from jitnb.journal.clock import clock_stopped
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.origin import Origin
from jitnb.journal.units import BreakRecord, Unit, VariantRecord
from jitnb.optimizers.probing import COUNTERS, Update, next_update
from jitnb.options import Options, is_strict
from jitnb.recording import InputHistory, Recorder
from jitnb.torch_private import global_step_hooks, mark_step_called, step_post_hooks, step_pre_hooks

State = dict[str, torch.Tensor]

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_TYPICAL_LENGTH = 1 << 18  # the kernel is tuned for it


@dataclasses.dataclass(eq=False)
class _Kernel:
    run: Callable[..., Any]
    variant: VariantRecord  # its hits are steps, each of which runs the kernel for many parameters


class _Batch(NamedTuple):
    update: Update
    members: list[tuple[torch.Tensor, torch.Tensor]]  # each parameter with its gradient


class FusedSteps:
    def __init__(self, compile_graph: Callable[..., Callable[..., Any]]) -> None:
        self._compile_graph = compile_graph
        # Each line that steps has kernels of its own, so that their times and places are that line's.
        self._kernels: weakref.WeakKeyDictionary[BreakRecord, dict[Any, _Kernel]] = weakref.WeakKeyDictionary()

    def may_fuse(self, optimizer: Optimizer, options: Options) -> bool:
        """All that can be told before the gradients are there. LBFGS, which needs its closure, is not elementwise."""
        kind = type(optimizer)  # a subclass of the user's may have effects that a probe would repeat
        is_torchs = kind.__module__.startswith("torch.optim.") and kind is not torch.optim.LBFGS
        return is_torchs and _generates_code(options) and _has_plain_step(optimizer)

    def __call__(self, optimizer: Optimizer, options: Options, unit: Unit, boundary: BreakRecord) -> bool:
        """Do what `optimizer.step()` does, or do nothing and return False."""
        if not self.may_fuse(optimizer, options):
            return False
        with torch.no_grad():
            batches = _batches(optimizer)
            if not batches or all(len(batch.update.arithmetic.calls) == 1 for batch in batches):  # nothing to fuse
                return False
            known, kernels = self._kernels.setdefault(boundary, {}), []
            for update, members in batches:  # first, since Ctrl-C is most likely to come while a kernel is compiled
                param = members[0][0]
                key = update.arithmetic, param.dtype, param.device
                if (kernel := known.get(key)) is None:
                    kernel = known[key] = self._new_kernel(optimizer, update, param, options, unit, boundary.origin)
                kernels.append(kernel)
            if "step" in vars(optimizer):
                mark_step_called(optimizer)
            for batch, kernel in zip(batches, kernels):
                _apply(batch, kernel, optimizer.state)
        for kernel in set(kernels):
            kernel.variant.hits += 1
        return True

    def _new_kernel(
        self,
        optimizer: Optimizer,
        update: Update,
        param: torch.Tensor,
        options: Options,
        unit: Unit,
        origin: Origin,
    ) -> _Kernel:
        record = GraphRecord(f"{type(optimizer).__name__}.step", origin=origin, is_update=True)
        source = "# No Python is generated here: step() calls the graph once for each parameter."
        variant = VariantRecord(origin, graph=record, source=source)
        with clock_stopped(), compile_in_progress():
            run = self._compile(update, param, options, record)
        # The report's rates are of an average call.
        lengths = [p.numel() for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        scale = statistics.fmean(lengths) / _TYPICAL_LENGTH
        for each in record.kernels:
            each.bytes_moved, each.flops = round(each.bytes_moved * scale), round(each.flops * scale)
        unit.variants.append(variant)
        unit.graphs.append(record)
        return _Kernel(run, variant)

    def _compile(
        self, update: Update, param: torch.Tensor, options: Options, record: GraphRecord
    ) -> Callable[..., Any]:
        try:
            with record.timing("capture"):
                captured = _capture(update, param, record)
            return self._compile_graph(captured, dataclasses.replace(options, observer=None), record)
        except Exception as error:  # the step is under way, and must be finished
            if is_strict() and not isinstance(error, Unsupported):
                raise
            record.fallbacks.append(f"the optimizer's update runs uncompiled: {error}")
            return update.arithmetic


def _batches(optimizer: Optimizer) -> list[_Batch] | None:
    """The parameters that have a gradient, by the update that each is due. None if torch must make this step."""
    batches: dict[object, _Batch] = {}
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            state = optimizer.state.get(param, {})
            if not _is_plain(param, grad, state):
                return None
            progress = [(name, each.item(), each.dtype) if name in COUNTERS else name for name, each in state.items()]
            key = index, param.dtype, param.device, *progress
            if key not in batches:
                if (update := next_update(optimizer, group, param, state)) is None:
                    return None
                batches[key] = _Batch(update, [])
            batches[key].members.append((param, grad))
    return list(batches.values())


def _apply(batch: _Batch, kernel: _Kernel, states: dict[torch.Tensor, State]) -> None:
    update = batch.update
    for param, grad in batch.members:
        state = states[param] if update.arithmetic.buffers else {}
        for name, value in update.counters.items():
            state[name] = state[name].copy_(value) if name in state else value.clone()
        for name, fill in update.new_buffers.items():
            state[name] = torch.full_like(param, fill)
        tensors = (param, grad, *[state[name] for name in update.arithmetic.buffers])
        if flat := _flattened(tensors):
            kernel.run(*flat, *update.numbers)
        else:
            update.arithmetic(*tensors, *update.numbers)


def _capture(update: Update, param: torch.Tensor, record: GraphRecord) -> CapturedGraph:
    def step(*inputs: object) -> object:
        return update.arithmetic(*inputs)

    recorder, origin = Recorder(InputHistory(), dynamic=True), record.origin
    assert origin is not None
    # All are kept alive, since the recorder tells its inputs apart by their ids.
    examples = {name: param.new_empty(_TYPICAL_LENGTH) for name in ("param", "grad", *update.arithmetic.buffers)}
    inputs = [recorder.add_tensor(example, name, name, "user", origin) for name, example in examples.items()]
    names = [f"n{index}" for index in range(len(update.numbers))]
    inputs += [recorder.add_number(0.5, name, name, origin, varies=True) for name in names]
    recorder.call(step, inputs, {}, origin)
    recording = recorder.finish([])
    record.ops = recording.ops
    return recording.captured()


def _generates_code(options: Options) -> bool:
    """A back end that studies graphs is better served by torch's own step."""
    return options.backend in ("auto", "cpu", "triton", "reference")


def _has_plain_step(optimizer: Optimizer) -> bool:
    step = vars(optimizer).get("step")
    if step is not None and not getattr(step, "_wrapped_by_lr_sched", False):
        return False
    if not inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim."):
        return False
    hooks = (step_pre_hooks(optimizer), step_post_hooks(optimizer), *global_step_hooks)
    settings = (
        group.get(name) for group in optimizer.param_groups for name in ("fused", "capturable", "differentiable")
    )
    return not (any(hooks) or any(settings) or hasattr(optimizer, "grad_scale") or torch.is_inference_mode_enabled())


def _is_plain(param: torch.Tensor, grad: torch.Tensor, state: State) -> bool:
    """Whether the kernel may be trusted with these tensors. If not, torch's own step works or says what is wrong."""
    dtype, shape, device = param.dtype, param.shape, param.device
    if dtype not in _DTYPES or type(param) not in (torch.nn.Parameter, torch.Tensor) or param.layout != torch.strided:
        return False
    for name, tensor in (("grad", grad), *state.items()):
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            return False
        if name in COUNTERS:
            if tensor.ndim or not tensor.is_cpu:
                return False
        elif tensor.dtype is not dtype or tensor.shape != shape or tensor.device != device:
            return False
    return True


def _flattened(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """The tensors as vectors in memory order, if they are dense and all laid out alike."""
    first = tensors[0]
    if first.numel() == 0 or first.data_ptr() == tensors[1].data_ptr():
        return None
    if all(map(torch.Tensor.is_contiguous, tensors)):
        return list(tensors) if first.dim() == 1 and first.numel() > 1 else [tensor.view(-1) for tensor in tensors]
    order = sorted(range(first.dim()), key=first.stride, reverse=True)
    permuted = [tensor.permute(order) for tensor in tensors]
    return [tensor.view(-1) for tensor in permuted] if all(map(torch.Tensor.is_contiguous, permuted)) else None
