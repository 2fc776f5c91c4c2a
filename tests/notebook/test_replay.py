"""The comparison behind `--check`, on graphs written by hand."""

import pytest
import torch

from jitnb.journal.graphs import GraphRecord
from jitnb.notebook.replay import Observer, Replays


def compare(eager, compiled, *inputs):
    replays, record = Replays(), GraphRecord("g")
    Observer(replays, check=True, bench=False)(eager, compiled, record)(*inputs)
    replays.run()
    return record.comparison


def test_copies_keep_strides_and_shared_memory_and_the_originals_are_left_alone():
    def graph(whole, column):
        assert column.stride() == (3,)
        whole.add_(1)
        return (column + torch.rand(2), whole.log() * float("nan"))

    whole = torch.zeros(2, 3, requires_grad=True) * 1
    assert compare(graph, graph, whole, whole.detach()[:, 1]).matches
    assert whole.tolist() == [[1.0] * 3] * 2


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [
        (lambda x, n: (x * 2.01, n), "output 0"),
        (lambda x, n: (x * float("nan"), n), "output 0"),
        (lambda x, n: (x.double() * 2, n), "output 0"),
        (lambda x, n: (x * 2, n + 1), "output 1"),
        (lambda x, n: (x * 2, n.add_(1) - 1), "input 1"),
        (lambda x, n: (x + x.detach(), n), "the gradient of input 0"),
    ],
)
def test_each_kind_of_difference_is_named(wrong, problem):
    found = compare(lambda x, n: (x * 2, n), wrong, torch.ones(3, requires_grad=True), torch.tensor([2**60]))
    assert found.matches is False and found.problem.startswith(problem)


def test_a_graph_that_cannot_be_replayed_is_no_match_and_no_crash():
    found = compare(lambda x: (x @ x,), lambda x: (x,), torch.ones(2, 3))
    assert found.matches is None and "could not be replayed (RuntimeError" in found.problem
    assert "cannot be copied" in compare(lambda x: (x,), lambda x: (x,), torch.ones(2).to_sparse()).problem
