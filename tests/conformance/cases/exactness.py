"""Results that eager gets exactly, and that users compare, cast or take the root of.

A case returns them as truth values or whole numbers, which no tolerance excuses.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tests.conformance.observing import outcome


def case_convolution_of_a_mask_counts_its_pixels(compile):
    """Dilation and partial convolutions need an empty window to give 0, and a sum of squares must have a root."""

    def f(mask, x):
        ones = torch.ones(16, 16, 3, 3)
        counts = F.conv2d(mask, ones, padding=1)
        return counts > 0, counts.long(), F.conv2d((x * mask).square(), ones, padding=1).sqrt().isnan()

    mask = (torch.rand(2, 1, 24, 24) > 0.97).float().repeat(1, 16, 1, 1)
    return compile(f)(mask, torch.randn(mask.shape))


def case_convolution_ignores_a_huge_pixel_under_a_zero_tap(compile):
    """Both ways: forward, and in the image's gradient."""
    weight = torch.zeros(16, 16, 3, 3)
    weight[:, :, 1, 1] = torch.eye(16)
    x = torch.rand(2, 16, 24, 24)
    x[:, :, 5::7, 3::5] = 1e30
    y = compile(lambda x: F.conv2d(x, weight, padding=1))(x.requires_grad_())
    y.backward(x.detach())
    return torch.equal(y, x), torch.equal(x.grad, x)


def case_no_gradient_passes_a_blank_background(compile):
    """There the activation is exactly 0, so relu stops the gradient."""
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())
    nn.init.zeros_(model[0].bias)
    x = torch.zeros(2, 32, 24, 24)
    x[:, :, 7:17, 13:15] = torch.rand(2, 32, 10, 2)
    compile(model)(x).sum().backward()
    return model[0].bias.grad.long(), model[0].weight.grad == 0


def case_norms_of_constant_rows(compile):
    """A row that is filled with a mask's value normalises to 0."""

    def f(x):
        results = F.layer_norm(x, x.shape[1:]), F.group_norm(x, 2), x.var((1, 2, 3)), x.std(3)
        return [result == 0 for result in results]

    compiled, results = compile(f), []
    for dtype in (torch.float32, torch.float64):
        values = torch.tensor([-1e9, 12345.678, 0.1, 1 / 3], dtype=dtype)
        results.append(compiled(values.view(4, 1, 1, 1).repeat(1, 6, 7, 13)))
    return results


def case_averages_of_a_constant(compile):
    """A resized mask or a white image survives a cast."""

    def f(x):
        return [
            F.interpolate(x, (9, 9), mode="area").long(),
            F.interpolate(x, (130, 7), mode="area").long(),
            F.adaptive_avg_pool3d(x, (2, 7, 11)).long(),
            F.avg_pool2d(x, 7, 2, 3, count_include_pad=False).long(),
            F.interpolate(x, scale_factor=2, mode="bilinear").long(),
            x.mean((2, 3)).long(),
        ]

    return compile(f)(torch.tensor([1.0, 255.0]).view(2, 1, 1, 1).repeat(1, 3, 100, 100))


def case_linspace_cut_to_whole_numbers(compile):
    """As when frames or time steps are picked."""

    def f(x):
        return [(torch.linspace(-1, 1, count, dtype=x.dtype) * (count - 1) + x).floor().long() for count in (51, 101)]

    return compile(f)(torch.zeros(1)), compile(f)(torch.zeros(1, dtype=torch.float64))


def _scaled_sums(bias, x, **factors):
    return [
        torch.addmm(bias, x, x, **factors) + 1,
        torch.baddbmm(bias, x[None], x[None], **factors),
        torch.addbmm(bias, x[None], x[None], **factors),
        torch.addmv(bias[0], x, x[0], **factors),
        torch.addr(bias, x[0], x[0], **factors),
    ]


def case_zero_factors_ignore_nans(compile):
    """`alpha=0` drops the product wherever eager does, and `beta=0` the bias."""

    def f(ones, nans):
        return _scaled_sums(ones, nans, alpha=0), _scaled_sums(nans, ones, beta=0)

    return [compile(f)(torch.ones(n, n), torch.full((n, n), torch.nan)) for n in (2, 8)]


def case_factors_that_become_zero(compile):
    """By then they are inputs of the graph."""
    ones, nans = torch.ones(8, 8), torch.full((8, 8), torch.nan)
    by_alpha = compile(lambda alpha: _scaled_sums(ones, nans, alpha=alpha))
    by_beta = compile(lambda beta: _scaled_sums(nans, ones, beta=beta))
    return [(by_alpha(factor), by_beta(factor)) for factor in (0.5, 0.25, 0.75, 0.0)]


def case_sizes_that_overflow(compile):
    """Of a tensor in the arena, and of a kernel's points. Eager raises, and so must we."""
    scanned = compile(lambda x, n, m: x.expand(n, m).cumsum(0).sum())
    cubed = compile(lambda x: (x[:, None, None].expand(-1, len(x), len(x)) * x).sum())
    sizes = [(40, 30), (50, 60), (1_800_000_000, 1_700_000_000), (1 << 31, 1 << 31), (1 << 23, 1 << 23)]
    return [outcome(scanned, torch.ones(1, 1), *each) for each in sizes], [
        outcome(cubed, torch.ones(n)) for n in (5, 6, 1 << 22)
    ]


def _stepped(compile, optimizer, *gradients):
    (param,), step = optimizer.param_groups[0]["params"], compile(lambda: optimizer.step())
    for gradient in gradients:
        param.grad = torch.full_like(param, gradient)
        step()
    return param


def case_adam_in_half_types(compile):
    """The product of a small step size and a small mean underflows in float16, where their quotient does not."""
    results = []
    for dtype in (torch.float16, torch.bfloat16):
        optimizer = torch.optim.Adam([nn.Parameter(torch.full((8,), 0.01, dtype=dtype))], 1e-4, eps=1e-4)
        results.append(_stepped(compile, optimizer, *[1e-4] * 20).view(torch.int16))
    return results


def case_adam_with_unusual_state(compile):
    """An integer tensor works as a step count. A Python number, or a missing moment, raises before any change."""
    results = []
    for change in ({"step": torch.tensor(5)}, {"step": 5}, {"step": torch.tensor([5.0])}, None):
        optimizer = torch.optim.Adam([nn.Parameter(torch.zeros(4))])
        param = _stepped(compile, optimizer, 1.0)
        optimizer.state[param].update(change or {})
        optimizer.param_groups[0]["amsgrad"] = change is None
        results.append((outcome(_stepped, compile, optimizer, 1.0), param, dict(optimizer.state[param])))
    return results
