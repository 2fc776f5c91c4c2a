"""Makes an optimizer's step with one launch for all the parameters that are due the same update.

A step follows large kernels, so its Python meets cold caches, where each function that it calls costs microseconds.
The usual step, which is like the last one, therefore calls few: `_survey`, the batch's formula, and its kernel.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Sequence
from ctypes import c_double, c_float
from operator import attrgetter
from typing import Any

import torch
from torch.optim import Optimizer

from jitnb.journal.units import BreakRecord
from jitnb.optimizers.formulas import C_TYPES, Formula
from jitnb.optimizers.kernels import FlatKernel, Recipe, Site, are_flat, is_plain
from jitnb.optimizers.probing import COUNTERS, Update, formula_for, next_update
from jitnb.torch_private import global_step_hooks, mark_step_called, step_post_hooks, step_pre_hooks

_Head = tuple[Any, ...]  # of a parameter: its group, its position among the tensors, and the keys of its state

_FORMULAS = 6  # that are written for one batch. A step that keeps taking other branches is probed each time
_TRAITS = attrgetter("__class__", "dtype", "shape", "is_cpu")
_OPERAND_TRAITS = attrgetter("dtype", "shape", "device")
_VALUE = attrgetter("value")


@dataclasses.dataclass(eq=False)
class _Batch:
    """Parameters that are due the same update. It names their tensors by position in the list that `_survey` gives."""

    group: int
    is_complex: bool
    params: list[int] = dataclasses.field(default_factory=list)
    flat: list[int] = dataclasses.field(default_factory=list)  # the kernel's operands, row after row
    lengths: list[int] = dataclasses.field(default_factory=list)
    others: list[list[int]] = dataclasses.field(default_factory=list)  # rows that torch's operators must update
    # The memory of the counters, row after row. Calling `item` and `fill_` would take half of a step's Python.
    counters: list[c_float | c_double] = dataclasses.field(default_factory=list)
    probes: int = 0
    # As of the latest probe.
    update: Update = dataclasses.field(init=False)
    formula: Formula | None = None
    kernel: FlatKernel | None = None


class Stepper:
    """The steps of one optimizer at one line. It holds none of the optimizer's tensors."""

    def __init__(self, boundary: BreakRecord, site: Site) -> None:
        self.boundary, self._site = weakref.ref(boundary), weakref.proxy(site)  # they go when the compiled code does
        self._outline: object = None
        self._batches: list[_Batch] = []  # none if torch must make the step
        self._has_kernels = False
        self.is_off = False

    def step(self, optimizer: Optimizer) -> bool:
        """Do what `optimizer.step()` does, or do nothing and return False."""
        try:
            tensors, heads, outline = _survey(optimizer)
        except (AttributeError, RuntimeError, TypeError):  # a tensor is sparse, or the state holds something else
            return False
        if outline != self._outline:
            self._outline, self._batches = None, _batches(tensors, heads)
            self._outline = outline
        results = []
        for batch in self._batches:
            counts, rows = list(map(_VALUE, batch.counters)), len(batch.params)
            if (first := counts[: len(counts) // rows]) * rows != counts:  # some have been stepped without the others
                self._batches = _batches(tensors, heads)
                return self.step(optimizer)
            try:
                found = batch.formula and batch.formula(optimizer.param_groups[batch.group], first)
            except (ArithmeticError, LookupError, TypeError):  # the real step will say what is wrong
                found = None
            if not found:
                self._has_kernels = False
                if not _probe(batch, optimizer, tensors):
                    return False
            if batch.is_complex and any(map(torch.Tensor.is_conj, tensors)):
                return False
            results.append(found)
        if not (results and (self._has_kernels or self._compile(optimizer, tensors))):
            return False
        if "step" in optimizer.__dict__:
            mark_step_called(optimizer)
        for batch, found in zip(self._batches, results):
            if found:
                for counter, count in zip(batch.counters, found[1] * len(batch.params)):
                    counter.value = count
            if found and batch.kernel and not (batch.others or batch.is_complex):
                batch.kernel.launch(list(map(tensors.__getitem__, batch.flat)), batch.lengths, found[0])
            else:
                _apply(batch, optimizer, tensors, found and found[0])
        return True

    def _compile(self, optimizer: Optimizer, tensors: Sequence[torch.Tensor]) -> bool:
        """All are compiled before any is launched, since Ctrl-C is most likely to come while one is."""
        for batch in self._batches:
            arithmetic, title = batch.update.arithmetic, f"{type(optimizer).__name__}.step"
            names, like = ("param", "grad", *arithmetic.buffers), tensors[batch.params[0]].real
            recipe = Recipe(title, arithmetic, names, numbers=len(batch.update.numbers))
            batch.kernel = self._site.kernel(recipe, like, batch.lengths)
        self._has_kernels = all(batch.kernel for batch in self._batches)
        return self._has_kernels


def _survey(optimizer: Optimizer) -> tuple[list[torch.Tensor], list[_Head], object]:
    """Each parameter that has a gradient, followed by that and by its state, and all that decides their batches."""
    tensors: list[torch.Tensor] = []
    heads: list[_Head] = []
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if (grad := param.grad) is not None:
                state = optimizer.state.get(param, {})
                heads.append((index, len(tensors), *state))
                tensors += param, grad, *state.values()
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    distinct = len(set(addresses))
    for head in heads:
        addresses[head[1] + 1] = 0  # a gradient moves from step to step
    return tensors, heads, (heads, addresses, distinct, *map(_TRAITS, tensors), *map(torch.Tensor.stride, tensors))


def _batches(tensors: Sequence[torch.Tensor], heads: Sequence[_Head]) -> list[_Batch]:
    batches: dict[object, _Batch] = {}
    if len({each.data_ptr() or id(each) for each in tensors}) < len(tensors):  # torch's order of writes then shows
        return []
    for group, start, *names in heads:
        param, places = tensors[start], dict(zip(("param", "grad", *names), itertools.count(start)))
        counters = [tensors[places.pop(name)] for name in names if name in COUNTERS]
        operands = [tensors[place] for place in places.values()]
        if any(_OPERAND_TRAITS(each) != _OPERAND_TRAITS(param) for each in operands):
            return []
        if not all(map(is_plain, operands := [_as_real(x.conj() if x.is_conj() else x) for x in operands])):
            return []
        if not all(type(each) is torch.Tensor and not each.ndim and each.is_cpu for each in counters) or not (
            C_TYPES.keys() >= {each.dtype for each in counters}
        ):
            return []
        key = group, param.dtype, param.device, *names, *((each.item(), each.dtype) for each in counters)
        batch = batches.setdefault(key, _Batch(group, param.is_complex()))
        batch.params.append(start)
        batch.counters += [C_TYPES[each.dtype].from_address(each.data_ptr()) for each in counters]
        if are_flat(operands):
            batch.flat += places.values()
            batch.lengths.append(operands[0].numel())
        else:
            batch.others.append(list(places.values()))
    return list(batches.values())


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    """torch's optimizers take a complex number for two real ones."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@torch.no_grad()
def _probe(batch: _Batch, optimizer: Optimizer, tensors: Sequence[torch.Tensor]) -> bool:
    """Work out `batch.update` for this step, by running torch's Python."""
    group, param = optimizer.param_groups[batch.group], tensors[batch.params[0]]
    state, batch.formula = optimizer.state.get(param, {}), None
    if not (update := next_update(optimizer, group, param.real, state)):
        return False
    if 0 < batch.probes <= _FORMULAS:  # a batch that lasts for only one step would not repay it
        batch.formula = formula_for(optimizer, group, param.real, state, update)
    batch.update, batch.probes = update, batch.probes + 1
    return True


@torch.no_grad()
def _apply(batch: _Batch, optimizer: Optimizer, tensors: Sequence[torch.Tensor], given: list[float] | None) -> None:
    """`given` has the numbers if the formula gave them. The state then needs no more than its counters' new values."""
    assert batch.kernel
    arithmetic, numbers, counters, new_buffers = batch.update
    if given is not None:
        numbers = given
    elif counters or new_buffers:
        for param in map(tensors.__getitem__, batch.params):
            state = optimizer.state[param]
            state.update({key: state[key].copy_(x) if key in state else x.clone() for key, x in counters.items()})
            for key, fill in new_buffers.items():
                state[key] = torch.full_like(param, complex(fill, fill) if param.is_complex() else fill)
    flat, others = [tensors[place] for place in batch.flat], [[tensors[place] for place in row] for row in batch.others]
    if new_buffers:  # they come last in each row
        extended = lambda row: [*row, *(optimizer.state[row[0]][name] for name in new_buffers)]
        width = batch.kernel.width - len(new_buffers)
        flat = [each for start in range(0, len(flat), width) for each in extended(flat[start : start + width])]
        others = list(map(extended, others))
    if batch.is_complex:
        flat, others = list(map(_as_real, flat)), [list(map(_as_real, row)) for row in others]
    for row in others:
        arithmetic(*row, *numbers)
    if flat:
        batch.kernel.launch(flat, batch.lengths, numbers)


def has_plain_step(optimizer: Optimizer) -> bool:
    """All that can be told before the gradients are there."""
    step = optimizer.__dict__.get("step")
    if step is not None and not getattr(step, "_wrapped_by_lr_sched", False):
        return False
    if torch.is_inference_mode_enabled() or not _is_torchs(type(optimizer), type(optimizer).step):  # type: ignore[arg-type]
        return False
    for group in optimizer.param_groups:
        if group.get("fused") or group.get("capturable") or group.get("differentiable"):
            return False
    has_hooks = step_pre_hooks(optimizer) or step_post_hooks(optimizer) or any(global_step_hooks)
    return not (has_hooks or hasattr(optimizer, "grad_scale"))


@functools.lru_cache(32)
def _is_torchs(kind: type, step: object) -> bool:
    """A subclass of the user's may have effects that a probe would repeat. LBFGS needs its closure."""
    modules = kind.__module__, inspect.unwrap(step).__module__  # type: ignore[arg-type]
    return all(each.startswith("torch.optim.") for each in modules) and kind is not torch.optim.LBFGS
