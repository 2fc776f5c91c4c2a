"""Tensor subclasses, other classes with `__torch_function__`, and NumPy."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.recording.compiling import assert_as_eager, break_kinds, compile, facts, leaf


class Plain(torch.Tensor):
    def doubled(self):
        return self * 2


class Logged(torch.Tensor):
    log = []

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.log.append(func.__name__)
        if func is torch.sin:
            func = torch.cos
        return super().__torch_function__(func, types, args, kwargs)


class Unwrapping(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def program(x, other):
    y = F.relu(torch.sin(x) + 1) * x.shape[0]
    y += other
    return torch.cat([other - y, 2 / y[:1]]), y.T, x.max(0).values, x.split(1), type(y).__name__


@pytest.mark.parametrize("cls", [Plain, Logged])
def test_subclass_is_traced_through_its_override(cls):
    outcomes = []
    compiled = compile(program, fullgraph=True)
    for function in (program, compiled, compiled):
        x = leaf(2, 3)
        Logged.log.clear()
        *results, name = function(x.as_subclass(cls), torch.ones(2, 3))
        log, leaves = list(Logged.log), torch.utils._pytree.tree_leaves(results)
        plain = [y.as_subclass(torch.Tensor) for y in leaves]
        outcomes.append(((name, log, list(map(type, leaves))), plain, torch.autograd.grad(plain[0].sum(), x)))
    for outcome in outcomes[1:]:
        assert outcome[0] == outcomes[0][0]
        torch.testing.assert_close(outcome[1:], outcomes[0][1:])
    assert len(facts(compiled)["graphs"]) == 1


def test_subclass_made_in_the_trace_and_override_that_disables_itself():
    def function(x, y):
        return x.as_subclass(Plain).doubled(), y.exp() + y

    compiled, y = compile(function, fullgraph=True), torch.ones(3).as_subclass(Unwrapping)
    got, want = compiled(leaf(3), y), function(leaf(3), y)
    assert list(map(type, got)) == [Plain, torch.Tensor]
    torch.testing.assert_close(got, want)


def test_override_on_a_class_that_is_no_tensor():
    class Doubled:
        def __init__(self, tensor):
            self.tensor = tensor

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func(*[x.tensor * 2 if isinstance(x, Doubled) else x for x in args], **(kwargs or {}))

    assert_as_eager(lambda x: torch.add(x, Doubled(x)) + F.silu(Doubled(x)), leaf(3), fullgraph=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x / np.sqrt(x.shape[-1]) + np.pi,
        lambda x, a: np.float32(0.1) * x + a.mean() - math.sqrt(a[1]),
        lambda x, a: x.view(np.prod(x.shape)),
        lambda x, a: x * torch.from_numpy(np.exp(a * 2 + 1)),
        lambda x, a: torch.tensor(np.float64(3)) + torch.as_tensor(a, dtype=torch.float32) * x,
        lambda x, a: x[:, np.argsort(-a)],
        lambda x, a: x + 1 if a.max() > 0 and len(a) == a.shape[0] else x,
    ],
)
def test_numpy_breaks_no_graph_and_is_never_stale(function):
    array = np.array([0.5, 2.0, 1.0])
    compiled = assert_as_eager(function, leaf(2, 3), array, fullgraph=True)
    for _ in range(2):
        array[:] = array[::-1] * 2 + np.arange(3)
        torch.testing.assert_close(compiled(leaf(2, 3), array), function(leaf(2, 3), array))


@pytest.mark.breaks("native_call")
def test_numpy_sees_the_graphs_write_and_the_graph_sees_numpys():
    def function(array):
        tensor = torch.from_numpy(array).add_(1)
        total = array.sum()
        array[0] = 100
        return tensor * 2, total, array

    compiled = compile(function)
    for _ in range(2):
        torch.testing.assert_close(compiled(np.arange(3.0)), function(np.arange(3.0)))
    assert break_kinds(compiled) == ["native_call"] * 2


def test_equal_numpy_calls_give_separate_arrays():
    a, b, _ = compile(lambda x: (np.zeros(2), np.zeros(2), x + 1), fullgraph=True)(torch.ones(1))
    assert a is not b


@pytest.mark.breaks("native_call")
def test_numpy_random_draws_on_every_call():
    compiled = compile(lambda x: x * np.random.rand())
    np.random.seed(0)
    got = [compiled(torch.ones(1, dtype=torch.float64)).item() for _ in range(3)]
    np.random.seed(0)
    assert got == [np.random.rand() for _ in range(3)]


@pytest.mark.breaks("unsupported_tensor")
def test_sparse_tensor_breaks_with_a_reason():
    sparse = torch.eye(3).to_sparse()
    assert_as_eager(lambda x: torch.mm(sparse, x.sin()).cos(), leaf(3, 3), breaks=["unsupported_tensor"])
