"""Imported inside the kernel: copies of the user's namespace that can be compared after it has been reset."""

import re

import torch

from tests.comparing import any_rounding, assert_same

taken = []


def take(shell):
    own = {name: value for name, value in shell.user_ns.items() if not re.fullmatch(r"_+|_i*\d*", name)}
    variables = {name: describe(value) for name, value in sorted(own.items()) if name not in shell.user_ns_hidden}
    taken.append({**variables, "random state": describe(torch.get_rng_state()), "grad mode": torch.is_grad_enabled()})


def describe(value):
    if isinstance(value, torch.Tensor):
        gradient = describe(value.grad) if value.is_leaf else "not a leaf"
        return [value.detach().clone(), value.stride(), value.requires_grad, gradient]
    if isinstance(value, torch.nn.Module):
        return describe(value.state_dict(keep_vars=True))
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [value.__class__.__name__, *map(describe, value)]
    if value is None or isinstance(value, int | float | str):
        return value
    return value.__class__.__name__, getattr(value, "__qualname__", None)


def compare_last_two():
    assert_same(taken.pop(), taken.pop(), "namespace", any_rounding)
