"""Lowering rules on the kinds of argument that the operator database does not reach, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

import jitnb
from tests.conformance.observing import kernels_run

LABELS = torch.tensor([3, -100, 0, 8, 8])
# name: (function, input shapes)
PROGRAMS = {
    "transposed convolution": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, output_padding=1).relu(),
        [(2, 16, 5, 6), (16, 24, 3, 3), (24,)],
    ),
    "1-d convolution": (lambda x, w: F.conv1d(x, w, stride=2, padding=2), [(2, 16, 19), (24, 16, 5)]),
    "3-d convolution": (lambda x, w, b: F.conv3d(x, w, b, (1, 2, 1), 1), [(2, 3, 4, 5, 6), (9, 3, 3, 2, 3), (9,)]),
    "3-d transposed": (lambda x, w: F.conv_transpose3d(x, w, stride=2), [(1, 8, 3, 2, 4), (8, 6, 2, 3, 2)]),
    "few outputs": (lambda x, w: F.conv2d(x, w, padding=(1, 4), dilation=(2, 1)), [(2, 8, 7, 6), (3, 8, 3, 2)]),
    "1 x 1 convolutions of large planes": (
        lambda x, w, b: F.conv2d(F.conv2d(x, w, b).tanh(), w.transpose(0, 1)),
        [(2, 6, 8, 9), (7, 6, 1, 1), (7,)],
    ),
    "cross entropy": (lambda x, w: F.cross_entropy(x, LABELS, w.detach().abs()) * w.sum(), [(5, 9), (9,)]),
    "smoothed cross entropy": (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1), [(5, 9)]),
    "overlapping max pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), [(2, 3, 8, 9)]),
    "padded average pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), [(2, 3, 8, 9)]),
    "group norm": (lambda x, w: F.group_norm(x, 2, w).sin(), [(3, 6, 5, 2), (6,)]),
    "group norm, channels last": (
        lambda x, w, v: F.group_norm(F.conv2d(x, v), 3, w, w).sin(),
        [(2, 5, 6, 7), (15,), (15, 5, 1, 1)],
    ),
    "large average pool": (lambda x: F.avg_pool2d(x, (5, 4), (1, 2), 2, True, False), [(2, 3, 8, 9)]),
    "large max pool": (lambda x: F.max_pool2d(x.round() + x - x.detach(), (5, 7), 2, 2), [(2, 3, 8, 9)]),
    "adaptive max pool": (lambda x: F.adaptive_max_pool2d(x, (2, 1)), [(2, 3, 8, 9)]),
    "pairwise distance": (lambda x, y: F.pairwise_distance(x, y, 3), [(5, 7), (5, 7)]),
    "uneven adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 11)), [(2, 3, 8, 9)]),
    "bilinear": (lambda x: F.interpolate(x.sin(), scale_factor=1.7, mode="bilinear"), [(2, 3, 8, 9)]),
    "bilinear, channels last": (
        lambda x: F.interpolate(x.permute(0, 3, 1, 2), (3, 9), mode="bilinear", align_corners=True),
        [(2, 8, 9, 5)],
    ),
    "trilinear": (lambda x: F.interpolate(x, (1, 7, 2), mode="trilinear"), [(1, 2, 3, 4, 5)]),
    "nearest, by blocks": (lambda x: F.interpolate(x, scale_factor=5), [(2, 3, 4, 5)]),
    "nearest": (lambda x: F.interpolate(x, (7, 4)), [(2, 3, 4, 5)]),
    "nearest to the centre": (lambda x: F.interpolate(x, 8, mode="nearest-exact"), [(2, 3, 5)]),
    "reflection": (lambda x: F.pad(x, (4, 1, 0, 3), "reflect"), [(2, 3, 4, 5)]),
    "reflection of long rows": (lambda x: F.pad(x, (4, 1, 2, 3), "reflect"), [(2, 3, 4, 35)]),
    "1x1 convolution": (lambda x, w, b: F.conv2d(x, w, b).relu(), [(2, 9, 8, 9), (7, 9, 1, 1), (7,)]),
    "replication": (lambda x: F.pad(x, (6, 1, 0, 3), "replicate"), [(2, 3, 1, 5)]),
    "blur": (lambda x, w: F.conv2d(x, w, padding=(4, 1), groups=3), [(2, 3, 7, 15), (3, 1, 3, 4)]),
    "narrow groups": (lambda x, w, b: F.conv1d(x, w, b, 2, 1, 3, groups=2), [(2, 6, 41), (4, 3, 5), (4,)]),
    "3-d stencil": (lambda x, w: F.conv3d(x, w, dilation=(1, 2, 2)), [(1, 2, 4, 6, 17), (3, 2, 2, 3, 3)]),
    "columns": (lambda x, w: F.unfold(x.detach(), (2, 3), (2, 1), 1, (1, 2)) * w + x.sum(), [(2, 3, 7, 8), (18, 1)]),
    "distances": (lambda x, y: torch.cdist(x.detach(), y.detach(), 3) * (x.sum() + y.sum()), [(2, 5, 7), (6, 7)]),
    "short scan": (lambda x: x.cumsum(0).sin(), [(6, 5)]),
}


def observe(function, shapes):
    torch.manual_seed(0)
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    result = function(*args)
    return result, torch.autograd.grad(result, args, torch.randn_like(result))


@pytest.mark.falls_back("unsupported")
@pytest.mark.no_kernels
def test_a_write_to_part_of_an_expanded_input_reaches_all_of_it():
    x = torch.zeros(3).expand(2, 3)
    compiled = jitnb.compile(lambda x: x[1].add_(1).sum())
    assert compiled(x) == 3 and x.all()
    assert "share their memory" in jitnb.report(compiled).to_dict()["fallbacks"][0]["reason"]


def test_a_flat_piece_whose_symbolic_size_is_zero_is_skipped_by_cat():
    function, x = lambda x: torch.cat([x.sum(0).diagonal(2, -1, 0), x]).erf(), torch.randn(2, 2, 3)
    torch.testing.assert_close(jitnb.compile(function, dynamic=True)(x), function(x))


@pytest.mark.breaks("raises", "requested", "unsupported_tensor")
def test_an_integer_tensor_that_has_come_to_require_grad():
    def function(x):
        counts = torch.zeros(4, dtype=torch.int64)
        counts[::2] = x.sum()
        jitnb.graph_break()
        return counts.to(torch.int16)

    x = torch.ones(3, requires_grad=True)
    assert jitnb.compile(function)(x).tolist() == function(x).tolist()


@pytest.mark.parametrize("exponent", [3, -2, -0.5])
@pytest.mark.no_kernels
def test_powers_of_bfloat16_round_as_eagers_do(exponent):
    x = torch.linspace(0.1, 9, 40).bfloat16()
    assert torch.equal(jitnb.compile(lambda x: x**exponent, dynamic=False)(x), x**exponent)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("size, count", [(7, 21), (26, 22), (14, 46), (2, 82), (10, 15), (6, 74)])
@pytest.mark.no_kernels
def test_the_nearest_element_is_the_one_that_eager_picks(mode, size, count):
    function, x = lambda x: F.interpolate(x, count, mode=mode), torch.arange(float(size)).view(1, 1, size)
    jitnb.reset()
    assert torch.equal(jitnb.compile(function)(x), function(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_bilinear_weights_round_as_eagers_do_far_from_the_origin(dynamic):
    torch.manual_seed(0)
    function, x = lambda x: F.interpolate(x, (5, 1501), mode="bilinear"), torch.randn(2, 3, 4, 613)
    torch.testing.assert_close(jitnb.compile(function, dynamic=dynamic)(x), function(x))


@pytest.mark.parametrize("right", [False, True])
def test_a_search_among_boundaries_that_are_out_of_order_or_nan(right):
    function = lambda x, boundaries: torch.bucketize(x, boundaries, right=right)
    x = torch.tensor([-torch.inf, -1, 0, 1, 1.5, 2, 3, 9, torch.nan, torch.inf])
    for boundaries in ([1.0], [0, 1, 1, 2, torch.inf], [3, 0, torch.nan, 2, 1, 9, -1, 4]):
        jitnb.reset()
        assert torch.equal(jitnb.compile(function)(x, torch.tensor(boundaries)), function(x, torch.tensor(boundaries)))
        assert not kernels_run("library")


def test_max_pooling_picks_eagers_place_among_ties_and_nans():
    torch.manual_seed(0)
    x = torch.randn(4, 12, 12).round()
    x[0], x[1, ::5, ::3] = -torch.inf, torch.nan
    function = lambda x: (F.max_pool2d(x, 6, 3, 1, return_indices=True), F.adaptive_max_pool2d(x, 2, True))
    torch.testing.assert_close(jitnb.compile(function)(x), function(x), equal_nan=True)


def test_a_symbolic_size_that_is_one_broadcasts():
    function = lambda x: x.chunk(2)[-1] - x
    compiled = jitnb.compile(function, dynamic=True)
    for x in (torch.randn(3, 4), torch.randn(3, 5)):
        torch.testing.assert_close(compiled(x), function(x))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_rule(name, backend):
    jitnb.reset()
    function, shapes = PROGRAMS[name]
    torch.testing.assert_close(observe(jitnb.compile(function, backend=backend), shapes), observe(function, shapes))
    assert backend == "reference" or (kernels_run("generated") and not kernels_run("library"))


def test_every_norm_of_a_constant_is_zero():
    """Eager's own rounding leaves something in these, so it cannot be the oracle."""

    def norms(x):
        by_pixel = x.contiguous(memory_format=torch.channels_last)
        return F.group_norm(by_pixel, 2), F.instance_norm(x), F.batch_norm(x, None, None, training=True)

    compiled = jitnb.compile(norms, fullgraph=True)
    for value in (-1e9, 12345.678, torch.finfo().min):  # the last one's sum overflows
        assert not any(result.any() for result in compiled(torch.full((2, 6, 7, 13), value)))
    assert kernels_run("generated") and not kernels_run("library")
