"""Runs of an operator on dummy values, which correct the fakes."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.recording import Refusal, trials
from tests.recording.compiling import assert_as_eager
from tests.recording.driver import Traced
from tests.recording.sweep import check, transposed
from tests.recording.test_recorder import ramp


@pytest.fixture
def tried(monkeypatch):
    calls, run = [], trials._run
    trials.try_call.cache_clear()
    monkeypatch.setattr(trials, "_run", lambda call: calls.append(call) or run(call))
    return calls


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.repeat_interleave(torch.tensor([1, 2]) + (x[0] > 9), dim=0, output_size=3),
        lambda x: torch._foreach_div([x.long() + 5], [x.long() + 3])[0],
    ],
)
def test_dummy_values_do_not_break_valid_code(function):
    assert_as_eager(function, ramp(2, 2))


def test_no_device_is_given_an_index_that_the_cpu_rejects(tried):
    def devices(rows):
        tried.clear()
        x, index = torch.empty(rows, 2, device="meta"), torch.empty(1, dtype=torch.int64, device="meta")
        error = trials.try_call(trials.TrialCall.of(torch.ops.aten.embedding.default, (x, index), {})).error
        return [call.layouts[0].device.type for call in tried], bool(error)

    assert (devices(3), devices(0)) == ((["cpu", "meta"], False), (["cpu"], True))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("channels_first", [True, False])
def test_a_convolution_of_contiguous_tensors_needs_no_full_trial(monkeypatch, tried, rank, channels_first):
    monkeypatch.setattr(trials, "_MAX_ELEMENTS_CONVOLVED", 0)
    convolve, transpose = (getattr(F, f"conv{kind}{rank}d") for kind in ("", "_transpose"))
    for batch, channels, filters, width in itertools.product((1, 17), (1, 9), (1, 10), (1, 3)):
        x = ramp(batch, channels, *[9] * rank)
        x = x if channels_first else x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        check(convolve, (x, ramp(filters, channels, *[width] * rank)), {})
        check(transpose, (x, ramp(channels, filters, *[width] * rank)), {})
    largest = max(size for call in tried for layout in call.layouts for size in layout.shape)
    assert largest == (8 if channels_first else 17)
    for weight in (ramp(10, 12, *[3] * rank), ramp(10, 9, *[10] * rank), ramp(10, 9, *[3] * rank).double()):
        with pytest.raises(Refusal, match="^raises: "):
            Traced(convolve)(ramp(2, 9, *[9] * rank), weight)


def test_a_large_call_is_tried_in_miniature(monkeypatch, tried):
    monkeypatch.setattr(trials, "_MAX_ELEMENTS", 100)
    x = transposed(ramp(2, 20, 30))
    for function in (lambda x: x.cumprod(1), lambda x: F.layer_norm(x, (30,)), lambda x: x.softmax(1)):
        check(function, (x,), {})
    assert max(size for call in tried for layout in call.layouts for size in layout.shape) == 8
    check(F.group_norm, (x, 5), {})  # which 8 channels do not suit
    with pytest.raises(Refusal, match="^raises: "):
        Traced(torch.mm)(ramp(20, 30), ramp(30, 20).double())


@pytest.mark.parametrize("dynamic", [None, True])
def test_dimensions_of_size_one_have_eagers_strides(dynamic):
    def f(x, y):
        z = x * 2
        return z, z + y, (x > 0) & (y > 0), x.clone(), x.sum(1, keepdim=True), torch.cat([z, z], 1), x.softmax(2)

    for shape, order in itertools.product([(2, 1, 3, 3), (1, 3, 1, 2)], [(0, 2, 3, 1), (3, 2, 1, 0)]):
        jitnb.reset()
        x = torch.empty_permuted(shape, order).copy_(ramp(*shape))
        got = jitnb.compile(f, dynamic=dynamic, fullgraph=True)(x, ramp(*shape))
        assert [each.stride() for each in got] == [each.stride() for each in f(x, ramp(*shape))]
