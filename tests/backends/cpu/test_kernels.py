"""Programs that need each of the scheduler's techniques: the results are eager's, and the technique was used."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from jitnb.backends.cpu import CpuTarget
from jitnb.backends.cpu.modules import step_module
from jitnb.backends.cpu.native import assembly
from jitnb.errors import KernelError
from jitnb.loops.ir import Apply, Axis, Kernel, Load, Store
from jitnb.options import Options
from tests.backends.cpu import random_kernels
from tests.backends.cpu.by_hand import AARCH64, HOST, NARROWER, buffer_for, index, on_every_machine
from tests.backends.cpu.fences import fenced
from tests.backends.cpu.test_maths import BINARY, UNARY
from tests.comparing import assert_same_with_strides
from tests.loops.tracing import build


def forces(position, mass):
    apart = position[None] - position[:, None]
    return (apart * (((apart * apart).sum(-1) + 0.5) ** -1.5 * mass)[..., None]).sum(1)


# Name -> a function, the shapes of its arguments, and what the LLVM listing of one of its kernels must say.
TECHNIQUES = {
    "tiny axis": (forces, [(101, 3), (101,)], "unrolled: i1 < 3"),
    "transposed load": (lambda x, y: x + y.T, [(70, 131), (131, 70)], "transposed in tiles"),
    "transposed store": (lambda x: (x + 1, (x * 2).T.contiguous()), [(70, 131)], "transposed in tiles"),
    "transposed copy": (lambda x: (x - x[0].T).abs().amax(2), [(5, 301, 301)], "transposed in tiles"),
    "long reduction": (lambda x: x - (x * x).mean(), [(300_007,)], "; split: "),
    "column reduction": (lambda x: (x - x.mean(0)) / x.std(0), [(5003, 30)], "; split: "),
    "kept row": (lambda x: x.softmax(-1), [(400, 1001)], "values kept between passes"),
    "kept columns": (lambda x: x.softmax(1), [(3, 21, 999)], "values kept between passes"),
    "copy of a strided operand": (lambda x, y: x[:, None] * y[:, 0] - y[:, 1], [(901,), (703, 4)], "\n; then\n"),
    "short rows": (lambda x: x.softmax(-1), [(7001, 7)], "unrolled: r0 < 7"),
    "interleaved stores": (lambda x: torch.stack([x, -x, x * x], -1), [(1001,)], "lanes along i0"),
    "columns fetched ahead": (lambda x: x.softmax(0), [(21, 3001)], "llvm.prefetch"),
    "roll": (lambda x: x.roll(3, 1) - x.roll(-1, 0), [(67, 203)], "repeat"),
    "margins": (lambda x: F.pad(x, (1, 11, 2, 0), value=3.0), [(30, 40, 37)], "rows cut at: 1, 38"),
    "reflected margins": (lambda x: F.pad(x, (2, 9, 1, 1), "reflect"), [(30, 40, 16)], "rows cut at: 2, 18"),
    "joined rows": (lambda x, y: torch.cat([x, y.flip(1), x], 1), [(3000, 19), (3000, 7)], "rows cut at: 19, 26"),
    "flipped margins": (lambda x: F.pad(x, (3, 9)).flip(1), [(2000, 50)], "rows cut at: 9, 59"),
    "a whole row of columns": (lambda x: x.sum(0), [(9001, 37)], "64 lanes along i0"),
}


def compiled(function, *arguments, machine=HOST, symbolic=False):
    def flat(*arguments):
        result = function(*arguments)
        return result if isinstance(result, tuple) else (result,)

    run, record = build(flat, *arguments, target=CpuTarget(Options(), machine), symbolic=symbolic)
    assert {kernel.kind for kernel in record.kernels} == {"generated"}
    return run, flat, "".join(kernel.listings["llvm"]() for kernel in record.kernels)


def random_tensors(shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("name", TECHNIQUES)
def test_technique(name):
    function, shapes, expected = TECHNIQUES[name]
    arguments = random_tensors(shapes)
    run, eager, listing = compiled(function, *arguments)
    assert_same_with_strides(run(*arguments), eager(*arguments))
    assert expected in listing


@on_every_machine
def test_random_kernels(machine):
    for seed in range(60) if machine is HOST else range(100, 120):
        random_kernels.check(seed, machine)


@pytest.mark.parametrize("instructions", [1, 200])
def test_loops_that_are_cut_into_strips_for_polling_miss_no_point(monkeypatch, instructions):
    monkeypatch.setattr("jitnb.backends.cpu.step.POLL_EVERY", instructions)
    for seed in range(instructions, instructions + 12):
        random_kernels.check(seed, HOST)


def test_symbolic_sizes_stay_vectorised_at_any_size():
    run, eager, listing = compiled(lambda x: x.roll(1, 1).softmax(1).sum(0), torch.ones(300, 70), symbolic=True)
    assert "lanes along" in listing
    for x in random_tensors([(300, 70), (2, 2), (5, 1003), (4001, 17)]):
        assert_same_with_strides(run(x), eager(x))


@pytest.mark.parametrize("shape", [(3_000_000, 1), (100_000, 20)])
def test_long_sums_are_accurate(shape):
    x = torch.full(shape, 0.1)
    (total,) = compiled(lambda x: x.sum(0), x)[0](x)
    torch.testing.assert_close(total, x.double().sum(0).float(), rtol=1e-6, atol=0)


def test_a_sum_does_not_depend_on_the_number_of_threads():
    (x,), before, totals = random_tensors([(1_000_003,)]), torch.get_num_threads(), set()
    run = compiled(lambda x: x.sum(), x)[0]
    for count in (1, 3, before):
        torch.set_num_threads(count)
        totals.add(run(x)[0].item())
    assert len(totals) == 1


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_lanes_may_take_pairs_out_of_order(dtype):
    function = lambda z: (z * z.conj().roll(1, 0), z.sum(1), z.sum(0), z * torch.arange(z.shape[1]))
    for symbolic in (False, True):
        z = torch.randint(9, (6, 203, 2)).to(dtype.to_real())
        run, eager, _ = compiled(function, z := torch.view_as_complex(z), symbolic=symbolic)
        assert_same_with_strides(run(z), eager(z))


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_crowded_scatter_is_cut_into_chunks_and_checks_its_indices_as_it_goes(symbolic):
    def function(x, places):
        base = torch.full((3, 23), -0.0)
        return base[0].scatter_add(0, places, x), base.index_put((torch.tensor(2), places), x, accumulate=True)

    x, places = torch.randint(1, 9, (20_011,)).float(), torch.randint(22, (20_011,))
    run, eager, listing = compiled(function, x, places, symbolic=symbolic)
    for count in (20_011, 5, 777)[: 1 + 2 * symbolic]:
        for got, want in zip(run(x[:count], places[:count]), eager(x[:count], places[:count]), strict=True):
            assert torch.equal(got, want) and torch.equal(got.signbit(), want.signbit())
    assert listing.count("into 32 chunks") == 2
    for bad in (23, -24, -(2**63)):
        with pytest.raises(KernelError):
            run(x, places.index_fill(0, torch.tensor(20_010), bad))


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 9001), (torch.float64, 40), (torch.int32, 9001)], ids=str)
def test_scatters_that_reduce(dtype, count):
    def function(base, x, places):
        ways = ("sum", "amax", "amin", "mean")
        rows = places[:, None].expand_as(x)
        wide = [base.scatter_reduce(0, rows, x, way, include_self=False) for way in ways]
        return *wide, *(base[:, 0].scatter_reduce(0, places, x[:, 1], way) for way in ways)

    base, x = (torch.randint(-999, 999, (rows, 11)).to(dtype) for rows in (13, count))
    x[7, 1] = math.nan if dtype.is_floating_point else 0
    arguments = base, x, torch.randint(12, (count,))
    run, eager, _ = compiled(function, *arguments)
    assert_same_with_strides(run(*arguments), eager(*arguments))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_tail_of_any_length_is_stored_whole_and_no_further(dtype):
    function = lambda x, y: torch.cat([x, torch.maximum(x, y)], 1)
    tensors = lambda length: [torch.randint(99, shape).to(dtype) for shape in ((30, length), (length,))]
    run = compiled(function, *tensors(200), symbolic=True)[0]
    for x, y in map(tensors, range(2, 70)):
        assert torch.equal(run(x, y)[0], function(x, y))


@on_every_machine
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_masked_lanes_are_not_read_from_a_page_beyond_the_tensor(machine, dtype):
    function = lambda x: F.pad(x, (9, 21, 1, 1))
    run = compiled(function, torch.ones(3, 45, dtype=dtype), machine=machine, symbolic=True)[0]
    for at_end, length in itertools.product((False, True), (2, 7, 45)):
        x = fenced(3 * length, dtype, at_end).view(3, length).copy_(torch.randint(1, 99, (3, length)))
        assert torch.equal(run(x)[0], function(x))


def test_a_bfloat16_that_is_only_chosen_is_not_rounded_again():
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    function = lambda x: (x.relu(), -x.abs(), torch.where(x > 1, x.float(), 0.3).bfloat16())
    run, eager, listing = compiled(function, x)
    torch.testing.assert_close(run(x), eager(x), rtol=0, atol=0, equal_nan=True)
    assert "32767" in listing and "32767" not in compiled(torch.relu, x)[2]


@pytest.mark.parametrize("dimension", [0, 1])
def test_nan_wins_a_maximum_wherever_it_is(dimension):
    (x,) = random_tensors([(37, 37)])
    x.diagonal()[::2] = math.nan
    x[1], x[:, 3] = -math.inf, math.inf
    run, eager, _ = compiled(lambda x: (x.amax(dimension), x.amin(dimension)), x)
    assert_same_with_strides(run(x), eager(x))


@on_every_machine
def test_integers_and_bools_with_a_ragged_tail(machine):
    def function(x, y):
        small = x.to(torch.uint8)
        return (
            x // y,
            x % y,
            small.amax(1),
            small.amin(0),
            (x > 5).any(1),
            (x > -9).all(0),
            y.prod(1),
            F.pad(x > 0, (2, 1)),
        )

    generator = torch.Generator().manual_seed(0)
    x, y = torch.randint(-9, 9, (19, 37), generator=generator), torch.randint(1, 4, (19, 37), generator=generator)
    run, eager, _ = compiled(function, x, y, machine=machine)
    assert_same_with_strides(run(x, y), eager(x, y))


@on_every_machine
def test_bytes_alone_fill_a_whole_register(machine):
    x = torch.randint(256, (9, 203), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    run, eager, listing = compiled(
        lambda x: (x + x.roll(1, 1) > 99) & F.pad(x[:, 2:] < 200, (1, 1)), x, machine=machine
    )
    assert_same_with_strides(run(x), eager(x))
    assert f"{machine.vector_bytes} lanes along i1" in listing


@pytest.mark.parametrize("level", NARROWER)
def test_narrower_machines_get_narrower_code(level):
    case = random_kernels.RandomKernel(0)
    assert "zmm" not in assembly(step_module(case.kernel, NARROWER[level], case.sizes).text, NARROWER[level])


def test_kernels_compile_for_arm():
    arm, i = AARCH64, Axis("i", 1001)
    for dtype in (torch.float32, torch.float64):
        x, place = Load(buffer_for(torch.empty(1001, dtype=dtype)), index((i, 1)), None), index((i, 1))
        values = [Apply(name, (x,) * (1 + (name in BINARY)), dtype) for name in UNARY + BINARY]
        kernel = Kernel((i,), (), tuple(Store(buffer_for(torch.empty(1001, dtype=dtype)), place, y) for y in values))
        assert "fmla" in assembly(step_module(kernel, arm, {}).text, arm)
    for case in map(random_kernels.RandomKernel, range(15)):
        assert "ret" in assembly(step_module(case.kernel, arm, case.sizes).text, arm)
