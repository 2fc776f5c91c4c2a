"""Products that skip the zeros of their first operand."""

import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.backends.cpu.machine import host_machine
from jitnb.backends.cpu.routines.sparse import SparseDriver
from tests.backends.cpu.routines.cases import convolution, matmul, with_zeros
from tests.backends.cpu.routines.checking import check, narrower_machine, new_case

LAYERS = {
    "3x3": dict(image_shape=(2, 128, 13, 11), outputs=128),
    "1x1": dict(image_shape=(1, 640, 17, 15), outputs=192, size=1, padding=0),
    "1x1 strided": dict(image_shape=(2, 64, 9, 9), outputs=256, size=1, stride=2, padding=0),
    "only padding seen": dict(image_shape=(1, 64, 2, 3), outputs=64, size=2, stride=4, padding=5, dilation=2),
    "3-d": dict(image_shape=(1, 64, 3, 4, 5), outputs=64, size=(2, 1, 3), stride=(1, 1, 2)),
}


@pytest.fixture
def skipping(monkeypatch):
    """A list that gains an item whenever code that skips zeros is written."""
    drivers, emit = [], SparseDriver.emit
    monkeypatch.setattr(SparseDriver, "emit", lambda self: (drivers.append(self), emit(self)))
    return drivers


@pytest.mark.parametrize("which", ["forward", "image"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, which, skipping):
    check(with_zeros(convolution(new_case(), which, **LAYERS[name], epilogue=True)), narrower_machine("avx2"))
    assert skipping


@pytest.mark.parametrize("rows, layout, dtype", [(5, "NT", torch.float32), (250, "NN", torch.float64)], ids=str)
def test_a_matmul_with_a_symbolic_number_of_rows(rows, layout, dtype, skipping):
    case = matmul(new_case(dtype, (rows,)), 1, rows, 128, 64, layout, epilogue=True)
    check(with_zeros(case), narrower_machine("avx2"))
    assert skipping


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_zero_times_what_is_not_finite_is_nan(value, skipping):
    case = with_zeros(matmul(new_case(), 1, 50, 128, 128))
    left, right = (case.tensors[view.buffer][0] for view in case.step.operands)
    left[:, 70], left[3], left[9, 5], right[70, 100] = 0, 0, value, value
    check(case, narrower_machine("avx2"))
    assert skipping and case.results[0][0, :, 100].isnan().all()


@pytest.mark.skipif(host_machine().vector_bytes != 32, reason="zeros are skipped only with 256-bit vectors")
@pytest.mark.parametrize("activation, count", [(F.relu, 5), (F.silu, 0)])
def test_zeros_are_expected_from_a_relu_and_its_gradient(activation, count, skipping):
    def layers(x, first, second, third):
        x = activation(F.conv2d(activation(x), first, padding=1))
        return activation(F.conv2d(x, second, stride=2).movedim(1, 3).contiguous() @ third) @ third

    jitnb.reset()
    shapes = (1, 64, 15, 15), (64, 64, 3, 3), (64, 64, 2, 2), (64, 64)
    x, *weights = (torch.randint(-1, 2, shape).double() for shape in shapes)
    results = [function(x.requires_grad_(), *weights) for function in (jitnb.compile(layers), layers)]
    torch.testing.assert_close(*([result, *torch.autograd.grad(result.sum(), x)] for result in results))
    assert len(skipping) == count


def test_a_product_whose_depth_is_a_symbol_on_one_side_only():
    layers = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Flatten(), torch.nn.Linear(27, 4))
    x = torch.randn(3, 2, 4, 4)
    torch.testing.assert_close(jitnb.compile(layers, dynamic=True, fullgraph=True)(x), layers(x))
