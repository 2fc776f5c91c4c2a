"""Imported inside the kernel: copies of the user's namespace that can be compared after it has been reset."""

import re

import torch

taken = []


def take(shell):
    own = {name: value for name, value in shell.user_ns.items() if not re.fullmatch(r"_+|_i*\d*", name)}
    variables = {name: describe(value) for name, value in own.items() if name not in shell.user_ns_hidden}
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


def assert_same(actual, expected, path="namespace"):
    assert type(actual) is type(expected), path
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected), f"{path}: {set(actual) ^ set(expected)}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, msg=lambda words: f"{path}: {words}")
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"


def compare_last_two():
    assert_same(taken.pop(), taken.pop())
