"""Complex tensors in generated kernels, forward and backward."""

import itertools
import math

import pytest
import torch
from torch import fft

import jitnb

PROGRAMS = {
    "pointwise": lambda z, w: (z * w.conj() / (w + 3j) - z.real).exp().sqrt().log(),
    "to real": lambda z, w: z.abs() * w.angle() + z.conj().imag,
    "reductions": lambda z, w: z.sum(0) * w.mean(-1).norm() + torch.vdot(z[0, 0], w[0, 1]),
    "products": lambda z, w: (z @ w.mH, z.mH @ w[..., :3], z[0] @ w[0, 0]),
    "einsum": lambda z, w: torch.einsum("bim,iom->bom", z[:, :2], w),
    "views": lambda z, w: ((t := z * 2).conj(), t.conj().imag[1:], t.real, torch.view_as_complex(w.imag[..., :2] + 1)),
    "moves": lambda z, w: torch.cat([z.flip(1), w.real], -1).roll(2, -1)[:, torch.tensor([0, 3, 0])],
    "real transforms": lambda z, w: fft.irfft(fft.rfft(z.real)[..., :3] * w[..., :3], 7),
    "real part of a transform": lambda z, w: fft.fft2(z * w).real + fft.ifft(z, dim=1, norm="ortho").real,
}


def library_calls(seen):
    return {k.name.rpartition("_")[0] for graph in seen.graphs for k in graph.kernels if k.kind == "library"}


def observe(function, inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    gradients = torch.autograd.grad(sum((each * (1 + 2j)).real.sin().sum() for each in results), inputs)
    return results, gradients, [(each.stride(), each.is_conj(), each.is_neg()) for each in results]


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_gradients_and_layouts_are_eagers(name, seen):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 6, 10, dtype=torch.complex128, requires_grad=True) for _ in range(2)]
    torch.testing.assert_close(observe(jitnb.compile(PROGRAMS[name]), inputs), observe(PROGRAMS[name], inputs))
    assert library_calls(seen) <= ({"fft_r2c", "fft_c2r", "fft_c2c"} if "transform" in name else set())


def test_the_gradient_of_a_real_transform_needs_no_complex_one(seen):
    jitnb.compile(lambda x: fft.rfft(x).abs().sum())(torch.randn(3, 8, requires_grad=True)).backward()
    assert library_calls(seen) == {"fft_r2c", "fft_c2r"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_infinities_overflow_and_branch_cuts_are_eagers(dtype, seen):
    def function(z, w):
        return z + w, z - w, z * w, z / w, z.exp(), z.log(), z.sqrt(), z.sgn(), z.abs(), z.angle(), -z, z**2

    limits = torch.finfo(dtype)
    numbers = [0.0, -0.0, 2.5, -1.0, math.inf, -math.inf, math.nan, limits.max / 2, limits.tiny, math.log(limits.max)]
    grid = torch.view_as_complex(torch.tensor(list(itertools.product(numbers, numbers)), dtype=dtype))
    inputs = grid.repeat_interleave(len(grid)), grid.repeat(len(grid))
    for got, want in zip(jitnb.compile(function)(*inputs), function(*inputs)):
        got, want = (torch.view_as_real(each) if each.is_complex() else each for each in (got, want))
        torch.testing.assert_close(got, want, rtol=64 * limits.eps, atol=limits.tiny, equal_nan=True)
    roots = jitnb.compile(lambda z: z.sqrt())(torch.tensor([complex(-4, 0.0), complex(-4, -0.0)]))
    assert roots.tolist() == [2j, -2j] and not library_calls(seen)


def test_an_input_is_written_through_its_parts(seen):
    def function(z):
        z.mul_(1j)
        z.imag.add_(z.real)

    got, want = (torch.arange(6.0).view(2, 3) * (1 + 2j) for _ in range(2))
    jitnb.compile(function)(got), function(want)
    assert torch.equal(got, want) and not library_calls(seen)
