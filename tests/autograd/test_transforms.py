"""`torch.func` inside compiled code: what joins the graph, what stays a break, and that both give eager's results."""

from collections import OrderedDict, namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap

import jitnb
from jitnb.torch_private import fake_log
from tests.autograd.harness import agree, graphs, leaf

Pair = namedtuple("Pair", "scale shift")


def data(*shape):
    return torch.randn(shape, dtype=torch.float64)


def bowl(v):
    return (v.sin() * v.roll(1)).sum()


def pulled_twice(x, w):
    y, pull = vjp(lambda v: (v * w).tanh(), x)
    return y, pull(y), vmap(pull)(torch.stack([x, y]))


PROGRAMS = {
    "grad": lambda x, w: grad(bowl)(w),
    "argnums": lambda x, w: grad(lambda a, k, b: bowl(a * b) * k, argnums=(0, 2))(x, 3, w),
    "aux": lambda x, w: grad_and_value(lambda v, by: (bowl(v * by), {"twice": [v * 2]}), has_aux=True)(w, by=x),
    "unused": lambda x, w: grad(lambda v: bowl(x))(w),
    "grad of grad": lambda x, w: grad(lambda v: grad(bowl)(v * v).square().sum())(w),
    "no_grad inside": lambda x, w: grad(lambda v: (v * torch.no_grad()(torch.exp)(v) * v.detach()).sum())(w),
    "no_grad outside": lambda x, w: torch.no_grad()(grad(bowl))(w),
    "vmap": lambda x, w: vmap(lambda row: row @ w)(x),
    "dims": lambda x, w: vmap(lambda column, k: (column.cumsum(0) * k, w), (1, None), (-1, None))(x, 0.5),
    "chunks": lambda x, w: vmap(bowl, chunk_size=3)(x),
    "nested vmap": lambda x, w: vmap(lambda a: vmap(lambda b: (a - b * w).norm())(x))(x),
    "contiguous": lambda x, w: vmap(lambda v: v.exp().contiguous().view(-1), 1)(x),
    "local write": lambda x, w: vmap(grad(lambda v: bowl((v * w).add_(1).relu_())))(x),
    "scalar index": lambda x, w: vmap(lambda v, i: v.softmax(0)[i])(x, x.argmax(1)),
    "containers": lambda x, w: grad(lambda p: bowl(p["a"].scale * p["a"].shift + p["b"][0]))(
        OrderedDict(a=Pair(w, x), b=[w * 2])
    ),
    "grad of vmap": lambda x, w: grad(lambda v: vmap(lambda row: bowl(row * v))(x).sum())(w),
    "jvp": lambda x, w: jvp(lambda v: (x @ v).tanh(), (w,), (w.cos(),)),
    "hessian times vector": lambda x, w: jvp(grad(bowl), (w,), (x[0],))[1],
    "jvp of jvp": lambda x, w: jvp(lambda v: jvp(torch.sin, (v,), (v,))[1], (w,), (x[0],)),
    "vjp": pulled_twice,
    "vmap of vjp": lambda x, w: vmap(lambda row: vjp(torch.sin, row)[1](w)[0])(x),
    "jacrev": lambda x, w: jacrev(lambda a, b: (a @ b).sin(), argnums=(0, 1))(x, w),
    "jacfwd": lambda x, w: jacfwd(lambda v: ((x @ v).sin(), v), has_aux=True)(w),
    "hessian": lambda x, w: hessian(bowl)(w),
    "laplacian": lambda x, w: vmap(lambda row: hessian(lambda v: bowl(v * w))(row).trace())(x),
    "jacrev of jacfwd": lambda x, w: jacrev(jacfwd(bowl))(w),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_transform_is_part_of_the_graph(name):
    (graph,) = agree(lambda compile: compile(PROGRAMS[name])(data(4, 3), data(3)))
    assert not graph.fallbacks


@pytest.mark.parametrize("name", ["aux", "jvp", "vjp", "laplacian", "nested vmap"])
def test_its_results_can_be_differentiated_twice(name):
    def scenario(compile):
        x, w = leaf(4, 3), leaf(3)
        results = torch.utils._pytree.tree_leaves(compile(PROGRAMS[name])(x, w))
        loss = sum(each.sin().sum() for each in results)
        first = torch.autograd.grad(loss, [x, w], retain_graph=True)
        (slope,) = torch.autograd.grad(loss, w, create_graph=True)
        return first, torch.autograd.grad(slope.square().sum(), [x, w])

    agree(scenario)


@pytest.mark.parametrize("name", ["vmap", "grad of vmap", "laplacian", "jvp"])
def test_a_batch_of_any_size(name):
    def scenario(compile):
        compiled = compile(PROGRAMS[name])
        return [compiled(data(rows, 3), data(3)) for rows in (4, 5, 7)]

    assert len(agree(scenario, dynamic=True)) == 1


def test_gradients_for_each_sample_in_generated_kernels():
    def scenario(compile):
        model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 5))
        loss = lambda weights, x, y: F.cross_entropy(functional_call(model, weights, x[None]), y[None])
        each = compile(vmap(grad(loss), (None, 0, 0)))
        weights = {name: parameter.detach() * 2 for name, parameter in model.named_parameters()}
        return [each(weights, torch.randn(4, 3), torch.randint(5, (4,))) for _ in range(2)], model.state_dict()

    assert len(agree(scenario, "cpu")) == 1


@pytest.mark.parametrize("tie_weights", [True, False])
def test_tied_weights(tie_weights):
    def scenario(compile):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
        model[1].weight = model[0].weight
        call = lambda w, x: (
            functional_call(model, {"0.weight": w}, (x,), tie_weights=tie_weights).sum() + model(x).sum()
        )
        return compile(grad(call))(data(3, 3), data(2, 3))

    agree(scenario)


def test_what_the_function_closes_over_is_guarded():
    def scenario(compile):
        state = {"power": 2, "shift": data(3), "activation": torch.sin}
        slope = compile(lambda v: grad(lambda v: state["activation"](v + state["shift"]).pow(state["power"]).sum())(v))
        found = []
        for change in ({}, {"shift": data(3)}, {"power": 3}, {"power": 4}, {"activation": torch.tanh}):
            state.update(change)
            found.append(slope(data(3)))
        return found

    agree(scenario)


def test_the_options_of_a_transform_from_outside_are_guarded():
    def scenario(compile):
        apply = compile(lambda mapped, x: mapped(x))
        return [apply(mapped, data(3, 3)) for mapped in (vmap(bowl), vmap(bowl, 1), vmap(torch.sum, 1), jacrev(bowl))]

    agree(scenario)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_random_draws_are_eagers(randomness, dynamic):
    noisy = lambda row: F.dropout(row, 0.5) + torch.randn(3) + torch.rand_like(row)
    agree(lambda compile: (compile(vmap(noisy, randomness=randomness))(data(4, 3)), torch.rand(2)), dynamic=dynamic)


def test_a_missing_tangent_times_infinity_is_no_nan():
    def scenario(compile):
        slope = compile(lambda x, w: jvp(lambda v: (v * w).clamp(max=5), (x,), (w,))[1] + jvp(w.mul, (x,), (w,))[1])
        return slope(torch.tensor([1.0, torch.inf]), torch.ones(2))

    agree(scenario)


MISTAKES = {
    "random": lambda x: vmap(lambda v: v + torch.rand(3))(x),
    "not a scalar": lambda x: grad(torch.sin)(x),
    "integers": lambda x: grad(torch.sum)(x.long()),
    "sizes": lambda x: vmap(torch.add)(x, x.T),
    "in_dims": lambda x: vmap(torch.sin, (0, 0))(x),
    "item": lambda x: vmap(lambda v: v * v.sum().item())(x),
    "branch": lambda x: vmap(lambda v: v if v.sum() > 0 else -v)(x),
    "write to fewer": lambda x: vmap(lambda v: torch.zeros(3).add_(v))(x),
    "write to a closure": lambda x: grad(lambda v: x.mul_(2).sum() * v)(x[0, 0].clone()),
    "requires_grad_": lambda x: grad(lambda v: v.detach().requires_grad_().sum())(x),
    "tangent": lambda x: jvp(torch.sin, (x,), (x[0],)),
    "cotangent": lambda x: vjp(torch.sin, x)[1]((x, x)),
    "strict": lambda x: functional_call(nn.Linear(3, 3), {"bias": x[0]}, x, strict=True),
}


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.breaks
@pytest.mark.falls_back
def test_a_mistake_raises_eagers_error(name):
    jitnb.reset()
    with pytest.raises((RuntimeError, ValueError)) as eager:
        MISTAKES[name](data(4, 3))
    with pytest.raises(eager.type) as compiled:
        jitnb.compile(MISTAKES[name], backend="check")(data(4, 3))
    assert str(compiled.value) == str(eager.value)


class Doubled(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


SEEN = []
LEFT_TO_PYTHON = {
    "side effects": lambda x: (grad(lambda v: SEEN.append(1) or bowl(v))(x), torch.tensor(SEEN.pop())),
    "tensor's value": lambda x: grad(lambda v: bowl(v) * v.max().item())(x),
    "under a torch.func transform": lambda x: grad(lambda v: bowl(Doubled.apply(v)))(x),
    "autograd history": lambda x: grad(lambda v: bowl(v) * (v * 2).requires_grad)(x),
    "writes to a tensor": lambda x: (vmap(lambda v: v.add_(1))(x), x),
    "each chunk": lambda x: vmap(lambda v: v + torch.rand(3), randomness="same", chunk_size=2)(x),
}


def the_break(scenario):
    """The one break of a scenario that gives eager's results."""
    jitnb.reset()
    results = []
    for compile in (lambda function: function, jitnb.compile(backend="check")):
        torch.manual_seed(0)
        results.append(scenario(compile))
    torch.testing.assert_close(*results)
    (found,) = jitnb.report().to_dict()["breaks"]
    assert found["kind"] == "transform" and graphs()
    return found["reason"]


@pytest.mark.parametrize("why", LEFT_TO_PYTHON)
@pytest.mark.breaks("transform")
@pytest.mark.falls_back("unsupported")
def test_what_cannot_be_traced_is_a_reported_break(why):
    assert why in the_break(lambda compile: compile(lambda x: LEFT_TO_PYTHON[why](x * 2))(data(4, 3)))


@pytest.mark.breaks("transform")
@pytest.mark.falls_back("unsupported")
def test_the_function_from_vjp_may_outlive_the_call():
    def scenario(compile):
        y, pull = compile(lambda x: vjp(torch.sin, x * 2))(data(3))
        return y, pull(y)

    assert "outlives the graph" in the_break(scenario)


def test_an_operator_in_a_transformed_function_has_its_own_line():
    (graph,) = agree(lambda compile: compile(lambda x: vmap(grad(bowl))(x))(data(4, 3)))
    (line,) = [each for each in graph.listings["inference"].text.splitlines() if "aten.sin(" in each]
    assert line.endswith(f"line {bowl.__code__.co_firstlineno + 1}")


def test_the_graph_stepper_spells_a_transform_out():
    steps = jitnb.step_through("graph", vmap(grad(torch.sin)), torch.zeros(2)).steps
    assert "cos" in [step["operator"] for step in steps] and steps[-1]["value"] == "[1, 1]"


def test_gradients_that_are_clipped_and_summed_are_never_stored():
    def clipped(w, x):
        each = vmap(grad(lambda w, row: (row[None] @ w).sin().sum()), (None, 0))(w, x)
        return torch.einsum("b,bij->ij", 1 / each.flatten(1).norm(dim=1).clamp(min=1), each)

    agree(lambda compile: compile(clipped)(data(24, 32), data(16, 24)), "cpu")
    kernels = jitnb.report().to_dict()["kernels"]
    assert max(kernel["bytes"] for kernel in kernels) < 16 * 24 * 32 * 8


@pytest.mark.falls_back("unsupported")
@pytest.mark.no_kernels
def test_a_tangent_that_torch_cannot_lay_out_with_symbolic_sizes(monkeypatch):
    monkeypatch.setattr(fake_log, "callHandlers", lambda record: pytest.fail(record.getMessage()))

    def function(x):
        gradient = torch.func.grad(lambda v: torch.cat([v, v * 2, v], -1).square().sum())
        return torch.func.jvp(gradient, (x,), (x * 2,))[1]

    x = torch.randn(9, 1, 1, 5).transpose(0, -1)
    torch.testing.assert_close(jitnb.compile(function, dynamic=True)(x), function(x))


def test_a_comparison_is_turned_round_only_where_python_does_so():
    def function(x, other, weight):
        return x <= weight, torch.func.jvp(lambda v: (v > other, v == weight), (x,), (x,))[0]

    x, other = torch.randn(3, 4), torch.randn(4, 3).T
    operands = x, other, torch.nn.Parameter(other.clone(), requires_grad=False)
    got, want = jitnb.compile(function, fullgraph=True)(*operands), function(*operands)
    torch.testing.assert_close(got, want, check_stride=True)
