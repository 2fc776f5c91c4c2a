"""Sizes and numbers that depend on data stay in the graph, unless Python needs them."""

import math

import pytest
import torch
import torch.nn.functional as F

import jitnb
from tests.comparing import assert_same


def fill(x):
    y = x.sin()
    y[x > 0] = x[x > 0].exp()
    return y.cos()


def update(x):
    y, mask = x.sin(), x > 0
    y[mask] *= 2
    return y + 1


def by_length(x):
    kept = x[x.sum(1) > 0]
    return (kept.tanh().sum(0) / len(kept) ** 0.5 + x.new_ones(2 * len(kept)).sum()) * 2


WHOLE = {
    "mask": lambda x: x.sin()[x > 0].exp() + 1,
    "rows": lambda x: (x[x[:, 0] > 0] @ x.T).softmax(1),
    "columns": lambda x: x.sin()[:, x[0] > -1].cos().mean(1),
    "masked_select": lambda x: x.sin().masked_select(x > 0).square().mean(),
    "nonzero": lambda x: (x > 0).nonzero() * 2 + x.sum(),
    "where": lambda x: x[torch.where(x > 0)].exp(),
    "unique": lambda x: [each * 2 for each in (x * 2).long().unique(return_inverse=True, return_counts=True)],
    "bincount": lambda x: (x.abs() * 3).long().flatten().bincount() * x.sum(),
    "loss": lambda x: F.cross_entropy((x * 2)[x[:, 0] > 0], x.argmax(1)[x[:, 0] > 0]),
    "two_masks": lambda x: torch.cat([x[x > 0].sin(), x[x < -0.2].cos()]) * 2,
    "outer": lambda x: x[x[:, 0] > 0] @ x[x[:, 1] > 0].T + x[x[:, 0] > 0].sum(1)[:, None],
    "nested": lambda x: (kept := x[x > -1].sin())[kept > 0].max() * 2,
    "item": lambda x: x.sin() / x.abs().max().item() + 1,
    "arithmetic": lambda x: x * math.sqrt(max(x.var().item(), 1e-3) * 2 + 1) - 1 / float(x.detach().sum()),
    "count": lambda x: x.sin() * ((x > 0).sum().item() + 1) / int((x < 9).sum()),
    "bound": lambda x: torch.where(x > 0, x.clamp(max=x.std().item()), x.mean().item()),
    "padded": lambda x: F.pad(x[x > 0].sin(), (-1, 2)).exp(),
    "fill": fill,
    "update": update,
    "by_length": by_length,
}


def outcome(function, x):
    x = x.clone().requires_grad_()
    results = function(x)
    results = results if isinstance(results, list) else [results]
    if results[0].requires_grad:
        results[0].square().sum().backward()
    return results, x.grad


def sample(seed):
    return torch.randn(16, 12, generator=torch.Generator().manual_seed(seed))


def unit_of(compiled):
    return jitnb.api.COMPILER.unit_of(compiled)


@pytest.mark.parametrize("name", WHOLE)
def test_it_is_one_graph_for_every_count(name, seen):
    compiled = jitnb.compile(WHOLE[name], fullgraph=True)
    for seed in range(3):
        torch.testing.assert_close(
            outcome(compiled, sample(seed)), outcome(WHOLE[name], sample(seed)), rtol=1e-4, atol=1e-4
        )
    assert len(seen.graphs) == 1 and not seen.fallbacks and seen.has_run("generated")
    assert unit_of(compiled).eager_runs == 0


def test_kernels_run_before_and_after_with_sizes_that_vary(seen):
    function = lambda x: x.sin()[x.cos() > 0].exp() + 1
    compiled = jitnb.compile(function, fullgraph=True, dynamic=True)
    for size in (20, 33, 50):
        x = torch.linspace(-3, 3, size)
        torch.testing.assert_close(compiled(x), function(x))
    (graph,) = seen.graphs
    assert [kernel.kind for kernel in graph.kernels] == ["generated", "library", "library", "generated"]


@pytest.mark.parametrize("backend", ["auto", "eager", "aot_eager", "reference"])
def test_empty_and_single_results_and_errors_are_eagers(backend):
    def function(x, calls):
        calls += 1
        kept = x[x > 0]
        return (kept.squeeze() * 2, kept.squeeze().dim(), kept.max() + torch.rand(()))

    compiled, calls = jitnb.compile(function, fullgraph=True, backend=backend), torch.zeros(())
    for values in ([1.0, 2, -1, 4], [-1.0, -2, 3, -4], [1.0, 2, 3, 4]):
        torch.manual_seed(0)
        expected = function(torch.tensor(values), torch.zeros(()))
        torch.manual_seed(0)
        torch.testing.assert_close(compiled(torch.tensor(values), calls), expected)
    with pytest.raises(RuntimeError, match="Expected reduction dim to be specified"):
        compiled(-torch.ones(4), calls)
    assert calls == 4


def test_counts_that_must_be_equal_are_checked():
    function = lambda x, y: x[x > 0] * y[y > 0] + 1
    compiled, x = jitnb.compile(function, fullgraph=True), torch.tensor([1.0, 2, 3, -1, -1])
    for y in (x.flip(0), torch.tensor([-1.0, 5, -1, -1, -1])):  # the second broadcasts
        torch.testing.assert_close(compiled(x, y), function(x, y))
    assert unit_of(compiled).eager_runs == 1
    with pytest.raises(RuntimeError, match=r"tensor a \(3\) must match the size of tensor b \(5\)"):
        compiled(x, torch.ones(5))


@pytest.mark.parametrize("values", [lambda x: x[:3], lambda x: x[x < 0]])
def test_values_that_do_not_fit_a_mask_raise(values):
    def function(x):
        y = x.sin()
        y[x > 0] = values(x)
        return y + 1

    compiled, x = jitnb.compile(function), torch.tensor([1.0, 2, 3, -1, -2, -3])
    torch.testing.assert_close(compiled(x), function(x))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        compiled(torch.tensor([1.0, 2, 3, 4, -2, -3]))


@pytest.mark.breaks("data_dependent_shape")
def test_a_mask_that_is_often_empty_becomes_a_break(seen):
    compiled = jitnb.compile(lambda x: x[x > 0].sum() + 1)
    assert [compiled(-torch.ones(4)).item() for _ in range(6)] == [1] * 6
    assert unit_of(compiled).eager_runs == 3 and set(seen.breaks) == {"data_dependent_shape"}


def test_a_number_may_be_zero_or_not_finite():
    function = lambda x: x * (2 / x[0].item()) + x[1].item() ** 0.5 + x.clamp(max=x[1].item())
    compiled = jitnb.compile(function, fullgraph=True)
    for values in ([2.0, 4], [math.inf, math.nan], [-3.0, 0], [1.0, -4]):  # the last root is complex
        torch.testing.assert_close(compiled(torch.tensor(values)), function(torch.tensor(values)), equal_nan=True)
    with pytest.raises(ZeroDivisionError):
        compiled(torch.zeros(2))


BREAKS = {
    "branch_on_size": (lambda x: x + 1 if len(x[x > 0]) > 0 else x, "data_dependent_shape"),
    "truth_of_size": (lambda x: x + 1 if x[x > 0].numel() else x, "data_dependent_shape"),
    "size_returned": (lambda x: (x + 1, x[x > 0].shape), "data_dependent_shape"),
    "loop": (lambda x: sum((each for each in x[x > 0]), x), "data_dependent_shape"),
    "slice": (lambda x: x[x > 0][:3] * 2, "data_dependent_shape"),
    "branch_on_number": (lambda x: x * (v := x.sum().item()) + (1 if v > 2 else 2), "tensor_value"),
    "number_returned": (lambda x: (x * (v := x.sum().item()), v), "tensor_value"),
    "text": (lambda x: (x * (v := x.sum().item()), len(f"{v}")), "tensor_value"),
    "number_as_size": (lambda x: x[: (x > 0).sum().item()] * 2, "tensor_value"),
}


@pytest.mark.breaks
@pytest.mark.parametrize("name", BREAKS)
def test_it_is_a_break_if_python_needs_the_value(name, seen):
    function, kind = BREAKS[name]
    compiled = jitnb.compile(function)
    for values in ([1.0, 2, 3, 4, -1, 5], [-1.0] * 6, [1.0, -2, 3, -4, -1, -1]):
        assert_same(compiled(torch.tensor(values)), function(torch.tensor(values)))
    assert kind in seen.breaks and unit_of(compiled).eager_runs == 0
