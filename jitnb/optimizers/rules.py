"""Each known optimizer as two things: the arithmetic on one parameter, and the bookkeeping that feeds it.

The state has torch's own names and types, so that an optimizer can go on eagerly, or be saved, after any step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Group = dict[str, Any]
State = dict[str, torch.Tensor]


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
    arithmetic: Callable[..., None]  # of the parameter, its gradient, `state` and `numbers`
    state: State
    numbers: dict[str, float]


def _sgd(group: Group, states: Any, param: torch.Tensor) -> Update:
    decay, momentum = float(group["weight_decay"]), float(group["momentum"])
    is_first = momentum != 0 and states[param].get("momentum_buffer") is None
    if is_first:
        states[param]["momentum_buffer"] = torch.empty_like(param)
    numbers = {"lr": float(group["lr"]), "weight_decay": decay, "momentum": momentum, "gain": 1.0 - group["dampening"]}
    arithmetic = Sgd(group["maximize"], decay != 0, momentum != 0, is_first, group["nesterov"])
    return Update(arithmetic, {"momentum_buffer": states[param]["momentum_buffer"]} if momentum else {}, numbers)


def _adam(group: Group, states: Any, param: torch.Tensor) -> Update:
    state = states[param]
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]
    if not state:
        dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
        state.update(step=torch.tensor(0.0, dtype=dtype), **{name: torch.zeros_like(param) for name in names})
    step = state["step"].add_(1).item()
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
    return Update(Adam(group["maximize"], decay), {name: state[name] for name in names}, numbers)


# By exact class, since a subclass may step differently. A rule advances the parameter's step count.
RULES: dict[type, Callable[[Group, Any, torch.Tensor], Update]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
}
