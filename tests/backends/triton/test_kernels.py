"""Each outline of a kernel, run in the interpreter against eager."""

import pytest
import sympy
import torch

from jitnb.backends.triton.tiling import choose_tiling
from jitnb.errors import KernelError
from jitnb.loops.ir import (
    Axis,
    Buffer,
    Constant,
    FloatInput,
    Kernel,
    Load,
    Position,
    Quotient,
    Reduce,
    Remainder,
    Store,
)
from tests.backends.triton.building import DEVICE, N, apply, at, buffer_for, build, index_add, run, softmax

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "rows, columns, transposed, style",
    [
        (70, 1000, False, "persistent"),
        (300, 9, True, "persistent"),
        (3, 20_000, False, "looped"),
        (40, 300, True, "looped"),
        (2, 70_001, False, "split"),
        (40, 3000, True, "split"),
    ],
)
def test_softmax_in_each_style(rows, columns, transposed, style):
    kernel, buffers = softmax(rows, columns, transposed)
    assert choose_tiling(kernel, {}).layout.style == style
    x = torch.randn(columns, rows).T if transposed else torch.randn(rows, columns)
    y, peaks = torch.empty_like(x), torch.empty(rows)
    build([kernel], buffers).launch(x, y, peaks)
    torch.testing.assert_close(y, x.softmax(1), rtol=1e-5, atol=0)
    assert torch.equal(peaks, x.amax(1))


def test_one_run_serves_every_size():
    kernel, buffers = softmax(3, N)
    built = build([kernel], buffers, {N: 10})
    for columns in (10, 1, 16, 20_000, 50_000):
        x, y = torch.randn(3, columns), torch.empty(3, columns)
        built.launch(x, y, torch.empty(3), columns)
        torch.testing.assert_close(y, x.softmax(1), rtol=1e-5, atol=0)
    calls, seconds = built.steps[0].clock()
    assert calls == 5 and seconds > 0


def test_empty_axes():
    i, j, m = Axis("i", N), Axis("j", sympy.Symbol("m", integer=True)), sympy.Symbol("m", integer=True)
    x, out = Buffer("x", torch.float32, N * m, DEVICE), Buffer("out", torch.float32, N, DEVICE)
    total = Reduce("sum", Load(x, at((i, m), (j, 1)), None), (j,))
    built = build([Kernel((i,), (j,), (Store(out, at((i, 1)), total),))], (x, out), {N: 2, m: 2})
    result = torch.ones(3)
    built.launch(torch.empty(0, 4), result, 0, 4)
    assert result.tolist() == [1, 1, 1]
    built.launch(torch.empty(3, 0), result, 3, 0)
    assert result.tolist() == [0, 0, 0]


@pytest.mark.parametrize("length", [100, 20_000, 70_000])
def test_every_pass_sees_the_old_contents_of_what_it_overwrites(length):
    x, y, r = torch.rand(length), torch.empty(length), Axis("r", length)
    want_x, want_y = x * 2, x / x.sum()
    first, second, place = buffer_for(x), buffer_for(y), at((r, 1))
    old = Load(first, place, None)
    stores = (
        Store(first, place, apply("add", old, old)),
        Store(second, place, apply("div", old, Reduce("sum", old, (r,)))),
    )
    run(Kernel((), (r,), stores), {first: x, second: y})
    torch.testing.assert_close((x, y), (want_x, want_y), rtol=1e-5, atol=0)


def test_a_transposition_uses_square_tiles():
    x, y = torch.randn(3, 300, 400), torch.empty(3, 400, 300)
    b, i, j, source, target = Axis("b", 3), Axis("i", 400), Axis("j", 300), buffer_for(x), buffer_for(y)
    value = Load(source, at((b, 120_000), (i, 1), (j, 400)), None)
    kernel = Kernel((b, i, j), (), (Store(target, at((b, 120_000), (i, 300), (j, 1)), value),))
    assert choose_tiling(kernel, {}).layout.y == (b, i)
    run(kernel, {source: x, target: y})
    assert torch.equal(y, x.mT)


def test_divided_indices_and_masks():
    x, y, i = torch.randn(4, 5), torch.empty(22), Axis("i", 22)
    source, target, shifted = buffer_for(x), buffer_for(y), at((i, 1), offset=-2)
    inside = apply("le", Constant(0, torch.int64), Position(shifted))
    value = Load(source, at((Quotient(shifted, 4), 1), (Remainder(shifted, 4), 5)), inside)
    run(Kernel((i,), (), (Store(target, at((i, 1)), value),)), {source: x, target: y})
    assert torch.equal(y, torch.cat([torch.zeros(2), x.T.flatten()]))


def test_run_time_numbers_keep_64_bits():
    rate, i = sympy.Symbol("rate"), Axis("i", 3)
    reals, counts = Buffer("reals", torch.float64, 1, DEVICE), Buffer("counts", torch.int64, 3, DEVICE)
    kernels = [
        Kernel((), (), (Store(reals, at(), FloatInput(rate)),)),
        Kernel((i,), (), (Store(counts, at((i, 1)), Position(at((i, N), offset=N * N))),)),
    ]
    built = build(kernels, (reals, counts), {N: 5}, [rate])
    for n in (5, -7, 100_000, 2**31 + 5):
        real, count = torch.empty(1, dtype=torch.float64), torch.empty(3, dtype=torch.int64)
        built.launch(real, count, n, 0.1)
        assert real.item() == 0.1 and count.tolist() == [n * n + k * n for k in range(3)]


def test_offsets_past_two_gigabytes():
    step = 2**30 + 8
    large = torch.empty(2 * step + 1, dtype=torch.uint8)  # only three of its pages are ever touched
    large[::step] = torch.tensor([5, 6, 7])
    out, i = torch.empty(3, dtype=torch.uint8), Axis("i", 3)
    source, target = buffer_for(large), buffer_for(out)
    kernel = Kernel((i,), (), (Store(target, at((i, 1)), Load(source, at((i, step)), None)),))
    assert choose_tiling(kernel, {}).layout.wide
    run(kernel, {source: large, target: out})
    assert out.tolist() == [5, 6, 7]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8, torch.bfloat16, torch.bool], ids=str)
def test_scatter_adds_every_collision(dtype):
    kernel, buffers = index_add(dtype)
    places, rows, out = (
        torch.randint(7, (50,)),
        (torch.randn(50, 5) * 2).long().to(dtype),
        torch.zeros(7, 5, dtype=dtype),
    )
    wanted = out.index_put((places,), rows, accumulate=True)
    build([kernel], buffers).launch(places, rows, out)
    assert torch.equal(out, wanted)


@pytest.mark.parametrize("deterministic", [True, *([False] if DEVICE.type == "cpu" else [])])
def test_the_last_of_colliding_stores_wins(deterministic):
    kernel, buffers = index_add(torch.float32, accumulate=False)
    places, rows, out = torch.randint(7, (50,)), torch.randn(50, 5), torch.zeros(7, 5)
    wanted, built = out.index_put((places,), rows), build([kernel], buffers)
    torch.use_deterministic_algorithms(deterministic)
    try:
        built.launch(places, rows, out)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(out, wanted)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="on a GPU a failed check is fatal")
def test_a_failed_check_raises_and_the_next_call_is_clean():
    kernel, buffers = index_add(torch.float32)
    built, places, out = build([kernel], buffers), torch.zeros(50, dtype=torch.int64), torch.zeros(7, 5)
    with pytest.raises(KernelError, match="out of range"):
        built.launch(places.index_fill(0, torch.tensor(49), 10**12), torch.ones(50, 5), torch.zeros(7, 5))
    built.launch(places, torch.ones(50, 5), out)
    assert out[0].tolist() == [50] * 5
