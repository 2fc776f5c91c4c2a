import math
import operator

import pytest
import torch

from tests.backends.cpu.by_hand import HOST, apply_each, on_every_machine

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
COMPARISONS = ["eq", "ne", "lt", "le"]
EAGER = {
    **{name: getattr(torch, name) for name in ["add", "sub", "mul", "maximum", "minimum", "neg", "abs", *COMPARISONS]},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    **{"shl": operator.lshift, "shr": operator.rshift, "rem": torch.fmod},
    "truncdiv": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
}


def edge_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True, True])
    if dtype.is_floating_point:
        return torch.tensor([0, 0.4, -0.6, 1, -2.5, 100.7, 127, math.inf, -math.inf, math.nan], dtype=dtype)
    info = torch.iinfo(dtype)
    return torch.tensor([0, 1, 2, 7, 100, -1, -3, info.min, info.min + 1, info.max - 1, info.max]).to(dtype)


def assert_like_eager(names, *operands):
    wanted = [EAGER[name](*operands) for name in names]
    results = apply_each(HOST, [(name, x.dtype) for name, x in zip(names, wanted)], *operands)
    torch.testing.assert_close(dict(zip(names, results)), dict(zip(names, wanted)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.float32, torch.float64], ids=str)
def test_arithmetic_wraps_and_lets_nan_win(dtype):
    x, y = torch.cartesian_prod(edge_values(dtype), edge_values(dtype)).T.contiguous()
    assert_like_eager(["add", "sub", "mul", "maximum", "minimum", *COMPARISONS], x, y)
    assert_like_eager(["neg", "abs"], x)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_bits_and_division(dtype):
    x, y = torch.cartesian_prod(edge_values(dtype), edge_values(dtype)).T.contiguous()
    assert_like_eager(["and", "or", "xor", "truncdiv", "rem"], x, torch.where((y == 0) | (y == -1), 5, y))
    near = torch.tensor([(1 << bits) + step for bits in (7, 15, 24, 31, 51) for step in (-3, -2, 2)]).to(dtype)
    near = torch.cat([near, near.neg(), torch.tensor([3, 7], dtype=dtype)])
    assert_like_eager(["truncdiv", "rem"], *torch.cartesian_prod(near, near).T.contiguous())
    assert_like_eager(["shl", "shr"], x, y & (dtype.itemsize * 8 - 1))
    assert_like_eager(["not"], x)


@pytest.mark.parametrize("source", [torch.bool, *INTEGERS, torch.float32, torch.float64], ids=str)
def test_casts(source):
    x = edge_values(source)
    dtypes = [torch.bool, *INTEGERS, torch.float32, torch.float64]
    for dtype, result in zip(dtypes, apply_each(HOST, [("cast", dtype) for dtype in dtypes], x)):
        # One at a time: on AArch64, eager's vector loop and its scalar one differ on a float64 that no int32 can hold.
        wanted = torch.stack([each.to(dtype) for each in x])
        torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("source", [torch.int64, torch.float32, torch.float64], ids=str)
def test_casts_of_whole_vectors_near_each_limit_of_a_quick_method(source):
    near = torch.tensor([(1 << bits) + step for bits in (8, 24, 31, 32, 51, 52, 62) for step in (-1, 0, 1, 129)])
    x = torch.cat([near, -near]).repeat_interleave(16).to(source)
    x = x - 0.5 if source.is_floating_point else x
    dtypes = [torch.int64, torch.uint8] if source.is_floating_point else [torch.float32, torch.float64]
    for dtype, result in zip(dtypes, apply_each(HOST, [("cast", dtype) for dtype in dtypes], x)):
        assert torch.equal(result, x.long().to(dtype))


@on_every_machine
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_number_and_every_tie(machine, half):
    every = torch.arange(1 << 16).to(torch.int16).view(half)
    (wide,) = apply_each(machine, [("cast", torch.float32)], every)
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)
    ties = wide / 2 + wide.roll(1) / 2
    x = torch.cat(
        [wide, ties, ties.nextafter(wide), ties.nextafter(wide.roll(1)), torch.tensor([65519.0, 65520, 3.4e38])]
    )
    torch.testing.assert_close(apply_each(machine, [("cast", half)], x)[0], x.to(half), rtol=0, atol=0, equal_nan=True)
