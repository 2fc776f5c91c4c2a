"""Makes an optimizer's step with one launch for all the parameters that are due the same update."""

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

from jitnb.optimizers.formulas import C_TYPES, Formula
from jitnb.optimizers.kernels import FlatKernel, Recipe, Site, are_flat, is_plain
from jitnb.optimizers.probing import COUNTERS, Update, formula_for, next_update
from jitnb.torch_private import global_step_hooks, mark_step_called, step_post_hooks, step_pre_hooks

_Head = tuple[Any, ...]  # of a parameter: its group, its position among the tensors, and the keys of its state

_FORMULAS = 6  # that are written for one batch. A step that keeps taking other branches is probed each time
_TRAITS = attrgetter("dtype", "shape", "device")


@dataclasses.dataclass(eq=False)
class _Batch:
    """Parameters that are due the same update. It names their tensors by position in the list that `_survey` gives."""

    group: int
    params: list[int] = dataclasses.field(default_factory=list)
    flat: list[int] = dataclasses.field(default_factory=list)  # the kernel's operands, row after row
    lengths: list[int] = dataclasses.field(default_factory=list)
    others: list[list[int]] = dataclasses.field(default_factory=list)  # rows that torch's operators must update
    # The memory of each row's counters. Calling `item` and `fill_` on them would take half of a step's Python.
    counters: list[list[c_float | c_double]] = dataclasses.field(default_factory=list)
    probes: int = 0
    # As of the latest probe.
    update: Update | None = None
    formula: Formula | None = None
    kernel: FlatKernel | None = None


class Stepper:
    """The steps of one optimizer at one line. It holds none of the optimizer's tensors."""

    def __init__(self, site: Site) -> None:
        self.site = weakref.ref(site)  # its kernels go when the compiled code does
        self._outline: object = None
        self._batches: list[_Batch] = []  # none if torch must make the step

    def step(self, optimizer: Optimizer, site: Site) -> bool:
        """Do what `optimizer.step()` does, or do nothing and return False. Grad mode must be off."""
        try:
            tensors, heads, outline = _survey(optimizer)
        except (AttributeError, RuntimeError, TypeError):  # a tensor is sparse, or the state holds something else
            return False
        if outline != self._outline or not all(map(_are_in_step, self._batches)):
            self._outline, self._batches = None, _batches(tensors, heads)
            self._outline = outline
        is_worth_it = False
        for batch in self._batches:
            if not (update := _update(batch, optimizer, tensors)):
                return False
            is_worth_it |= len(update.arithmetic.calls) > 1
        # All are compiled first, since Ctrl-C is most likely to come while one is.
        if not is_worth_it or not all(
            each.kernel or _compile(each, optimizer, tensors, site) for each in self._batches
        ):
            return False
        if "step" in vars(optimizer):
            mark_step_called(optimizer)
        for batch in self._batches:
            _apply(batch, optimizer, tensors)
        return True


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
    layouts = list(map(type, tensors)), list(map(_TRAITS, tensors)), list(map(torch.Tensor.stride, tensors))
    return tensors, heads, (heads, addresses, distinct, layouts, any(map(torch.Tensor.is_conj, tensors)))


def _batches(tensors: Sequence[torch.Tensor], heads: Sequence[_Head]) -> list[_Batch]:
    batches: dict[object, _Batch] = {}
    if len({id(tensors[head[1]]) for head in heads}) < len(heads):
        return []
    for group, start, *names in heads:
        param, places = tensors[start], dict(zip(("param", "grad", *names), itertools.count(start)))
        counters = [tensors[places.pop(name)] for name in names if name in COUNTERS]
        operands = [tensors[place] for place in places.values()]
        if any(_TRAITS(each) != _TRAITS(param) or each.is_conj() for each in operands):
            return []
        if not all(map(is_plain, operands := list(map(_as_real, operands)))):
            return []
        if not all(type(each) is torch.Tensor and not each.ndim and each.is_cpu for each in counters) or not (
            C_TYPES.keys() >= {each.dtype for each in counters}
        ):
            return []
        key = group, param.dtype, param.device, *names, *((each.item(), each.dtype) for each in counters)
        batch = batches.setdefault(key, _Batch(group))
        batch.params.append(start)
        batch.counters.append([C_TYPES[each.dtype].from_address(each.data_ptr()) for each in counters])
        if are_flat(operands):
            batch.flat += places.values()
            batch.lengths.append(operands[0].numel())
        else:
            batch.others.append(list(places.values()))
    return list(batches.values())


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    """torch's optimizers take a complex number for two real ones."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _are_in_step(batch: _Batch) -> bool:
    values = [each.value for row in batch.counters for each in row]
    return values == values[: len(batch.counters[0])] * len(batch.counters)


def _update(batch: _Batch, optimizer: Optimizer, tensors: Sequence[torch.Tensor]) -> Update | None:
    """Work out `batch.update` for this step."""
    group = optimizer.param_groups[batch.group]
    if batch.formula and batch.update:
        try:
            if found := batch.formula(group, [each.value for each in batch.counters[0]]):
                batch.update = Update(batch.update.arithmetic, found[0], found[1], {})
                return batch.update
        except (ArithmeticError, LookupError, TypeError):  # the real step will say what is wrong
            pass
    batch.formula = batch.kernel = None
    param = tensors[batch.params[0]]
    state = optimizer.state.get(param, {})
    batch.update = next_update(optimizer, group, _as_real(param), state)
    if batch.update and 0 < batch.probes <= _FORMULAS:  # a batch that lasts for only one step would not repay it
        batch.formula = formula_for(optimizer, group, _as_real(param), state, batch.update)
    batch.probes += 1
    return batch.update


def _compile(batch: _Batch, optimizer: Optimizer, tensors: Sequence[torch.Tensor], site: Site) -> FlatKernel | None:
    assert batch.update
    arithmetic, title = batch.update.arithmetic, f"{type(optimizer).__name__}.step"
    recipe = Recipe(title, arithmetic, ("param", "grad", *arithmetic.buffers), numbers=len(batch.update.numbers))
    batch.kernel = site.kernel(recipe, _as_real(tensors[batch.params[0]]), batch.lengths)
    return batch.kernel


def _apply(batch: _Batch, optimizer: Optimizer, tensors: Sequence[torch.Tensor]) -> None:
    assert batch.update and batch.kernel
    arithmetic, numbers, counters, new_buffers = batch.update
    if isinstance(counters, list):  # from the formula
        for row in batch.counters:
            for counter, value in zip(row, counters):
                counter.value = value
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
    if tensors[batch.params[0]].is_complex():
        flat, others = list(map(_as_real, flat)), [list(map(_as_real, row)) for row in others]
    for row in others:
        arithmetic(*row, *numbers)
    if flat:
        batch.kernel(flat, batch.lengths, numbers)


def has_plain_step(optimizer: Optimizer) -> bool:
    """All that can be told before the gradients are there."""
    step = vars(optimizer).get("step")
    if step is not None and not getattr(step, "_wrapped_by_lr_sched", False):
        return False
    if not _is_torchs(type(optimizer), type(optimizer).step):  # type: ignore[arg-type]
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
