"""Each known optimizer as two things: the arithmetic on one parameter, and the bookkeeping that feeds it.

The arithmetic uses torch's own operators in torch's order, since half types are rounded after each.
The state has torch's own names and types, so that an optimizer can go on eagerly, or be saved, after any step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Group = dict[str, Any]
State = dict[str, Any]

_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # adding a Python number takes twice as long


@dataclass(frozen=True)
class Sgd:
    """The fields are the settings that change the arithmetic. Every number is an input, so schedulers are free."""

    maximize: bool
    decays: bool
    has_momentum: bool
    is_first: bool  # the first step sets the momentum to the gradient
    nesterov: bool

    def __call__(self, param: torch.Tensor, grad: torch.Tensor, *rest: Any) -> None:
        *buffers, lr, weight_decay, momentum, gain = rest
        grad = -grad if self.maximize else grad
        grad = grad.add(param, alpha=weight_decay) if self.decays else grad
        if self.has_momentum:
            (buffer,) = buffers
            buffer.copy_(grad if self.is_first else (buffer * momentum).add(grad, alpha=gain))
            grad = grad.add(buffer, alpha=momentum) if self.nesterov else buffer
        param.sub_(grad, alpha=lr)


@dataclass(frozen=True)
class Adam:
    maximize: bool
    decay: str  # "none", "coupled" or "decoupled"

    def __call__(
        self, param: torch.Tensor, grad: torch.Tensor, mean: torch.Tensor, square: torch.Tensor, *rest: Any
    ) -> None:
        *peaks, step_size, decay, gain1, beta2, gain2, unbias, eps = rest
        grad = -grad if self.maximize else grad
        if self.decay == "coupled":
            grad = grad.add(param, alpha=decay)
        elif self.decay == "decoupled":
            param.mul_(decay)
        mean.lerp_(grad, gain1)
        square.mul_(beta2).addcmul_(grad, grad, value=gain2)
        for peak in peaks:  # AMSGrad
            square = peak.copy_(torch.maximum(peak, square))
        param.addcdiv_(mean, square.sqrt() / unbias + eps, value=step_size)


@dataclass(frozen=True)
class Update:
    """What is done to each parameter of a group that is at one point of its training."""

    arithmetic: Callable[..., None]  # of the parameter, its gradient, the tensors of `state` and `numbers`
    state: tuple[str, ...]
    numbers: dict[str, float]


@dataclass(frozen=True)
class Rule:
    progress: Callable[[State], Any]  # all that a parameter's update depends on in its state
    update: Callable[[Group, Any], Update]
    advance: Callable[[Update, State, torch.Tensor], None]  # makes the state ready, just before the update
    is_usual: Callable[[Group, State], bool]  # whether a state that is not empty is as torch makes it
    is_worth_fusing: Callable[[Group], bool] = lambda group: True


def _advance_sgd(update: Update, state: State, param: torch.Tensor) -> None:
    if state.get("momentum_buffer") is None:
        state["momentum_buffer"] = torch.zeros_like(param)


def _sgd(group: Group, is_first: bool) -> Update:
    decay, momentum = float(group["weight_decay"]), float(group["momentum"])
    numbers = {"lr": float(group["lr"]), "weight_decay": decay, "momentum": momentum, "gain": 1.0 - group["dampening"]}
    arithmetic = Sgd(group["maximize"], decay != 0, momentum != 0, is_first and momentum != 0, group["nesterov"])
    return Update(arithmetic, ("momentum_buffer",) if momentum else (), numbers)


def _advance_adam(update: Update, state: State, param: torch.Tensor) -> None:
    if not state:
        dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
        state.update(step=torch.tensor(0.0, dtype=dtype), **{name: torch.zeros_like(param) for name in update.state})
    state["step"].add_(_ONE)


def _adam(group: Group, step: float) -> Update:
    lr, weight_decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), map(float, group["betas"])
    decay = "none" if weight_decay == 0 else "decoupled" if group["decoupled_weight_decay"] else "coupled"
    numbers = {
        "step_size": -lr / (1 - beta1**step),
        "decay": 1 - lr * weight_decay if decay == "decoupled" else weight_decay,
        "gain1": 1 - beta1,
        "beta2": beta2,
        "gain2": 1 - beta2,
        "unbias": (1 - beta2**step) ** 0.5,
        "eps": float(group["eps"]),
    }
    return Update(Adam(group["maximize"], decay), _moments(group), numbers)


def _moments(group: Group) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]


def _is_usual_for_adam(group: Group, state: State) -> bool:
    step: Any = state.get("step")
    if type(step) is not torch.Tensor or step.ndim or step.dtype not in (torch.float32, torch.float64):
        return False
    return all(map(state.__contains__, _moments(group)))


_SGD = Rule(
    lambda state: state.get("momentum_buffer") is None,
    _sgd,
    _advance_sgd,
    lambda group, state: True,
    lambda group: bool(group["momentum"] or group["weight_decay"]),  # or else torch's step is one operator already
)
_ADAM = Rule(lambda state: state["step"].item() + 1 if state else 1.0, _adam, _advance_adam, _is_usual_for_adam)
# By exact class, since a subclass may step differently.
RULES: dict[type, Rule] = {torch.optim.SGD: _SGD, torch.optim.Adam: _ADAM, torch.optim.AdamW: _ADAM}
