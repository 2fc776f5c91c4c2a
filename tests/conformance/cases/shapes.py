"""Degenerate sizes, memory layouts, changing sizes and index checks."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.conformance.observing import outcome


def _ramp(*shape):
    """Small, exactly representable values."""
    return (torch.arange(math.prod(shape)) * 7 % 23 - 11).float().view(shape) / 4


def case_zero_dim_takes_dim_argument(compile):
    """A zero-dimensional tensor accepts dimension 0 or -1."""

    def f(x):
        s = x * 2
        return s.mean(-1), s.amax(0, keepdim=True), s.flip(-1), s.argmin(0), s.squeeze(0), s.flatten()

    return compile(f)(torch.tensor(-1.5))


def case_concat_onto_empty_start(compile):
    """A history can start as a flat empty tensor and grow along a negative dimension."""

    def f(history, step):
        return torch.cat((history, step * 2), -2)

    g = compile(f)
    history, result = torch.empty(0), []
    for rows in (2, 0, 1, 3):
        history = g(history, _ramp(2, rows, 3))
        result.append(history)
    return result


@pytest.mark.no_kernels
def case_reductions_over_nothing(compile):
    """Empty reductions give their identity, NaN for a mean, and an error for a max."""

    def f(x):
        return x.sum(1), x.prod(1), x.mean(1), (x > 0).all(1), (x > 0).any(1), x.sum(0), x @ x.t()

    def largest(x):
        return x.amax(1)

    g, h = compile(f), compile(largest)
    return g(_ramp(3, 0)), g(_ramp(0, 3)), outcome(h, _ramp(3, 0)), h(_ramp(0, 3))


def case_embedding_rejects_bad_ids(compile):
    """Embedding lookups reject negative ids as well as ids past the end."""

    def f(ids, table):
        return F.embedding(ids, table).sum(1)

    g = compile(f)
    return [outcome(g, torch.tensor(ids), _ramp(6, 4)) for ids in ([0, 5], [0, -1], [6, 0], [3, 3])]


def case_out_of_range_index_raises(compile):
    """Bad indices raise whether they arrive as data or are written in the function."""

    def by_data(x, at):
        return x.gather(0, at) + 1

    def by_constant(x):
        return x.index_select(0, torch.tensor([1, 4])) + 1

    g, h = compile(by_data), compile(by_constant)
    return (
        [outcome(g, _ramp(5), torch.tensor(at)) for at in ([4, 0], [5, 0], [1, 2])],
        [outcome(h, _ramp(n)) for n in (5, 4, 6)],
    )


def case_negative_indices_wrap_once(compile):
    """Negative subscripts count from the end once; slices clip and subscripts past the start raise."""

    def f(x, at):
        marked = x.clone()
        marked[at] = 50.0
        return x[at], marked, x[-2], x[-100:-3], x[4:2]

    g = compile(f)
    return [outcome(g, _ramp(5), torch.tensor(at)) for at in ([-1, 2], [-5, -3], [-6, 0])]


def case_flat_argmax_uses_logical_order(compile):
    """A flat arg reduction of a permuted tensor counts in logical order, not memory order."""

    def f(x):
        y = x + 1
        y.mul_(2)
        turned = y.permute(2, 0, 1)
        return turned.argmax(), turned.argmin()

    x = torch.zeros(2, 3, 5)
    x[0, 1, 3], x[1, 2, 1] = 9, -9
    return compile(f)(x)


def case_convolution_keeps_layout(compile):
    """Convolution results have the caller's layout, so later views keep working."""

    def features(x, w):
        return F.conv2d(x, w, padding=1).relu()

    def flattened(x, w):
        return features(x, w).view(x.shape[0], -1)

    x, w = _ramp(2, 4, 5, 6), _ramp(8, 4, 3, 3)
    g = compile(features)
    with torch.no_grad():
        outs = [g(x, w), g(x.contiguous(memory_format=torch.channels_last), w)]
        return [(y, y.stride()) for y in outs], compile(flattened)(x, w)


def case_same_shape_other_strides(compile):
    """Inputs of one shape may be transposed, stepped, broadcast or offset."""

    def f(x):
        return (x * 2).sum(0), x.reshape(-1)[1::5] + 1

    g = compile(f)
    return [
        g(x)
        for x in (
            _ramp(4, 6),
            _ramp(6, 4).t(),
            _ramp(8, 12)[::2, 1::2],
            _ramp(1, 6).expand(4, 6),
            _ramp(27)[3:].view(4, 6),
        )
    ]


def case_pad_to_multiple(compile):
    """Modulo and floor division of negated sizes follow Python's rules as sizes change."""

    def f(x):
        n = x.shape[0]
        missing = -n % 8
        blocks = F.pad(x, (0, missing), value=1.0).view(-(-n // 8), 8)
        return blocks.sum(1), missing, (3 - n) // 2

    g = compile(f)
    return [g(_ramp(n)) for n in (5, 11, 16, 2, 23)]


def case_sizes_shrink_to_one_and_zero(compile):
    """After several general sizes, size one still broadcasts and squeezes and size zero still works."""

    def f(a, b):
        return (a + b).squeeze(0), a[1:].sum(0)

    g = compile(f)
    return [outcome(g, _ramp(n, 3), _ramp(m, 3)) for n, m in ((4, 4), (6, 6), (1, 6), (1, 1), (0, 1), (4, 6))]


def case_stepped_range_length(compile):
    """A stepped range built from a changing size has the rounded-up length."""

    def f(x):
        at = torch.arange(1, x.shape[0], 3)
        return x[at] + x[1::3], at.shape[0]

    g = compile(f)
    return [g(_ramp(n)) for n in (7, 8, 9, 10, 2)]
