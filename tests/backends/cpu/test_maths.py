import itertools
import math

import numpy as np
import pytest
import torch

import jitnb
from tests.backends.cpu.by_hand import HOST, apply_each, on_every_machine

UNARY = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "floor", "ceil", "trunc", "round"]
BINARY = ["pow", "atan2", "fmod", "copysign", "div"]
MOST_ULPS = 3
floats = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def special_values(dtype):
    info = torch.finfo(dtype)
    edges = [math.log(info.max), math.log(info.tiny), math.log(info.tiny * info.eps)]
    sizes = [0, info.tiny * info.eps, info.tiny, info.eps, 0.5, 1, 1 + info.eps, 2, 2.5, 3, 1e10, info.max, math.inf]
    sizes += [edge * scale for edge in edges for scale in (0.9999, 1.0001)]
    return torch.tensor([math.nan, *sizes, *(-float(size) for size in sizes)], dtype=dtype)


def samples(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    scaled = [torch.randn(4000, dtype=dtype, generator=generator) * scale for scale in (1e-3, 0.5, 3, 40, 1e4, 1e7)]
    any_bits = torch.randint(256, (8000 * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    near_roots = (torch.arange(1, 2000, dtype=torch.float64) * (math.pi / 2)).to(dtype)
    return torch.cat([*scaled, any_bits[~any_bits.isnan()][:7900], near_roots])


def exact(name, *operands):
    """With more digits than the operands have, where this system has a type for that."""
    wide = [operand.numpy().astype(np.longdouble) for operand in operands]
    if name == "erf":
        return np.vectorize(math.erf)(wide[0].astype(np.float64)).astype(np.longdouble)
    return getattr(np, {"pow": "power", "atan2": "arctan2", "div": "divide"}.get(name, name))(*wide)


def assert_accurate(name, result, *operands):
    with np.errstate(all="ignore"):
        result, wanted = result.numpy(), exact(name, *operands)
        rounded = wanted.astype(result.dtype)
        ulps = np.abs(result - wanted) / np.spacing(np.minimum(np.abs(rounded), np.finfo(result.dtype).max / 2))
    same_sign = np.signbit(result) == np.signbit(rounded)
    good = np.where(np.isnan(rounded), np.isnan(result), same_sign & ((result == rounded) | (ulps <= MOST_ULPS)))
    assert good.all(), (name, [operand[~good][:4] for operand in operands], result[~good][:4], rounded[~good][:4])


@on_every_machine
@floats
def test_functions_of_one_number(machine, dtype):
    x = torch.cat([special_values(dtype), samples(dtype, 0)])
    for name, result in zip(UNARY, apply_each(machine, [(name, dtype) for name in UNARY], x)):
        assert_accurate(name, result, x)


@on_every_machine
@floats
def test_functions_of_two_numbers(machine, dtype):
    pairs = torch.tensor(list(itertools.product(special_values(dtype).tolist(), repeat=2)), dtype=dtype)
    x = torch.cat([pairs[:, 0], samples(dtype, 1), samples(dtype, 2).abs()])
    y = torch.cat([pairs[:, 1], samples(dtype, 3).round(), samples(dtype, 4).roll(4000)])
    for name, result in zip(BINARY, apply_each(machine, [(name, dtype) for name in BINARY], x, y)):
        assert_accurate(name, result, x, y)


@floats
def test_results_that_programs_rely_on_are_exact(dtype):
    x = torch.tensor([0.0, 1.0, 30.0, -30.0], dtype=dtype)
    exp, log, cos, tanh, erf = apply_each(HOST, [(name, dtype) for name in ("exp", "log", "cos", "tanh", "erf")], x)
    assert (exp[0], log[1], cos[0]) == (1, 0, 1)
    assert tanh[2:].tolist() == erf[2:].tolist() == [1, -1]
    base, exponent = torch.cartesian_prod(torch.arange(-9, 10), torch.arange(8)).T.contiguous()
    assert torch.equal(apply_each(HOST, [("pow", dtype)], base.to(dtype), exponent.to(dtype))[0].long(), base**exponent)


def test_a_float64_sum_is_rounded_to_float16_by_way_of_float32():
    def function(x):
        return torch.nn.functional.pad(-x, (2, 2), value=1).var(0, correction=0).erf()[2].sigmoid()

    x = torch.arange(12, dtype=torch.float16).view(4, 3) / 8
    torch.testing.assert_close(jitnb.compile(function, dynamic=True)(x), function(x))
