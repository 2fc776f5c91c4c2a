"""The graph that is recorded, and the calls that are refused."""

import logging
import operator
import warnings

import pytest
import torch
import torch.nn.functional as F

from jitnb.graphs.notes import origin_of, role_of
from jitnb.recording import InputHistory, Recorder, Refusal, is_handled
from tests.recording.driver import ORIGIN, Traced
from tests.recording.sweep import check, transposed


def ramp(*shape):
    return torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape)


def start(*tensors):
    recorder = Recorder(InputHistory())
    return recorder, *(recorder.add_tensor(t, i, f"t{i}", "user", ORIGIN) for i, t in enumerate(tensors))


def test_graph_carries_the_users_names():
    recorder = Recorder(InputHistory())
    weight = recorder.add_tensor(ramp(3, 4), "w", "self.blocks[0].weight", "parameter", ORIGIN)
    x = recorder.add_tensor(ramp(2, 4), "x", "x", "user", ORIGIN)
    recorder.add_tensor(ramp(1), "unused", "unused", "user", ORIGIN)
    hidden = recorder.call(F.linear, (x, weight), {}, ORIGIN)
    recorder.name_result(hidden, "hidden")
    nodes = list(recorder.finish([hidden]).graph.graph.nodes)
    assert [node.name for node in nodes] == ["blocks_0_weight", "x", "hidden", "output"]
    assert role_of(nodes[0]).kind == "parameter"
    assert origin_of(nodes[2]).variable == "hidden"


def test_calls_that_return_their_argument_leave_no_node():
    recorder, x = start(ramp(3))
    assert recorder.call(torch.Tensor.contiguous, (x,), {}, ORIGIN) is x
    assert recorder.call(F.dropout, (x, 0.5, False), {}, ORIGIN) is x
    assert recorder.finish([]).graph is None


def test_a_tensor_is_not_taken_for_a_dead_one_that_had_its_id():
    recorder = Recorder(InputHistory())
    assert len({id(recorder.add_tensor(torch.ones(2), key, "x", "user", ORIGIN)) for key in range(8)}) == 8


def test_which_functions_are_handled():
    assert all(map(is_handled, [torch.relu, F.max_pool2d, torch.Tensor.split, torch.einsum, torch.ops.aten.add.Tensor]))
    assert not any(map(is_handled, [len, print, torch.no_grad, torch.nn.init.normal_, torch.is_tensor]))


@pytest.mark.parametrize(
    ("kind", "function", "extra"),
    [
        ("tensor_value", torch.Tensor.item, ()),
        ("tensor_value", bool, ()),
        ("tensor_value", torch.Tensor.tolist, ()),
        ("data_dependent_shape", torch.nonzero, ()),
        ("tensor_identity", torch.Tensor.data_ptr, ()),
        ("new_leaf", torch.Tensor.requires_grad_, ()),
        ("input_metadata", torch.Tensor.unsqueeze_, (0,)),
        ("unsupported_tensor", torch.Tensor.to_sparse, ()),
        ("unsupported_operator", torch.add, (object(),)),
        ("raises", torch.Tensor.view, (7,)),
    ],
)
def test_a_refusal_leaves_no_trace(kind, function, extra):
    recorder, x = start(ramp(1))
    with pytest.raises(Refusal) as caught:
        recorder.call(function, (x, *extra), {}, ORIGIN)
    assert caught.value.kind == kind
    assert (recorder.ops, x.shape, x.requires_grad) == (0, (1,), False)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (torch.mm, (ramp(2, 2), ramp(2, 2).double())),
        (F.conv1d, (ramp(1, 1, 4).double(), ramp(1, 1, 2))),
        (operator.sub, (ramp(2) > 0, ramp(2) > 0)),
        (operator.iadd, (torch.arange(2), ramp(2))),
        (operator.and_, (ramp(2), ramp(2))),
        (F.embedding, (ramp(2), ramp(2, 2))),
        (F.cross_entropy, (ramp(2, 3), torch.zeros(2, dtype=torch.int32))),
        (torch.Tensor.add_, (ramp(1).expand(3), ramp(3))),
        (operator.add, (ramp(2), ramp(3))),
    ],
)
def test_what_eager_rejects_is_refused_quietly(function, args, caplog):
    with pytest.raises(RuntimeError):
        function(*args)
    recorder, *fakes = start(*args)
    log = logging.getLogger("torch._subclasses.fake_tensor")
    log.addHandler(caplog.handler)
    try:
        with pytest.raises(Refusal, match="^raises: "):
            recorder.call(function, fakes, {}, ORIGIN)
    finally:
        log.removeHandler(caplog.handler)
    assert not caplog.records


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "function",
    [
        F.logsigmoid,
        lambda x: F.layer_norm(x, (5,)),
        lambda x: x.softmax(1),
        lambda x: x.sort(1),
        lambda x: F.pad(x, (1, 1), mode="reflect"),
        lambda x: torch.cat([x, x]).chunk(2),
    ],
)
def test_fakes_have_eagers_strides(function, dynamic):
    check(function, (transposed(ramp(3, 4, 5)),), {}, dynamic)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_symbolic_convolution_has_eagers_layout(convolve, layout):
    check(convolve, (ramp(2, 4, 7, 9).to(memory_format=layout), ramp(4, 4, 3, 3)), {"stride": 2, "padding": 1}, True)


def test_a_write_that_partly_overlaps_its_operand_is_left_to_eager():
    with pytest.raises(Refusal, match="overlaps"):
        Traced(lambda x: x[1:].add_(x[:-1]))(ramp(4))
    torch.testing.assert_close(Traced(lambda x: x[:2].add_(x[2:]))(ramp(4)), torch.tensor([-2 / 3, 2 / 3]))


def test_an_intermediate_may_be_reshaped_in_place():
    traced = Traced(lambda x: (x + 1).t_().unsqueeze_(0))
    torch.testing.assert_close(traced(ramp(2, 3)), (ramp(2, 3) + 1).t()[None])
    nodes = traced.variants[0].recording.graph.graph.nodes
    assert [tuple(node.meta["val"].shape) for node in nodes if node.op != "output"] == [
        (2, 3),
        (2, 3),
        (3, 2),
        (1, 3, 2),
    ]


def test_example_inputs_are_as_before_the_graph():
    recorder, target, weight = start(ramp(3), ramp(3).requires_grad_())
    recorder.call(operator.iadd, (target, weight), {}, ORIGIN)
    assert target.requires_grad
    assert [fake.requires_grad for fake in recorder.finish([]).example_inputs] == [False, True]


def test_modes_are_switched_in_the_graph_and_left_as_the_code_left_them():
    def body(recorder, x):
        doubled = recorder.call(operator.mul, (x, 2), {}, ORIGIN)
        recorder.call(torch._C._set_grad_enabled, (False,), {}, ORIGIN)
        assert torch.is_grad_enabled() and not recorder.call(torch.is_grad_enabled, (), {}, ORIGIN)
        return doubled, recorder.call(operator.mul, (x, 3), {}, ORIGIN)

    with torch.enable_grad():
        results = Traced(body, direct=True)(ramp(2).requires_grad_())
        assert not torch.is_grad_enabled()
    assert [result.requires_grad for result in results] == [True, False]


def test_autocast_switched_in_the_trace_casts_in_the_graph():
    def body(recorder, x):
        recorder.call(torch.set_autocast_enabled, ("cpu", True), {}, ORIGIN)
        product = recorder.call(torch.mm, (x, x), {}, ORIGIN)
        recorder.call(torch.set_autocast_enabled, ("cpu", False), {}, ORIGIN)
        assert product.dtype is torch.bfloat16
        return product, recorder.call(torch.mm, (x, x), {}, ORIGIN)

    assert [y.dtype for y in Traced(body, direct=True)(ramp(2, 2))] == [torch.bfloat16, torch.float32]
    assert not torch.is_autocast_enabled("cpu")


def test_random_draws_and_checks_on_data_are_noted():
    def recording(function, *args):
        traced = Traced(function)
        traced(*args)
        return traced.variants[0].recording

    plain, noisy = recording(torch.sin, ramp(3)), recording(torch.rand_like, ramp(3))
    indexed = recording(operator.getitem, ramp(3), torch.tensor([1]))
    assert (plain.draws_random, plain.can_raise, noisy.draws_random, indexed.can_raise) == (False, False, True, True)


def test_tracing_draws_no_random_number():
    recorder, x = start(ramp(4))
    state = torch.get_rng_state()
    recorder.call(F.dropout, (x,), {}, ORIGIN)
    assert recorder.ops == 1 and torch.equal(state, torch.get_rng_state())


def test_an_operators_warning_is_replayed_on_the_users_line():
    traced = Traced(F.softmax)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced(ramp(2, 2))
        traced(ramp(2, 2))
    assert [w.lineno for w in caught if w.filename == ORIGIN.file and "Implicit" in str(w.message)] == [1, 1]


def test_one_hot_keeps_its_check():
    traced = Traced(lambda x: F.one_hot(x, 3))
    assert torch.equal(traced(torch.tensor([2, 0])), F.one_hot(torch.tensor([2, 0]), 3))
    with pytest.raises(RuntimeError):
        traced(torch.tensor([3, 0]))


def test_an_empty_tensor_is_uninitialised_until_it_is_used():
    recorder, x = start(ramp(3))
    out = recorder.call(torch.empty_like, (x,), {}, ORIGIN)
    recorder.get_attribute(out, "shape", ORIGIN)
    assert recorder.is_uninitialised(out) and not recorder.is_uninitialised(x)
    recorder.call(operator.getitem, (out, 0), {}, ORIGIN)
    assert not recorder.is_uninitialised(out)
