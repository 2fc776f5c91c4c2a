"""Makes an optimizer's step with one launch for all the parameters that are due the same update."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from jitnb.optimizers.formulas import Formula
from jitnb.optimizers.kernels import FlatKernel, Recipe, Site, are_flat, is_plain
from jitnb.optimizers.probing import COUNTERS, Update, formula_for, next_update
from jitnb.torch_private import global_step_hooks, mark_step_called, step_post_hooks, step_pre_hooks

State = dict[str, torch.Tensor]

_FORMULAS = 6  # that are written for one batch. A step that keeps taking other branches is probed each time
_TRAITS = attrgetter("__class__", "dtype", "shape", "device")


class _Member(NamedTuple):
    group: int
    param: torch.Tensor
    grad: torch.Tensor
    state: State


@dataclasses.dataclass(eq=False)
class _Batch:
    """Parameters that are due the same update, by their positions among those that have a gradient."""

    group: int
    counters: list[str]
    flat: list[int] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)  # of those
    others: list[int] = dataclasses.field(default_factory=list)  # for which torch's operators do the arithmetic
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
            members, outline = _survey(optimizer)
        except (AttributeError, RuntimeError, TypeError):  # a tensor is sparse, or the state holds something else
            return False
        if outline != self._outline:
            self._outline, self._batches = None, _batches(members)
            self._outline = outline
        updates = [_update(batch, optimizer, members) for batch in self._batches]
        if None in updates or all(len(each.arithmetic.calls) == 1 for each in updates if each):  # nothing to fuse
            return False
        for batch in self._batches:  # first, since Ctrl-C is most likely to come while a kernel is compiled
            if not batch.kernel and batch.update:
                arithmetic, param = batch.update.arithmetic, members[(batch.flat or batch.others)[0]].param
                names, title = ("param", "grad", *arithmetic.buffers), f"{type(optimizer).__name__}.step"
                recipe = Recipe(title, arithmetic, names, numbers=len(batch.update.numbers))
                batch.kernel = site.kernel(recipe, param, batch.lengths)
        if "step" in vars(optimizer):
            mark_step_called(optimizer)
        for batch in self._batches:
            _apply(batch, members, optimizer.state)
        return True


def _survey(optimizer: Optimizer) -> tuple[list[_Member], object]:
    """The parameters that have a gradient, and all that decides how they are batched."""
    members, names, tensors, counters = [], [], [], []
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if (grad := param.grad) is not None:
                state = optimizer.state.get(param) or {}
                members.append(_Member(index, param, grad, state))
                names.append((index, id(param), param.data_ptr() == grad.data_ptr(), *state))
                tensors += param, grad
                for name, each in state.items():
                    (counters if name in COUNTERS else tensors).append(each)
    layouts = list(map(_TRAITS, tensors + counters)), list(map(torch.Tensor.stride, tensors))
    values = [each.item() for each in counters if each.is_cpu]
    return members, (names, layouts, list(map(values.index, values)))


def _batches(members: Sequence[_Member]) -> list[_Batch]:
    batches: dict[object, _Batch] = {}
    if len({id(member.param) for member in members}) < len(members):
        return []
    for position, (group, param, grad, state) in enumerate(members):
        counters = {name: each for name, each in state.items() if name in COUNTERS}
        tensors = [param, grad, *(each for name, each in state.items() if name not in COUNTERS)]
        if not all(is_plain(each) and _TRAITS(each)[1:] == _TRAITS(param)[1:] for each in tensors):
            return []
        if not all(type(each) is torch.Tensor and not each.ndim and each.is_cpu for each in counters.values()):
            return []
        key = group, param.dtype, param.device, *state, *((each.item(), each.dtype) for each in counters.values())
        batch = batches.setdefault(key, _Batch(group, list(counters)))
        if are_flat(tensors):
            batch.flat.append(position)
            batch.lengths.append(param.numel())
        else:
            batch.others.append(position)
    return list(batches.values())


def _update(batch: _Batch, optimizer: Optimizer, members: Sequence[_Member]) -> Update | None:
    """Work out `batch.update` for this step."""
    group, (_, param, _, state) = optimizer.param_groups[batch.group], members[(batch.flat or batch.others)[0]]
    if batch.formula and batch.update:
        with suppress(ArithmeticError, LookupError, TypeError):  # the real step will say what is wrong
            if found := batch.formula(group, [state[name].item() for name in batch.counters]):
                batch.update = Update(batch.update.arithmetic, found[0], dict(zip(batch.counters, found[1])), {})
                return batch.update
    batch.formula = batch.kernel = None
    batch.update = next_update(optimizer, group, param, state)
    if batch.update and 0 < batch.probes <= _FORMULAS:  # a batch that lasts for only one step would not repay it
        batch.formula = formula_for(optimizer, group, param, state, batch.update)
    batch.probes += 1
    return batch.update


def _apply(batch: _Batch, members: Sequence[_Member], states: dict[torch.Tensor, State]) -> None:
    assert batch.update and batch.kernel
    arithmetic, numbers, counters, new_buffers = batch.update
    tensors: list[torch.Tensor] = []
    for position in batch.flat + batch.others:
        _, param, grad, state = members[position]
        if not state and arithmetic.buffers:
            state = states[param]
        for name, value in counters.items():
            state[name] = state[name].fill_(value) if name in state else value.clone()  # type: ignore[union-attr]
        for name, fill in new_buffers.items():
            state[name] = torch.full_like(param, fill)
        tensors += param, grad, *map(state.__getitem__, arithmetic.buffers)
    width = batch.kernel.width
    for start in range(len(batch.flat) * width, len(tensors), width):
        arithmetic(*tensors[start : start + width], *numbers)
    if batch.flat:
        batch.kernel(tensors[: len(batch.flat) * width], batch.lengths, numbers)


def has_plain_step(optimizer: Optimizer) -> bool:
    """All that can be told before the gradients are there."""
    step = vars(optimizer).get("step")
    if step is not None and not getattr(step, "_wrapped_by_lr_sched", False):
        return False
    if not _is_torchs(type(optimizer), type(optimizer).step):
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
