"""What fuses, what must not, and that either way the values are eager's."""

import pytest
import torch
import torch.nn.functional as F

from jitnb.errors import KernelError
from tests.comparing import assert_same_with_strides
from tests.loops.tracing import build


def shaped(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in shapes]


def softmax_by_hand(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def stencil(u):
    for _ in range(2):
        u = u + 0.2 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)
    return u


def filled_row_by_row(x):
    out = x.new_zeros(16, 5) + x
    for row in range(1, 4):
        out = out.select_scatter(out[row - 1].sin(), 0, row)
    return out


# name: (function, input shapes, steps)
PROGRAMS = {
    "pointwise chain": (lambda x, y: (x * 2 + y).relu(), [(7, 9), (9,)], 1),
    "three passes over a row": (softmax_by_hand, [(5, 33)], 1),
    "residual and norm": (lambda x, y: F.layer_norm(x + y, (12,)), [(3, 5, 12)] * 2, 1),
    "through a reshape": (lambda x: x.softmax(-1).view(15, 12).tanh(), [(3, 5, 12)], 1),
    "through a transpose": (lambda x: x.sum(1).t().exp(), [(6, 9, 7)], 1),
    "sibling reductions": (lambda x: x.sum(1) * x.amax(1), [(6, 9)], 1),
    "rows and columns": (lambda x: x.sum(0)[:6] + x.sum(1), [(6, 9)], 2),
    "a stencil stores each step": (stencil, [(10, 12)], 2),
    "bias and activation in the matmul": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [(2, 5, 8), (6, 8), (6,)], 1),
    "a full reduction stays parallel": (lambda x: x / x.sum(), [(300, 300)], 2),
    "a light concatenation": (lambda x: torch.cat([-x[:, 4:], x[:, :4]], 1) * x, [(5, 8)], 1),
    "rows are filled in place": (filled_row_by_row, [(5,)], 6),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_step_count(name):
    function, shapes, steps = PROGRAMS[name]
    args = shaped(*shapes)
    compiled, record = build(lambda *a: [function(*a)], *args)
    assert_same_with_strides(compiled(*args), [function(*args)])
    assert [kernel.kind for kernel in record.kernels] == ["generated"] * steps
    assert all("for " in kernel.listings["loops"]() for kernel in record.kernels)


SIZE_GENERIC = {
    "softmax": softmax_by_hand,
    "stencil": stencil,
    "flatten a transpose": lambda x: x.t().reshape(-1) * 2,
    "pad and slice": lambda x: F.pad(x, (1, 2))[1:, ::2] + 1,
    "sizes as values": lambda x: x.mean(0) * x.shape[0] + torch.arange(x.shape[1]),
    "concatenate": lambda x: torch.cat([x, x.sin(), x[:2]]).sum(1),
    "matmul": lambda x: (x @ x.t()).relu(),
    "library between kernels": lambda x: (x * 2).cumsum(1)[:, 1:] + 1,
}


@pytest.mark.parametrize("name", SIZE_GENERIC)
def test_one_program_serves_other_sizes(name):
    function = SIZE_GENERIC[name]
    compiled, _ = build(lambda x: [function(x)], *shaped((7, 11)), symbolic=True)
    for shape in ((7, 11), (12, 5), (4, 19)):
        (x,) = shaped(shape)
        assert_same_with_strides(compiled(x), [function(x)])


def test_results_share_memory_only_where_eager_does():
    def function(x):
        y = x + 1
        return x * 1, x * 1, y, y.t(), x[1:]

    (x,) = shaped((3, 4))
    a, b, y, turned, rows = build(function, x)[0](x)
    assert len({t.untyped_storage().data_ptr() for t in (x, a, b, y)}) == 4
    assert turned.data_ptr() == y.data_ptr() and rows.data_ptr() == x[1].data_ptr()


def test_inputs_are_read_before_any_is_written():
    def swap_and_shift(a, b):
        new_a, new_b = b.clone(), a.roll(1)
        a.copy_(new_a)
        b.copy_(new_b)
        return []

    a, b = shaped((9,), (9,))
    want = [b.clone(), a.roll(1)]
    build(swap_and_shift, a, b)[0](a, b)
    assert_same_with_strides([a, b], want)


def test_an_update_in_place_is_one_kernel():
    def step(p, m, g):
        new_m = m * 0.9 + g
        new_p = p - 0.1 * new_m
        m.copy_(new_m)
        p.copy_(new_p)
        return []

    ours, theirs = shaped(*[(5, 6)] * 3), shaped(*[(5, 6)] * 3)
    compiled, record = build(step, *ours)
    compiled(*ours)
    step(*theirs)
    assert_same_with_strides(ours, theirs)
    assert len(record.kernels) == 1


def test_a_write_to_part_of_an_input_touches_only_that_part():
    def function(cache, row, places):
        cache.copy_(cache.select_scatter(row, 0, 3).index_put([places], row * 2, accumulate=True))
        return []

    (ours, row), (theirs, _), places = shaped((1000, 8), (8,)), shaped((1000, 8), (8,)), torch.tensor([3, 7, 7])
    compiled, record = build(function, ours, row, places)
    compiled(ours, row, places)
    function(theirs, row, places)
    assert_same_with_strides([ours], [theirs])
    assert sum(kernel.bytes_moved for kernel in record.kernels) < ours.nbytes / 10


def test_a_part_is_written_back_as_it_was_before_its_source_changed():
    def function(cache, x, places):
        rows = x.sin().exp().cos()
        new, rows = cache.index_put([places], rows), rows.index_put([places], torch.zeros(()))
        cache.copy_(new)
        return [rows]

    (ours, x), (theirs, _), places = shaped((50, 8), (2, 8)), shaped((50, 8), (2, 8)), torch.tensor([1, 0])
    got = build(function, ours, x, places)[0](ours, x, places)
    assert_same_with_strides([*got, ours], [*function(theirs, x, places), theirs])


def test_a_failed_check_leaves_inputs_unwritten():
    def function(x, rows):
        new, picked = x + 1, x[rows]
        x.copy_(new)
        return [picked]

    x = torch.zeros(4)
    compiled, _ = build(function, x, torch.tensor([0, 1]))
    with pytest.raises(KernelError):
        compiled(x, torch.tensor([0, 4]))
    assert not x.any()


def test_a_softmax_is_written_over_its_dead_operand_and_only_in_the_last_pass():
    args = torch.randn(20, 30), torch.randn(30, 40)
    function = lambda a, b: ((a @ b).softmax(1) @ b.T,)
    compiled, record = build(function, *args)
    assert_same_with_strides(compiled(*args), function(*args))
    *earlier, last = record.kernels[1].listings["loops"]().splitlines()
    target = last.partition("[")[0].strip()
    assert any(f"{target}[" in line for line in earlier)
    assert not any(line.strip().startswith(target) for line in earlier)


def test_a_scatter_that_covers_its_base_is_not_taken_for_the_copy_of_the_base():
    args = torch.zeros(4, 1, dtype=torch.int64), torch.randn(4, 9)
    function = lambda places, x: (torch.zeros(4, 1).scatter(1, places, x.sum(1, keepdim=True)),)
    compiled, _ = build(function, *args)
    assert_same_with_strides(compiled(*args), function(*args))
