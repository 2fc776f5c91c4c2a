"""Quick answers about symbolic sizes must hold for every size that the guards let through."""

import itertools
import operator
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import jitnb
from jitnb.recording.policy import Range
from jitnb.recording.symbols import SymbolTable, example

ARITHMETIC = [operator.add, operator.sub, *[operator.mul] * 3, torch.sym_max, torch.sym_min]
DIVISIONS = [operator.floordiv, operator.mod]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def symbols():
    table = SymbolTable()
    sizes = [table.new_size(size, Range(), "x", size, "", None) for size in (5, 7)]
    return table, *sizes, table.new_number(3, "k", None)


def formula(draw, depth):
    """A function of two sizes and any int."""
    if not depth or draw.random() < 0.2:
        place, number = draw.choice([0, 0, 0, 1, 1, 2, None, None, None]), draw.choice([-2, 0, 1, 2, 3, 4, 6])
        return lambda values: number if place is None else values[place]
    first, second = formula(draw, depth - 1), formula(draw, depth - 1)
    if draw.random() < 0.25:
        divide, place, factor = draw.choice(DIVISIONS), draw.choice([0, 1, None]), draw.choice([1, 2, 3])
        return lambda values: divide(first(values), factor * (1 if place is None else values[place]))
    function = draw.choice(ARITHMETIC)
    return lambda values: function(first(values), second(values))


def test_a_result_holds_for_all_sizes():
    draw, decided = random.Random(0), 0
    table, *numbers = symbols()
    cases = list(itertools.product((2, 3, 40), (2, 5, 31), (-9, 0, 4)))
    for _ in range(300):
        first, second, compare = formula(draw, 2), formula(draw, 2), draw.choice(COMPARISONS)
        truth = compare(first(numbers), second(numbers))
        if isinstance(truth, torch.SymBool):
            decided += not truth.node.expr.free_symbols
            assert example(truth) == compare(first((5, 7, 3)), second((5, 7, 3)))
            for case in cases:
                found = (
                    truth.node.expr.subs(list(zip(table.variables, case))) if truth.node.expr.args else truth.node.expr
                )
                assert bool(found) == compare(first(case), second(case)), (truth, case)
    assert decided > 60
    assert not table.env.guards


def test_what_follows_from_sizes_being_over_one_takes_no_algebra():
    _, n, m, k = symbols()
    plain = [384 * n * m > 384 * m, n * m != 1, (n - 1) * (m - 1) >= 1, 12 * n * m // (4 * m) == 3 * n, n // 2 > 0]
    assert [str(each) for each in plain] == ["True"] * len(plain)
    assert all(each.node.expr.free_symbols for each in (n * m > 4, n != m, n + k > 0, n * k >= k))


@pytest.mark.parametrize("first", [(7, 4, 3), (6, 5, 0)], ids=str)
@pytest.mark.parametrize("test", [lambda n, m, k: n % 3 * (m - 4), lambda n, m, k: k * (m - 4)], ids=["size", "int"])
def test_a_guard_is_not_divided_by_a_factor_that_may_be_zero(test, first):
    function = lambda x, k: x * 2 + (1 if test(*x.shape, k) else 0)
    compiled = jitnb.compile(function, dynamic=True, fullgraph=True)
    for n, m, k in (first, (9, 7, 0), (8, 7, 2)):
        x = torch.randn(n, m)
        assert torch.equal(compiled(x, k), function(x, k))


@pytest.mark.no_kernels
def test_make_fx_in_a_back_end_sees_the_arithmetic():
    def backend(graph, inputs):
        return make_fx(graph)(*inputs)

    compiled = jitnb.compile(lambda x: x.reshape(x.shape[0] * x.shape[1]) * 2, backend=backend, dynamic=True)
    for x in (torch.randn(3, 5), torch.randn(4, 6)):
        assert torch.equal(compiled(x), x.flatten() * 2)
