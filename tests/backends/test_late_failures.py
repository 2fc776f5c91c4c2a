"""Memory can run out after a kernel has written an input. The eager rerun must not then repeat that write."""

import pytest
import torch
import torch.nn.functional as F

import jitnb
from tests.conformance.observing import kernels_run

TOO_MANY = 1 << 46  # elements: more than a process can address


@pytest.fixture(autouse=True)
def fresh_journal():
    jitnb.reset()


@pytest.mark.parametrize("length, message", [(TOO_MANY, "allocate"), (1 << 62, "overflow")])
def test_a_result_that_cannot_be_allocated(monkeypatch, length, message):
    monkeypatch.setattr("jitnb.loops.memory.choose_cuts", lambda lifetimes, steps, *_: list(range(steps)))

    @jitnb.compile(dynamic=True)
    def step(count, length):
        count.add_(1)
        return torch.ones(length)

    count = torch.zeros(3)
    step(count, 5)
    with pytest.raises(RuntimeError, match=message) as raised:
        step(count, length)
    assert count.tolist() == [2, 2, 2]
    assert type(raised.value) is RuntimeError
    assert kernels_run("generated")


def test_working_memory_that_cannot_be_allocated_later_in_the_same_run():
    @jitnb.compile
    def step(count, query, keys):
        count.add_(1)
        if torch.compiler.is_compiling():  # eager needs no such memory, and would compute for days
            return F.scaled_dot_product_attention(query, keys, keys)

    count, query = torch.zeros(3), torch.ones(1, 1, 1, 1)
    with pytest.raises(RuntimeError, match="too large"):
        step(count, query, query.expand(1, 1, TOO_MANY, 1))
    assert count.tolist() == [1, 1, 1]
    assert kernels_run("generated")
