"""Writes, views, and which tensors share memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import jitnb
from jitnb.autograd.joint import trace_joint
from jitnb.autograd.tracer import AtenTracer
from tests.autograd import random_programs
from tests.autograd.harness import agree, graphs, leaf

BACKENDS = pytest.mark.parametrize("backend", ["check", "cpu"])


@pytest.mark.parametrize("seed", [*range(60), 20851, 22354])  # the last two write to a view during a replay
def test_random_programs(seed):
    jitnb.reset()
    random_programs.check(jitnb.compile(backend="cpu" if seed % 3 == 0 else "check"), seed)
    assert graphs()


def test_a_view_of_a_leaf_is_written_to_without_grad():
    def f(x):
        with torch.no_grad():
            x[1:].add_(1)
        return x.sin()

    def scenario(compile):
        x = leaf(3)
        with torch.no_grad():
            return compile(f)(x), x

    agree(scenario)


@BACKENDS
def test_outputs_alias_inputs_and_each_other(backend):
    def f(x):
        doubled = x * 2
        return x[1:, ::2], doubled, doubled.t()[0], doubled.detach()

    def scenario(compile):
        x = torch.randn(5, 4)[2:]
        corner, doubled, column, twin = compile(f)(x)
        corner.zero_()
        column.fill_(-5)
        return x, doubled, twin, twin is doubled, corner.stride(), corner.storage_offset()

    agree(scenario, backend)


@BACKENDS
def test_gradient_flows_through_a_write_to_an_input(backend):
    def f(x, w):
        x[0].mul_(w)
        return x.sin().sum()

    def scenario(compile):
        origin, w = leaf(2, 3), leaf(3)
        x = origin * 2
        total = compile(f)(x, w)
        x.retain_grad()
        (total + x.sum()).backward()
        return x, x.grad, origin.grad, w.grad

    agree(scenario, backend)


@BACKENDS
def test_version_goes_up_where_eagers_does(backend):
    def f(counted, uncounted, untouched):
        with torch.no_grad():
            counted.sub_(untouched)
        uncounted.data.add_(1)

    def scenario(compile):
        tensors = [leaf(3) for _ in range(3)]
        compile(f)(*tensors)
        return tensors, [tensor._version > 0 for tensor in tensors], [tensor.is_leaf for tensor in tensors]

    agree(scenario, backend)


@BACKENDS
def test_overlapping_inputs_see_each_others_writes(backend):
    def f(a, b):
        a.add_(1)
        total = a + b
        b.mul_(2)
        return total, a.sum()

    def scenario(compile):
        compiled, x = compile(f), torch.arange(6.0)
        return compiled(torch.ones(4), torch.ones(4)), compiled(x[:4], x[2:]), compiled(x, x), x

    agree(scenario, backend)


@BACKENDS
def test_batch_norm_updates_its_statistics_on_every_call(backend):
    def scenario(compile):
        model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.ReLU(True), nn.Conv2d(3, 2, 1)).double()
        model.append(nn.InstanceNorm2d(2, track_running_stats=True).double())
        compiled = compile(model)
        sum(compiled(leaf(4, 2, 3, 3)).pow(3).sum() for _ in range(2)).backward()
        return model.state_dict(), [p.grad for p in model.parameters()]

    agree(scenario, backend)


@torch.library.custom_op("jitnb_tests::count", mutates_args=["total"])
def count(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total += x.sum()
    return x * total


count.register_fake(lambda x, total: torch.empty_like(x))


@BACKENDS
def test_custom_operator_that_writes_to_its_argument(backend):
    def scenario(compile):
        totals = torch.ones(2)
        return compile(lambda x: count(x, totals[1]) + count(x.sin(), totals[1]))(torch.randn(3)), totals

    agree(scenario, backend)


def test_shape_of_an_intermediate_changes_in_place():
    def f(x):
        y = x * 2
        row = y[0]
        y.t_().unsqueeze_(0)
        row.add_(1)
        return y

    def scenario(compile):
        x = leaf(2, 3)
        y = compile(f)(x)
        return y, y.stride()[1:], torch.autograd.grad(y.square().sum(), x)

    agree(scenario)


def test_out_arguments_lists_and_reinterpreted_memory():
    def f(x, y, total):
        torch.sum(x, 0, out=total)
        torch.mul(x, x, out=y)
        torch._foreach_add_([x, y], 1.5)
        z = x + 1
        z.view(torch.int32)[0].zero_()
        return z + torch.tensor([1.0, 2.0, 3.0])

    def scenario(compile):
        tensors = torch.randn(2, 3), torch.empty(2, 3), torch.empty(3, dtype=torch.float64)
        return compile(f)(*tensors), tensors

    agree(scenario)


@BACKENDS
@pytest.mark.parametrize("dynamic", [False, True])
def test_draws_are_eagers_in_any_layout(backend, dynamic):
    def f(x):
        noise = torch.zeros_like(x)
        noise[:, ::2].normal_()
        torch.rand(3)
        return F.dropout(x.t(), 0.4), F.dropout2d(x[None, :, :, None], 0.5), F.rrelu(x, training=True), noise

    def scenario(compile):
        x = leaf(7, 11)
        results = compile(f)(x)
        return results, torch.autograd.grad(sum(result.square().sum() for result in results), x), torch.rand(2)

    agree(scenario, backend, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_chosen_composite_operators_stay_whole(dynamic):
    aten, traced = torch.ops.aten, []
    kept = {aten.linear, aten.layer_norm, aten.scaled_dot_product_attention}

    def tracing(graph, inputs):
        traced.append(trace_joint(graph, inputs, tracer=AtenTracer({}, kept)).graph)
        return fx.GraphModule(nn.Module(), traced[0])

    def f(x, w):
        y = F.linear(F.layer_norm(x, (4,)), w)
        y.reshape(-1)[0] = 1
        return F.scaled_dot_product_attention(y, y, y)

    def scenario(compile):
        with torch.no_grad():
            return compile(f)(torch.randn(2, 3, 4), leaf(5, 4, dtype=torch.float32))

    agree(scenario, tracing, dynamic=dynamic)
    assert kept <= {getattr(node.target, "overloadpacket", None) for node in traced[0].nodes}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_library_call_on_a_view_of_a_written_input_that_has_an_offset(dynamic):
    def f(x):
        x.fill_(3)
        return x.t().sort()[0], x[1:3].sort()[0], x.split(4)[4].t().sort(0)[0]

    agree(lambda compile: compile(f)(torch.randn(61)[1:].view(20, 3)), "cpu", dynamic=dynamic)


def test_a_view_of_a_view_has_its_history_from_the_base_once_that_is_written():
    def f(x):
        flat = (x * 2).view(-1)
        return flat, flat[1:].tanh_().view(-1)

    def scenario(compile):
        x = leaf(2, 3)
        flat, tail = compile(f)(x)
        flat.retain_grad()
        (flat.sum() + tail.square().sum()).backward()
        return flat.grad, x.grad

    agree(scenario)


@pytest.mark.parametrize("select", [lambda x, mask: x[mask], torch.masked_select])
@pytest.mark.parametrize("is_input", [True, False])
def test_a_mask_that_is_overwritten_before_the_backward_raises(select, is_input):
    def function(x, mask):
        mask = mask if is_input else ~mask
        return select(x, mask).sum(), mask

    loss, mask = jitnb.compile(function, fullgraph=True)(leaf(5), torch.arange(5) < 3)
    mask.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.breaks
@pytest.mark.parametrize(
    ("write", "overlaps"),
    [
        (lambda y: y.sub_(y[:, :1]), True),
        (lambda y: y[:, 1:].add_(y[:, :-1]), True),
        (lambda y: y[::2, ::2].T.add_(y[::2, ::2]), True),
        (lambda y: y[:, :3].add_(y[:, 3:]), False),
        (lambda y: y[::2].add_(y[1::2]), False),
        (lambda y: y[:, 1].mul_(y[:, 1]), False),
        (lambda y: y.addmm_(torch.ones(6, 6), y), True),
        (lambda y: torch.sum(y[None], 0, out=y), True),
        (lambda y: y.masked_scatter_(y > 3, y), True),
        (lambda y: torch.cumsum(y, 0, out=y), False),
        (lambda y: torch.where(y > 3, 2 * y, y, out=y), False),
        (lambda y: torch._foreach_mul_([y[0], y[1]], [y[0], y[2]]), False),
    ],
)
def test_a_write_over_its_own_operand_is_done_in_eagers_order(write, overlaps):
    def function(x):
        y = x + 1
        write(y)
        return y * 2

    jitnb.reset()
    x = torch.arange(36.0).reshape(6, 6)
    assert torch.equal(jitnb.compile(function)(x), function(x))
    assert [each["kind"] for each in jitnb.report().to_dict()["breaks"]] == ["shared_memory"] * overlaps


@pytest.mark.breaks
@pytest.mark.parametrize(
    ("write", "apart", "overlapping"),
    [
        (lambda y: y[:, -4:].add_(y[:, :4]), [(3, 9), (5, 12), (4, 8)], (3, 6)),
        (lambda y: y[-4:, ::2].add_(y[:4, ::2]), [(9, 6), (12, 8), (8, 10)], (6, 6)),
        (lambda y: y[:, -4:].add_(y[:, 2:6]), [(3, 6)], (3, 7)),
        (lambda y: y[:3, -4:-1].T.add_(y[:3, :3]), [(5, 9), (4, 11)], (5, 5)),
        (lambda y: torch._foreach_add_([y[:, -4:]], [y[:, :4]]), [(3, 9), (5, 12)], (3, 6)),
    ],
)
def test_a_write_that_reaches_its_operand_only_at_other_sizes_is_done_in_eagers_order(write, apart, overlapping):
    def function(x):
        y = x + 1
        write(y)
        return y * 2

    jitnb.reset()
    compiled = jitnb.compile(function, dynamic=True)
    for shape in (*apart, overlapping):
        facts = jitnb.report().to_dict()
        assert not facts["breaks"] and not facts["recompiles"]
        x = torch.arange(float(shape[0] * shape[1])).reshape(shape)
        assert torch.equal(compiled(x), function(x))
    assert [each["kind"] for each in jitnb.report().to_dict()["breaks"]] == ["shared_memory"]


@pytest.mark.breaks
@pytest.mark.parametrize(
    "write",
    [
        lambda y, order: y.__setitem__(order, y),
        lambda y, order: y.index_add_(0, order, y),
        lambda y, order: y.scatter_(0, order, y),
        lambda y, order: torch.index_select(y, 0, order, out=y),
        lambda y, order: torch.stack([y[1], y[0], y[2]], out=y),
        lambda y, order: torch.cat([y[1:], y[:1]], out=y),
    ],
)
def test_a_tensor_that_is_rearranged_into_itself_raises_as_in_eager(write):
    def function(x, order):
        y = x + 1
        write(y, order)
        return y

    for run in (function, jitnb.compile(function)):
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            run(torch.arange(3.0), torch.tensor([2, 0, 1]))
