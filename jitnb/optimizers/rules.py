"""Each known optimizer as two things: the arithmetic on one parameter, and the bookkeeping that feeds it.

The state has torch's own names and types, so that an optimizer can go on eagerly, or be saved, after any step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Group = dict[str, Any]

_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # adding a Python number takes twice as long


@dataclass(frozen=True)
class Sgd:
    """The fields are the settings that change the arithmetic. Every number is an input, so schedulers are free."""

    maximize: bool
    decays: bool
    has_momentum: bool
    is_first: bool  # the first step sets the momentum to the gradient
    nesterov: bool

    def __call__(self, param: Any, grad: Any, *rest: Any) -> None:
        *buffers, lr, weight_decay, momentum, gain = rest
        grad = -grad if self.maximize else grad
        grad = grad + param * weight_decay if self.decays else grad
        if self.has_momentum:
            (buffer,) = buffers
            buffer.copy_(grad if self.is_first else buffer * momentum + grad * gain)
            grad = grad + buffer * momentum if self.nesterov else buffer
        param.sub_(grad * lr)


@dataclass(frozen=True)
class Adam:
    maximize: bool
    decay: str  # "none", "coupled" or "decoupled"

    def __call__(self, param: Any, grad: Any, mean: Any, square: Any, *rest: Any) -> None:
        *peaks, step_size, decay, gain1, beta2, gain2, unbias, eps = rest
        grad = -grad if self.maximize else grad
        if self.decay == "coupled":
            grad = grad + param * decay
        elif self.decay == "decoupled":
            param.mul_(decay)
        mean.add_((grad - mean) * gain1)
        square.copy_(square * beta2 + grad * gain2 * grad)
        for peak in peaks:  # AMSGrad
            square = peak.copy_(torch.maximum(peak, square))
        param.sub_(mean * step_size / (square.sqrt() / unbias + eps))


@dataclass(frozen=True)
class Update:
    """What is done to each parameter of a group that is at one point of its training."""

    arithmetic: Callable[..., None]  # of the parameter, its gradient, the tensors of `state` and `numbers`
    state: tuple[str, ...]
    numbers: dict[str, float]


@dataclass(frozen=True)
class Rule:
    advance: Callable[[Group, Any, torch.Tensor], Any]  # counts a step in a parameter's state, and says where it is
    update: Callable[[Group, Any], Update]
    is_worth_fusing: Callable[[Group], bool] = lambda group: True


def _advance_sgd(group: Group, states: Any, param: torch.Tensor) -> bool:
    is_first = group["momentum"] != 0 and states[param].get("momentum_buffer") is None
    if is_first:
        states[param]["momentum_buffer"] = torch.empty_like(param)
    return is_first


def _sgd(group: Group, is_first: bool) -> Update:
    decay, momentum = float(group["weight_decay"]), float(group["momentum"])
    numbers = {"lr": float(group["lr"]), "weight_decay": decay, "momentum": momentum, "gain": 1.0 - group["dampening"]}
    arithmetic = Sgd(group["maximize"], decay != 0, momentum != 0, is_first, group["nesterov"])
    return Update(arithmetic, ("momentum_buffer",) if momentum else (), numbers)


def _moments(group: Group) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]


def _advance_adam(group: Group, states: Any, param: torch.Tensor) -> float:
    state = states[param]
    if not state:
        dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
        state["step"] = torch.tensor(0.0, dtype=dtype)
        state.update({name: torch.zeros_like(param) for name in _moments(group)})
    return state["step"].add_(_ONE).item()


def _adam(group: Group, step: float) -> Update:
    lr, weight_decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), map(float, group["betas"])
    decay = "none" if weight_decay == 0 else "decoupled" if group["decoupled_weight_decay"] else "coupled"
    numbers = {
        "step_size": lr / (1 - beta1**step),
        "decay": 1 - lr * weight_decay if decay == "decoupled" else weight_decay,
        "gain1": 1 - beta1,
        "beta2": beta2,
        "gain2": 1 - beta2,
        "unbias": (1 - beta2**step) ** 0.5,
        "eps": float(group["eps"]),
    }
    return Update(Adam(group["maximize"], decay), _moments(group), numbers)


# By exact class, since a subclass may step differently.
RULES: dict[type, Rule] = {
    # With neither, torch's step is one operator a parameter already.
    torch.optim.SGD: Rule(_advance_sgd, _sgd, lambda group: bool(group["momentum"] or group["weight_decay"])),
    torch.optim.Adam: Rule(_advance_adam, _adam),
    torch.optim.AdamW: Rule(_advance_adam, _adam),
}
