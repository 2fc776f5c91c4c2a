import pytest
import torch

from tests.backends.cpu.routines.cases import convolution
from tests.backends.cpu.routines.checking import check, new_case

all_passes = pytest.mark.parametrize("which", ["forward", "image", "weight"])

LAYERS = {
    "first layer": dict(image_shape=(2, 3, 13, 17), outputs=32),
    "grey": dict(image_shape=(3, 1, 12, 12), outputs=6, size=5, padding=0),
    "stem": dict(image_shape=(1, 3, 30, 31), outputs=70, size=7, stride=2, padding=3),
    "lopsided": dict(image_shape=(2, 10, 11, 19), outputs=20, size=(2, 3), stride=(1, 3), padding=(3, 0), dilation=2),
    "many inputs": dict(image_shape=(1, 300, 7, 7), outputs=130, stride=2),
    "groups": dict(image_shape=(2, 24, 9, 9), outputs=60, groups=3),
    "small groups": dict(image_shape=(2, 80, 9, 9), outputs=80, groups=20),
    "few outputs": dict(image_shape=(2, 20, 9, 12), outputs=3),
    "wide groups": dict(image_shape=(1, 42, 6, 5), outputs=150, groups=2, stride=2),
    "to few by dots": dict(image_shape=(2, 32, 9, 7), outputs=3, size=4, stride=2),
    "from few by dots": dict(image_shape=(2, 2, 9, 7), outputs=32, size=4, stride=2),
    "only padding seen": dict(image_shape=(1, 9, 2, 3), outputs=9, size=2, stride=4, padding=5, dilation=2),
    "3-d": dict(image_shape=(2, 9, 5, 6, 7), outputs=20, size=(3, 2, 3), stride=(2, 1, 1), dilation=(1, 2, 1)),
    "one row": dict(image_shape=(4, 8, 1, 50), outputs=16, size=(1, 5), padding=(0, 2)),
    "long row": dict(image_shape=(1, 6, 1, 3300), outputs=8, size=(1, 3), padding=(0, 1)),
    "1x1": dict(image_shape=(2, 40, 7, 7), outputs=24, size=1, padding=0),
    "1x1 strided": dict(image_shape=(2, 40, 7, 7), outputs=24, size=1, stride=2, padding=0),
    "3x3": dict(image_shape=(3, 32, 16, 16), outputs=64),
    "3x3 ragged": dict(image_shape=(5, 21, 15, 18), outputs=75, padding=(0, 3)),
    "depthwise": dict(image_shape=(2, 83, 9, 10), outputs=83, groups=83),
    "depthwise lopsided": dict(image_shape=(1, 8, 9, 30), outputs=8, size=(2, 4), stride=(2, 3), dilation=2, groups=8),
    "depthwise strided": dict(image_shape=(2, 16, 12, 11), outputs=16, size=5, stride=2, padding=2, groups=16),
}


@all_passes
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, which):
    check(convolution(new_case(), which, **LAYERS[name], epilogue=True))


@all_passes
@pytest.mark.parametrize("name", ["stem", "1x1", "3x3 ragged", "depthwise"])
def test_float64_with_a_channels_last_weight(name, which):
    check(convolution(new_case(torch.float64), which, **LAYERS[name], weight_order=(0, 2, 3, 1)))


@all_passes
@pytest.mark.parametrize("outputs, stride, groups", [(32, 1, 1), (32, 2, 1), (16, 1, 16)])
def test_symbolic_sizes_need_not_resemble_their_hints(which, outputs, stride, groups):
    case = new_case(symbolic=(2, 5, 7))
    convolution(case, which, (2, 16, 5, 7), outputs, stride=stride, groups=groups, epilogue=True)
    check(case, hints=dict.fromkeys(case.hints, 64))


@pytest.mark.parametrize("which", ["forward", "image"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_what_is_not_finite_stays_in_its_windows(which, value):
    case = convolution(new_case(), which, **LAYERS["3x3"], epilogue=True)
    source = case.tensors[(case.step.image if which == "forward" else case.step.gradient).buffer]
    source[0, 5, 6, 9] = source[1, 0, 0, 0] = source[2, -1, -1, 5] = value
    check(case)


@pytest.mark.parametrize("groups", [1, 16])
def test_an_infinite_pixel_reaches_only_the_taps_that_see_it(groups):
    case = convolution(new_case(), "weight", (2, 16, 9, 11), 16, groups=groups)
    case.tensors[case.step.image.buffer][0, 3, 4, -1] = torch.inf
    check(case)
