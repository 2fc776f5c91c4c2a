"""Small linear algebra in generated kernels: eager's values, gradients and errors."""

import pytest
import torch
from torch import linalg

import jitnb


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-1])


OPERATORS = {
    "det": lambda a, b: linalg.det(a) + linalg.det(a.mT * 2),
    "slogdet": lambda a, b: torch.mul(*linalg.slogdet(a)),
    "solve": lambda a, b: linalg.solve(a, b) + linalg.solve(a, b[..., 0])[..., None],
    "solve on the right": lambda a, b: linalg.solve(a[0].mT, b.mT, left=False),
    "inv": lambda a, b: linalg.inv(a).tanh(),
    "cholesky": lambda a, b: torch.cholesky_solve(b, linalg.cholesky(positive(a), upper=True), upper=True),
}


def library_calls(seen):
    return {k.name.rpartition("_")[0] for graph in seen.graphs for k in graph.kernels if k.kind == "library"}


@pytest.mark.parametrize(("name", "size"), list(zip(OPERATORS, (4, 2, 3, 2, 3, 3))))
def test_values_and_gradients_are_eagers_and_come_from_kernels(name, size, seen):
    torch.manual_seed(0)
    inputs = [torch.randn(9, size, columns, dtype=torch.float64, requires_grad=True) for columns in (size, 2)]
    got, want = (function(*inputs) for function in (jitnb.compile(OPERATORS[name]), OPERATORS[name]))
    assert got.stride() == want.stride()
    gradients = [torch.autograd.grad(each.sin().sum(), inputs, allow_unused=True) for each in (got, want)]
    torch.testing.assert_close((got, gradients[0]), (want, gradients[1]))
    assert library_calls(seen) <= {"lapack_info", "linalg_check_errors"}


def outcome(function, a):
    try:
        return function(a).isfinite().all()
    except linalg.LinAlgError as error:
        return str(error)


@pytest.mark.parametrize("function", [lambda a: linalg.inv(a) * 2, lambda a: linalg.cholesky(a) * 2])
def test_nearly_singular_matrices_raise_exactly_when_eager_does(function, seen):
    torch.manual_seed(0)
    compiled, outcomes = jitnb.compile(function), set()
    for _ in range(40):
        thin = torch.randn(3, 2)
        a = torch.stack([torch.eye(3), thin @ thin.T])
        assert outcome(compiled, a) == (expected := outcome(function, a))
        outcomes.add(type(expected))
    assert len(outcomes) == 2 and "lapack_info" in library_calls(seen)


def test_a_factorisation_whose_failure_the_caller_handles_is_lapacks():
    function = lambda a: linalg.cholesky_ex(a * 2)
    a = torch.tensor([[[1.0, 2], [2, 1]], [[2, 1], [1, 2]]])
    torch.testing.assert_close(jitnb.compile(function)(a), function(a))
